//! Netlink: a blocking socket, and on it a client for devices, addresses, routes and rules.

mod address;
mod attributes;
mod client;
mod link;
mod neighbour;
mod route;
mod rule;
mod socket;
mod tc;

pub use self::address::Address;
pub(crate) use self::attributes::{Attributes, push_attribute};
pub use self::client::Rtnetlink;
pub(crate) use self::client::Tagged;
pub use self::link::{Link, LinkKind};
pub use self::route::Path;
pub(crate) use self::route::RouteKey;
pub(crate) use self::socket::Netlink;
pub(crate) use self::tc::{Filter, Hook, Place};
