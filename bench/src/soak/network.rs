//! The hosts that `transparent`, direct return and offload need, each a network namespace.
//!
//! ```text
//! client ── balancer ── backend 0 to 3
//!    └─────────────────────┘      only replies from the service address take these links
//! ```
//!
//! The traffic of the other modes stays on the balancer's loopback.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};

use anyhow::Result;

use super::addresses::Addresses;
use crate::netns::Host;

pub(super) const CLIENT: Ipv4Addr = Ipv4Addr::new(10, 0, 1, 1);
pub(super) const TRANSPARENT: SocketAddr = SocketAddr::V4(SocketAddrV4::new(BALANCER, PORT));
pub(super) const OFFLOAD: SocketAddr = SocketAddr::V4(SocketAddrV4::new(BALANCER, PORT + 1));
/// The direct-return address, which every backend holds.
pub(super) const VIP: SocketAddr =
    SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, 1), PORT));
pub(super) const PORT: u16 = 17_920;

const BALANCER: Ipv4Addr = Ipv4Addr::new(10, 0, 1, 2);
/// The numbers of the first backend's links: to the balancer, and to the client.
const FIRST_BACKEND_LINK: usize = 10;
const FIRST_RETURN_LINK: usize = 20;

pub(super) struct Network {
    pub(super) client: Host,
    pub(super) balancer: Host,
    pub(super) backends: Vec<Host>,
}

impl Network {
    /// Builds the network, and leaves the calling thread on the balancer.
    pub(super) fn new() -> Result<Self> {
        let (client, balancer) = (Host::new()?, Host::new()?);
        let vip = VIP.ip();
        client.link_to(&balancer, 1)?;
        client.ip(&format!("route add {vip} via {BALANCER}"))?;
        let mut backends = Vec::new();
        for index in 0..Addresses::BACKENDS {
            let backend = Host::new()?;
            let link = FIRST_BACKEND_LINK + index;
            let return_link = FIRST_RETURN_LINK + index;
            balancer.link_to(&backend, link)?;
            client.link_to(&backend, return_link)?;
            backend.set_ipv4("conf/all/arp_ignore", "1")?;
            backend.set_ipv4("conf/all/arp_announce", "2")?;
            backend.ip(&format!("address add {vip} dev lo"))?;
            backend.ip(&format!("route add default via 10.0.{link}.1"))?;
            backend.ip(&format!(
                "route add default via 10.0.{return_link}.1 table 100"
            ))?;
            backend.ip(&format!("rule add from {vip} lookup 100"))?;
            backends.push(backend);
        }
        balancer.set_ipv4("ip_forward", "1")?;
        Ok(Self {
            client,
            balancer,
            backends,
        })
    }
}

/// A backend's own address, on its link to the balancer.
pub(super) fn backend(index: usize) -> SocketAddr {
    ([10, 0, (FIRST_BACKEND_LINK + index) as u8, 2], PORT).into()
}

/// The address of the same backend's server for offload.
pub(super) fn offload_backend(index: usize) -> SocketAddr {
    (backend(index).ip(), OFFLOAD.port()).into()
}
