//! Routes: adding and listing ours, and asking the kernel how it reaches an address.

use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_route::route::RouteAddress::{Inet, Inet6};
use netlink_packet_route::route::{RouteAttribute, RouteMessage, RouteScope, RouteType};

use super::client::{Message, NEW, Rtnetlink, TAG, Tagged, family, version};
use crate::{Error, IpVersion, Route};

/// The index of `lo` in every network namespace.
const LOOPBACK: u32 = 1;

/// How this host reaches an address.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Path {
    Local,
    OnLink { device: u32 },
    Routed { device: u32 },
}

/// Identifies one of our routes in the kernel.
#[derive(Clone, Copy)]
pub(crate) struct RouteKey {
    pub table: u32,
    pub destination: IpNet,
    /// Identifies the owner: see [`Instance::metric`](crate::Instance::metric).
    pub metric: u32,
}

impl Rtnetlink {
    pub(crate) fn add_route(&self, route: &Route, metric: u32) -> Result<(), Error> {
        let mut message = route_message(route, metric);
        let device = match &route.device {
            Some(device) => self.link_index(device)?,
            None => LOOPBACK,
        };
        message.attributes.push(RouteAttribute::Oif(device));
        let what = format!("add a route to {}", route.destination);
        self.change(&what, Message::NewRoute(message), NEW)
    }

    pub(crate) fn remove_route(&self, route: &Route, metric: u32) -> Result<(), Error> {
        let message = Message::DelRoute(route_message(route, metric));
        self.change("remove a route", message, 0)
    }

    /// Lists the routes that any Ringway instance has added.
    pub(crate) fn our_routes(&self) -> Result<Vec<Tagged<RouteKey>>, Error> {
        let found = |message| {
            let Message::NewRoute(mut message) = message else {
                return None;
            };
            let destination = destination(&message)?;
            let mut table = 0;
            let mut metric = 0;
            message.attributes.retain(|attribute| {
                match attribute {
                    RouteAttribute::Table(number) => table = *number,
                    RouteAttribute::Priority(number) => metric = *number,
                    RouteAttribute::Destination(_) => {}
                    _ => return false,
                }
                true
            });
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

    /// Lists the destinations of the main table's routes through a device.
    pub fn destinations_via(&self, device: u32) -> Result<Vec<IpNet>, Error> {
        let mut destinations = Vec::new();
        for version in crate::sysctl::versions() {
            let mut filter = RouteMessage::default();
            filter.header.address_family = family(version);
            filter.header.table = Route::MAIN_TABLE as u8;
            filter.attributes = vec![RouteAttribute::Oif(device)];
            for message in self.dump("list routes", Message::GetRoute(filter))? {
                if let Message::NewRoute(route) = message {
                    destinations.extend(destination(&route));
                }
            }
        }
        Ok(destinations)
    }

    /// Looks up the route to `ip`, like `ip route get`. Returns `None` if there is none.
    pub fn path_to(&self, ip: IpAddr) -> Option<Path> {
        let mut query = RouteMessage::default();
        query.header.address_family = family(IpVersion::of(ip));
        query.header.destination_prefix_length = IpVersion::of(ip).pick(32, 128);
        query.attributes = vec![RouteAttribute::Destination(ip.into())];
        let reply = self.request(&Message::GetRoute(query), 0).ok()?.pop()?;
        let Message::NewRoute(route) = reply else {
            return None;
        };
        let attributes = route.attributes;
        let device = attributes.iter().find_map(|attribute| match attribute {
            RouteAttribute::Oif(device) => Some(*device),
            _ => None,
        })?;
        let is_gateway = |a: &_| matches!(a, RouteAttribute::Gateway(_) | RouteAttribute::Via(_));
        match route.header.kind {
            RouteType::Local => Some(Path::Local),
            RouteType::Unicast if attributes.iter().any(is_gateway) => {
                Some(Path::Routed { device })
            }
            RouteType::Unicast => Some(Path::OnLink { device }),
            _ => None,
        }
    }
}

fn destination(route: &RouteMessage) -> Option<IpNet> {
    let mut ip = version(route.header.address_family)?.everything().addr();
    for attribute in &route.attributes {
        match attribute {
            RouteAttribute::Destination(Inet(address)) => ip = (*address).into(),
            RouteAttribute::Destination(Inet6(address)) => ip = (*address).into(),
            _ => {}
        }
    }
    IpNet::new(ip, route.header.destination_prefix_length).ok()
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
