//! Netlink: a blocking socket, and on it a client for devices, addresses, routes and rules.

mod address;
mod client;
mod link;
mod neighbour;
mod route;
mod rule;
mod socket;

pub use self::address::Address;
pub use self::client::Rtnetlink;
pub(crate) use self::client::Tagged;
pub use self::link::Link;
pub use self::route::Path;
pub(crate) use self::route::RouteKey;
pub(crate) use self::socket::Netlink;
