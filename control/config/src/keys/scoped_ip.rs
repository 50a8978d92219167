//! IP addresses that may have a zone (RFC 4007), as in `fe80::1%eth0` or `fe80::1%2`.

use std::fmt;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::os::unix::net::UnixDatagram;
use std::str::FromStr;

use ringway_lb::Host;
use rustix::net::netdevice;
use serde::{Deserialize, Serialize};

use super::error::Result;
use super::value::Value;
use crate::text::{bare_ip, quote, without_brackets};

/// An IP address, with the index of its interface if it is link-local.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
#[serde(into = "String", try_from = "String")]
pub struct ScopedIp {
    ip: IpAddr,
    /// The interface's index, or 0 for no zone.
    scope_id: u32,
}

#[derive(Debug, thiserror::Error)]
pub enum ScopedIpError {
    #[error("is not an IP address")]
    NotAnAddress,
    #[error("has the zone {}, which is no interface here; `ip link` lists them", quote(.0))]
    NoInterface(String),
    #[error("has a zone that cannot be looked up: {0}")]
    Lookup(std::io::Error),
}

impl ScopedIp {
    /// Parses `text`, a part of `value`. Returns `None` if it is no address, and an error if its
    /// zone is wrong.
    pub fn read(text: &str, value: &Value) -> Result<Option<Self>> {
        match text.parse() {
            Ok(ip) => Ok(Some(ip)),
            Err(ScopedIpError::NotAnAddress) => Ok(None),
            Err(error) => Err(value.invalid(error)),
        }
    }

    pub fn ip(self) -> IpAddr {
        self.ip
    }

    pub fn has_zone(self) -> bool {
        self.scope_id != 0
    }

    /// Whether it is link-local and has no zone. The kernel neither binds nor connects to those.
    pub(crate) fn lacks_zone(self) -> bool {
        takes_zone(self.ip) && !self.has_zone()
    }

    pub fn is_unspecified(self) -> bool {
        self.ip.is_unspecified()
    }

    /// Formats the address as it is written before a port, with brackets round IPv6.
    pub(crate) fn bracketed(self) -> String {
        match self.ip {
            IpAddr::V4(_) => self.to_string(),
            IpAddr::V6(_) => format!("[{self}]"),
        }
    }

    pub fn with_port(self, port: u16) -> SocketAddr {
        match self.ip {
            IpAddr::V4(ip) => (ip, port).into(),
            IpAddr::V6(ip) => SocketAddrV6::new(ip, port, 0, self.scope_id).into(),
        }
    }

    /// Whether `address` has this IP address. Without a zone, it matches on every interface.
    pub fn matches(self, address: SocketAddr) -> bool {
        self == address.into() || !self.has_zone() && self.ip == address.ip()
    }

    /// Whether a socket bound to it can connect to `target`: the family and any zones must agree.
    pub(crate) fn can_reach(self, target: SocketAddr) -> bool {
        let target = Self::from(target);
        let zones_differ = self.has_zone() && target.has_zone() && self.scope_id != target.scope_id;
        self.ip.is_ipv4() == target.ip.is_ipv4() && !zones_differ
    }
}

/// Parses what [`bare_ip`] accepts, with an optional zone. As in the kernel, a zone has an effect
/// only on a link-local address.
impl FromStr for ScopedIp {
    type Err = ScopedIpError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let Some((ip, zone)) = split_zone(text) else {
            return bare_ip(text)
                .map(Self::from)
                .ok_or(ScopedIpError::NotAnAddress);
        };
        let scope_id = interface_index(zone)?;
        Ok(Self {
            ip,
            scope_id: if takes_zone(ip) { scope_id } else { 0 },
        })
    }
}

/// Shows the zone by its name, as `ip` and `ss` do, or by number if the interface is gone.
impl fmt::Display for ScopedIp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.has_zone() {
            return self.ip.fmt(f);
        }
        let name = UnixDatagram::unbound()
            .and_then(|socket| Ok(netdevice::index_to_name(socket, self.scope_id)?));
        let zone = name.unwrap_or_else(|_| self.scope_id.to_string());
        write!(f, "{}%{zone}", self.ip)
    }
}

impl From<IpAddr> for ScopedIp {
    fn from(ip: IpAddr) -> Self {
        Self { ip, scope_id: 0 }
    }
}

impl From<SocketAddr> for ScopedIp {
    fn from(address: SocketAddr) -> Self {
        let scope_id = match address {
            SocketAddr::V4(_) => 0,
            SocketAddr::V6(address) => address.scope_id(),
        };
        let ip = address.ip();
        Self { ip, scope_id }
    }
}

/// Gives the address port 0, for `bind`.
impl From<ScopedIp> for SocketAddr {
    fn from(scoped: ScopedIp) -> Self {
        scoped.with_port(0)
    }
}

impl From<ScopedIp> for Host {
    fn from(scoped: ScopedIp) -> Self {
        Self::new(scoped.ip, scoped.scope_id)
    }
}

impl From<ScopedIp> for String {
    fn from(scoped: ScopedIp) -> Self {
        scoped.to_string()
    }
}

impl TryFrom<String> for ScopedIp {
    type Error = ScopedIpError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

/// Splits an IPv6 address with a zone, in brackets or not. No interface has `:` or `/` in its name.
fn split_zone(text: &str) -> Option<(IpAddr, &str)> {
    let (ip, zone) = without_brackets(text).split_once('%')?;
    let ip = IpAddr::V6(ip.parse().ok()?).to_canonical();
    (!zone.contains([':', '/', ']'])).then_some((ip, zone))
}

fn takes_zone(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// Finds a zone's interface. A name is tried before a number, as in `getaddrinfo`.
fn interface_index(zone: &str) -> Result<u32, ScopedIpError> {
    let socket = UnixDatagram::unbound().map_err(ScopedIpError::Lookup)?;
    let by_number = || zone.parse().ok().filter(|&index| index != 0);
    let index = netdevice::name_to_index(socket, zone).ok();
    index
        .or_else(by_number)
        .ok_or_else(|| ScopedIpError::NoInterface(zone.to_owned()))
}
