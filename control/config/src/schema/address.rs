//! Addresses as operators write them: where to listen, and where to connect.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;

use ringway_lb::{Host, ListenAddress, Protocol};

use crate::keys::parse::{Keyword, keywords, port_number};
use crate::keys::show::{show_as, string};
use crate::keys::{Result, ScopedIp, Value};
use crate::text::{quote, split_port, suggest};

keywords!(Protocol { "tcp" => Protocol::Tcp, "udp" => Protocol::Udp });
show_as!(string: Listen, Target);

/// An address to listen on, such as `tcp://:80` or `udp://[::1]:5000-5100`.
#[derive(Clone, Debug, PartialEq)]
pub struct Listen {
    pub protocol: Protocol,
    pub host: Host,
    pub ports: RangeInclusive<u16>,
}

impl Listen {
    pub fn parse(value: &Value) -> Result<Self> {
        let text = value.text()?;
        if let Some(hint) = other_spelling(text) {
            return Err(value.invalid(format_args!("is another program's form; write {hint}")));
        }
        let (scheme, rest) = text.split_once("://").unwrap_or(("tcp", text));
        let Some(protocol) = Protocol::from_word(scheme) else {
            let hint = suggest(scheme, ["tcp", "udp"]);
            return Err(value.invalid(format_args!("has an unknown protocol; {hint}")));
        };
        let (host, Some(ports)) = split_port(rest) else {
            return Err(value.invalid(missing_port(text, rest)));
        };
        let host = match host {
            "" | "*" => Host::Any,
            _ if host.eq_ignore_ascii_case("localhost") => {
                let port = port(value, ports).unwrap_or(80);
                let hint = format!("write 127.0.0.1:{port}, [::1]:{port} or both");
                return Err(value.invalid(format_args!("needs an IP address; {hint}")));
            }
            _ => Host::from(ScopedIp::read(host, value)?.ok_or_else(|| {
                value.invalid("needs an IP address before the port, or nothing for every address")
            })?),
        };
        let (first, last) = ports.split_once('-').unwrap_or((ports, ports));
        let ports = port(value, first)?..=port(value, last)?;
        if ports.is_empty() {
            return Err(value.invalid("has its range backwards; put the lower port first"));
        }
        Ok(Self {
            protocol,
            host,
            ports,
        })
    }

    /// Whether the host is a specific unicast address that other hosts can route to.
    pub(crate) fn is_routable(&self) -> bool {
        let is_special = |ip: IpAddr| ip.is_unspecified() || ip.is_loopback() || ip.is_multicast();
        matches!(self.host, Host::Ip(ip) if !is_special(ip))
    }

    pub fn addresses(&self) -> impl Iterator<Item = ListenAddress> {
        self.ports.clone().map(|port| ListenAddress {
            protocol: self.protocol,
            host: self.host,
            port,
        })
    }
}

impl fmt::Display for Listen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://", self.protocol.word())?;
        if let Some(first) = self.addresses().next().filter(|_| self.host != Host::Any) {
            f.write_str(&ScopedIp::from(first.local()).bracketed())?;
        }
        match (self.ports.start(), self.ports.end()) {
            (first, last) if first == last => write!(f, ":{first}"),
            (first, last) => write!(f, ":{first}-{last}"),
        }
    }
}

/// A backend's address. If it has no port, the port that the client connected to is used.
#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    /// An IP address, with port 0 if none was written.
    Ip(SocketAddr),
    Name(String, Option<u16>),
    Srv(String),
    Unix(Arc<Path>),
}

impl Target {
    pub fn parse(value: &Value) -> Result<Self> {
        let text = value.text()?;
        if let Some((scheme, path)) = text.split_at_checked("unix:".len())
            && scheme.eq_ignore_ascii_case("unix:")
            && port_number(path).is_none()
        {
            return socket_path(value, path).map(Self::Unix);
        }
        if let Some(path) = text
            .strip_prefix("unix@")
            .or(text.starts_with('/').then_some(text))
        {
            let hint = quote(&format!("unix:{path}"));
            return Err(value.invalid(format_args!("is HAProxy's form; write {hint}")));
        }
        // This error does not quote the text, since errors are logged and shown on the status page.
        if text.contains('@') {
            return Err(value.error("an address takes no user or password; write HOST:PORT"));
        }
        match text.split_once("://") {
            Some((scheme, name)) if scheme.eq_ignore_ascii_case("srv") => {
                let problem = "is not an SRV name such as srv://_db._tcp.example.com";
                return dns_name(name)
                    .map(Self::Srv)
                    .ok_or_else(|| value.invalid(problem));
            }
            Some((_, rest)) => {
                let hint = format!(
                    "takes its protocol from the listener; write {}",
                    quote(rest.split('/').next().unwrap_or(rest))
                );
                return Err(value.invalid(hint));
            }
            None => {}
        }
        let (host, port_text) = split_port(text);
        let port = port_text.map(|text| port(value, text)).transpose()?;
        match (ScopedIp::read(host, value)?, dns_name(host)) {
            (Some(ip), _) if ip.is_unspecified() => {
                Err(value.invalid("is a wildcard; name one host, such as 127.0.0.1"))
            }
            (Some(ip), _) => Ok(Self::Ip(ip.with_port(port.unwrap_or(0)))),
            (None, Some(name)) => Ok(Self::Name(name, port)),
            (None, None) => Err(value.invalid(match text.rsplit_once(':') {
                Some((host, port))
                    if host.parse::<ScopedIp>().is_ok() && port_number(port).is_some() =>
                {
                    format!("needs brackets round its IPv6 address; write [{host}]:{port}")
                }
                _ => "is not an address such as 10.0.0.1:80, [fd00::1]:80 or db.internal:5432"
                    .to_owned(),
            })),
        }
    }

    /// Returns the address, or `None` for a DNS name or a Unix socket. Port 0 stands for the port
    /// that the client used.
    pub fn socket_address(&self) -> Option<SocketAddr> {
        match *self {
            Self::Ip(address) => Some(address),
            Self::Name(..) | Self::Srv(_) | Self::Unix(_) => None,
        }
    }

    /// Returns the address by which the data plane knows the backend, or `None` for a DNS name.
    pub fn fixed_address(&self) -> Option<SocketAddr> {
        let of_path = |path: &Arc<Path>| ringway_lb::Backend::address_of(path);
        self.socket_address().or(self.socket_path().map(of_path))
    }

    pub fn socket_path(&self) -> Option<&Arc<Path>> {
        match self {
            Self::Unix(path) => Some(path),
            Self::Ip(_) | Self::Name(..) | Self::Srv(_) => None,
        }
    }

    /// Returns the port, if one was written.
    pub fn port(&self) -> Option<u16> {
        match *self {
            Self::Ip(address) => Some(address.port()).filter(|&port| port != 0),
            Self::Name(_, port) => port,
            Self::Srv(_) | Self::Unix(_) => None,
        }
    }

    pub fn has_zone(&self) -> bool {
        matches!(*self, Self::Ip(address) if ScopedIp::from(address).has_zone())
    }

    pub(crate) fn lacks_port(&self) -> bool {
        self.port().is_none() && !matches!(self, Self::Srv(_) | Self::Unix(_))
    }
}

/// Port 0 stands for the one that the client used.
impl From<SocketAddr> for Target {
    fn from(address: SocketAddr) -> Self {
        Self::Ip(address)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(address) => match (ScopedIp::from(*address), address.port()) {
                (ip, 0) => write!(f, "{ip}"),
                (ip, port) => write!(f, "{}:{port}", ip.bracketed()),
            },
            Self::Name(name, None) => write!(f, "{name}"),
            Self::Name(name, Some(port)) => write!(f, "{name}:{port}"),
            Self::Srv(name) => write!(f, "srv://{name}"),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

/// Whether an operator's `selector` matches this backend's label, its address, or the DNS name that
/// resolved to it. The selector may omit the port.
pub fn matches_selector(label: &str, address: SocketAddr, selector: &str) -> bool {
    // The label of a Unix socket has slashes too.
    let parts = label
        .rsplit_once('/')
        .filter(|_| !label.starts_with("unix:/"));
    let found_by = parts.map(|(entry, _)| entry);
    let is_its_address = || {
        let (host, port) = split_port(selector);
        port.is_none_or(|port| port_number(port) == Some(address.port()))
            && host.parse().is_ok_and(|ip: ScopedIp| ip.matches(address))
    };
    label == selector
        || is_its_address()
        || found_by.is_some_and(|entry| entry == selector || split_port(entry).0 == selector)
}

/// Translates Docker's `:53/udp`, nginx's `53 udp` and HAProxy's `udp@:53` into our form.
fn other_spelling(text: &str) -> Option<String> {
    let (protocol, address) = match text.split_once('@') {
        Some(parts) => parts,
        None => text
            .rsplit_once(['/', ' '])
            .map(|(address, protocol)| (protocol, address))?,
    };
    let protocol = match protocol.to_ascii_lowercase().trim_end_matches(['4', '6']) {
        "tcp" | "ipv" => Protocol::Tcp,
        "udp" => Protocol::Udp,
        _ => return None,
    };
    let colon = if address.contains(':') { "" } else { ":" };
    Some(quote(&format!("{protocol}://{colon}{}", address.trim())))
}

/// Returns advice on how to correct `text`, whose `address` has a missing or ambiguous port.
fn missing_port(text: &str, address: &str) -> String {
    let scheme = text.strip_suffix(address).unwrap_or_default();
    let is_ports = |ports: &str| ports.split('-').all(|port| port_number(port).is_some());
    match address.rsplit_once(':') {
        None if is_ports(address) => {
            format!("needs a colon before the port; write {scheme}:{address} for every address")
        }
        Some(("::", ports)) if is_ports(ports) => format!(
            "is how HAProxy and netstat write the IPv6 wildcard; write {scheme}:{ports} for both \
             families, or with brackets {scheme}[::]:{ports} for IPv6 alone"
        ),
        Some((host, ports)) if is_ports(ports) && host.parse::<ScopedIp>().is_ok() => {
            format!("needs brackets round its IPv6 address; write {scheme}[{host}]:{ports}")
        }
        _ => "needs a port after a colon, and brackets round IPv6, as in :80 or udp://[::1]:53"
            .to_owned(),
    }
}

fn port(value: &Value, text: &str) -> Result<u16> {
    let port = port_number(text.trim()).filter(|&port| port != 0);
    port.ok_or_else(|| value.invalid("needs a port from 1 to 65535"))
}

fn socket_path(value: &Value, path: &str) -> Result<Arc<Path>> {
    const MAX_BYTES: usize = 107;
    // `unix:///run/a.sock` is a common spelling too.
    let path = path.strip_prefix("//").unwrap_or(path);
    if !path.starts_with('/') || path.contains('\0') {
        return Err(value.invalid("needs an absolute path, as in unix:/run/db.sock"));
    }
    if path.len() > MAX_BYTES {
        let cause = format!("has a socket path of over {MAX_BYTES} bytes; shorten it");
        return Err(value.invalid(cause));
    }
    Ok(Path::new(path).into())
}

/// Whether `text` has the syntax of a DNS name. It may end with a dot.
pub(super) fn is_dns_name(text: &str) -> bool {
    let name = text.strip_suffix('.').unwrap_or(text);
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && !label.starts_with('-')
            && label
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    name.len() <= 253 && name.split('.').all(is_label)
}

fn dns_name(text: &str) -> Option<String> {
    let name = text.strip_suffix('.').unwrap_or(text);
    // A name that ends in a number is a mistyped IPv4 address.
    let ends_in_number = name
        .rsplit('.')
        .next()?
        .bytes()
        .all(|byte| byte.is_ascii_digit());
    (is_dns_name(text) && !ends_in_number).then(|| text.to_ascii_lowercase())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::keys::Origin;

    fn value(text: &str) -> Value {
        Value::new(text, Origin::Default)
    }

    #[test]
    fn listen_addresses() {
        for (text, shown) in [
            (":80", "tcp://:80"),
            (" UDP://[::1]:53 ", "udp://[::1]:53"),
            ("[FE80::1%1]:80", "tcp://[fe80::1%lo]:80"),
            ("[::1%lo]:80", "tcp://[::1]:80"),
            ("udp://*:100-200", "udp://:100-200"),
            ("tcp://[::ffff:10.0.0.1]:80", "tcp://10.0.0.1:80"),
        ] {
            assert_eq!(Listen::parse(&value(text)).unwrap().to_string(), shown);
        }
        for text in [
            "80",
            ":0",
            ":65536",
            ":+80",
            ":9-8",
            "::1:80",
            "sctp://:80",
            "host:80",
            "",
        ] {
            assert!(Listen::parse(&value(text)).is_err(), "{text}");
        }
    }

    #[test]
    fn targets() {
        for (text, shown) in [
            ("10.0.0.1", "10.0.0.1"),
            ("[fd00::1]", "fd00::1"),
            ("fe80::1%lo", "fe80::1%lo"),
            ("[fe80::1%4000000]:80", "[fe80::1%4000000]:80"),
            ("[fd00::1]:80", "[fd00::1]:80"),
            ("DB.Internal.:5432", "db.internal.:5432"),
            ("SRV://_a._tcp.b", "srv://_a._tcp.b"),
            ("unix:///run/a@b.sock", "unix:/run/a@b.sock"),
            ("unix:80", "unix:80"),
        ] {
            assert_eq!(Target::parse(&value(text)).unwrap().to_string(), shown);
        }
        for text in [
            ":80",
            "10.0.0.256:80",
            "0.0.0.0:80",
            "a b:80",
            "tcp://a:80",
            "srv://a:1",
            "unix:a.sock",
            "/run/a.sock",
            "80",
        ] {
            assert!(Target::parse(&value(text)).is_err(), "{text}");
        }
    }
}
