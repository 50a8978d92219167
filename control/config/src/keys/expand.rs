//! Expands `${NAME}`, `${NAME:-default}` and `${file:PATH}` in the file's strings.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::env::VarError;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};

use super::secret::Secret;
use crate::text::decode;

const MAX_SECRET_MIB: u64 = 1;
/// The bound on all the text that `${file:PATH}` inserts in one load.
const MAX_INSERTED_MIB: usize = 64;

/// What references are looked up in, during one load.
pub(crate) struct Environment {
    variable: fn(&str) -> Result<String, VarError>,
    /// Each file that has been read, or why it could not be. With `None`, no file is read.
    files: Option<RefCell<HashMap<PathBuf, Result<Secret, String>>>>,
    inserted_bytes: Cell<usize>,
}

impl Environment {
    pub(crate) fn new() -> Self {
        Self {
            files: Some(RefCell::default()),
            ..Self::without_files()
        }
    }

    /// Makes an environment for a caller that has no need of secrets.
    pub(crate) fn without_files() -> Self {
        Self {
            variable: |name| std::env::var(name),
            files: None,
            inserted_bytes: Cell::new(0),
        }
    }

    fn secret(&self, path: PathBuf) -> Result<Secret, String> {
        let files = self.files.as_ref();
        let mut files = files.ok_or("cannot come from ${file:PATH}")?.borrow_mut();
        let secret = files.entry(path).or_insert_with_key(|it| read_secret(it));
        let secret = secret.clone()?;
        self.inserted_bytes
            .update(|sum| sum + secret.expose().len());
        if self.inserted_bytes.get() > MAX_INSERTED_MIB << 20 {
            return Err(format!(
                "${{file:PATH}} inserts over {MAX_INSERTED_MIB} MiB in all"
            ));
        }
        Ok(secret)
    }
}

fn read_secret(path: &Path) -> Result<Secret, String> {
    let name = format!("{:?}", path.display().to_string());
    let bytes = ringway_host::files::read(path, MAX_SECRET_MIB << 20);
    let text = decode(&bytes.map_err(|error| format!("cannot read {name}: {error}"))?);
    if text.contains(char::REPLACEMENT_CHARACTER) {
        return Err(format!("{name} is not UTF-8; save it as UTF-8"));
    }
    Ok(Secret::new(text.strip_suffix('\n').unwrap_or(&text)))
}

/// Replaces each reference in `text`, and lists the secrets that it has inserted. What is inserted
/// is not expanded again. A relative path starts at `folder`.
///
/// With `brackets`, an IPv6 address that is inserted as the host of an address is put in square
/// brackets. An error quotes only a name or a path, since the text may be a password.
pub(super) fn expand(
    text: &str,
    brackets: bool,
    folder: &Path,
    env: &Environment,
) -> Result<(String, Vec<Secret>), String> {
    let mut out = String::with_capacity(text.len());
    let mut secrets = Vec::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            out.extend([before, "${"]);
            rest = after;
            continue;
        }
        out.push_str(before);
        // `${file:-text}` is the variable `file`, with a default.
        let (value, after) = match after
            .strip_prefix("file:")
            .filter(|it| !it.starts_with('-'))
        {
            Some(after) => {
                let (path, after) = path_of_secret(after, env)?;
                let secret = env.secret(folder.join(path))?;
                secrets.push(secret.clone());
                (secret.expose().to_owned(), after)
            }
            None => {
                let (reference, after) = after.split_once('}').ok_or(MALFORMED)?;
                (look_up(reference, env)?, after)
            }
        };
        let is_host = after.starts_with(':') || out.ends_with("://");
        let without_zone = value.trim().split('%').next().unwrap_or_default();
        if brackets && is_host && without_zone.parse::<Ipv6Addr>().is_ok() {
            out.extend(["[", value.trim(), "]"]);
        } else {
            out.push_str(&value);
        }
        rest = after;
    }
    out.push_str(rest);
    Ok((out, secrets))
}

/// Reads a path up to its closing brace, and returns the text after that too. The path may have
/// variables, such as systemd's `${CREDENTIALS_DIRECTORY}`.
fn path_of_secret<'a>(mut rest: &'a str, env: &Environment) -> Result<(String, &'a str), String> {
    let mut path = String::new();
    loop {
        let (part, after) = rest.split_once('}').ok_or(MALFORMED)?;
        let Some((before, reference)) = part.split_once("${") else {
            path.push_str(part);
            return match path.trim() {
                "" => Err("${file:} names no file".to_owned()),
                path => Ok((path.to_owned(), after)),
            };
        };
        path.extend([before, &look_up(reference, env)?]);
        rest = after;
    }
}

const MALFORMED: &str =
    "`${` must start ${NAME}, ${NAME:-default} or ${file:PATH}; write `$${` for the two characters";

fn look_up(reference: &str, env: &Environment) -> Result<String, String> {
    let (name, default) = match reference.split_once(":-") {
        Some((name, default)) => (name, Some(default)),
        None => (reference, None),
    };
    let is_name = name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if !is_name {
        return Err(MALFORMED.to_owned());
    }
    match ((env.variable)(name), default) {
        (_, Some(default)) if default.contains("${") => Err(format!(
            "the default of ${{{name}}} cannot refer to another variable"
        )),
        (Ok(value), Some(default)) if value.is_empty() => Ok(default.to_owned()),
        (Ok(value), _) => Ok(value),
        (Err(VarError::NotUnicode(_)), _) => Err(format!("the variable {name} is not UTF-8")),
        (Err(VarError::NotPresent), Some(default)) => Ok(default.to_owned()),
        (Err(VarError::NotPresent), None) => Err(format!(
            "the variable {name} is not set; set it, or write ${{{name}:-default}}, or $${{ for a plain ${{"
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(text: &str) -> Result<String, String> {
        let mut env = Environment::new();
        env.variable = |name| match name {
            "V4" => Ok("10.0.0.1".into()),
            "V6" => Ok("fd00::1".into()),
            "EMPTY" => Ok(String::new()),
            "NESTED" => Ok("${V4}".into()),
            _ => Err(VarError::NotPresent),
        };
        Ok(expand(text, true, Path::new(""), &env)?.0)
    }

    #[test]
    fn replaces_references_once() {
        for (text, expanded) in [
            ("${V4}:80", "10.0.0.1:80"),
            ("${UNSET:-a}${EMPTY:-b}${EMPTY}", "ab"),
            ("${file:-a}", "a"),
            ("${NESTED}", "${V4}"),
            ("$${V4} $V4 $$ $", "${V4} $V4 $$ $"),
        ] {
            assert_eq!(run(text).unwrap(), expanded);
        }
    }

    #[test]
    fn brackets_ipv6_only_as_a_host() {
        for (text, expanded) in [
            ("tcp://${V6}:80", "tcp://[fd00::1]:80"),
            ("${UNSET:-::1}:80", "[::1]:80"),
            ("${UNSET:-fe80::1%eth0}:80", "[fe80::1%eth0]:80"),
            ("[${V6}]:80", "[fd00::1]:80"),
            ("${V6}/128", "fd00::1/128"),
        ] {
            assert_eq!(run(text).unwrap(), expanded);
        }
    }

    #[test]
    fn errors_name_the_variable_and_nothing_else() {
        assert!(run("${UNSET}").unwrap_err().contains("UNSET is not set"));
        for text in ["AUTH ${hunter2", "AUTH ${hunter2!}", "hunter2${}"] {
            assert!(!run(text).unwrap_err().contains("hunter2"));
        }
    }
}
