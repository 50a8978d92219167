//! nginx's `stream` block, and a `server` in it with what that inherits.

use std::collections::HashMap;
use std::time::Duration;

use ringway_config::text::quote;

use crate::directive::Directive;
use crate::report::is_listed;
use crate::value::{MAX_DURATION, Scope};

/// The directives of scripts and modules that may refuse or steer a client.
const GUARDS: &str = "js_access, js_preread, js_filter, preread_by_lua*, content_by_lua*, \
    ssl_certificate_by_lua*, ssl_client_hello_by_lua*, access*, auth*, limit_req*, \
    ssl_reject_handshake, ssl_password_file, proxy_ssl_password_file";

/// The directives of `stream`, or of a file that is a fragment of it.
#[derive(Default)]
pub(super) struct Stream<'a> {
    by_keyword: HashMap<&'a str, Vec<&'a Directive>>,
    /// Each `upstream` by its name in lower case.
    pub(super) upstreams: HashMap<String, &'a Directive>,
    /// Each `map` by the variable that it defines, with its `$`.
    pub(super) maps: HashMap<&'a str, &'a Directive>,
    guards: Vec<&'a Directive>,
}

impl<'a> Stream<'a> {
    pub(super) fn new(directives: impl Iterator<Item = &'a Directive>) -> Self {
        let mut stream = Self::default();
        for it in directives {
            stream.by_keyword.entry(&it.name).or_default().push(it);
            match &*it.name {
                "upstream" => {
                    let name = it.arg(0).to_ascii_lowercase();
                    stream.upstreams.entry(name).or_insert(it);
                }
                "map" => stream.maps.extend([(it.arg(1), it)]),
                _ => stream.guards.extend(is_guard(it).then_some(it)),
            }
        }
        stream
    }

    /// Lists the directives with this keyword, and takes none.
    pub(super) fn all(&self, name: &str) -> &[&'a Directive] {
        self.by_keyword.get(name).map_or(&[], Vec::as_slice)
    }
}

fn is_guard(line: &Directive) -> bool {
    is_listed(&line.name, GUARDS) && line.name != "access_log" && line.arg(0) != "off"
}

#[derive(Clone, Copy)]
pub(super) struct Server<'a> {
    pub(super) block: &'a Directive,
    pub(super) stream: &'a Stream<'a>,
}

impl<'a> Server<'a> {
    /// Lists its own and the inherited directives that may refuse or steer a client.
    pub(super) fn guards(&self) -> impl Iterator<Item = &'a Directive> {
        let own = self.block.children().iter().filter(|it| is_guard(it));
        own.chain(self.stream.guards.iter().copied())
    }

    /// Takes the directives with these keywords. The server inherits them only if it has none.
    pub(super) fn all(&self, names: &[&str]) -> Vec<&'a Directive> {
        let is_named = |directive: &&Directive| names.contains(&&*directive.name);
        let mut found = Vec::from_iter(self.block.children().iter().filter(is_named));
        if found.is_empty() {
            found.extend(names.iter().flat_map(|name| self.stream.all(name)).copied());
            found.sort_by_key(|it| it.place.order);
        }
        found.into_iter().map(Directive::take).collect()
    }

    pub(super) fn last(&self, name: &str) -> Option<&'a Directive> {
        self.all(&[name]).pop()
    }

    pub(super) fn is_on(&self, name: &str) -> bool {
        self.last(name).is_some_and(|it| it.arg(0) == "on")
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
