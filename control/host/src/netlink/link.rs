//! Network devices: listing them, bringing ours up, and creating VXLAN devices.

use std::net::Ipv6Addr;

use netlink_packet_route::link::{
    InfoData, InfoKind, InfoVxlan, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage,
};

use super::client::{Message, NEW, Rtnetlink, TAG};
use crate::{Device, Error, Instance, IpVersion, Mac, Tunnel};

/// The packets that may wait in each queue of a TUN device.
const QUEUE_LEN: u32 = 4096;

/// A network device, as `ip link` shows it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub mtu: u32,
    /// The MAC address; `None` unless the device carries Ethernet frames.
    pub mac: Option<Mac>,
    pub is_up: bool,
    /// Whether the device is up and has a carrier.
    pub is_running: bool,
    /// The index of the bridge, bond or VRF that the device belongs to.
    pub controller: Option<u32>,
    /// Whether a Ringway instance created the device.
    pub is_ours: bool,
    pub kind: LinkKind,
    /// The free text that `ip link` shows as the alias.
    pub alias: String,
    /// The VNI and UDP port of a VXLAN device.
    pub vxlan: Option<(u32, u16)>,
}

/// The kinds of device that we tell apart.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum LinkKind {
    Bridge,
    Veth,
    /// A pair like veth, whose BPF programs decide where packets go.
    Netkit,
    OpenVswitch,
    /// VXLAN, Geneve or IP in IP, the tunnels of which CNI plug-ins build overlay networks.
    Overlay,
    #[default]
    Other,
}

impl Rtnetlink {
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

    /// Returns the index of a device that must exist.
    pub fn link_index(&self, device: &Device) -> Result<u32, Error> {
        let link = self.link(device)?;
        Ok(link.ok_or(Error::NoDevice(device.clone()))?.index)
    }

    /// Tags a device that we have made, and brings it up.
    pub fn set_link_up(&self, device: &Device, mtu: u32) -> Result<(), Error> {
        let mut message = link_message(device);
        message.header.flags = LinkFlags::Up;
        message.header.change_mask = LinkFlags::Up;
        message.attributes.extend([
            LinkAttribute::Mtu(mtu),
            LinkAttribute::TxQueueLen(QUEUE_LEN),
            LinkAttribute::Group(TAG.into()),
        ]);
        self.change(&format!("set up {device}"), Message::SetLink(message), 0)
    }

    pub fn set_alias(&self, device: &Device, alias: String) -> Result<(), Error> {
        let mut message = link_message(device);
        message.attributes.push(LinkAttribute::IfAlias(alias));
        self.change(&format!("label {device}"), Message::SetLink(message), 0)
    }

    /// Creates the VXLAN device unless it exists with the same VNI and port, and updates its peers.
    pub(crate) fn set_tunnel(
        &self,
        device: &Device,
        tunnel: &Tunnel,
        old: Option<&Tunnel>,
    ) -> Result<(), Error> {
        let link = self.set_vxlan(device, tunnel.port, Some((tunnel.id, tunnel.version)))?;
        self.set_peers(link.index, tunnel, old)
    }

    /// Creates a VXLAN device unless it exists with the same VNI and port, and brings it up.
    /// `network` is its VNI and the IP version of its outer packets. Without one the device is
    /// `external`: a BPF program chooses both for each packet.
    pub fn set_vxlan(
        &self,
        device: &Device,
        port: u16,
        network: Option<(u32, IpVersion)>,
    ) -> Result<Link, Error> {
        /// The MTU is large, so that only the path to each backend limits a packet's size.
        const MTU: u32 = 65_000;
        let id = network.map_or(0, |(id, _)| id);
        let add = || {
            self.add_vxlan(device, port, network)?;
            self.link(device)?.ok_or(Error::TunnelTaken(id, port))
        };
        let link = match self.link(device)? {
            Some(link) if !link.is_ours => return Err(Error::DeviceTaken(device.clone())),
            Some(link) if link.vxlan == Some((id, port)) => link,
            Some(outdated) => {
                self.remove_link(outdated.index)?;
                add()?
            }
            None => add()?,
        };
        if !link.is_up {
            self.set_link_up(device, MTU)?;
        }
        Ok(link)
    }

    pub fn remove_link(&self, index: u32) -> Result<(), Error> {
        let mut message = LinkMessage::default();
        message.header.index = index;
        self.change("remove a device", Message::DelLink(message), 0)
    }

    fn add_vxlan(
        &self,
        device: &Device,
        port: u16,
        network: Option<(u32, IpVersion)>,
    ) -> Result<(), Error> {
        let mut options = vec![
            network.map_or(InfoVxlan::CollectMetadata(true), |(id, _)| {
                InfoVxlan::Id(id)
            }),
            InfoVxlan::Port(port),
            InfoVxlan::Learning(false),
        ];
        if let Some((_, IpVersion::V6)) = network {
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
        self.change(&format!("make {device}"), Message::NewLink(message), NEW)
    }
}

impl Link {
    /// Returns the instance that created the device, if one did.
    pub(crate) fn owner(&self) -> Option<Instance> {
        Instance::of_device(&self.name).filter(|_| self.is_ours)
    }

    fn read(message: Message) -> Option<Self> {
        let Message::NewLink(message) = message else {
            return None;
        };
        let is_ethernet = message.header.link_layer_type == LinkLayerType::Ether;
        let mut link = Self {
            index: message.header.index,
            is_up: message.header.flags.contains(LinkFlags::Up),
            is_running: message.header.flags.contains(LinkFlags::Running),
            ..Self::default()
        };
        for attribute in message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name = name,
                LinkAttribute::IfAlias(alias) => link.alias = alias,
                LinkAttribute::Mtu(mtu) => link.mtu = mtu,
                LinkAttribute::Address(mac) if is_ethernet => {
                    link.mac = mac.try_into().ok().map(Mac)
                }
                LinkAttribute::Controller(index) => link.controller = Some(index),
                LinkAttribute::Group(group) => link.is_ours = group == u32::from(TAG),
                LinkAttribute::LinkInfo(infos) => {
                    link.kind = infos.iter().find_map(kind_of).unwrap_or_default();
                    link.vxlan = vxlan_of(&infos);
                }
                _ => {}
            }
        }
        Some(link)
    }
}

fn kind_of(info: &LinkInfo) -> Option<LinkKind> {
    let LinkInfo::Kind(kind) = info else {
        return None;
    };
    Some(match kind.to_string().as_str() {
        "bridge" => LinkKind::Bridge,
        "veth" => LinkKind::Veth,
        "netkit" => LinkKind::Netkit,
        "openvswitch" => LinkKind::OpenVswitch,
        "vxlan" | "geneve" | "ipip" => LinkKind::Overlay,
        _ => LinkKind::Other,
    })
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

fn link_message(device: &Device) -> LinkMessage {
    let mut message = LinkMessage::default();
    message.attributes = vec![LinkAttribute::IfName(device.to_string())];
    message
}
