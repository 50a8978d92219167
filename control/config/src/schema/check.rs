//! The keys of an active health check.

use std::fmt;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use ringway_lb::DatagramHeader;
use ringway_lb::proxy_header::Version;

use crate::certs::{Client, Loaded};
use crate::keys::parse::{self, Auto, keyword, keywords, number, or_auto, or_off};
use crate::keys::section::{keys, refuse_unknown};
use crate::keys::show::{self, Show};
use crate::keys::{Result, Section, Table, Value};

keys! {
    struct Check {
        /// What the probe speaks.
        kind: Kind = "tcp" => keyword,
        /// The port to probe, if not the backend's own.
        port: Auto<u16> = "auto" => or_auto(parse::port),
        /// The time from one probe to the next.
        interval: Duration = "2s" => parse::between(Duration::from_millis(10), Duration::MAX),
        /// The time for one whole probe.
        timeout: Duration = "1s" => parse::timeout,
        /// Passes in a row that bring a backend up.
        rise: u32 = "2" => number(1, 1000),
        /// Failures in a row that take it down.
        fall: u32 = "3" => number(1, 1000),
        /// The PROXY header that starts a probe.
        send_proxy: Auto<Option<Version>> = "auto" => or_auto(or_off(keyword)),
        /// The HTTP method.
        method: String = "GET" => method,
        /// The HTTP path and query.
        path: String = "/" => path,
        /// The `Host` header and the TLS server name.
        host: Auto<String> = "auto" => or_auto(token),
        /// The HTTP statuses that pass.
        status: Vec<Statuses> = "200-399" => statuses,
        /// Text that the HTTP body must contain.
        expect: String = "" => |value: &Value| value.exact_text().map(str::to_owned),
        /// Whether the backend's certificate is checked.
        verify: bool = "true" => parse::boolean,
        /// The certificates to trust, in place of the system's.
        ca: Option<PathBuf> = "none" => or_off(parse::path),
        /// A dialogue over TCP or UDP.
        steps: Vec<Step> = "" => |value: &Value| value.list(Step::parse),
    }
    derived {
        /// The TLS client configuration of an HTTPS probe. `None` if the system's CA certificates
        /// could not be loaded; the probe then needs the pool's `tls`.
        trust: Option<Loaded<Client>>,
        /// The header that the pool's traffic carries, for `send_proxy = "auto"`.
        traffic_header: Option<Version>,
        /// The port of the pool's listeners, if they all have the same one. It is probed on
        /// backends that have no port.
        traffic_port: Option<u16>,
    }
}

/// The protocol of a probe.
#[derive(Clone, Copy, Debug, Hash, PartialEq)]
pub enum Kind {
    Tcp,
    Http,
    Https,
    Udp,
}

keywords!(Kind { "tcp" => Kind::Tcp, "http" => Kind::Http, "https" => Kind::Https, "udp" => Kind::Udp });

impl Kind {
    /// Lists the keys that a check of this kind refuses.
    fn unused_keys(self) -> &'static [&'static str] {
        match self {
            Self::Tcp | Self::Udp => {
                &["method", "path", "host", "status", "expect", "verify", "ca"]
            }
            Self::Http => &["verify", "ca", "steps"],
            Self::Https => &["steps"],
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
        let mut check = Self::parse(table)?;
        let mut unused = check.kind.unused_keys().iter();
        if let Some(key) = unused.find(|key| table.has(key)) {
            let hint = match *key {
                "steps" => "use kind = \"tcp\" or \"udp\"",
                "verify" | "ca" => "use kind = \"https\"",
                "expect" => "use steps = [{ expect = ... }], or kind = \"http\"",
                _ => "use kind = \"http\" or \"https\"",
            };
            let cause = format!("has no meaning for kind = {}; {hint}", check.kind.show());
            return Err(table.error(key, cause));
        }
        if check.method == "HEAD" && !check.expect.is_empty() {
            return Err(table.error("expect", "cannot match, since HEAD gets no body; use GET"));
        }
        if check.kind == Kind::Udp && check.send_proxy.value() == Some(Some(Version::V1)) {
            return Err(table.error("send_proxy", "v1 cannot describe UDP; use \"v2\""));
        }
        if check.kind == Kind::Udp && check.steps.first().is_some_and(|step| step.send.is_empty()) {
            return Err(table.error("steps", "over UDP the first step needs `send`"));
        }
        if check.kind == Kind::Https {
            let client = Client::load(check.verify, check.ca.as_deref(), None);
            // A failure to load the system's CAs is ignored here, since the probe may use the CAs
            // of the pool's `tls` instead.
            if check.has_own_trust() || client.is_ok() {
                check.trust = Some(client.map_err(|error| table.error(error.key, error.cause))?);
            }
        }
        Ok(check)
    }

    /// Records the PROXY header that the pool's traffic carries in the probe's protocol.
    pub(crate) fn set_traffic_header(&mut self, tcp: Option<Version>, udp: Option<DatagramHeader>) {
        self.traffic_header = match self.kind {
            Kind::Udp => udp.map(|_| Version::V2),
            _ => tcp,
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
            shown.path = format!("{path}?(hidden)");
        }
        shown.show_inline(self.kind.unused_keys())
    }
}

/// One step of a probe's dialogue: it sends some bytes, then waits for others. Either may be empty.
#[derive(Clone, Hash, PartialEq)]
pub struct Step {
    pub send: Vec<u8>,
    pub expect: Vec<u8>,
    /// The bits of `expect` that must match. A `?` in `expect_hex` clears four.
    mask: Vec<u8>,
}

impl Step {
    fn parse(value: &Value) -> Result<Self> {
        const KEYS: [&str; 4] = ["send", "expect", "send_hex", "expect_hex"];
        let table = value.table()?;
        refuse_unknown(table, &KEYS)?;
        let (send, send_mask) = payload(table, "send")?;
        if !is_exact(&send_mask) {
            return Err(table.error("send_hex", "cannot hold a `?`; write the digit to send"));
        }
        let (expect, mask) = payload(table, "expect")?;
        if send.is_empty() && expect.is_empty() {
            return Err(value.error("a step needs `send`, `expect` or both"));
        }
        Ok(Self { send, expect, mask })
    }

    /// Returns the offset just past the first match of `expect` in `reply`.
    pub fn end_of_match(&self, reply: &[u8]) -> Option<usize> {
        let len = self.expect.len();
        let start = if is_exact(&self.mask) {
            memchr::memmem::find(reply, &self.expect)
        } else {
            reply.windows(len).position(|window| {
                let bits = window
                    .iter()
                    .zip(&self.mask)
                    .map(|(byte, mask)| byte & mask);
                bits.eq(self.expect.iter().copied())
            })
        };
        start.map(|start| start + len)
    }
}

fn is_exact(mask: &[u8]) -> bool {
    mask.iter().all(|&bits| bits == 0xff)
}

// A step may hold a password, so neither form of printing shows what is in it.
impl fmt::Debug for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Step(hidden)")
    }
}

impl Show for Step {
    fn show(&self) -> String {
        show::string("(hidden)")
    }
}

/// Returns the bytes under `key` or its hexadecimal form, and the mask of the bits that are given.
fn payload(step: &Table, key: &str) -> Result<(Vec<u8>, Vec<u8>)> {
    const MAX_KIB: usize = 16;
    /// The limit for a pattern with `?` wildcards, since the search time grows with its length.
    const MAX_PATTERN_BYTES: usize = 64;
    let hex_key = format!("{key}_hex");
    let (bytes, mask) = match (step.get(key), step.get(&hex_key)) {
        (None, None) => Default::default(),
        (Some(text), None) => {
            let text = text.exact_text().map_err(|error| error.within(key))?;
            (text.into(), vec![0xff; text.len()])
        }
        (None, Some(hex)) => from_hex(hex.text().map_err(|error| error.within(&hex_key))?)
            .ok_or_else(|| step.error(&hex_key, "must be pairs of hexadecimal digits"))?,
        (Some(_), Some(_)) => {
            return Err(step.error(&hex_key, format!("cannot stand beside `{key}`")));
        }
    };
    if bytes.len() > MAX_KIB << 10 {
        return Err(step.error(key, format!("is over the limit of {MAX_KIB} KiB")));
    }
    if bytes.len() > MAX_PATTERN_BYTES && !is_exact(&mask) {
        let cause = format!("is over the limit of {MAX_PATTERN_BYTES} bytes for a text with `?`");
        return Err(step.error(&hex_key, cause));
    }
    Ok((bytes, mask))
}

/// Decodes hexadecimal digits and `?` wildcards into the bytes and their mask.
fn from_hex(text: &str) -> Option<(Vec<u8>, Vec<u8>)> {
    let digits: String = text.split_whitespace().collect();
    let decode = |digits: &str| hex::decode(digits.replace('?', "0")).ok();
    let mask = digits.replace(|c| c != '?', "f");
    decode(&digits).zip(decode(&mask))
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
