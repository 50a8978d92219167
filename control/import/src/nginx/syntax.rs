//! Reads nginx's files into directives, with each `include` replaced by what it names.

use std::path::{Path, PathBuf};

use ringway_config::keys::{Error, Origin, Result};

use crate::directive::{Directive, Word};
use crate::placeholder;
use crate::report::is_listed;
use crate::source::{Reader, origin};

/// Bounds blocks within blocks and includes within includes, together.
const MAX_DEPTH: usize = 32;

/// The keywords that only nginx's main file has.
const MAIN: &str = "user, pid, worker_*, load_module, events, http";

/// The keywords whose arguments are addresses, names and paths, with no free text.
const PLAIN: &str = "listen, server, proxy_pass, proxy_bind, proxy_ssl_*, ssl_*, allow, deny, set_real_ip_from, include";

pub(super) const UNSEEN: &str =
    "the folder that it names is not here, and may have rules; copy it here, or remove the line";

pub(super) fn parse(path: &Path, reader: &mut Reader<'_>) -> Result<Vec<Directive>> {
    let mut parser = Parser {
        folder: path.parent().unwrap_or(path).to_owned(),
        is_main: false,
        reader,
    };
    let text = parser.reader.read(path, &Origin::Default)?;
    parser.file(path, &text, Context::default())
}

struct Parser<'r, 'h> {
    /// The first file's folder. If that is the main file, every relative `include` starts there.
    folder: PathBuf,
    is_main: bool,
    reader: &'r mut Reader<'h>,
}

#[derive(Clone, Copy, Default)]
struct Context {
    depth: usize,
    section: usize,
    /// Whether this is inside `http` or `mail`, whose includes are not needed.
    is_foreign: bool,
    is_map: bool,
}

impl Parser<'_, '_> {
    fn file(&mut self, path: &Path, text: &str, context: Context) -> Result<Vec<Directive>> {
        let mut lexer = Lexer {
            path,
            rest: text,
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
            self.is_main |= context.section == 0 && is_listed(&name, MAIN);
            // nginx reads a flag in any letter case.
            if let [word] = &mut words[..]
                && is_listed(&word.to_ascii_lowercase(), "on, off, optional")
            {
                word.text.make_ascii_lowercase();
            }
            let is_block = end == Some('{');
            let opens_section = is_block && !context.is_foreign;
            let section = (!opens_section).then_some(context.section);
            let mut directive = Directive::new(self.reader.place(origin, section)?, name, words);
            let inner = Context {
                depth: context.depth + 1,
                section: directive.place.section,
                is_foreign: context.is_foreign || ["http", "mail"].contains(&&*directive.name),
                is_map: context.is_map || directive.name == "map",
            };
            if is_block && directive.name.ends_with("_by_lua_block") {
                lexer.skip_lua()?;
            } else if is_block {
                let opened = directive.place.origin.clone();
                directive.block = Some(self.block(lexer, Some(&opened), inner)?);
            } else if !context.is_foreign {
                check_placeholders(&directive, context.is_map)?;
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
        let pattern = directive.arg(0);
        let is_glob = pattern.contains(['*', '?', '[']);
        // A fragment usually lies one folder below the main file.
        let parent = (!self.is_main).then(|| self.folder.join(".."));
        let folders = || [&self.folder].into_iter().chain(&parent);
        let find = |folder: &PathBuf| match folder.join(pattern) {
            _ if is_glob => self.reader.matching(folder, pattern),
            path => Vec::from_iter(self.reader.exists(&path).then_some(path)),
        };
        let has_folder = |it: &PathBuf| self.reader.exists(&it.join(pattern).with_file_name("."));
        let mut paths = folders()
            .map(find)
            .find(|it| !it.is_empty())
            .unwrap_or_default();
        if !is_glob && paths.is_empty() {
            paths.push(self.folder.join(pattern));
        }
        if !paths.is_empty() {
            directive.take();
        } else if (self.is_main || pattern.contains('/')) && folders().any(has_folder) {
            directive.not_needed(format!("{pattern} matches no file on this host"));
        } else if context.section > 0 {
            // Outside any block, it is judged once the file is known to be a fragment or not.
            directive.left_out(UNSEEN);
        }
        let mut directives = Vec::new();
        for path in paths {
            let text = self.reader.read_named(&path, &directive.place.origin)?;
            directives.extend(self.file(&path, &text, context)?);
        }
        Ok(directives)
    }
}

/// Refuses the marks in an address, a name or a path, and the `${NAME}` that `envsubst` replaces.
/// nginx's own variables are in lower case.
fn check_placeholders(directive: &Directive, is_in_map: bool) -> Result<()> {
    let origin = &directive.place.origin;
    let is_plain = is_in_map || is_listed(&directive.name, PLAIN);
    if ["log_format", "return"].contains(&&*directive.name) {
        return Ok(());
    }
    let words = directive.args.iter().map(|word| &**word);
    for word in words.chain([&*directive.name]) {
        if is_plain && !word.starts_with('~') {
            placeholder::check_word(word, origin)?;
        }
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
