//! How frames get from this host to each backend.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use ringway_config::schema::Encapsulation;
use ringway_host::{Device, Error, IpVersion, Link, Mac, Path, Rtnetlink, Tunnel};
use ringway_lb::direct::L2NextHop;
use tokio::time::{Instant, sleep};

use super::{Options, Service};

/// How long a change waits for a new backend to answer ARP or neighbour discovery.
const FIRST_ANSWER_TIMEOUT: Duration = Duration::from_millis(300);
/// The least MTU that IPv6 allows. The kernel turns IPv6 off on a device with less.
pub(super) const MIN_MTU: u32 = 1280;

type Backend = (IpAddr, Encapsulation);

/// The result of one scan of the host's devices, routes and neighbours.
#[derive(Default, PartialEq)]
pub(super) struct Topology {
    pub(super) next_hops: BTreeMap<Backend, Result<NextHop, Unreachable>>,
    /// The largest packet that can reach every backend.
    pub(super) mtu: u32,
    /// The devices that clients' frames may arrive on.
    pub(super) ingress_devices: Vec<(Device, Link)>,
}

/// The Ethernet header and device for a backend, and the largest packet that reaches it.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct NextHop {
    next_hop: L2NextHop,
    mtu: u32,
}

/// Why a backend has no next hop.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub(super) enum Unreachable {
    #[error("this host has no route to it")]
    NoRoute,
    #[error("it is this host, and direct return needs another")]
    Local,
    #[error("it is not on an Ethernet link of this host; set encapsulation = \"vxlan\"")]
    NotOnLink,
    #[error("it does not answer ARP or neighbour discovery")]
    NoAnswer,
    #[error("our VXLAN device is missing")]
    NoTunnel,
    #[error("{0} has the same VXLAN address; renumber one")]
    MacCollision(IpAddr),
}

/// The MAC address that a backend must give its VXLAN device: 02:52, then its IPv4 address, or the
/// XOR of the four 32-bit words of its IPv6 address.
pub(crate) fn tunnel_mac(backend: IpAddr) -> Mac {
    let folded = match backend {
        IpAddr::V4(ip) => ip.to_bits(),
        IpAddr::V6(ip) => (0..4).fold(0, |all, n| all ^ (ip.to_bits() >> (32 * n)) as u32),
    };
    let [a, b, c, d] = folded.to_be_bytes();
    Mac([0x02, 0x52, a, b, c, d])
}

/// Describes the VXLAN device for the backends of one IP version, if any of them needs it.
pub(super) fn tunnel(
    options: &Options,
    services: &[Service],
    version: IpVersion,
) -> Option<Tunnel> {
    let backends = services.iter().flat_map(Service::backends);
    let peers: BTreeMap<_, _> = backends
        .filter(|&(ip, how)| how == Encapsulation::Vxlan && IpVersion::of(ip) == version)
        .map(|(ip, _)| (tunnel_mac(ip), ip))
        .collect();
    (!peers.is_empty()).then_some(Tunnel {
        version,
        id: options.vxlan_id,
        port: options.vxlan_port,
        peers,
    })
}

impl Topology {
    /// Scans the host again. `self` is the previous result, which tells which backends are new.
    pub(super) async fn scan(
        &self,
        rtnetlink: &Rtnetlink,
        options: &Options,
        services: &[Service],
    ) -> Result<Self, Error> {
        let links = rtnetlink.links()?;
        let tunnels = IpVersion::BOTH.map(|version| {
            let name = options.tunnel(version);
            let is_tunnel = |link: &&Link| link.is_ours && link.name == name.as_str();
            let link = links.iter().find(is_tunnel);
            link.zip(tunnel(options, services, version))
        });
        let next_hop = |backend @ (ip, _): Backend| {
            let tunnel = IpVersion::of(ip).pick(&tunnels[0], &tunnels[1]).as_ref();
            let found = find_next_hop(rtnetlink, &links, tunnel, backend);
            match (found, self.next_hops.get(&backend)) {
                // Keep the last known next hop. The kernel forgets a neighbour that misses a few
                // probes, but only health checks should take a backend out of use.
                (Err(Unreachable::NoAnswer), Some(&known @ Ok(_))) => known,
                _ => found,
            }
        };
        let backends = services.iter().flat_map(Service::backends);
        let mut next_hops = BTreeMap::from_iter(backends.map(|key| (key, next_hop(key))));
        let deadline = Instant::now() + FIRST_ANSWER_TIMEOUT;
        while Instant::now() < deadline {
            let mut awaited = Vec::from_iter(&mut next_hops);
            awaited.retain(|(backend, hop)| {
                **hop == Err(Unreachable::NoAnswer) && !self.next_hops.contains_key(backend)
            });
            if awaited.is_empty() {
                break;
            }
            sleep(Duration::from_millis(5)).await;
            for (&backend, old) in awaited {
                *old = next_hop(backend);
            }
        }

        let mtu = next_hops.values().flatten().map(|hop| hop.mtu).min();
        // The ports of a bridge or bond are skipped, since the bridge or bond itself is hooked.
        let ingress_devices = links
            .iter()
            .filter(|link| link.mac.is_some() && link.controller.is_none() && !link.is_ours)
            .filter_map(|link| Some((Device::new(&link.name)?, link.clone())));
        Ok(Self {
            mtu: mtu.unwrap_or(1500).clamp(MIN_MTU, 65_000),
            ingress_devices: ingress_devices.collect(),
            next_hops,
        })
    }

    pub(super) fn next_hop(&self, backend: Backend) -> Option<L2NextHop> {
        Some(self.next_hops.get(&backend)?.ok()?.next_hop)
    }
}

fn find_next_hop(
    rtnetlink: &Rtnetlink,
    links: &[Link],
    tunnel: Option<&(&Link, Tunnel)>,
    (ip, encapsulation): Backend,
) -> Result<NextHop, Unreachable> {
    let (device, is_on_link) = match rtnetlink.path_to(ip).ok_or(Unreachable::NoRoute)? {
        Path::Local => return Err(Unreachable::Local),
        Path::OnLink { device } => (device, true),
        Path::Routed { device } => (device, false),
    };
    let egress = links.iter().find(|link| link.index == device);
    let egress = egress.ok_or(Unreachable::NoRoute)?;
    let (link, destination, overhead) = match encapsulation {
        Encapsulation::None if !is_on_link || egress.mac.is_none() => {
            return Err(Unreachable::NotOnLink);
        }
        Encapsulation::None => {
            let mac = rtnetlink.neighbour(device, ip);
            (egress, mac.ok_or(Unreachable::NoAnswer)?, 0)
        }
        Encapsulation::Vxlan => {
            let (link, tunnel) = tunnel.ok_or(Unreachable::NoTunnel)?;
            let mac = tunnel_mac(ip);
            if let Some(&other) = tunnel.peers.get(&mac).filter(|&&peer| peer != ip) {
                return Err(Unreachable::MacCollision(other));
            }
            (*link, mac, IpVersion::of(ip).pick(50, 70))
        }
    };
    Ok(NextHop {
        next_hop: L2NextHop {
            device: link.index,
            source: link.mac.ok_or(Unreachable::NoTunnel)?.0,
            destination: destination.0,
        },
        mtu: egress.mtu.saturating_sub(overhead),
    })
}
