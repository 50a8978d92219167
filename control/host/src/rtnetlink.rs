//! Rules, routes, devices and neighbours. Everything that is added here bears [`TAG`].

use std::io;
use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;
use netlink_packet_core::{
    NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NLM_F_REPLACE, NetlinkDeserializable, NetlinkHeader,
    NetlinkSerializable,
};
use netlink_packet_route::link::{
    InfoData, InfoKind, InfoVxlan, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage,
};
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
};
use netlink_packet_route::route::{RouteAttribute, RouteMessage, RouteScope, RouteType};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};

use crate::netlink::Netlink;
use crate::{Device, Error, IpVersion, Mac, Route, Rule, Tunnel};

/// The `protocol` of our rules and routes, and the `group` of our devices.
const TAG: u8 = 212;
/// The packets that may wait in each queue of a TUN device.
const QUEUE_LEN: u32 = 4096;
const LOOPBACK: u32 = 1;
const NEW: u16 = NLM_F_CREATE | NLM_F_EXCL;

pub struct Rtnetlink(Netlink);

#[derive(Clone, Debug, PartialEq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub mtu: u32,
    /// `None` unless it carries Ethernet frames.
    pub mac: Option<Mac>,
    pub is_up: bool,
    /// It has a carrier too.
    pub is_running: bool,
    /// The bridge, bond or VRF that it belongs to.
    pub controller: Option<u32>,
    pub is_ours: bool,
    pub is_bridge: bool,
    /// The identifier and port of a VXLAN device.
    vxlan: Option<(u32, u16)>,
}

/// How this host reaches an address.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Path {
    Local,
    OnLink { device: u32 },
    Routed { device: u32 },
}

/// One of our rules or routes, as the kernel has it.
pub struct Tagged<T> {
    pub key: T,
    removal: Message,
}

#[derive(Clone, Copy)]
pub struct RouteKey {
    pub table: u32,
    pub destination: IpNet,
    /// Tells whose it is.
    pub metric: u32,
}

impl Rtnetlink {
    pub fn open() -> Result<Self, Error> {
        let netlink = Netlink::open(netlink_sys::protocols::NETLINK_ROUTE);
        netlink
            .map(Self)
            .map_err(|error| Error::system("open a netlink socket", error))
    }

    pub fn add_rule(&self, rule: &Rule) -> Result<(), Error> {
        let mut message = RuleMessage::default();
        message.header.family = family(rule.version);
        message.header.action = RuleAction::ToTable;
        message.attributes = vec![
            RuleAttribute::Priority(rule.priority),
            RuleAttribute::FwMark(rule.mark),
            RuleAttribute::FwMask(rule.mark),
            RuleAttribute::Table(rule.table),
            RuleAttribute::Protocol(TAG.into()),
        ];
        let from = rule.from_this_host.then(|| "lo".to_owned());
        message.attributes.extend(from.map(RuleAttribute::Iifname));
        self.change("add a routing rule", Message::NewRule(message), NEW)
    }

    pub fn our_rules(&self) -> Result<Vec<Tagged<Rule>>, Error> {
        let found = |message| {
            let Message::NewRule(message) = message else {
                return None;
            };
            let mut key = Rule {
                version: version(message.header.family)?,
                priority: 0,
                mark: 0,
                from_this_host: false,
                table: 0,
            };
            for attribute in &message.attributes {
                match attribute {
                    RuleAttribute::Priority(priority) => key.priority = *priority,
                    RuleAttribute::FwMark(mark) => key.mark = *mark,
                    RuleAttribute::Iifname(_) => key.from_this_host = true,
                    RuleAttribute::Table(table) => key.table = *table,
                    _ => {}
                }
            }
            let is_ours = (message.attributes).contains(&RuleAttribute::Protocol(TAG.into()));
            let removal = Message::DelRule(message);
            is_ours.then_some(Tagged { key, removal })
        };
        let all = self.dump(
            "list routing rules",
            Message::GetRule(RuleMessage::default()),
        )?;
        Ok(all.into_iter().filter_map(found).collect())
    }

    pub fn add_route(&self, route: &Route, metric: u32) -> Result<(), Error> {
        let mut message = route_message(route, metric);
        let device = match &route.device {
            Some(device) => {
                self.link(device)?
                    .ok_or(Error::NoDevice(device.clone()))?
                    .index
            }
            None => LOOPBACK,
        };
        message.attributes.push(RouteAttribute::Oif(device));
        let what = format!("add a route to {}", route.destination);
        self.change(&what, Message::NewRoute(message), NEW)
    }

    pub fn remove_route(&self, route: &Route, metric: u32) -> Result<(), Error> {
        let message = Message::DelRoute(route_message(route, metric));
        self.change("remove a route", message, 0)
    }

    pub fn our_routes(&self) -> Result<Vec<Tagged<RouteKey>>, Error> {
        let found = |message| {
            let Message::NewRoute(mut message) = message else {
                return None;
            };
            let mut ip = version(message.header.address_family)?.everything().addr();
            let (mut table, mut metric) = (0, 0);
            message.attributes.retain(|attribute| {
                use netlink_packet_route::route::RouteAddress::{Inet, Inet6};
                match attribute {
                    RouteAttribute::Table(number) => table = *number,
                    RouteAttribute::Priority(number) => metric = *number,
                    RouteAttribute::Destination(Inet(address)) => ip = (*address).into(),
                    RouteAttribute::Destination(Inet6(address)) => ip = (*address).into(),
                    _ => return false,
                }
                true
            });
            let destination = IpNet::new(ip, message.header.destination_prefix_length).ok()?;
            message.header.flags = Default::default();
            (message.header.protocol == TAG.into()).then_some(Tagged {
                key: RouteKey {
                    table,
                    destination,
                    metric,
                },
                removal: Message::DelRoute(message),
            })
        };
        let mut filter = RouteMessage::default();
        filter.header.protocol = TAG.into();
        let all = self.dump("list routes", Message::GetRoute(filter))?;
        Ok(all.into_iter().filter_map(found).collect())
    }

    pub fn remove<T>(&self, found: Tagged<T>) -> Result<(), Error> {
        self.change("remove a rule or route", found.removal, 0)
    }

    /// `None` if there is no route.
    pub fn path_to(&self, ip: IpAddr) -> Option<Path> {
        let mut query = RouteMessage::default();
        query.header.address_family = family(IpVersion::of(ip));
        query.header.destination_prefix_length = IpVersion::of(ip).pick(32, 128);
        query.attributes = vec![RouteAttribute::Destination(ip.into())];
        let Message::NewRoute(route) = self.request(&Message::GetRoute(query), 0).ok()?.pop()?
        else {
            return None;
        };
        let device = route
            .attributes
            .iter()
            .find_map(|attribute| match attribute {
                RouteAttribute::Oif(device) => Some(*device),
                _ => None,
            })?;
        let is_gateway = |a: &_| matches!(a, RouteAttribute::Gateway(_) | RouteAttribute::Via(_));
        match route.header.kind {
            RouteType::Local => Some(Path::Local),
            RouteType::Unicast if route.attributes.iter().any(is_gateway) => {
                Some(Path::Routed { device })
            }
            RouteType::Unicast => Some(Path::OnLink { device }),
            _ => None,
        }
    }

    pub fn links(&self) -> Result<Vec<Link>, Error> {
        let all = self.dump("list devices", Message::GetLink(LinkMessage::default()))?;
        Ok(all.into_iter().filter_map(Link::read).collect())
    }

    pub fn link(&self, device: &Device) -> Result<Option<Link>, Error> {
        match self.request(&Message::GetLink(link_message(device)), 0) {
            Ok(replies) => Ok(replies.into_iter().find_map(Link::read)),
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(None),
            Err(error) => Err(Error::system(format!("look up {device}"), error)),
        }
    }

    /// Tags a device that we have made, and brings it up.
    pub fn raise(&self, device: &Device, mtu: u32) -> Result<(), Error> {
        let mut message = link_message(device);
        (message.header.flags, message.header.change_mask) = (LinkFlags::Up, LinkFlags::Up);
        let attributes = [
            LinkAttribute::Mtu(mtu),
            LinkAttribute::TxQueueLen(QUEUE_LEN),
            LinkAttribute::Group(TAG.into()),
        ];
        message.attributes.extend(attributes);
        self.change(&format!("set up {device}"), Message::SetLink(message), 0)
    }

    /// Makes the device unless it is there, and enters its peers. Those of `old` that are no
    /// longer wanted go.
    pub fn set_tunnel(
        &self,
        device: &Device,
        tunnel: &Tunnel,
        old: Option<&Tunnel>,
    ) -> Result<(), Error> {
        /// So that only the path to each backend limits a packet.
        const MTU: u32 = 65_000;
        let link = match self.link(device)? {
            Some(link) if !link.is_ours => return Err(Error::DeviceTaken(device.clone())),
            Some(link) if link.vxlan == Some((tunnel.id, tunnel.port)) => link,
            other => {
                other.map_or(Ok(()), |link| self.remove_link(link.index))?;
                self.add_tunnel(device, tunnel)?
            }
        };
        if !link.is_up {
            self.raise(device, MTU)?;
        }
        let entry = |(mac, &ip): (&Mac, &IpAddr)| {
            let mut message = neighbour_message(link.index, ip);
            message.header.family = AddressFamily::Bridge;
            message.header.state = NeighbourState::Permanent;
            message.header.flags = NeighbourFlags::Own;
            (message.attributes).push(NeighbourAttribute::LinkLayerAddress(mac.0.into()));
            message
        };
        for peer in &tunnel.peers {
            let message = Message::NewNeighbour(entry(peer));
            self.change("add a VXLAN peer", message, NLM_F_CREATE | NLM_F_REPLACE)?;
        }
        let old = old.iter().flat_map(|old| &old.peers);
        for peer in old.filter(|(mac, _)| !tunnel.peers.contains_key(mac)) {
            self.change("remove a VXLAN peer", Message::DelNeighbour(entry(peer)), 0)?;
        }
        Ok(())
    }

    pub fn remove_link(&self, index: u32) -> Result<(), Error> {
        let mut message = LinkMessage::default();
        message.header.index = index;
        self.change("remove a device", Message::DelLink(message), 0)
    }

    /// A neighbour's address as far as the kernel knows it. Frames that we address ourselves do
    /// not make the kernel find or confirm it, so this does.
    pub fn neighbour(&self, device: u32, ip: IpAddr) -> Option<Mac> {
        let mut message = neighbour_message(device, ip);
        let known = self.request(&Message::GetNeighbour(message.clone()), 0);
        let known = match known.unwrap_or_default().pop() {
            Some(Message::NewNeighbour(known)) => known,
            _ => NeighbourMessage::default(),
        };
        if let NeighbourState::None | NeighbourState::Stale | NeighbourState::Failed =
            known.header.state
        {
            message.header.flags = NeighbourFlags::Use;
            let _ = self.request(&Message::NewNeighbour(message), NLM_F_CREATE);
        }
        known.attributes.into_iter().find_map(|a| match a {
            NeighbourAttribute::LinkLayerAddress(bytes) => bytes.try_into().ok().map(Mac),
            _ => None,
        })
    }

    fn add_tunnel(&self, device: &Device, tunnel: &Tunnel) -> Result<Link, Error> {
        let mut options = vec![
            InfoVxlan::Id(tunnel.id),
            InfoVxlan::Port(tunnel.port),
            InfoVxlan::Learning(false),
        ];
        if tunnel.version == IpVersion::V6 {
            options.push(InfoVxlan::Local6(Ipv6Addr::UNSPECIFIED));
        }
        let mut message = link_message(device);
        message.attributes.extend([
            LinkAttribute::Group(TAG.into()),
            LinkAttribute::LinkInfo(vec![
                LinkInfo::Kind(InfoKind::Vxlan),
                LinkInfo::Data(InfoData::Vxlan(options)),
            ]),
        ]);
        self.change(&format!("make {device}"), Message::NewLink(message), NEW)?;
        self.link(device)?
            .ok_or(Error::TunnelTaken(tunnel.id, tunnel.port))
    }

    /// Succeeds too if it was so already.
    pub fn change(&self, what: &str, message: Message, flags: u16) -> Result<(), Error> {
        let done: &[i32] = match flags {
            0 if !matches!(message, Message::SetLink(_)) => {
                &[libc::ENOENT, libc::ESRCH, libc::ENODEV]
            }
            _ => &[libc::EEXIST],
        };
        match self.request(&message, flags) {
            Err(error) if !done.contains(&error.raw_os_error().unwrap_or(0)) => {
                Err(Error::system(what, error))
            }
            _ => Ok(()),
        }
    }

    pub fn dump(&self, what: &str, message: Message) -> Result<Vec<Message>, Error> {
        (self.request(&message, NLM_F_DUMP)).map_err(|error| Error::system(what, error))
    }

    /// A reply that cannot be parsed is left out: it is about something that is not ours.
    fn request(&self, message: &Message, flags: u16) -> io::Result<Vec<Message>> {
        let mut body = vec![0; NetlinkSerializable::buffer_len(message)];
        message.serialize(&mut body);
        let replies = self.0.request(message.message_type(), flags, &body)?;
        let parse = |(kind, body): (u16, Vec<u8>)| {
            let mut header = NetlinkHeader::default();
            header.message_type = kind;
            Message::deserialize(&header, &body).ok()
        };
        Ok(replies.into_iter().filter_map(parse).collect())
    }
}

impl Link {
    fn read(message: Message) -> Option<Self> {
        let Message::NewLink(message) = message else {
            return None;
        };
        let is_ethernet = message.header.link_layer_type == LinkLayerType::Ether;
        let mut link = Self {
            index: message.header.index,
            name: String::new(),
            mtu: 0,
            mac: None,
            is_up: message.header.flags.contains(LinkFlags::Up),
            is_running: message.header.flags.contains(LinkFlags::Running),
            controller: None,
            is_ours: false,
            is_bridge: false,
            vxlan: None,
        };
        for attribute in message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name = name,
                LinkAttribute::Mtu(mtu) => link.mtu = mtu,
                LinkAttribute::Address(mac) if is_ethernet => {
                    link.mac = mac.try_into().ok().map(Mac)
                }
                LinkAttribute::Controller(index) => link.controller = Some(index),
                LinkAttribute::Group(group) => link.is_ours = group == u32::from(TAG),
                LinkAttribute::LinkInfo(infos) => {
                    link.is_bridge = infos.contains(&LinkInfo::Kind(InfoKind::Bridge));
                    link.vxlan = vxlan_of(&infos);
                }
                _ => {}
            }
        }
        Some(link)
    }
}

fn vxlan_of(infos: &[LinkInfo]) -> Option<(u32, u16)> {
    let options = infos.iter().find_map(|info| match info {
        LinkInfo::Data(InfoData::Vxlan(options)) => Some(options),
        _ => None,
    })?;
    Some(options.iter().fold((0, 0), |found, option| match *option {
        InfoVxlan::Id(id) => (id, found.1),
        InfoVxlan::Port(port) => (found.0, port),
        _ => found,
    }))
}

fn route_message(route: &Route, metric: u32) -> RouteMessage {
    let mut message = RouteMessage::default();
    let header = &mut message.header;
    header.address_family = family(IpVersion::of(route.destination.addr()));
    header.destination_prefix_length = route.destination.prefix_len();
    header.protocol = TAG.into();
    (header.kind, header.scope) = match route.device {
        Some(_) => (RouteType::Unicast, RouteScope::Link),
        None => (RouteType::Local, RouteScope::Host),
    };
    message.attributes = vec![
        RouteAttribute::Table(route.table),
        RouteAttribute::Destination(route.destination.network().into()),
        RouteAttribute::Priority(metric),
    ];
    message
}

fn link_message(device: &Device) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.attributes = vec![LinkAttribute::IfName(device.to_string())];
    message
}

fn neighbour_message(device: u32, ip: IpAddr) -> NeighbourMessage {
    let mut message = NeighbourMessage::default();
    message.header.family = family(IpVersion::of(ip));
    message.header.ifindex = device;
    message.attributes = vec![NeighbourAttribute::Destination(match ip {
        IpAddr::V4(ip) => NeighbourAddress::Inet(ip),
        IpAddr::V6(ip) => NeighbourAddress::Inet6(ip),
    })];
    message
}

pub(crate) fn family(version: IpVersion) -> AddressFamily {
    version.pick(AddressFamily::Inet, AddressFamily::Inet6)
}

fn version(family: AddressFamily) -> Option<IpVersion> {
    (IpVersion::BOTH.into_iter()).find(|&version| self::family(version) == family)
}
