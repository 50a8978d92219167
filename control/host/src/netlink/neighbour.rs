//! Neighbour entries: the ARP and NDP caches, and the forwarding database of a VXLAN device.

use std::net::IpAddr;

use netlink_packet_core::{NLM_F_CREATE, NLM_F_REPLACE};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
};

use super::client::{Message, Rtnetlink, family};
use crate::{Error, IpVersion, Mac, Tunnel};

impl Rtnetlink {
    /// Returns the cached MAC address of `ip`, and starts ARP or NDP if the entry is missing or
    /// stale. We write the MAC address into frames ourselves, so our traffic never makes the kernel
    /// refresh the entry.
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

    /// Adds the peers of `tunnel` to the device's forwarding database, and removes those that only
    /// `old` has.
    pub(super) fn set_peers(
        &self,
        device: u32,
        tunnel: &Tunnel,
        old: Option<&Tunnel>,
    ) -> Result<(), Error> {
        let entry = |(mac, &ip): (&Mac, &IpAddr)| {
            let mut message = neighbour_message(device, ip);
            message.header.family = AddressFamily::Bridge;
            message.header.state = NeighbourState::Permanent;
            message.header.flags = NeighbourFlags::Own;
            let address = NeighbourAttribute::LinkLayerAddress(mac.0.into());
            message.attributes.push(address);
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
