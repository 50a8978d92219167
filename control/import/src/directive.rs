//! A statement of the original, which remembers what the importer did with it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::ops::{Deref, RangeInclusive};
use std::rc::Rc;

use ringway_config::text::quote;

use crate::report::{Class, Note, Place, Refused};
use crate::value::{Scope, Value, escape};

/// The range of Ringway's limits on connections.
pub(crate) const LIMIT: RangeInclusive<u32> = 1..=1_000_000_000;

#[derive(Debug, Default)]
pub(crate) struct Directive {
    pub(crate) place: Place,
    /// The keyword, which may be several words, as in `timeout client`.
    pub(crate) name: String,
    pub(crate) args: Vec<Word>,
    /// The words that the parser has made its keyword, or several arguments, of.
    pub(crate) replaced: Vec<Word>,
    /// The directives in its section or block.
    pub(crate) block: Option<Vec<Directive>>,
    is_taken: Cell<bool>,
    verdicts: RefCell<BTreeSet<(Class, String)>>,
}

impl Directive {
    pub(crate) fn new(place: Place, name: String, args: Vec<Word>) -> Self {
        Self {
            place,
            name,
            args,
            ..Self::default()
        }
    }

    /// Returns an argument, or the empty string if there are fewer.
    pub(crate) fn arg(&self, index: usize) -> &str {
        self.args.get(index).map_or("", |word| word)
    }

    pub(crate) fn children(&self) -> &[Directive] {
        self.block.as_deref().unwrap_or_default()
    }

    /// Whether it or anything inside it has an argument.
    pub(crate) fn has_text(&self) -> bool {
        !self.arg(0).is_empty() || self.children().iter().any(Self::has_text)
    }

    /// Takes the children with this keyword.
    pub(crate) fn all(&self, name: &str) -> Vec<&Directive> {
        let named = self.children().iter().filter(|child| child.name == name);
        named.map(Self::take).collect()
    }

    /// Takes the children with this keyword, and returns the last.
    pub(crate) fn last(&self, name: &str) -> Option<&Directive> {
        self.all(name).pop()
    }

    /// Says whether `directive` stands in this section or is inherited by it.
    pub(crate) fn scope_of(&self, directive: &Directive) -> Scope {
        if directive.place.section == self.place.section {
            Scope::Own
        } else {
            Scope::Inherited
        }
    }

    /// Marks it as dealt with. One that is never taken is reported at the end.
    pub(crate) fn take(&self) -> &Self {
        self.is_taken.set(true);
        self
    }

    /// Takes it with everything inside it, for a section that one note covers.
    pub(crate) fn take_whole(&self) -> &Self {
        for child in self.children() {
            child.take_whole();
        }
        self.take()
    }

    /// Takes its arguments, when their values make no difference.
    pub(crate) fn take_args(&self) {
        self.args.iter().for_each(Word::take);
    }

    /// Lists the words whose variables have reached no key, although the importer has read it.
    pub(crate) fn lost_variables(&self) -> impl Iterator<Item = &Word> {
        let args = self.args.iter().filter(|word| !word.is_taken.get());
        let words = args.chain(&self.replaced);
        words.filter(|word| word.template.is_some() && self.is_taken.get())
    }

    /// Says that listeners which depend on it must be commented out, if it has been left out.
    pub(crate) fn refusal(&self) -> Result<(), Refused> {
        let verdicts = self.verdicts.borrow();
        if verdicts.iter().any(|(class, _)| *class == Class::LeftOut) {
            return Err(Refused(self.place.origin.clone()));
        }
        Ok(())
    }

    pub(crate) fn note(&self, class: Class, reason: impl Into<String>) {
        let mut verdicts = self.take().verdicts.borrow_mut();
        verdicts.insert((class, reason.into()));
    }

    pub(crate) fn not_needed(&self, reason: impl Into<String>) {
        self.take_args();
        self.note(Class::NotNeeded, reason);
    }

    pub(crate) fn approximated(&self, how: impl Into<String>) {
        self.note(Class::Approximated, how);
    }

    pub(crate) fn left_out(&self, reason: impl Into<String>) {
        self.note(Class::LeftOut, reason);
    }

    /// Leaves it out, and with it every listener that depends on it.
    pub(crate) fn refuse(&self, reason: impl Into<String>) -> Refused {
        self.left_out(reason);
        Refused(self.place.origin.clone())
    }

    /// Reads one of its words as a number. Anything else leaves the word out, with a note.
    pub(crate) fn number(&self, word: &str, range: RangeInclusive<u32>) -> Option<u32> {
        let number = word.parse().ok().filter(|number| range.contains(number));
        if number.is_none() {
            let (word, min, max) = (quote(word), range.start(), range.end());
            self.left_out(format!("{word} is not a number from {min} to {max}"));
        }
        number
    }

    /// Reads a number as [`Self::number`] does, or passes on the variable that will give it.
    pub(crate) fn number_value(&self, word: &Word, range: RangeInclusive<u32>) -> Option<Value> {
        match word.template {
            Some(_) => Some(word.value()),
            None => self.number(word, range).map(Value::from),
        }
    }

    /// Passes on the path of a file that Ringway will read.
    pub(crate) fn path(&self, word: &Word) -> Value {
        if !word.starts_with(['/', '$']) {
            self.approximated("a relative path now starts at the folder of the TOML file");
        }
        word.value()
    }

    /// Adds its notes and those of its block to `notes`. `leftover` first judges each directive that
    /// was not taken.
    pub(crate) fn report(&self, leftover: &dyn Fn(&Directive), notes: &mut Vec<Note>) {
        if !self.is_taken.get() {
            leftover(self);
            self.take_whole();
        }
        let subject = self.subject();
        for (class, reason) in self.verdicts.take() {
            notes.push(Note {
                class,
                place: self.place.clone(),
                subject: subject.clone(),
                reason,
            });
        }
        for child in self.children() {
            child.report(leftover, notes);
        }
    }

    /// Names it in the report: its keyword, and for a section or a server also its name.
    fn subject(&self) -> String {
        const MAX_CHARS: usize = 80;
        let is_named = self.block.is_some() || self.name == "server";
        let name = if is_named { self.arg(0) } else { "" };
        let subject = format!("{} {name}", self.name);
        subject.trim_end().chars().take(MAX_CHARS).collect()
    }
}

/// An argument, without its quotes and escapes. It dereferences to its text.
#[derive(Clone, Debug, Default)]
pub(crate) struct Word {
    /// The text, in which a variable has its present value, or else stands as `${NAME}`.
    pub(crate) text: String,
    /// The exact bytes, if they are not UTF-8.
    pub(crate) binary: Option<Vec<u8>>,
    /// If it refers to the environment: the text with those references, as Ringway writes them.
    pub(crate) template: Option<String>,
    /// Whether its variables have been passed on, or make no difference. Its clones share this.
    is_taken: Rc<Cell<bool>>,
}

impl Word {
    pub(crate) fn variable(text: String, template: String) -> Self {
        Self {
            text,
            template: Some(template),
            ..Self::default()
        }
    }

    pub(crate) fn take(&self) {
        self.is_taken.set(true);
    }

    pub(crate) fn value(&self) -> Value {
        Value::template(&self.as_template())
    }

    pub(crate) fn as_template(&self) -> String {
        self.take();
        self.template.clone().unwrap_or_else(|| escape(self))
    }

    pub(crate) fn with_prefix(&self, prefix: &Self) -> Self {
        let has_variable = prefix.template.is_some() || self.template.is_some();
        Self {
            text: format!("{}{}", prefix.text, self.text),
            template: has_variable.then(|| prefix.as_template() + &self.as_template()),
            ..Self::default()
        }
    }
}

impl PartialEq for Word {
    fn eq(&self, other: &Self) -> bool {
        (&self.text, &self.binary, &self.template) == (&other.text, &other.binary, &other.template)
    }
}

impl From<&str> for Word {
    fn from(text: &str) -> Self {
        Self {
            text: text.to_owned(),
            ..Self::default()
        }
    }
}

impl Deref for Word {
    type Target = str;

    fn deref(&self) -> &str {
        &self.text
    }
}
