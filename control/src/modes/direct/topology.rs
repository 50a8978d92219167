//! How frames get from this host to each backend.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use ringway_config::schema::Encapsulation;
use ringway_host::Path;
use ringway_host::{Device, Error, IpVersion, Link, Mac, Rtnetlink, Tunnel};
use ringway_lb::direct::L2NextHop;
use tokio::time::{Instant, sleep};

use super::{Options, Service};

/// How long a change waits for a new backend to answer ARP or neighbour discovery.
const FIRST_ANSWER_TIMEOUT: Duration = Duration::from_millis(300);
/// A device with less would lose IPv6.
pub(super) const MIN_MTU: u32 = 1280;

type Backend = (IpAddr, Encapsulation);

#[derive(Default, PartialEq)]
pub(super) struct Topology {
    pub(super) ways: BTreeMap<Backend, Result<Way, Obstacle>>,
    /// The largest packet that can reach every backend.
    pub(super) mtu: u32,
    /// The devices that clients' frames may arrive on.
    pub(super) entrances: Vec<(Device, Link)>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Way {
    wire: L2NextHop,
    mtu: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub(super) enum Obstacle {
    #[error("this host has no route to it")]
    NoRoute,
    #[error("it is this host, and direct return needs another")]
    Local,
    #[error("it is not on an Ethernet link of this host; set encapsulation = \"vxlan\"")]
    NotOnLink,
    #[error("it does not answer ARP or neighbour discovery")]
    Silent,
    #[error("our VXLAN device is missing")]
    NoTunnel,
    #[error("{0} has the same VXLAN address; renumber one")]
    Twin(IpAddr),
}

/// The address that a backend must give its VXLAN device: 02:52, then its IPv4 address, or the
/// exclusive or of the four quarters of its IPv6 address.
pub(crate) fn tunnel_mac(backend: IpAddr) -> Mac {
    let folded = match backend {
        IpAddr::V4(ip) => ip.to_bits(),
        IpAddr::V6(ip) => (0..4).fold(0, |all, n| all ^ (ip.to_bits() >> (32 * n)) as u32),
    };
    let [a, b, c, d] = folded.to_be_bytes();
    Mac([0x02, 0x52, a, b, c, d])
}

/// The device for the backends of one IP version, if any needs it.
pub(super) fn tunnel(
    options: &Options,
    services: &[Service],
    version: IpVersion,
) -> Option<Tunnel> {
    let peers: BTreeMap<_, _> = (services.iter().flat_map(Service::backends))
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
    /// The next after this one.
    pub(super) async fn survey(
        &self,
        routing: &Rtnetlink,
        options: &Options,
        services: &[Service],
    ) -> Result<Self, Error> {
        let links = routing.links()?;
        let tunnels = IpVersion::BOTH.map(|version| {
            let name = options.tunnel(version);
            let link = links
                .iter()
                .find(|link| link.is_ours && link.name == name.as_str());
            link.zip(tunnel(options, services, version))
        });
        let way = |backend @ (ip, _): Backend| {
            let tunnel = IpVersion::of(ip).pick(&tunnels[0], &tunnels[1]).as_ref();
            match (
                find_way(routing, &links, tunnel, backend),
                self.ways.get(&backend),
            ) {
                // The kernel forgets a neighbour that misses a few probes; health checks decide.
                (Err(Obstacle::Silent), Some(&known @ Ok(_))) => known,
                (found, _) => found,
            }
        };
        let backends = services.iter().flat_map(Service::backends);
        let mut ways: BTreeMap<_, _> = backends.map(|backend| (backend, way(backend))).collect();
        let deadline = Instant::now() + FIRST_ANSWER_TIMEOUT;
        while Instant::now() < deadline {
            let is_awaited = |(backend, way): &(&Backend, &mut Result<Way, Obstacle>)| {
                **way == Err(Obstacle::Silent) && !self.ways.contains_key(backend)
            };
            let awaited: Vec<_> = ways.iter_mut().filter(is_awaited).collect();
            if awaited.is_empty() {
                break;
            }
            sleep(Duration::from_millis(5)).await;
            awaited
                .into_iter()
                .for_each(|(&backend, old)| *old = way(backend));
        }

        let mtu = ways.values().flatten().map(|way| way.mtu).min();
        // A port of a bridge or bond is left to that device.
        let entrances = (links.iter())
            .filter(|link| link.mac.is_some() && link.controller.is_none() && !link.is_ours)
            .filter_map(|link| Some((Device::new(&link.name)?, link.clone())));
        Ok(Self {
            mtu: mtu.unwrap_or(1500).clamp(MIN_MTU, 65_000),
            entrances: entrances.collect(),
            ways,
        })
    }

    pub(super) fn wire(&self, backend: Backend) -> Option<L2NextHop> {
        self.ways.get(&backend)?.ok().map(|way| way.wire)
    }
}

fn find_way(
    routing: &Rtnetlink,
    links: &[Link],
    tunnel: Option<&(&Link, Tunnel)>,
    (ip, encapsulation): Backend,
) -> Result<Way, Obstacle> {
    let (device, is_on_link) = match routing.path_to(ip).ok_or(Obstacle::NoRoute)? {
        Path::Local => return Err(Obstacle::Local),
        Path::OnLink { device } => (device, true),
        Path::Routed { device } => (device, false),
    };
    let exit = links.iter().find(|link| link.index == device);
    let exit = exit.ok_or(Obstacle::NoRoute)?;
    let (link, destination, overhead) = match encapsulation {
        Encapsulation::None if !is_on_link || exit.mac.is_none() => {
            return Err(Obstacle::NotOnLink);
        }
        Encapsulation::None => (
            exit,
            routing.neighbour(device, ip).ok_or(Obstacle::Silent)?,
            0,
        ),
        Encapsulation::Vxlan => {
            let ((link, tunnel), mac) = (tunnel.ok_or(Obstacle::NoTunnel)?, tunnel_mac(ip));
            if let Some(&twin) = tunnel.peers.get(&mac).filter(|&&peer| peer != ip) {
                return Err(Obstacle::Twin(twin));
            }
            (*link, mac, IpVersion::of(ip).pick(50, 70))
        }
    };
    Ok(Way {
        wire: L2NextHop {
            device: link.index,
            source: link.mac.ok_or(Obstacle::NoTunnel)?.0,
            destination: destination.0,
        },
        mtu: exit.mtu.saturating_sub(overhead),
    })
}
