//! Reads nginx's files into directives, with each `include` replaced by what it names.

use std::path::{Path, PathBuf};

use ringway_config::keys::{Error, Origin, Result};

use crate::directive::{Directive, Word};
use crate::placeholder;
use crate::source::{Reader, origin};

/// Bounds blocks within blocks and includes within includes, together.
const MAX_DEPTH: usize = 32;

pub(super) fn parse(path: &Path, reader: &mut Reader<'_>) -> Result<Vec<Directive>> {
    let mut parser = Parser {
        folder: path.parent().unwrap_or(path).to_owned(),
        reader,
    };
    parser.file(path, &Origin::Default, Context::default())
}

struct Parser<'r, 'h> {
    /// The main file's folder, where every relative `include` starts.
    folder: PathBuf,
    reader: &'r mut Reader<'h>,
}

#[derive(Clone, Copy, Default)]
struct Context {
    depth: usize,
    section: usize,
    /// Whether this is inside `http` or `mail`, whose includes are not needed.
    is_foreign: bool,
}

impl Parser<'_, '_> {
    fn file(
        &mut self,
        path: &Path,
        wanted_at: &Origin,
        context: Context,
    ) -> Result<Vec<Directive>> {
        let text = self.reader.read(path, wanted_at)?;
        let mut lexer = Lexer {
            path,
            rest: &text,
            line: 1,
        };
        self.block(&mut lexer, None, context)
    }

    /// Reads up to the `}` of the block that was `opened` there, or else to the end of the file.
    fn block(
        &mut self,
        lexer: &mut Lexer<'_>,
        opened: Option<&Origin>,
        context: Context,
    ) -> Result<Vec<Directive>> {
        if context.depth > MAX_DEPTH {
            let cause = format!(
                "blocks and includes are nested over {MAX_DEPTH} deep; does a file include itself?"
            );
            return Err(Error::new(&lexer.origin(), cause));
        }
        let mut directives = Vec::new();
        loop {
            let (origin, mut words, end) = lexer.statement()?;
            let fail = |cause: &str| Err(Error::new(&origin, cause));
            match (words.is_empty(), end, opened) {
                (true, None, None) | (true, Some('}'), Some(_)) => return Ok(directives),
                (true, None, Some(opened)) => return Err(Error::new(opened, "this { has no }")),
                (true, Some(end), _) => return fail(&format!("this {end} is unexpected")),
                (false, None | Some('}'), _) => return fail("this directive lacks its ;"),
                (false, ..) => {}
            }
            let name = words.remove(0).text;
            let is_block = end == Some('{');
            let opens_section = is_block && !context.is_foreign;
            let section = (!opens_section).then_some(context.section);
            let mut directive = Directive::new(self.reader.place(origin, section)?, name, words);
            let inner = Context {
                depth: context.depth + 1,
                section: directive.place.section,
                is_foreign: context.is_foreign || ["http", "mail"].contains(&&*directive.name),
            };
            if is_block && directive.name.ends_with("_by_lua_block") {
                lexer.skip_lua()?;
            } else if is_block {
                let opened = directive.place.origin.clone();
                directive.block = Some(self.block(lexer, Some(&opened), inner)?);
            } else if !context.is_foreign {
                check_placeholders(&directive)?;
                if directive.name == "include" {
                    let included = self.include(&directive, inner)?;
                    directives.push(directive);
                    directives.extend(included);
                    continue;
                }
            }
            directives.push(directive);
        }
    }

    fn include(&mut self, directive: &Directive, context: Context) -> Result<Vec<Directive>> {
        let pattern = directive.take().arg(0);
        let paths = if pattern.contains(['*', '?', '[']) {
            self.reader.matching(&self.folder, pattern)
        } else {
            vec![self.folder.join(pattern)]
        };
        if paths.is_empty() {
            directive.not_needed(format!("{pattern} matches no file on this host"));
        }
        let mut directives = Vec::new();
        for path in paths {
            directives.extend(self.file(&path, &directive.place.origin, context)?);
        }
        Ok(directives)
    }
}

/// Refuses the marks in an address, and the `${NAME}` that `envsubst` replaces. nginx's own
/// variables are in lower case.
fn check_placeholders(directive: &Directive) -> Result<()> {
    let origin = &directive.place.origin;
    if ["listen", "server", "proxy_pass"].contains(&&*directive.name) {
        placeholder::check_address(directive.arg(0), origin)?;
    }
    if ["log_format", "return"].contains(&&*directive.name) {
        return Ok(());
    }
    let words = directive.args.iter().map(|word| &**word);
    for word in words.chain([&*directive.name]) {
        for (at, _) in word.match_indices('$') {
            let Some((name, after)) = variable(&word[at..]) else {
                continue;
            };
            if name.contains(char::is_uppercase) && !name.contains(char::is_lowercase) {
                return Err(placeholder::error(
                    &word[at..word.len() - after.len()],
                    origin,
                ));
            }
        }
    }
    Ok(())
}

/// Splits `$name` or `${name}` off the start of `text`.
pub(super) fn variable(text: &str) -> Option<(&str, &str)> {
    let text = text.strip_prefix('$')?;
    if let Some(braced) = text.strip_prefix('{') {
        return braced.split_once('}');
    }
    let end = text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    Some(text.split_at(end.unwrap_or(text.len())))
}

struct Lexer<'a> {
    path: &'a Path,
    rest: &'a str,
    line: usize,
}

impl Lexer<'_> {
    fn origin(&self) -> Origin {
        origin(self.path, self.line)
    }

    fn peek(&self) -> Option<char> {
        self.rest.chars().next()
    }

    fn next(&mut self) -> Option<char> {
        let c = self.peek()?;
        self.rest = &self.rest[c.len_utf8()..];
        self.line += usize::from(c == '\n');
        Some(c)
    }

    fn skip_line(&mut self) {
        while self.next().is_some_and(|c| c != '\n') {}
    }

    /// Reads words up to a `;`, `{` or `}`, or to the end of the file.
    fn statement(&mut self) -> Result<(Origin, Vec<Word>, Option<char>)> {
        let mut words = Vec::new();
        let mut line = self.line;
        loop {
            if words.is_empty() {
                line = self.line;
            }
            match self.peek() {
                None | Some(';' | '{' | '}') => {
                    return Ok((origin(self.path, line), words, self.next()));
                }
                Some('#') => self.skip_line(),
                Some(' ' | '\t' | '\n') => drop(self.next()),
                Some(_) => words.push((*self.word()?).into()),
            }
        }
    }

    fn word(&mut self) -> Result<String> {
        let line = self.line;
        let quote = self.peek().filter(|c| ['"', '\''].contains(c));
        if quote.is_some() {
            self.next();
        }
        let mut word = String::new();
        loop {
            match (self.peek(), quote) {
                (None, Some(quote)) => {
                    let cause = format!("this {quote} is not closed");
                    return Err(Error::new(&origin(self.path, line), cause));
                }
                (Some('{'), None) if word.ends_with('$') => {}
                (None | Some(' ' | '\t' | '\n' | ';' | '{'), None) => return Ok(word),
                _ => {}
            }
            match self.next() {
                Some('\\') => match self.next() {
                    Some(c @ ('"' | '\'' | '\\')) => word.push(c),
                    Some('t') => word.push('\t'),
                    Some('r') => word.push('\r'),
                    Some('n') => word.push('\n'),
                    other => word.extend(['\\'].into_iter().chain(other)),
                },
                c if c == quote => return Ok(word),
                c => word.extend(c),
            }
        }
    }

    /// Skips Lua code up to the `}` that closes its block.
    fn skip_lua(&mut self) -> Result<()> {
        let opened = self.origin();
        let mut depth = 1;
        while depth > 0 {
            match self.peek() {
                None => return Err(Error::new(&opened, "this { has no }")),
                Some('"' | '\'') => drop(self.word()?),
                Some('-') if self.rest.starts_with("--") => self.skip_line(),
                Some(c) => {
                    depth += i32::from(c == '{') - i32::from(c == '}');
                    self.next();
                }
            }
        }
        Ok(())
    }
}
