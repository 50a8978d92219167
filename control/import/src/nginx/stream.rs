//! nginx's `stream` block, and a `server` in it with what that inherits.

use std::time::Duration;

use ringway_config::text::quote;

use crate::directive::Directive;
use crate::value::{MAX_DURATION, Scope};

#[derive(Clone, Copy)]
pub(super) struct Server<'a> {
    pub(super) block: &'a Directive,
    /// The directives of `stream`, or of a file that is a fragment of it.
    pub(super) stream: &'a [&'a Directive],
}

impl<'a> Server<'a> {
    /// Lists the directives of `stream` with this keyword, and takes none.
    pub(super) fn of_stream(&self, name: &str) -> impl Iterator<Item = &'a Directive> {
        self.stream
            .iter()
            .copied()
            .filter(move |it| it.name == name)
    }

    /// Takes the directives with these keywords. The server inherits them only if it has none.
    pub(super) fn all(&self, names: &[&str]) -> Vec<&'a Directive> {
        let is_named = |directive: &&Directive| names.contains(&&*directive.name);
        let mut found = Vec::from_iter(self.block.children().iter().filter(is_named));
        if found.is_empty() {
            found.extend(self.stream.iter().copied().filter(is_named));
        }
        found.into_iter().map(Directive::take).collect()
    }

    pub(super) fn last(&self, name: &str) -> Option<&'a Directive> {
        self.all(&[name]).pop()
    }

    pub(super) fn is_on(&self, name: &str) -> bool {
        let value = self.last(name).map(|it| it.arg(0));
        value.is_some_and(|value| value.eq_ignore_ascii_case("on"))
    }

    /// Returns a timeout, or else nginx's default for it.
    pub(super) fn timeout(&self, name: &str, default_secs: u64) -> (Duration, Scope) {
        let written = self.last(name).and_then(|directive| {
            let time = time(directive, directive.arg(0))?;
            Some((time, self.block.scope_of(directive)))
        });
        written.unwrap_or((Duration::from_secs(default_secs), Scope::Implied))
    }
}

/// Reads a time such as `90`, `500ms` or `1h30m`. Anything else is left out, with a note.
pub(super) fn time(directive: &Directive, text: &str) -> Option<Duration> {
    let Some(time) = parse_time(text) else {
        directive.left_out(format!("{} is not a time", quote(text)));
        return None;
    };
    let kept = time.clamp(Duration::from_millis(1), MAX_DURATION);
    if kept != time {
        directive.approximated("a time is at least 1 ms, and at most 30 days");
    }
    Some(kept)
}

fn parse_time(text: &str) -> Option<Duration> {
    const DAY: u64 = 86_400_000;
    let mut millis: u64 = 0;
    let mut rest = text;
    loop {
        let (number, after) = rest.split_at(rest.bytes().take_while(u8::is_ascii_digit).count());
        let (unit, after) =
            after.split_at(after.bytes().take_while(u8::is_ascii_alphabetic).count());
        let scale = match unit {
            "ms" => 1,
            "" | "s" => 1000,
            "m" => 60_000,
            "h" => 3_600_000,
            "d" => DAY,
            "w" => 7 * DAY,
            "M" => 30 * DAY,
            "y" => 365 * DAY,
            _ => return None,
        };
        millis = millis.checked_add(scale.checked_mul(number.parse().ok()?)?)?;
        rest = after.trim_start();
        if rest.is_empty() {
            return Some(Duration::from_millis(millis));
        }
    }
}
