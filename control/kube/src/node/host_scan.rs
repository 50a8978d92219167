//! The host's addresses, bridges and overlay network, which change as pods come and go.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use if_addrs::IfAddr;
use ipnet::IpNet;
use ringway_host::{IpVersion, Link, LinkKind, Mac, Rtnetlink, sysctl};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use tokio::net::UdpSocket;
use tokio::time::sleep;

#[derive(Default, PartialEq)]
pub struct HostScan {
    /// The host's addresses, except IPv6 link-local ones, of which each pod adds one.
    pub(super) addresses: Vec<IpAddr>,
    /// The bridges whose frames `br_netfilter` passes through the IP hooks, and so through our
    /// rules.
    pub bridges: Vec<Bridge>,
    /// The subnets of the bridges without `br_netfilter`.
    pub(super) unfiltered_subnets: Vec<IpNet>,
    /// For each family, the smallest network that holds all that is routed into tunnels. The pods
    /// of other nodes are in it.
    pub(super) overlay_networks: Vec<IpNet>,
}

#[derive(Clone, PartialEq)]
pub struct Bridge {
    pub(super) mac: Mac,
    pub(super) subnets: Vec<IpNet>,
}

/// A subscription to rtnetlink's link and address notifications. The socket is wrapped as a
/// `UdpSocket`, since it reads like any datagram socket.
pub struct HostChanges(UdpSocket);

impl HostScan {
    /// Scans the host. Returns `None` if the kernel cannot be asked, as when descriptors run out.
    pub fn take() -> Option<Self> {
        let mut interfaces = if_addrs::get_if_addrs().ok()?;
        interfaces.retain(|interface| !interface.is_link_local() || interface.ip().is_ipv4());
        let rtnetlink = Rtnetlink::open().ok()?;
        let links = rtnetlink.links().ok()?;
        let is_filtered = |version: IpVersion| {
            let program = version.pick("iptables", "ip6tables");
            sysctl::read(&format!("net/bridge/bridge-nf-call-{program}")) == Some(1)
        };
        let mut scan = Self {
            addresses: interfaces.iter().map(if_addrs::Interface::ip).collect(),
            overlay_networks: overlay_networks(&rtnetlink, &links)?,
            ..Self::default()
        };
        scan.addresses.sort_unstable();
        for link in links.iter().filter(|link| link.kind == LinkKind::Bridge) {
            let own = interfaces
                .iter()
                .filter(|found| found.index == Some(link.index));
            let (subnets, unfiltered): (Vec<_>, Vec<_>) = own
                .filter_map(|found| subnet(&found.addr))
                .partition(|subnet| is_filtered(IpVersion::of(subnet.addr())));
            scan.unfiltered_subnets.extend(unfiltered);
            if let Some(mac) = link.mac
                && IpVersion::BOTH.into_iter().any(is_filtered)
            {
                scan.bridges.push(Bridge { mac, subnets });
            }
        }
        Some(scan)
    }
}

impl HostChanges {
    pub fn subscribe() -> io::Result<Self> {
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let socket =
            rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
        rustix::net::bind(&socket, &SocketAddrNetlink::new(0, groups as u32))?;
        UdpSocket::from_std(socket.into()).map(Self)
    }

    /// Waits for a notification, and briefly for the rest of its burst. It is cancel safe.
    pub async fn next(&self) {
        if self.0.readable().await.is_err() {
            std::future::pending::<()>().await;
        }
        sleep(Duration::from_millis(20)).await;
        // ENOBUFS only means that notifications overflowed, so keep draining.
        let is_empty = |error: io::Error| error.raw_os_error() != Some(libc::ENOBUFS);
        while !self.0.try_recv(&mut [0; 1]).is_err_and(is_empty) {}
    }
}

fn overlay_networks(rtnetlink: &Rtnetlink, links: &[Link]) -> Option<Vec<IpNet>> {
    let mut routed = Vec::new();
    for link in links {
        if link.kind == LinkKind::Overlay && link.is_up && !link.is_ours {
            routed.extend(rtnetlink.destinations_via(link.index).ok()?);
        }
    }
    routed.retain(|network| match network.addr() {
        IpAddr::V4(ip) => !ip.is_link_local(),
        IpAddr::V6(ip) => !ip.is_unicast_link_local(),
    });
    let enclosing = |version| {
        let mut own = routed
            .iter()
            .filter(|it| IpVersion::of(it.addr()) == version);
        let first = *own.next()?;
        own.try_fold(first, |so_far, next| {
            std::iter::successors(Some(so_far), IpNet::supernet).find(|it| it.contains(next))
        })
    };
    Some(IpVersion::BOTH.into_iter().filter_map(enclosing).collect())
}

fn subnet(address: &IfAddr) -> Option<IpNet> {
    let prefix = match address {
        IfAddr::V4(address) => address.prefixlen,
        IfAddr::V6(address) => address.prefixlen,
    };
    Some(IpNet::new(address.ip(), prefix).ok()?.trunc())
}
