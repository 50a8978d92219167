//! Expands `${NAME}` and `${NAME:-default}` in the file's strings.

use std::env::VarError;
use std::net::Ipv6Addr;

/// Looks up an environment variable.
pub(super) type Environment<'a> = &'a dyn Fn(&str) -> Result<String, VarError>;

/// Replaces each `${NAME}` in `text`. A variable's value is not expanded again.
///
/// With `brackets`, an IPv6 address that is inserted as the host of an address is put in square
/// brackets. An error quotes only a variable's name, since the text may be a password.
pub(super) fn expand(text: &str, brackets: bool, env: Environment<'_>) -> Result<String, String> {
    let mut out = String::with_capacity(text.len());
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            out.extend([before, "${"]);
            rest = after;
            continue;
        }
        out.push_str(before);
        let (reference, after) = after.split_once('}').ok_or(MALFORMED)?;
        let value = look_up(reference, env)?;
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
    Ok(out)
}

const MALFORMED: &str =
    "`${` must start ${NAME} or ${NAME:-default}; write `$${` for the two characters";

fn look_up(reference: &str, env: Environment<'_>) -> Result<String, String> {
    let (name, default) = match reference.split_once(":-") {
        Some((name, default)) => (name, Some(default)),
        None => (reference, None),
    };
    let is_name = name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if !is_name {
        return Err(MALFORMED.to_owned());
    }
    match (env(name), default) {
        (_, Some(default)) if default.contains("${") => Err(format!(
            "the default of ${{{name}}} cannot refer to another variable"
        )),
        (Ok(value), Some(default)) if value.is_empty() => Ok(default.to_owned()),
        (Ok(value), _) => Ok(value),
        (Err(VarError::NotUnicode(_)), _) => Err(format!("the variable {name} is not UTF-8")),
        (Err(VarError::NotPresent), Some(default)) => Ok(default.to_owned()),
        (Err(VarError::NotPresent), None) => Err(format!(
            "the variable {name} is not set; set it, or write ${{{name}:-default}}"
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(text: &str) -> Result<String, String> {
        expand(text, true, &|name| match name {
            "V4" => Ok("10.0.0.1".into()),
            "V6" => Ok("fd00::1".into()),
            "EMPTY" => Ok(String::new()),
            "NESTED" => Ok("${V4}".into()),
            _ => Err(VarError::NotPresent),
        })
    }

    #[test]
    fn replaces_references_once() {
        for (text, expanded) in [
            ("${V4}:80", "10.0.0.1:80"),
            ("${UNSET:-a}${EMPTY:-b}${EMPTY}", "ab"),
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
