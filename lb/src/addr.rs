//! Protocols, and the addresses that listeners bind.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct ListenAddress {
    pub protocol: Protocol,
    pub host: Host,
    pub port: u16,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    Tcp,
    Udp,
}

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum Host {
    /// Every address of both families, or of IPv4 on a host without IPv6.
    Any,
    /// One address, which need not be on this host yet. `0.0.0.0` and `::` each cover one family.
    Ip(IpAddr),
    /// A link-local address, and the index of its interface.
    Scoped(Ipv6Addr, u32),
}

impl ListenAddress {
    /// Whether every client of `other` would reach this address too.
    pub fn covers(self, other: Self) -> bool {
        self.host.covers(other.host) && self.protocol == other.protocol && self.port == other.port
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.covers(other) || other.covers(self)
    }

    /// Returns the socket address to bind. Its IP is unspecified for a wildcard host.
    pub fn local(self) -> SocketAddr {
        match self.host {
            Host::Any => (Ipv6Addr::UNSPECIFIED, self.port).into(),
            Host::Ip(ip) => (ip, self.port).into(),
            Host::Scoped(ip, scope_id) => SocketAddrV6::new(ip, self.port, 0, scope_id).into(),
        }
    }
}

impl Host {
    /// Returns the IP address, or `None` for [`Host::Any`].
    pub fn ip(self) -> Option<IpAddr> {
        match self {
            Self::Any => None,
            Self::Ip(ip) => Some(ip),
            Self::Scoped(ip, _) => Some(ip.into()),
        }
    }

    /// The interface of a link-local address, or 0.
    pub fn scope_id(self) -> u32 {
        match self {
            Self::Scoped(_, scope_id) => scope_id,
            Self::Any | Self::Ip(_) => 0,
        }
    }

    /// Makes a host for one address. `scope_id` counts only if the address is link-local.
    pub fn new(ip: IpAddr, scope_id: u32) -> Self {
        match ip {
            IpAddr::V6(ip) if scope_id != 0 && ip.is_unicast_link_local() => {
                Self::Scoped(ip, scope_id)
            }
            _ => Self::Ip(ip),
        }
    }

    /// Whether every client of `other` would reach this host too.
    pub fn covers(self, other: Self) -> bool {
        match (self.ip(), other.ip()) {
            (None, _) => true,
            (Some(ours), Some(theirs)) if ours.is_unspecified() => {
                ours.is_ipv4() == theirs.is_ipv4()
            }
            _ => self == other,
        }
    }

    /// Returns the local address that `peer` sent to. A wildcard UDP socket reports `local` without
    /// a scope id, so the scope id of a link-local peer is used instead.
    pub fn reached(local: SocketAddr, peer: SocketAddr) -> Self {
        match scope_id(local) {
            0 => Self::new(local.ip(), scope_id(peer)),
            own => Self::new(local.ip(), own),
        }
    }
}

impl fmt::Display for ListenAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host {
            Host::Any => write!(f, "{}://:{}", self.protocol, self.port),
            Host::Ip(_) | Host::Scoped(..) => write!(f, "{}://{}", self.protocol, self.local()),
        }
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

/// Turns an IPv4-mapped address into the IPv4 address that it stands for.
pub(crate) fn canonical(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        ip @ IpAddr::V4(_) => (ip, address.port()).into(),
        IpAddr::V6(_) => address,
    }
}

/// The interface of a link-local address, or 0.
pub(crate) fn scope_id(address: SocketAddr) -> u32 {
    match address {
        SocketAddr::V4(_) => 0,
        SocketAddr::V6(address) => address.scope_id(),
    }
}
