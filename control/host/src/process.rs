//! What this process needs to know of its host: local addresses, its network namespace, and its
//! descriptor limit.

use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;

use ipnet::IpNet;
use ringway_lb::Host;
use rustix::process::{Resource, getrlimit, setrlimit};

use crate::IpVersion;

/// The addresses on this host's interfaces at one moment.
pub struct LocalAddresses(Vec<IpAddr>);

impl LocalAddresses {
    pub fn now() -> Self {
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
        Self(interfaces.iter().map(if_addrs::Interface::ip).collect())
    }

    /// Whether a packet for `ip` stays on this host.
    pub fn contains(&self, ip: IpAddr) -> bool {
        ip.is_loopback() || ip.is_unspecified() || self.0.contains(&ip)
    }

    /// Returns the addresses in `network` that can be bound.
    pub fn within(&self, network: IpNet) -> impl Iterator<Item = IpAddr> {
        // A link-local address cannot be bound without its interface.
        let is_link_local =
            |ip: &IpAddr| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        let all = self.0.iter().copied();
        all.filter(move |ip| network.contains(ip) && !is_link_local(ip))
    }
}

/// The bind addresses that can get traffic for a local `ip`, in the kernel's order of preference.
pub fn receivers(ip: IpAddr) -> [Host; 3] {
    [Host::Ip(ip), Host::Ip(wildcard_of(ip)), Host::Any]
}

/// Returns `0.0.0.0` or `::`, in the family of `ip`.
pub fn wildcard_of(ip: IpAddr) -> IpAddr {
    IpVersion::of(ip).everything().addr()
}

/// Returns the inode of our network namespace, which identifies it on this host.
pub fn network_namespace() -> Option<u64> {
    Some(std::fs::metadata("/proc/self/ns/net").ok()?.ino())
}

/// Raises the soft `RLIMIT_NOFILE` to the hard limit.
pub fn raise_descriptor_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    // On failure the old limit stands, and is logged at start.
    let _ = setrlimit(Resource::Nofile, limit);
}

pub fn descriptor_limit() -> usize {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    limit.min(i32::MAX as u64) as usize
}
