//! Where a log goes.

use std::fmt;
use std::path::PathBuf;

use crate::keys::parse::{self, OFF};
use crate::keys::{Result, Value};
use crate::text::{split_port, suggest, without_brackets};

const SYSLOG_PORT: u16 = 514;
/// The facilities that a program may log to, with their numbers in RFC 5424.
const FACILITIES: [(&str, u8); 13] = [
    ("user", 1),
    ("mail", 2),
    DAEMON,
    ("auth", 4),
    ("authpriv", 10),
    ("local0", 16),
    ("local1", 17),
    ("local2", 18),
    ("local3", 19),
    ("local4", 20),
    ("local5", 21),
    ("local6", 22),
    ("local7", 23),
];
const DAEMON: (&str, u8) = ("daemon", 3);

#[derive(Clone, Debug, PartialEq)]
pub enum LogDestination {
    Stdout,
    Stderr,
    File(PathBuf),
    Syslog(Syslog),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Syslog {
    pub server: SyslogServer,
    /// The facility's name and number.
    pub facility: (&'static str, u8),
}

#[derive(Clone, Debug, PartialEq)]
pub enum SyslogServer {
    /// The path of a Unix datagram socket.
    Local(PathBuf),
    /// A name or an IP address, and a UDP port.
    Remote(String, u16),
}

impl LogDestination {
    pub(super) fn of_access_log(value: &Value) -> Result<Self> {
        if value.is(&["true", "on", "yes", "stderr"]) {
            let forms = "stdout, a path, syslog:///dev/log or syslog://HOST:PORT";
            return Err(value.invalid(format_args!("is no destination; write {forms}")));
        }
        Self::read(value)
    }

    pub(super) fn of_process_log(value: &Value) -> Result<Self> {
        if value.is(&["true", "on", "yes"]) || value.is(OFF) {
            let forms = "stderr, stdout, a path, syslog:///dev/log or syslog://HOST:PORT";
            return Err(value.invalid(format_args!("is no destination; write {forms}")));
        }
        Self::read(value)
    }

    fn read(value: &Value) -> Result<Self> {
        match value.text()?.split_once("://") {
            _ if value.is(&["stdout", "-"]) => Ok(Self::Stdout),
            _ if value.is(&["stderr"]) => Ok(Self::Stderr),
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("syslog") => {
                let syslog = Syslog::parse(rest);
                syslog.map(Self::Syslog).map_err(|it| value.invalid(it))
            }
            _ => parse::path(value).map(Self::File),
        }
    }
}

impl Syslog {
    /// Parses what follows `syslog://`. An error says what is wrong with it.
    fn parse(text: &str) -> Result<Self, String> {
        const MAX_PATH_BYTES: usize = 107;
        let (place, query) = text.split_once('?').unwrap_or((text, "facility=daemon"));
        let query = query.to_ascii_lowercase();
        let name = query.strip_prefix("facility=");
        let name = name.ok_or("has an unknown option; the only one is ?facility=NAME")?;
        let Some(&facility) = FACILITIES.iter().find(|(known, _)| *known == name) else {
            let hint = suggest(name, FACILITIES.map(|(known, _)| known));
            return Err(format!("has an unknown facility; {hint}"));
        };
        if place.starts_with('/') {
            if place.len() > MAX_PATH_BYTES || place.contains('\0') {
                return Err(format!("is no socket path of up to {MAX_PATH_BYTES} bytes"));
            }
            let server = SyslogServer::Local(place.into());
            return Ok(Self { server, facility });
        }
        let (host, port) = split_port(place.strip_suffix('/').unwrap_or(place));
        let host = without_brackets(host);
        let is_host = |byte: u8| byte.is_ascii_alphanumeric() || b".-_:%".contains(&byte);
        match port.map_or(Some(SYSLOG_PORT), parse::port_number) {
            Some(port @ 1..) if !host.is_empty() && host.bytes().all(is_host) => Ok(Self {
                server: SyslogServer::Remote(host.to_owned(), port),
                facility,
            }),
            _ => {
                Err("is neither syslog:///PATH, with three slashes, nor syslog://HOST:PORT".into())
            }
        }
    }
}

impl fmt::Display for LogDestination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stdout => f.write_str("stdout"),
            Self::Stderr => f.write_str("stderr"),
            Self::File(path) => write!(f, "{}", path.display()),
            Self::Syslog(syslog) => write!(f, "{syslog}"),
        }
    }
}

impl fmt::Display for Syslog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.server {
            SyslogServer::Local(path) => write!(f, "syslog://{}", path.display())?,
            SyslogServer::Remote(ip, port) if ip.contains(':') => {
                write!(f, "syslog://[{ip}]:{port}")?
            }
            SyslogServer::Remote(host, port) => write!(f, "syslog://{host}:{port}")?,
        }
        match self.facility {
            DAEMON => Ok(()),
            (name, _) => write!(f, "?facility={name}"),
        }
    }
}
