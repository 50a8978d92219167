//! The host's addresses and bridges, which change as pods come and go.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use if_addrs::IfAddr;
use ipnet::IpNet;
use ringway_host::sysctl;
use ringway_host::{IpVersion, Mac, Rtnetlink};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use tokio::net::UdpSocket;
use tokio::time::sleep;

#[derive(Default, PartialEq)]
pub struct HostScan {
    /// Without link-local ones, of which each pod brings one.
    pub addresses: Vec<IpAddr>,
    /// Those whose frames `br_netfilter` shows to our rules.
    pub bridges: Vec<Bridge>,
    /// The subnets of the others.
    pub unfiltered_subnets: Vec<IpNet>,
}

#[derive(PartialEq)]
pub struct Bridge {
    pub mac: Mac,
    pub subnets: Vec<IpNet>,
}

/// The kernel's news of devices and addresses. A netlink socket reads as any datagram socket.
pub struct HostChanges(UdpSocket);

impl HostScan {
    /// `None` if the kernel cannot be asked just now, as when descriptors have run out.
    pub fn take() -> Option<Self> {
        let mut interfaces = if_addrs::get_if_addrs().ok()?;
        interfaces.retain(|interface| !interface.is_link_local() || interface.ip().is_ipv4());
        let links = Rtnetlink::open().and_then(|routing| routing.links()).ok()?;
        let is_filtered = |version: IpVersion| {
            let program = version.pick("iptables", "ip6tables");
            sysctl::read(&format!("net/bridge/bridge-nf-call-{program}")) == Some(1)
        };
        let mut scan = Self {
            addresses: interfaces.iter().map(if_addrs::Interface::ip).collect(),
            ..Self::default()
        };
        scan.addresses.sort_unstable();
        for link in links.iter().filter(|link| link.is_bridge) {
            let own = interfaces
                .iter()
                .filter(|found| found.index == Some(link.index));
            let (subnets, blind): (Vec<_>, Vec<_>) = (own.filter_map(|found| subnet(&found.addr)))
                .partition(|subnet| is_filtered(IpVersion::of(subnet.addr())));
            scan.unfiltered_subnets.extend(blind);
            let mac = link
                .mac
                .filter(|_| IpVersion::BOTH.into_iter().any(is_filtered));
            scan.bridges.extend(mac.map(|mac| Bridge { mac, subnets }));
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

    /// Waits for news, and a moment more for what comes with it. If cancelled, it loses none.
    pub async fn next(&self) {
        if self.0.readable().await.is_err() {
            std::future::pending::<()>().await;
        }
        sleep(Duration::from_millis(20)).await;
        // An error says only that there was more news than room.
        let is_empty = |error: io::Error| error.raw_os_error() != Some(libc::ENOBUFS);
        while !self.0.try_recv(&mut [0; 1]).is_err_and(is_empty) {}
    }
}

fn subnet(address: &IfAddr) -> Option<IpNet> {
    let prefix = match address {
        IfAddr::V4(address) => address.prefixlen,
        IfAddr::V6(address) => address.prefixlen,
    };
    Some(IpNet::new(address.ip(), prefix).ok()?.trunc())
}
