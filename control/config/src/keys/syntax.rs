//! Explains TOML syntax errors by their likely cause. No message quotes a value.

use std::ops::Range;

use toml::de::{DeTable, DeValue};

const QUOTES: &str =
    "text needs quotes, as in \"10s\" or \"10.0.0.1:80\", and `true` and `false` are lower case";

/// Turns the TOML parser's error into a message for the operator.
pub(super) fn cause(text: &str, error: &toml::de::Error) -> String {
    let message = error.message();
    let span = error.span().unwrap_or_default();
    if text.contains('\0') || text.starts_with("{\\rtf") {
        return "this is not plain text; save it as text in UTF-8".to_owned();
    }
    let before = text.get(..span.start).unwrap_or_default();
    let line_start = before.rfind('\n').map_or(0, |at| at + 1);
    let line = text[line_start..].lines().next().unwrap_or_default();
    let column = before[line_start..].chars().count() + 1;
    let cause =
        confusable_char(line).unwrap_or_else(|| syntax_hint(line.trim(), message).to_owned());
    format!("not valid TOML at column {column}: {cause}")
}

/// Finds the offset at which the key at `duplicate` was first defined, which the parser does not
/// tell. It parses the text again with that key renamed, and looks beside the new name.
pub(super) fn first_definition(text: &str, duplicate: Range<usize>) -> Option<usize> {
    const STAND_IN: &str = "the-duplicate-key";
    fn search(value: &DeValue<'_>, name: &str) -> Option<usize> {
        let table = match value {
            DeValue::Table(table) => table,
            DeValue::Array(items) => return items.iter().find_map(|it| search(it.get_ref(), name)),
            _ => return None,
        };
        let key = |name: &str| table.keys().find(|key| key.get_ref() == name);
        match key(STAND_IN) {
            Some(_) => Some(key(name)?.span().start),
            None => table.values().find_map(|it| search(it.get_ref(), name)),
        }
    }
    let name = text.get(duplicate.clone())?.trim_matches(['"', '\'']);
    let renamed = [&text[..duplicate.start], STAND_IN, &text[duplicate.end..]].concat();
    let (root, _) = DeTable::parse_recoverable(&renamed);
    search(&DeValue::Table(root.into_inner()), name)
}

/// Recognises another proxy's configuration by a line that opens one of its sections. Only lines
/// before the first `[table]` count: after it, such a line is a mistake in a file of ours.
pub(super) fn other_proxy(text: &str) -> Option<String> {
    const NGINX: [&str; 5] = ["events", "http", "server", "stream", "upstream"];
    let mut before_tables = text
        .lines()
        .take_while(|line| !line.trim_start().starts_with('['));
    let program = before_tables.find_map(|line| {
        let code = line.split('#').next()?.replace('{', " { ");
        let words: Vec<&str> = code.split_whitespace().take(3).collect();
        match words[..] {
            _ if code.contains('=') => None,
            [block, "{", ..] | [block, _, "{"] if NGINX.contains(&block) => Some("nginx"),
            [block] if NGINX.contains(&block) && text.contains(';') => Some("nginx"),
            ["worker_processes" | "load_module" | "proxy_pass", _] => Some("nginx"),
            ["global" | "defaults"] | ["defaults" | "frontend" | "backend", _, ..] => {
                Some("HAProxy")
            }
            ["listen", name, ..] if !name.contains([':', ';']) => Some("HAProxy"),
            ["global_defs" | "vrrp_instance" | "virtual_server", ..] => Some("keepalived"),
            ["static_resources:"] => Some("Envoy"),
            _ => None,
        }
    })?;
    let way_out = match program {
        "HAProxy" => "run `ringway import haproxy` on it",
        "nginx" => "run `ringway import nginx` on it",
        _ => "write `key = value` lines under [listener.NAME]",
    };
    Some(format!(
        "this looks like a configuration of {program}, which Ringway does not read; {way_out}, as \
         docs/migrating.md shows"
    ))
}

/// Names a character that looks like ASCII and is not, as pasted from a web page or a word
/// processor.
fn confusable_char(line: &str) -> Option<String> {
    let kind = |c: char| match c {
        '\u{2018}'..='\u{201f}' | '\u{ff02}' | '\u{ff07}' => Some("quote"),
        '\u{200b}' => Some("space"),
        '\u{ff01}'..='\u{ff5e}' => Some("letter or sign"),
        c => (!c.is_ascii() && c.is_whitespace()).then_some("space"),
    };
    let mut code = line.split('#').next()?.chars();
    let (found, kind) = code.find_map(|c| Some((u32::from(c), kind(c)?)))?;
    Some(format!(
        "U+{found:04X} only looks like a {kind}; type a plain one"
    ))
}

/// Returns a hint if the line uses another format's syntax, and otherwise the parser's `message`.
fn syntax_hint<'a>(line: &str, message: &'a str) -> &'a str {
    let starts = |starts: &[&str]| starts.iter().any(|start| line.starts_with(start));
    let says = |words: &[&str]| words.iter().any(|word| message.contains(word));
    let first_word = line.split([' ', '\t', '=']).next().unwrap_or_default();
    if starts(&["```", "~~~"]) {
        "this is a fence from Markdown; remove the line"
    } else if starts(&[";", "//", "/*"]) {
        "a comment starts with #"
    } else if says(&["key with no value", "invalid key-value pair"]) {
        if starts(&["{"]) {
            "this looks like JSON; write `key = value` lines under [listener.NAME]"
        } else if starts(&["---", "- ", "%YAML"]) || first_word.ends_with(':') {
            "this looks like YAML; write `key = value` lines under [listener.NAME]"
        } else {
            "each line is `key = value` or a [table]"
        }
    } else if says(&[
        "must be quoted",
        "invalid boolean",
        "invalid float",
        "invalid integer",
    ]) {
        QUOTES
    } else if says(&["escaped value"]) {
        "a backslash starts an escape; double it, or put the text in single quotes"
    } else {
        message
    }
}
