//! Reads HAProxy's files into sections of directives.

use std::collections::HashMap;
use std::path::PathBuf;

use ringway_config::keys::{Error, Origin, Result};
use ringway_config::text::quote;

use super::words::{self, Environment, Token};
use crate::directive::{Directive, Word};
use crate::placeholder;
use crate::report::is_listed;
use crate::source::{Reader, origin};

const SECTIONS: &str = "global, defaults, frontend, backend, listen, resolvers, peers, userlist, \
    mailers, cache, program, ring, http-errors, fcgi-app, log-forward, log-profile, crt-store, \
    traces, acme, healthcheck";

/// The keywords that the next word completes.
const PREFIXES: &str = "option, timeout, stats, stick, tcp-request, tcp-response, tcp-check, http-check, external-check";

/// The keywords whose arguments may hold a `${` that is meant as it stands.
const FREE_TEXT: &str = "tcp-check*, http-*, log-format*, stats*, description, option httpchk";

/// The keywords whose arguments are addresses, names, paths and options, with no free text.
const PLAIN: &str = "bind, server, server-template, default-server, crt-base, ca-base";

/// Returns the sections of all files. A folder stands for its `.cfg` files, as with `haproxy -f`.
pub(super) fn parse(paths: &[PathBuf], reader: &mut Reader<'_>) -> Result<Vec<Directive>> {
    let mut parser = Parser {
        environment: Environment {
            host: reader.host,
            set: HashMap::new(),
            expanded_bytes: 0.into(),
            lists: Vec::new().into(),
        },
        sections: Vec::new(),
        conditions: Vec::new(),
    };
    for path in paths {
        let mut files = reader.matching(path, "*.cfg");
        if files.is_empty() {
            files.push(path.clone());
        }
        for file in files {
            let text = reader.read(&file, &Origin::Default)?;
            for (index, line) in text.lines().enumerate() {
                parser.line(line, origin(&file, index + 1), reader)?;
            }
            if let Some(open) = parser.conditions.first() {
                return Err(Error::new(&open.origin, "this .if has no .endif"));
            }
        }
    }
    Ok(parser.sections)
}

struct Parser<'a> {
    environment: Environment<'a>,
    sections: Vec<Directive>,
    /// The `.if` blocks that are open.
    conditions: Vec<Condition>,
}

struct Condition {
    origin: Origin,
    is_active: bool,
    /// Whether no later branch can be taken.
    is_settled: bool,
}

impl Parser<'_> {
    fn line(&mut self, line: &str, origin: Origin, reader: &mut Reader<'_>) -> Result<()> {
        let fail = |cause: String| Error::new(&origin, cause);
        let mut tokens = words::split(line, &self.environment).map_err(fail)?;
        let mut replaced = self.environment.lists.take();
        if tokens.is_empty() {
            return Ok(());
        }
        let name = keyword(&mut tokens, &mut replaced);
        let is_active = self.conditions.last().is_none_or(|it| it.is_active);
        if is_listed(&name, ".if, .elif, .else, .endif") {
            let test = Vec::from_iter(tokens.iter().map(|(word, _)| &**word)).join(" ");
            let Some(holds) = self.branch(&name, &test, &origin).map_err(fail)? else {
                return Ok(());
            };
            let mut directive = Directive::new(reader.place(origin, None)?, name, Vec::new());
            directive.approximated(format!("the condition is taken as {holds}, as it is now"));
            match self.sections.last_mut().filter(|it| it.block.is_some()) {
                Some(section) => {
                    directive.place.section = section.place.section;
                    section.block.get_or_insert_default().push(directive);
                }
                None => self.sections.push(directive),
            }
            return Ok(());
        }
        if !is_active || is_listed(&name, ".diag, .notice, .warning") {
            return Ok(());
        }
        let args = self.arguments(&name, tokens, &origin)?;
        if is_listed(&name, SECTIONS) {
            let mut section = Directive::new(reader.place(origin, None)?, name, args);
            section.block = Some(Vec::new());
            self.sections.push(section);
            return Ok(());
        }
        let Some(section) = self.sections.last_mut().filter(|it| it.block.is_some()) else {
            let name = quote(&name);
            return Err(fail(format!(
                "{name} is outside any section; HAProxy's file starts with one such as `global`"
            )));
        };
        let place = reader.place(origin, Some(section.place.section))?;
        let mut directive = Directive::new(place, name, args);
        directive.replaced = replaced;
        if let ("setenv" | "presetenv", [name, value]) = (&*directive.name, &directive.args[..]) {
            if directive.name == "setenv" || self.environment.get(name).is_none() {
                self.environment
                    .set
                    .insert(name.text.clone(), value.clone());
            }
            directive.not_needed("its value is written wherever it is used");
        }
        section.block.get_or_insert_default().push(directive);
        Ok(())
    }

    /// Expands the variables that addresses have outside quotes, and refuses placeholders.
    fn arguments(&self, name: &str, tokens: Vec<Token>, origin: &Origin) -> Result<Vec<Word>> {
        let address_at = match name {
            "bind" | "source" | "log" | "stats socket" => Some(0),
            "server" | "nameserver" | "peer" => Some(1),
            "server-template" => Some(2),
            _ => None,
        };
        let has = |part: &str| tokens.iter().any(|(word, _)| word.contains(part));
        let has_names = is_listed(name, "acl, use*, tcp-request *") && has("sni") && !has("reg");
        let is_plain = has_names || is_listed(name, PLAIN);
        let argument = |(index, (word, unquoted)): (usize, Token)| {
            let is_address = address_at == Some(index);
            if (is_address || is_plain) && word.template.is_none() {
                placeholder::check_word(&word, origin)?;
            }
            if is_address && word.template.is_none() && word.contains('$') {
                let expanded = words::expand(&word, &self.environment);
                return expanded.map_err(|cause| Error::new(origin, cause));
            }
            match unquoted {
                Some(reference) if !is_listed(name, FREE_TEXT) => {
                    Err(placeholder::error(&reference, origin))
                }
                _ => Ok(word),
            }
        };
        tokens.into_iter().enumerate().map(argument).collect()
    }

    /// Follows a line of a conditional block. Returns the result of its test, if it made one.
    fn branch(&mut self, name: &str, test: &str, origin: &Origin) -> Result<Option<bool>, String> {
        if name == ".if" {
            self.conditions.push(Condition {
                origin: origin.clone(),
                is_active: false,
                is_settled: self.conditions.last().is_some_and(|it| !it.is_active),
            });
        }
        let mut open = self.conditions.pop().ok_or(format!("{name} has no .if"))?;
        let result = match name {
            ".endif" => return Ok(None),
            ".if" | ".elif" if !open.is_settled => Some(self.holds(test)?),
            _ => None,
        };
        open.is_active = !open.is_settled && result.unwrap_or(true);
        open.is_settled |= open.is_active;
        self.conditions.push(open);
        Ok(result)
    }

    fn holds(&self, test: &str) -> Result<bool, String> {
        let term = |text: &str| {
            let plain = text.trim_matches(['!', ' ']);
            let is_negated = text.matches('!').count() % 2 == 1;
            let call = plain.strip_suffix(')').and_then(|it| it.split_once('('));
            let holds = match call.filter(|(_, inner)| !inner.contains(['(', '!'])) {
                Some(("defined", name)) => self.environment.get(name).is_some(),
                Some((function @ ("streq" | "strneq"), both)) if !both.contains("${") => {
                    let (a, b) = both.split_once(',')?;
                    (a == b) == (function == "streq")
                }
                // The newest HAProxy with every feature is assumed.
                Some(("version_atleast" | "feature", _)) => true,
                Some(("version_before", _)) => false,
                _ if plain.is_empty() => false,
                _ => plain.parse::<i64>().ok()? != 0,
            };
            Some(holds != is_negated)
        };
        let all = |text: &str| {
            text.split("&&")
                .try_fold(true, |all, it| Some(term(it)? && all))
        };
        let any = test
            .split("||")
            .try_fold(false, |any, it| Some(all(it)? || any));
        any.ok_or_else(|| {
            "cannot decide this condition; set its variables, or keep only the branch that applies"
                .to_owned()
        })
    }
}

/// Takes the keyword off a line, in its present spelling. `no option X` is `option X off`. Its words
/// are added to `taken`.
fn keyword(tokens: &mut Vec<Token>, taken: &mut Vec<Word>) -> String {
    let is_negated = tokens.len() > 2 && *tokens[0].0 == *"no" && *tokens[1].0 == *"option";
    if is_negated {
        tokens.remove(0);
    }
    let count = 1 + usize::from(is_listed(&tokens[0].0, PREFIXES) && tokens.len() > 1);
    let words = Vec::from_iter(tokens.drain(..count).map(|(word, _)| word));
    let name = Vec::from_iter(words.iter().map(|word| &**word)).join(" ");
    taken.extend(words);
    if is_negated {
        *tokens = vec![("off".into(), None)];
    }
    match &*name {
        "contimeout" => "timeout connect".to_owned(),
        "clitimeout" => "timeout client".to_owned(),
        "srvtimeout" => "timeout server".to_owned(),
        "redispatch" => "option redispatch".to_owned(),
        _ => name,
    }
}
