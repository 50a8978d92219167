//! What a backend's probes send and expect: `option httpchk` and its like, `tcp-check` and
//! `http-check`.

use regex::bytes::{Regex, RegexBuilder};
use ringway_config::text::{bare_ip, quote};

use super::proxy::{Config, Proxy};
use crate::directive::{Directive, Word};
use crate::report::is_listed;
use crate::value::{Keys, Value};

const KINDS: &str = "option tcp-check, option httpchk, option mysql-check, option pgsql-check, \
    option redis-check, option smtpchk, option ldap-check, option ssl-hello-chk, option external-check";

/// The options of `expect` that only word its log line. Each takes a value.
const FOR_THE_LOG: &str =
    "comment, min-recv, ok-status, error-status, tout-status, on-success, on-error, status-code";

/// The most bytes that a step sends or expects.
const MAX_STEP_BYTES: usize = 16 << 10;

/// An anonymous LDAPv3 bind request, and the result code `success` of its response (RFC 4511).
const LDAP_BIND: &str = "300c020101600702010304008000";
const LDAP_SUCCESS: &str = "0a0100";

#[derive(Default)]
pub(super) struct Probe {
    pub(super) kind: &'static str,
    /// The keys that are particular to the kind.
    pub(super) keys: Keys,
    /// What a `connect` line says.
    pub(super) port: Option<Value>,
    pub(super) address: Option<Value>,
    pub(super) is_encrypted: bool,
    pub(super) sends_proxy: bool,
    /// A `connect` without `default` uses neither the server's TLS nor its PROXY header.
    pub(super) ignores_server: bool,
}

/// A line of a script that Ringway cannot follow, and why.
type Fault<'a> = (&'a Directive, String);

pub(super) fn probe(config: &Config<'_>, proxy: &Proxy<'_>) -> Probe {
    let mut probe = Probe::of("tcp");
    let Some(option) = proxy.option(KINDS) else {
        return probe;
    };
    let mut result = Ok(());
    let user = option.args.get(1).filter(|_| option.arg(0) == "user");
    match &option.name["option ".len()..] {
        "tcp-check" => result = probe.tcp(&script(proxy, "tcp-check *")),
        "httpchk" => {
            // Unlike `option tcp-check`, it discards the script that its section inherits.
            let mut lines = script(proxy, "http-check *");
            lines.retain(|line| line.place.section >= option.place.section);
            result = probe.http(option, &lines);
        }
        kind @ ("mysql-check" | "pgsql-check") => {
            probe.kind = if kind == "mysql-check" {
                "mysql"
            } else {
                "postgresql"
            };
            probe.keys.set_some("user", user.map(Word::value));
        }
        "redis-check" => probe.kind = "redis",
        "smtpchk" => {
            probe.kind = "smtp";
            probe
                .keys
                .set_some("helo", option.args.get(1).map(Word::value));
            if option.arg(0) != "EHLO" {
                option.approximated("the probe tries EHLO before HELO");
            }
        }
        "ldap-check" => {
            let mut step = Keys::default();
            step.set("send_hex", LDAP_BIND);
            step.set("expect_hex", LDAP_SUCCESS);
            probe.keys.set("steps", Value::List(vec![step.into()]));
        }
        "ssl-hello-chk" => {
            option.approximated("the probe is a whole handshake of TLS 1.2 or 1.3");
            probe.keys.set("tls", true);
            probe.keys.set("verify", false);
        }
        _ => result = probe.command(config, proxy, option),
    }
    match result {
        Ok(()) => probe,
        Err((line, reason)) => {
            line.left_out(format!("{reason}, so the probe only connects"));
            Probe {
                kind: "tcp",
                keys: Keys::default(),
                ..probe
            }
        }
    }
}

/// Takes a script. A section's own lines replace those of its defaults.
fn script<'a>(proxy: &Proxy<'a>, keywords: &str) -> Vec<&'a Directive> {
    let mut lines = proxy.all(keywords);
    let section = lines.last().map(|line| line.place.section);
    lines.retain(|line| Some(line.place.section) == section && !line.name.ends_with(" comment"));
    lines
}

impl Probe {
    fn of(kind: &'static str) -> Self {
        Self {
            kind,
            ..Self::default()
        }
    }

    /// Whether it waits for an answer.
    pub(super) fn is_dialogue(&self) -> bool {
        self.kind != "tcp" || !self.keys.0.is_empty()
    }

    fn connect<'a>(&mut self, line: &'a Directive, position: usize) -> Result<(), Fault<'a>> {
        if position > 0 {
            return Err((line, "a probe makes one connection".to_owned()));
        }
        let missing = Word::default();
        let mut words = line.args.iter();
        self.ignores_server = true;
        while let Some(option) = words.next() {
            let mut value = || words.next().unwrap_or(&missing);
            match &**option {
                "default" => self.ignores_server = false,
                "linger" => {}
                "ssl" => self.is_encrypted = true,
                "send-proxy" => self.sends_proxy = true,
                "comment" => drop(value()),
                "port" => self.port = line.number_value(value(), 1..=65535),
                "sni" | "alpn" | "proto" => {
                    line.approximated(format!("`{} {}` is dropped", &**option, &**value()));
                }
                "addr" => match bare_ip(value()) {
                    Some(ip) => self.address = Some(Value::text(ip)),
                    None => return Err((line, "`address` is an IP address".to_owned())),
                },
                _ => return Err((line, format!("{} has no counterpart", quote(option)))),
            }
        }
        Ok(())
    }

    fn tcp<'a>(&mut self, lines: &[&'a Directive]) -> Result<(), Fault<'a>> {
        let mut steps: Vec<Keys> = Vec::new();
        let mut has_expected = false;
        for (position, &line) in lines.iter().enumerate() {
            let fault = |reason: &str| (line, reason.to_owned());
            let (verb, form, word) = match &line.name["tcp-check ".len()..] {
                "connect" => {
                    self.connect(line, position)?;
                    continue;
                }
                "send" => ("send", "string", line.args.first()),
                "send-binary" => ("send", "binary", line.args.first()),
                "expect" => match expectation(line) {
                    (false, form, word) => ("expect", form, word),
                    (true, ..) => return Err(fault("a step cannot expect the absence of a text")),
                },
                _ => return Err(fault("a step only sends or expects fixed bytes")),
            };
            let is_sound = |it: &&Word| !it.is_empty() && it.len() <= MAX_STEP_BYTES;
            let word = word
                .filter(is_sound)
                .ok_or(fault("a step has 1 to 16,384 bytes"))?;
            let (key, hex_key) = match verb {
                "send" => ("send", "send_hex"),
                _ => ("expect", "expect_hex"),
            };
            let (key, value) = match (form, &word.binary) {
                ("string", Some(bytes)) => (hex_key, Value::text(hex::encode(bytes))),
                ("string", None) if word.contains('\u{fffd}') => {
                    return Err(fault(r"its text is not UTF-8; write such bytes as \xNN"));
                }
                ("string", None) => (key, word.value()),
                ("binary", _) if hex::decode(&**word).is_ok() => (hex_key, word.value()),
                ("rstring", None) => {
                    regex(line, word)?;
                    ("expect_regex", word.value())
                }
                _ => return Err(fault("a step takes a text, hexadecimal bytes or a pattern")),
            };
            if verb == "expect" && has_expected {
                line.approximated("it must come after what the line before it expects");
            }
            if verb == "send" || has_expected || steps.is_empty() {
                steps.push(Keys::default());
            }
            let last = steps.len() - 1;
            steps[last].set(key, value);
            has_expected = verb == "expect";
        }
        let steps = Vec::from_iter(steps.into_iter().map(Value::from));
        self.keys
            .set_some("steps", (!steps.is_empty()).then_some(Value::List(steps)));
        Ok(())
    }

    fn http<'a>(
        &mut self,
        option: &'a Directive,
        lines: &[&'a Directive],
    ) -> Result<(), Fault<'a>> {
        let is_garbled = |line: &&&Directive| line.args.iter().any(|it| it.contains('\u{fffd}'));
        if let Some(line) = lines.iter().chain([&option]).find(is_garbled) {
            return Err((line, "its text is not UTF-8".to_owned()));
        }
        let mut request = Request::of(option);
        let mut statuses: Option<Vec<u16>> = None;
        let mut body = Keys::default();
        let mut has_sent = false;
        for (position, &line) in lines.iter().enumerate() {
            let fault = |reason: &str| (line, reason.to_owned());
            match &line.name["http-check ".len()..] {
                "connect" => self.connect(line, position)?,
                "send" if !std::mem::replace(&mut has_sent, true) => request.amend(line)?,
                "expect" => match expectation(line) {
                    (is_negated, form @ ("status" | "rstatus"), Some(word)) => {
                        let listed = statuses_of(line, form, word)?;
                        let passing = statuses.get_or_insert_with(|| (200..600).collect());
                        passing.retain(|status| listed.contains(status) != is_negated);
                        if passing.is_empty() {
                            return Err(fault("no status passes"));
                        }
                    }
                    (false, "string", Some(word)) if body.0.is_empty() => {
                        body.set("expect", word.value());
                    }
                    (false, "rstring", Some(word)) if body.0.is_empty() => {
                        regex(line, word)?;
                        body.set("expect_regex", word.value());
                    }
                    _ => return Err(fault("a probe expects a status, and one text in the body")),
                },
                "send-state" | "disable-on-404" => line.left_out("it has no counterpart here"),
                _ => return Err(fault("a probe makes one fixed request")),
            }
        }
        // A test of the body replaces that of the status.
        if !body.0.is_empty() {
            statuses.get_or_insert_with(|| (200..600).collect());
        }
        let is_token = |word: &Word| {
            (1..=4096).contains(&word.len()) && word.bytes().all(|byte| byte.is_ascii_graphic())
        };
        let is_plain = request.headers.is_empty()
            && request.body.is_empty()
            && is_token(&request.method)
            && request.method.bytes().all(|it| it.is_ascii_uppercase())
            && is_token(&request.path)
            && (request.path.starts_with(['/', '$']) || *request.path == *"*")
            && request.host.iter().all(is_token)
            && (*request.method != *"HEAD" || body.0.is_empty());
        if !is_plain && !body.0.is_empty() {
            return Err((option, "such a request cannot test the body".to_owned()));
        } else if !is_plain {
            return self.raw_http(option, &request, statuses);
        }
        self.kind = "http";
        let Request {
            method, path, host, ..
        } = request;
        self.keys
            .set_some("method", (*method != *"GET").then(|| method.value()));
        self.keys
            .set_some("path", (*path != *"/").then(|| path.value()));
        self.keys.set_some("host", host.as_ref().map(Word::value));
        self.keys
            .set_some("status", statuses.as_deref().map(ranges));
        self.keys.extend(body);
        Ok(())
    }

    /// Writes a request that has more than a method, a path and a host as a step.
    fn raw_http<'a>(
        &mut self,
        option: &'a Directive,
        request: &Request,
        statuses: Option<Vec<u16>>,
    ) -> Result<(), Fault<'a>> {
        let [method, path, body] = [&request.method, &request.path, &request.body];
        let mut text = format!(
            "{} {} HTTP/1.0\r\n",
            method.as_template(),
            path.as_template()
        );
        let host = request
            .host
            .iter()
            .map(|it| it.with_prefix(&"Host: ".into()));
        for header in host.chain(request.headers.iter().cloned()) {
            text += &format!("{}\r\n", header.as_template());
        }
        if !body.is_empty() {
            text += &format!("Content-Length: {}\r\n", body.len());
        }
        text += &format!("\r\n{}", crate::value::escape(body));
        if text.len() > MAX_STEP_BYTES {
            return Err((option, "a step has 1 to 16,384 bytes".to_owned()));
        }
        let codes = statuses.map_or("[23]..".to_owned(), |statuses| {
            Vec::from_iter(statuses.iter().map(u16::to_string)).join("|")
        });
        option.approximated("the request is written out as a step, in HTTP/1.0");
        let mut step = Keys::default();
        step.set("send", Value::template(&text));
        step.set("expect_regex", Value::text(format!("^HTTP/... ({codes})")));
        self.keys.set("steps", Value::List(vec![step.into()]));
        Ok(())
    }

    fn command<'a>(
        &mut self,
        config: &Config<'_>,
        proxy: &Proxy<'a>,
        option: &'a Directive,
    ) -> Result<(), Fault<'a>> {
        let line = proxy.last("external-check command");
        let program = line.and_then(|line| line.args.first());
        let program = program.filter(|it| !it.contains('=') && !it.starts_with('-'));
        let program = program.ok_or((option, "it names no command".to_owned()))?;
        let root = config.global("chroot").and_then(|it| it.args.first());
        let root = root.filter(|_| program.starts_with('/'));
        let program = root.map_or(program.clone(), |root| program.with_prefix(root));
        option.approximated(
            "the command gets the server's address and port only, and runs as Ringway's user",
        );
        let path = proxy
            .last("external-check path")
            .and_then(|it| it.args.first());
        let mut command = vec!["env".into()];
        command.extend(path.map(|path| path.with_prefix(&"PATH=".into()).value()));
        let variables = [
            "HAPROXY_SERVER_ADDR={address}",
            "HAPROXY_SERVER_PORT={port}",
        ];
        command.extend(variables.map(Value::from));
        command.push(program.value());
        command.extend(["NOT_USED", "NOT_USED", "{address}", "{port}"].map(Value::from));
        self.kind = "command";
        self.keys.set("command", Value::List(command));
        Ok(())
    }
}

#[derive(Default)]
struct Request {
    method: Word,
    path: Word,
    host: Option<Word>,
    /// Other headers, each as `Name: value`.
    headers: Vec<Word>,
    body: Word,
}

impl Request {
    /// Reads `option httpchk [[METHOD] PATH [VERSION [HOST]]]`.
    fn of(option: &Directive) -> Self {
        let mut request = Self {
            method: "OPTIONS".into(),
            path: "/".into(),
            ..Self::default()
        };
        match &option.args[..] {
            [] => {}
            [path] => request.path = path.clone(),
            [method, path, rest @ ..] => {
                (request.method, request.path) = (method.clone(), path.clone());
                // Before 2.2, headers were written after the version, behind `\r\n`.
                let rest = Vec::from_iter(rest.iter().map(|word| &**word)).join(" ");
                let (head, body) = rest.split_once("\r\n\r\n").unwrap_or((&rest, ""));
                let mut lines = head.lines();
                let host = lines.next().and_then(|version| version.split_once(' '));
                request.host = host.map(|(_, host)| host.into());
                request.body = body.into();
                for (name, value) in lines.filter_map(|line| line.split_once(':')) {
                    request.header(name, &value.trim().into());
                }
            }
        }
        request
    }

    /// Reads `http-check send`.
    fn amend<'a>(&mut self, line: &'a Directive) -> Result<(), Fault<'a>> {
        let mut rest = &line.args[..];
        while let [option, value, after @ ..] = rest {
            rest = after;
            match &**option {
                "meth" => self.method = value.clone(),
                "uri" => self.path = value.clone(),
                "body" => self.body = value.clone(),
                "ver" | "comment" => {}
                "hdr" if rest.first().is_some_and(|text| !text.contains('%')) => {
                    self.header(value, &rest[0]);
                    rest = &rest[1..];
                }
                _ => return Err((line, "a probe makes one fixed request".to_owned())),
            }
        }
        Ok(())
    }

    fn header(&mut self, name: &str, value: &Word) {
        match &*name.to_ascii_lowercase() {
            "host" => self.host = Some(value.clone()),
            "connection" | "content-length" => {}
            _ => self
                .headers
                .push(value.with_prefix(&(*format!("{name}: ")).into())),
        }
    }
}

/// Reads an `expect` line as whether it is negated, its form and its pattern.
fn expectation(line: &Directive) -> (bool, &str, Option<&Word>) {
    let mut rest = &line.args[..];
    let mut is_negated = false;
    loop {
        match rest {
            [option, _, after @ ..] if is_listed(option, FOR_THE_LOG) => rest = after,
            [not, after @ ..] if **not == *"!" => (is_negated, rest) = (!is_negated, after),
            [form, after @ ..] => {
                let plain = form.trim_start_matches('!');
                return (
                    is_negated != (plain.len() < form.len()),
                    plain,
                    after.first(),
                );
            }
            [] => return (is_negated, "", None),
        }
    }
}

/// Compiles a pattern as Ringway will.
fn regex<'a>(line: &'a Directive, pattern: &str) -> Result<Regex, Fault<'a>> {
    let mut builder = RegexBuilder::new(pattern);
    let regex = builder.unicode(false).size_limit(1 << 18).build();
    regex.map_err(|_| (line, "`expect_regex` cannot read this pattern".to_owned()))
}

fn statuses_of<'a>(line: &'a Directive, form: &str, word: &Word) -> Result<Vec<u16>, Fault<'a>> {
    if form == "rstatus" {
        let regex = regex(line, word)?;
        let matches = |status: &u16| regex.is_match(status.to_string().as_bytes());
        return Ok((200..600).filter(matches).collect());
    }
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.parse::<u16>().ok()?..=last.parse().ok()?)
    };
    let ranges: Option<Vec<_>> = word.split(',').map(range).collect();
    let ranges = ranges.ok_or_else(|| (line, format!("{} is not a status", quote(word))))?;
    let is_in = |status: &u16| ranges.iter().any(|range| range.contains(status));
    Ok((200..600).filter(is_in).collect())
}

fn ranges(statuses: &[u16]) -> Value {
    let runs = statuses.chunk_by(|a, b| a + 1 == *b);
    Value::one_or_list(runs.map(|run| match run {
        [first, .., last] => Value::text(format!("{first}-{last}")),
        _ => u32::from(run[0]).into(),
    }))
}
