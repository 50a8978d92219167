//! For `--direct-return`: a client, a balancer and a backend, each in a network namespace of its
//! own.
//!
//! ```text
//! client ── balancer ── backend
//!    └─────────────────────┘      replies take this link, unless the balancer must undo NAT
//! ```

use std::net::Ipv4Addr;

use anyhow::Result;

use crate::netns::Host;

/// The address that clients connect to.
pub(super) const VIP: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
pub(super) const BACKEND: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);

/// The three hosts. The kernel removes each once it is dropped and has no thread or process left.
pub(super) struct Network {
    pub(super) client: Host,
    pub(super) balancer: Host,
    pub(super) backend: Host,
}

impl Network {
    /// Builds the network. The calling thread cannot return to its former namespace afterwards.
    pub(super) fn new(replies_pass_balancer: bool) -> Result<Self> {
        let [client, balancer, backend] = [Host::new()?, Host::new()?, Host::new()?];
        let links = [
            (&client, &balancer),
            (&balancer, &backend),
            (&client, &backend),
        ];
        for (number, (near, far)) in (1..).zip(links) {
            near.link_to(far, number)?;
        }
        client.ip(&format!("route add {VIP} via 10.0.1.2"))?;
        let way_back = if replies_pass_balancer {
            "10.0.2.1"
        } else {
            "10.0.3.1"
        };
        backend.ip(&format!("route add default via {way_back}"))?;
        backend.ip(&format!("address add {VIP} dev lo"))?;
        balancer.set_ipv4("ip_forward", "1")?;
        Ok(Self {
            client,
            balancer,
            backend,
        })
    }
}
