//! Addresses as they are written on the command line.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;

/// `[tcp://|udp://]HOST:PORT[-PORT]`. An empty host is every address of both families.
#[derive(Clone, Debug)]
pub(crate) struct Endpoint {
    pub(crate) protocol: Option<Protocol>,
    pub(crate) host: String,
    pub(crate) addresses: Vec<SocketAddr>,
    pub(crate) text: String,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Protocol {
    Tcp,
    Udp,
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (protocol, rest) = match text.split_once("://") {
            None => (None, text),
            Some(("tcp", rest)) => (Some(Protocol::Tcp), rest),
            Some(("udp", rest)) => (Some(Protocol::Udp), rest),
            Some((other, _)) => return Err(format!("{other}:// is neither tcp:// nor udp://")),
        };
        let (host, ports) = rest.rsplit_once(':').ok_or("expected HOST:PORT")?;
        let (first, last) = ports.split_once('-').unwrap_or((ports, ports));
        let ports = match (first.parse::<u16>(), last.parse::<u16>()) {
            (Ok(first), Ok(last)) if first <= last => first..=last,
            _ => return Err(format!("`{ports}` is neither a port nor FIRST-LAST")),
        };
        let address = resolve(host)?;
        let with_port = |port| {
            let mut address = address;
            address.set_port(port);
            address
        };
        Ok(Self {
            protocol,
            host: host.into(),
            addresses: ports.map(with_port).collect(),
            text: text.into(),
        })
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
        })
    }
}

/// Resolves a host, preferring IPv4 so that `localhost` finds a server on 127.0.0.1.
fn resolve(host: &str) -> Result<SocketAddr, String> {
    if host.is_empty() {
        return Ok((Ipv6Addr::UNSPECIFIED, 0).into());
    }
    format!("{host}:0")
        .to_socket_addrs()
        .map_err(|error| format!("cannot resolve {host}: {error}"))?
        .min_by_key(SocketAddr::is_ipv6)
        .ok_or_else(|| format!("{host} has no address"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_and_schemes_are_read() {
        let endpoint: Endpoint = "udp://[::1]:10-12".parse().unwrap();
        assert_eq!(endpoint.protocol, Some(Protocol::Udp));
        assert_eq!(endpoint.addresses.len(), 3);
        assert_eq!(endpoint.addresses[2].to_string(), "[::1]:12");
        for bad in ["127.0.0.1", "http://127.0.0.1:1", ":9-8", ":65536"] {
            assert!(bad.parse::<Endpoint>().is_err(), "{bad}");
        }
    }
}
