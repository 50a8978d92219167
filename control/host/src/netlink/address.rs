//! The addresses on this host's devices.

use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_REPLACE};
use netlink_packet_route::address::{AddressAttribute, AddressFlags, AddressMessage, CacheInfo};
use netlink_packet_route::route::{
    RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteScope, RouteType,
};

use super::client::{Message, Rtnetlink, family};
use crate::{Error, IpVersion};

const LOCAL_TABLE: u8 = 255;

/// An address on a device, as `ip address` shows it.
pub struct Address {
    pub device: u32,
    /// The address with its prefix length.
    pub network: IpNet,
    /// The time until the kernel removes the address; over a century if it is permanent.
    pub lifetime: Duration,
}

impl Address {
    /// Whether the prefix is /32 or /128, as in the addresses that we add.
    pub fn is_host_address(&self) -> bool {
        self.network == self.network.addr().into()
    }
}

impl Rtnetlink {
    pub fn addresses(&self) -> Result<Vec<Address>, Error> {
        let read = |message| {
            let Message::NewAddress(message) = message else {
                return None;
            };
            let mut ip = None;
            let mut seconds = u32::MAX;
            for attribute in message.attributes {
                match attribute {
                    // On a point-to-point link, `Address` is the peer's.
                    AddressAttribute::Local(address) => ip = Some(address),
                    AddressAttribute::Address(address) => ip = ip.or(Some(address)),
                    AddressAttribute::CacheInfo(times) => seconds = times.ifa_valid,
                    _ => {}
                }
            }
            Some(Address {
                device: message.header.index,
                network: IpNet::new(ip?, message.header.prefix_len).ok()?,
                lifetime: Duration::from_secs(seconds.into()),
            })
        };
        let query = Message::GetAddress(AddressMessage::default());
        let all = self.dump("list addresses", query)?;
        Ok(all.into_iter().filter_map(read).collect())
    }

    /// Adds a /32 or /128 address, or renews its lifetime. The host does not choose it as a source.
    pub fn add_address(
        &self,
        device: u32,
        ip: IpAddr,
        lifetime: Option<Duration>,
    ) -> Result<(), Error> {
        let mut times = CacheInfo::default();
        times.ifa_valid = lifetime.map_or(u32::MAX, |time| time.as_secs() as u32);
        times.ifa_preferred = IpVersion::of(ip).pick(times.ifa_valid, 0);
        let mut message = host_address(device, ip);
        message.attributes.push(AddressAttribute::CacheInfo(times));
        if ip.is_ipv6() {
            let flags = AddressFlags::Nodad | AddressFlags::Noprefixroute;
            message.attributes.push(AddressAttribute::Flags(flags));
        }
        let what = format!("add the address {ip}");
        let flags = NLM_F_CREATE | NLM_F_REPLACE;
        self.change(&what, Message::NewAddress(message), flags)
    }

    /// Chooses whether netfilter finds an address of [`add_address`](Self::add_address) to be of
    /// the type `local`. Either way the host answers ARP or NDP for it, and takes its packets.
    ///
    /// The route moves from the local table to the main one. For IPv4, netfilter reads only the
    /// former, provided that a routing rule keeps the kernel from merging the two. That route goes
    /// with the address, which is its source. For IPv6, the route gets the type `anycast`, and a
    /// `lifetime` of its own. It accepts no new TCP connection, but TPROXY's rules come before it.
    pub fn set_address_type(
        &self,
        device: u32,
        ip: IpAddr,
        is_local: bool,
        lifetime: Option<Duration>,
    ) -> Result<(), Error> {
        let what = format!("change the local route of {ip}");
        let kernels = local_route(device, ip, RouteProtocol::Kernel);
        let mut ours = local_route(device, ip, RouteProtocol::Static);
        let mut flags = NLM_F_CREATE;
        if ip.is_ipv6() {
            if !is_local {
                ours.header.kind = RouteType::Anycast;
            }
            let expires = lifetime.map(|time| RouteAttribute::Expires(time.as_secs() as u32));
            ours.attributes.extend(expires);
            ours.attributes.push(RouteAttribute::Priority(1));
            flags |= NLM_F_REPLACE;
        } else if is_local {
            ours = kernels.clone();
        }
        self.change(&what, Message::NewRoute(ours), flags)?;
        if is_local {
            return Ok(());
        }
        self.change(&what, Message::DelRoute(kernels), 0)
    }

    /// Removes a /32 or /128 address. Succeeds too if the address or its device is gone.
    pub fn remove_address(&self, device: u32, ip: IpAddr) -> Result<(), Error> {
        if ip.is_ipv6() {
            let route = Message::DelRoute(local_route(device, ip, RouteProtocol::Static));
            self.change(&format!("remove the local route of {ip}"), route, 0)?;
        }
        let message = Message::DelAddress(host_address(device, ip));
        match self.change(&format!("remove the address {ip}"), message, 0) {
            Err(Error::System(_, cause)) if cause.raw_os_error() == Some(libc::EADDRNOTAVAIL) => {
                Ok(())
            }
            result => result,
        }
    }
}

fn host_address(device: u32, ip: IpAddr) -> AddressMessage {
    let mut message = AddressMessage::default();
    message.header.family = family(IpVersion::of(ip));
    message.header.prefix_len = IpVersion::of(ip).pick(32, 128);
    message.header.index = device;
    message.attributes = vec![AddressAttribute::Local(ip), AddressAttribute::Address(ip)];
    message
}

/// Returns the route that the kernel adds for an address, or ours in its place.
fn local_route(device: u32, ip: IpAddr, protocol: RouteProtocol) -> RouteMessage {
    let mut message = RouteMessage::default();
    let header = &mut message.header;
    header.address_family = family(IpVersion::of(ip));
    header.destination_prefix_length = IpVersion::of(ip).pick(32, 128);
    header.table = match protocol {
        RouteProtocol::Kernel => LOCAL_TABLE,
        _ => RouteHeader::RT_TABLE_MAIN,
    };
    header.protocol = protocol;
    (header.kind, header.scope) = (RouteType::Local, RouteScope::Host);
    message.attributes = vec![
        RouteAttribute::Destination(ip.into()),
        RouteAttribute::Oif(device),
    ];
    if ip.is_ipv4() {
        message
            .attributes
            .push(RouteAttribute::PrefSource(ip.into()));
    }
    message
}
