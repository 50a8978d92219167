//! Recognises a template that has not been rendered, whose placeholders would be taken for values.

use std::sync::LazyLock;

use regex::bytes::{Regex, RegexBuilder};
use ringway_config::keys::{Error, Origin, Result};
use ringway_config::text::quote;

/// The tags of Jinja, Go templates and ERB, which mean nothing else in these files.
static TAG: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"\{\{[-\s]*[A-Za-z_.$#/(].*?\}\}|\{%[-+\s].*?%\}|<%.*?%>"));

/// The marks that people leave for `sed` or for the reader. In free text they may be meant.
static MARK: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"__[A-Z0-9_]+__|<[A-Za-z][\w.-]*>?|@[A-Z][A-Z0-9_]+@|%[A-Z][A-Z0-9_]+%|\{[\w.]+\}")
});

fn pattern(text: &str) -> Regex {
    let regex = RegexBuilder::new(text).unicode(false).build();
    regex.expect("a valid pattern")
}

/// Refuses a line that has a template's tag before any comment.
pub(crate) fn check_line(line: &str, origin: &Origin) -> Result<()> {
    let is_in_code = |at: usize| !line.as_bytes()[..at].contains(&b'#');
    match TAG
        .find(line.as_bytes())
        .filter(|it| is_in_code(it.start()))
    {
        Some(tag) => Err(error(&String::from_utf8_lossy(tag.as_bytes()), origin)),
        None => Ok(()),
    }
}

/// Refuses an address, a name or a path that has a mark such as `__HOST__` or `<ip>`.
pub(crate) fn check_word(word: &str, origin: &Origin) -> Result<()> {
    let bytes = word.as_bytes();
    let is_variable = |at: usize| bytes[..at].ends_with(b"$");
    match MARK.find_iter(bytes).find(|it| !is_variable(it.start())) {
        Some(mark) => Err(error(&String::from_utf8_lossy(mark.as_bytes()), origin)),
        None => Ok(()),
    }
}

pub(crate) fn error(placeholder: &str, origin: &Origin) -> Error {
    let cause = format!(
        "{} is a template's placeholder; import the file that is made from the template",
        quote(placeholder)
    );
    Error::new(origin, cause)
}
