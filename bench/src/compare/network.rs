//! A client, a balancer and a backend, each in a network namespace of its own. The links are veth
//! pairs with an MTU of 1500.
//!
//! ```text
//! client ── balancer ── backend
//!    └─────────────────────┘      only for direct return: replies take this link
//! ```

use std::net::Ipv4Addr;

use anyhow::Result;

use crate::netns::Host;

/// The address that clients of a packet forwarder connect to.
pub(super) const VIP: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
/// The balancer's address on the client's link.
pub(super) const BALANCER: Ipv4Addr = Ipv4Addr::new(10, 0, 1, 2);
pub(super) const BACKEND: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);

/// The three hosts. The kernel removes each once it is dropped and has no thread or process left.
pub(super) struct Network {
    pub(super) client: Host,
    pub(super) balancer: Host,
    pub(super) backend: Host,
}

impl Network {
    /// Builds the network for a proxy. Each host receives on its own cores, as if it were a machine:
    /// veth alone would run the receiver's network stack on the sender's core.
    pub(super) fn steered(proxy_cpu: usize, generator_cpus: &[usize]) -> Result<Self> {
        let network = Self::new()?;
        network.client.steer(1, generator_cpus)?;
        network.balancer.steer(1, &[proxy_cpu])?;
        network.balancer.steer(2, &[proxy_cpu])?;
        network.backend.steer(2, generator_cpus)?;
        Ok(network)
    }

    /// Makes the hosts. The calling thread cannot return to its former namespace afterwards.
    fn new() -> Result<Self> {
        let [client, balancer, backend] = [Host::new()?, Host::new()?, Host::new()?];
        client.link_to(&balancer, 1)?;
        balancer.link_to(&backend, 2)?;
        Ok(Self {
            client,
            balancer,
            backend,
        })
    }

    /// Builds the network for a packet forwarder, with routes to the [`VIP`] and back.
    pub(super) fn routed(replies_pass_balancer: bool) -> Result<Self> {
        let network = Self::new()?;
        let Self {
            client,
            balancer,
            backend,
        } = &network;
        client.link_to(backend, 3)?;
        client.ip(&format!("route add {VIP} via {BALANCER}"))?;
        let way_back = if replies_pass_balancer {
            "10.0.2.1"
        } else {
            "10.0.3.1"
        };
        backend.ip(&format!("route add default via {way_back}"))?;
        backend.ip(&format!("address add {VIP} dev lo"))?;
        balancer.set_ipv4("ip_forward", "1")?;
        Ok(network)
    }
}
