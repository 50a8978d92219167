//! The keys of an active health check.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use ringway_lb::proxy_header::Version;
use ringway_lb::{DatagramHeader, Protocol};

use super::address::is_dns_name;
use super::step::{Pattern, Step};
use crate::certs::{Client, Loaded};
use crate::keys::parse::{self, Auto, keyword, keywords, number, or_auto, or_off};
use crate::keys::section::keys;
use crate::keys::show::{self, Show};
use crate::keys::{Data, Mistakes, Origin, Result, ScopedIp, Secret, Section, Table, Value};
use crate::text::{HIDDEN, split_port};

keys! {
    struct Check {
        /// What the probe speaks.
        kind: Kind = "tcp" => keyword,
        /// The address to probe, if not the backend's own.
        address: Auto<ScopedIp> = "auto" => or_auto(parse::ip),
        /// The port to probe, if not the backend's own.
        port: Auto<u16> = "auto" => or_auto(parse::port),
        /// The time from one probe to the next.
        interval: Duration = "2s" => interval,
        /// The interval while a backend is part of the way to `rise` or `fall`.
        interval_changing: Auto<Duration> = "auto" => or_auto(interval),
        /// The interval while a backend is down.
        interval_down: Auto<Duration> = "auto" => or_auto(interval),
        /// The time for one whole probe.
        timeout: Duration = "1s" => parse::timeout,
        /// Passes in a row that bring a backend up.
        rise: u32 = "2" => number(1, 1000),
        /// Failures in a row that take it down.
        fall: u32 = "3" => number(1, 1000),
        /// The PROXY header that starts a probe.
        send_proxy: Auto<Option<Version>> = "auto" => or_auto(or_off(keyword)),
        /// Whether a probe starts with a TLS handshake; auto follows the pool's `tls`.
        tls: Auto<bool> = "auto" => or_auto(parse::boolean),
        /// The HTTP method.
        method: String = "GET" => method,
        /// The HTTP path and query.
        path: String = "/" => path,
        /// The `Host` header and the TLS server name.
        host: Auto<String> = "auto" => or_auto(token),
        /// The HTTP statuses that pass.
        status: Vec<Statuses> = "200-399" => statuses,
        /// Text that an HTTP body, a command's output or a DNS answer must contain.
        expect: String = "" => |value: &Value| value.exact_text().map(str::to_owned),
        /// A regular expression in place of `expect`.
        expect_regex: Option<Pattern> = "" => |value: &Value| match value.exact_text()? {
            "" => Ok(None),
            _ => Pattern::parse(value).map(Some),
        },
        /// Whether the backend's certificate is checked.
        verify: bool = "true" => parse::boolean,
        /// The certificates to trust, in place of the system's.
        ca: Option<PathBuf> = "none" => or_off(parse::path),
        /// A dialogue over TCP or UDP.
        steps: Vec<Step> = "" => |value: &Value| value.list(Step::parse),
        /// The user to log in as.
        user: String = "" => identifier,
        /// That user's password.
        password: Secret = "" => parse::secret,
        /// The database to open.
        database: String = "" => identifier,
        /// The role that a Redis server must have.
        role: RedisRole = "any" => keyword,
        /// The name in SMTP's `EHLO`.
        helo: String = "localhost" => token,
        /// The DNS name to ask for.
        query: String = "." => dns_name,
        /// The type of record to ask for; auto is NS for the root, and A for other names.
        query_type: Auto<RecordType> = "auto" => or_auto(keyword),
        /// The program to run, and its arguments.
        command: Vec<Secret> = "" => command,
    }
    derived {
        /// The TLS client configuration of a probe that asks for TLS. `None` if the system's CA certificates
        /// could not be loaded; the probe then needs the pool's `tls`.
        trust: Option<Loaded<Client>>,
        /// The header that the pool's traffic carries, for `send_proxy = "auto"`.
        traffic_header: Option<Version>,
        /// The port of the pool's listeners, if they all have the same one. It is probed on
        /// backends that have no port.
        traffic_port: Option<u16>,
        /// What `${file:PATH}` has put into the keys.
        inserted: Vec<Secret>,
    }
}

/// The protocol of a probe.
#[derive(Clone, Copy, Debug, Hash, PartialEq)]
pub enum Kind {
    Tcp,
    Http,
    Https,
    Udp,
    Mysql,
    Postgresql,
    Redis,
    Smtp,
    Dns,
    Command,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RedisRole {
    Any,
    Master,
    Replica,
}

/// The number of a type of DNS record.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RecordType(u16);

keywords!(Kind {
    "tcp" => Kind::Tcp,
    "http" => Kind::Http,
    "https" => Kind::Https,
    "udp" => Kind::Udp,
    "mysql" => Kind::Mysql,
    "postgresql" => Kind::Postgresql,
    "pgsql" => Kind::Postgresql,
    "redis" => Kind::Redis,
    "smtp" => Kind::Smtp,
    "dns" => Kind::Dns,
    "command" => Kind::Command,
});
keywords!(RedisRole {
    "any" => RedisRole::Any,
    "master" => RedisRole::Master,
    "primary" => RedisRole::Master,
    "replica" => RedisRole::Replica,
    "slave" => RedisRole::Replica,
});
keywords!(RecordType {
    "A" => A,
    "AAAA" => RecordType(28),
    "CNAME" => RecordType(5),
    "MX" => RecordType(15),
    "NS" => NS,
    "PTR" => RecordType(12),
    "SOA" => RecordType(6),
    "SRV" => RecordType(33),
    "TXT" => RecordType(16),
});

const A: RecordType = RecordType(1);
const NS: RecordType = RecordType(2);

/// The keys that only some kinds have. `tls = true` brings `host`, `verify` and `ca` with it.
const KEYS_OF_KINDS: [(&[&str], &[Kind]); 13] = {
    use Kind::*;
    [
        (
            &["send_proxy"],
            &[Tcp, Http, Https, Udp, Mysql, Postgresql, Redis, Smtp, Dns],
        ),
        (&["tls"], &[Tcp, Postgresql, Redis, Smtp]),
        (&["method", "path", "status", "host"], &[Http, Https]),
        (&["verify", "ca"], &[Https]),
        (&["expect", "expect_regex"], &[Http, Https, Dns, Command]),
        (&["steps"], &[Tcp, Udp]),
        (&["user"], &[Mysql, Postgresql, Redis]),
        (&["password"], &[Mysql, Redis]),
        (&["database"], &[Mysql, Postgresql]),
        (&["role"], &[Redis]),
        (&["helo"], &[Smtp]),
        (&["query", "query_type"], &[Dns]),
        (&["command"], &[Command]),
    ]
};
const KEYS_OF_TLS: [&str; 3] = ["host", "verify", "ca"];

impl Kind {
    /// Returns the protocol that a probe is sent over. A command has none.
    pub fn protocol(self) -> Option<Protocol> {
        match self {
            Self::Command => None,
            Self::Udp | Self::Dns => Some(Protocol::Udp),
            _ => Some(Protocol::Tcp),
        }
    }
}

impl Check {
    /// Reads a table, or a bare kind.
    pub fn read(value: &Value) -> Result<Self> {
        // The text may be steps that have lost their braces and hold a password, so it is not
        // quoted.
        if value.text().is_ok_and(|text| text.contains(['=', '{'])) {
            return Err(value.error("is neither a kind nor a table; write { kind = \"tcp\", ... }"));
        }
        let short = Table {
            entries: vec![("kind".into(), value.clone())],
            origin: value.origin.clone(),
        };
        let table = if value.text().is_ok() {
            &short
        } else {
            value.table()?
        };
        if table.has("send") {
            return Err(table.error("send", "belongs in steps = [{ send = ..., expect = ... }]"));
        }
        // A flag or an annotation must not run a program, or aim probes at another host.
        if !matches!(value.origin, Origin::File { .. }) {
            let is_command = table.get("kind").is_some_and(|kind| kind.is(&["command"]));
            for (key, is_set) in [("command", is_command), ("address", table.has("address"))] {
                if is_set {
                    return Err(table.error(key, "can only be set in a configuration file"));
                }
            }
        }
        let mut check = Self::parse(with_port_apart(table)?.as_ref().unwrap_or(table))?;
        check.inserted = value.secrets.clone();
        check.refuse_unused_keys(table)?;
        if let Some((key, cause)) = check.contradiction() {
            return Err(table.error(key, cause));
        }
        if check.asks_for_tls() {
            let client = Client::load(check.verify, check.ca.as_deref(), None, None);
            // A failure to load the system's CAs is ignored here, since the probe may use the CAs
            // of the pool's `tls` instead.
            if check.has_own_trust() || client.is_ok() {
                check.trust = Some(client.map_err(|error| table.error(error.key, error.cause))?);
            }
        }
        Ok(check)
    }

    /// Lists the keys that this check refuses, each with the kinds that have it.
    fn unused_keys(&self) -> impl Iterator<Item = (&'static str, &'static [Kind])> {
        let rows = KEYS_OF_KINDS.into_iter();
        let foreign = rows.filter(|(_, kinds)| !kinds.contains(&self.kind));
        let keys = foreign.flat_map(|(keys, kinds)| keys.iter().map(move |&key| (key, kinds)));
        keys.filter(|(key, _)| !(self.asks_for_tls() && KEYS_OF_TLS.contains(key)))
    }

    fn refuse_unused_keys(&self, table: &Table) -> Result<()> {
        let mut mistakes = Mistakes::default();
        let may_have_tls = self.unused_keys().all(|(key, _)| key != "tls");
        for (key, kinds) in self.unused_keys().filter(|(key, _)| table.has(key)) {
            let kinds = Vec::from_iter(kinds.iter().map(Show::show)).join(" or ");
            let hint = match (key, self.kind) {
                ("expect" | "expect_regex", Kind::Tcp | Kind::Udp) => {
                    format!("use steps = [{{ {key} = ... }}], or kind = \"http\"")
                }
                ("tls", Kind::Http) => "use kind = \"https\"".to_owned(),
                _ if may_have_tls && KEYS_OF_TLS.contains(&key) => {
                    format!("use kind = {kinds}, or add tls = true")
                }
                _ => format!("use kind = {kinds}"),
            };
            let cause = format!("has no meaning for kind = {}; {hint}", self.kind.show());
            mistakes.add(table.error(key, cause));
        }
        mistakes.finish()
    }

    /// Finds a key that cannot work beside the others, and says why.
    fn contradiction(&self) -> Option<(&'static str, &'static str)> {
        let is_udp = self.kind.protocol() == Some(Protocol::Udp);
        let has_password = !self.password.expose().is_empty();
        let expects = if self.expect_regex.is_some() {
            "expect_regex"
        } else {
            "expect"
        };
        Some(if self.expect_regex.is_some() && !self.expect.is_empty() {
            (expects, "cannot stand beside `expect`; keep one")
        } else if self.method == "HEAD" && !self.is_met_by(b"") {
            (expects, "cannot match, since HEAD gets no body; use GET")
        } else if is_udp && self.send_proxy.value() == Some(Some(Version::V1)) {
            ("send_proxy", "v1 cannot describe UDP; use \"v2\"")
        } else if is_udp && self.steps.first().is_some_and(|step| step.send.is_empty()) {
            ("steps", "over UDP the first step needs `send`")
        } else if self.kind == Kind::Command && self.command.is_empty() {
            (
                "command",
                "is required; write [\"PROGRAM\", \"ARGUMENT\", ...]",
            )
        } else if self.kind == Kind::Mysql && has_password && self.user.is_empty() {
            ("password", "needs `user`")
        } else if !self.database.is_empty() && self.user.is_empty() {
            ("database", "needs `user`")
        } else {
            return None;
        })
    }

    /// Whether the check itself asks for TLS, whatever the pool's traffic has.
    pub fn asks_for_tls(&self) -> bool {
        self.kind == Kind::Https || self.tls.value() == Some(true)
    }

    /// Whether the check needs no port from its backends.
    pub(crate) fn names_port(&self) -> bool {
        self.port.get().is_some() || self.kind == Kind::Command
    }

    /// Whether `text` has what `expect` or `expect_regex` asks for.
    pub fn is_met_by(&self, text: &[u8]) -> bool {
        match &self.expect_regex {
            Some(pattern) => pattern.end_of_match(text).is_some(),
            None => memchr::memmem::find(text, self.expect.as_bytes()).is_some(),
        }
    }

    /// Returns the number of the type of DNS record to ask for.
    pub fn record_type(&self) -> u16 {
        let usual = if self.query == "." { NS } else { A };
        self.query_type.value().unwrap_or(usual).0
    }

    /// Lists what the probe sends that may be secret, and that a backend may echo.
    pub fn secrets(&self) -> impl Iterator<Item = &[u8]> {
        let query = self.path.split_once('?').map(|(_, query)| query);
        let arguments = self.command.iter().skip(1);
        let secrets = self
            .inserted
            .iter()
            .chain([&self.password])
            .chain(arguments);
        let texts = secrets.map(Secret::expose).chain(query).map(str::as_bytes);
        texts.chain(self.steps.iter().map(|step| &step.send[..]))
    }

    /// Records the PROXY header that the pool's traffic carries in the probe's protocol.
    pub(crate) fn set_traffic_header(&mut self, tcp: Option<Version>, udp: Option<DatagramHeader>) {
        self.traffic_header = match self.kind.protocol() {
            Some(Protocol::Udp) => udp.map(|_| Version::V2),
            Some(Protocol::Tcp) => tcp,
            None => None,
        };
    }

    /// Whether the check sets `ca` or `verify = false`. Its TLS settings then override the pool's
    /// `tls`.
    pub fn has_own_trust(&self) -> bool {
        self.ca.is_some() || !self.verify
    }
}

impl Show for Check {
    fn show(&self) -> String {
        let mut shown = self.clone();
        // Hide the query string, which may hold a secret token.
        if let Some((path, _)) = self.path.split_once('?') {
            shown.path = format!("{path}?{HIDDEN}");
        }
        let mut omit = Vec::from_iter(self.unused_keys().map(|(key, _)| key));
        let unset = shown.show_keys().into_iter();
        let unset = unset.filter(|(_, value)| ["\"auto\"", "\"\""].contains(&value.as_str()));
        // These keys refine others, and would only lengthen the line while they are unset.
        let is_optional = |key: &&str| !["port", "send_proxy", "host", "expect"].contains(key);
        omit.extend(unset.map(|(key, _)| key).filter(is_optional));
        shown.show_inline(&omit)
    }
}

/// If `address` has a port, returns the table with that port under `port`.
fn with_port_apart(table: &Table) -> Result<Option<Table>> {
    let Some(address) = table.get("address") else {
        return Ok(None);
    };
    let Ok((ip, Some(port))) = address.text().map(split_port) else {
        return Ok(None);
    };
    if table.has("port") {
        return Err(table.error("port", "is also in `address`; keep one"));
    }
    let mut apart = table.clone();
    for (key, text) in [("address", ip), ("port", port)] {
        let data = Data::Text(text.to_owned());
        apart.set(
            key,
            Value {
                data,
                ..address.clone()
            },
        );
    }
    Ok(Some(apart))
}

pub(super) fn interval(value: &Value) -> Result<Duration> {
    parse::between(Duration::from_millis(10), Duration::MAX)(value)
}

/// Parses the name of a user or a database, which the protocols end with a zero byte.
fn identifier(value: &Value) -> Result<String> {
    match value.text()? {
        text if text.len() <= 255 && !text.contains('\0') => Ok(text.to_owned()),
        _ => Err(value.invalid("is not a name of up to 255 bytes")),
    }
}

fn dns_name(value: &Value) -> Result<String> {
    let name = value.text()?;
    if name == "." || is_dns_name(name) {
        return Ok(name.to_owned());
    }
    Err(value.invalid("is not a DNS name such as example.com"))
}

/// Parses a program and its arguments. A program with a slash is a path like any other, and one
/// without is looked for in `PATH`.
fn command(value: &Value) -> Result<Vec<Secret>> {
    let words = match &value.data {
        Data::List(words) => words,
        _ if value.text()?.is_empty() => return Ok(Vec::new()),
        _ if value.text()?.contains(char::is_whitespace) => {
            let cause =
                "runs with no shell, so write it as a list: [\"PROGRAM\", \"ARGUMENT\", ...]";
            return Err(value.error(cause));
        }
        _ => std::slice::from_ref(value),
    };
    let read = |(index, word): (usize, &Value)| match word.exact_text()? {
        text if text.contains('\0') => Err(word.error("cannot hold a zero byte")),
        "" if index == 0 => Err(word.error("names no program")),
        text if index == 0 && text.contains('/') => {
            Ok(Secret::new(&parse::path(word)?.to_string_lossy()))
        }
        _ => parse::secret(word),
    };
    words.iter().enumerate().map(read).collect()
}

/// A range of HTTP statuses that pass.
#[derive(Clone, Debug, Hash, PartialEq)]
pub struct Statuses(pub RangeInclusive<u16>);

impl Show for Statuses {
    fn show(&self) -> String {
        match (self.0.start(), self.0.end()) {
            (first, last) if first == last => first.to_string(),
            (first, last) => show::string(format_args!("{first}-{last}")),
        }
    }
}

fn statuses(value: &Value) -> Result<Vec<Statuses>> {
    let statuses = value.list(|item| {
        let text = item.text()?.to_ascii_lowercase();
        let (first, last) = text.split_once('-').unwrap_or((&text, &text));
        let code = |text: &str, digits| text.trim().replace("xx", digits).parse::<u16>();
        match (code(first, "00"), code(last, "99")) {
            (Ok(first @ 200..), Ok(last @ ..600)) if first <= last => Ok(Statuses(first..=last)),
            _ => Err(item.invalid("is not an HTTP status such as 200, \"200-299\" or \"2xx\"")),
        }
    })?;
    if statuses.is_empty() {
        return Err(value.error("is empty, so nothing would pass; name a status"));
    }
    Ok(statuses)
}

fn method(value: &Value) -> Result<String> {
    match token(value)? {
        word if word.bytes().all(|byte| byte.is_ascii_alphabetic()) => {
            Ok(word.to_ascii_uppercase())
        }
        _ => Err(value.invalid("is not an HTTP method such as GET")),
    }
}

fn path(value: &Value) -> Result<String> {
    match token(value)? {
        path if path.starts_with('/') || path == "*" => Ok(path),
        _ => Err(value.invalid("must start with /")),
    }
}

/// Parses text for an HTTP request line or header. Spaces and control characters are refused, since
/// they would break the request's syntax.
fn token(value: &Value) -> Result<String> {
    match value.text()? {
        text if (1..=4096).contains(&text.len()) && text.bytes().all(|b| b.is_ascii_graphic()) => {
            Ok(text.to_owned())
        }
        _ => Err(value.invalid("must be 1 to 4096 ASCII characters, without spaces")),
    }
}
