//! What this process asks of its host: addresses and descriptors.

use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;

use ipnet::IpNet;
use ringway_lb::Host;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The addresses on this host's interfaces at one moment.
pub struct LocalAddresses(Vec<IpAddr>);

impl LocalAddresses {
    pub fn now() -> Self {
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
        Self(interfaces.iter().map(if_addrs::Interface::ip).collect())
    }

    pub fn contains(&self, ip: IpAddr) -> bool {
        ip.is_loopback() || ip.is_unspecified() || self.0.contains(&ip)
    }

    pub fn within(&self, network: IpNet) -> impl Iterator<Item = IpAddr> {
        // A link-local address cannot be bound without its interface.
        let is_link_local =
            |ip: &IpAddr| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        self.0
            .iter()
            .copied()
            .filter(move |ip| network.contains(ip) && !is_link_local(ip))
    }
}

/// The bind addresses that can get traffic for a local `ip`, in the kernel's order of preference.
pub fn receivers(ip: IpAddr) -> [Host; 3] {
    [Host::Ip(ip), Host::Ip(wildcard_of(ip)), Host::Any]
}

/// `0.0.0.0` or `::`.
pub fn wildcard_of(ip: IpAddr) -> IpAddr {
    if ip.is_ipv4() {
        [0u8; 4].into()
    } else {
        [0u8; 16].into()
    }
}

/// A number that tells ours from the host's others.
pub fn network_namespace() -> Option<u64> {
    Some(std::fs::metadata("/proc/self/ns/net").ok()?.ino())
}

pub fn raise_descriptor_limit() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    // On failure the old limit stands, and is logged at start.
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    );
}

pub fn descriptor_limit() -> usize {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    limit.min(i32::MAX as u64) as usize
}
