//! What Ringway reads from a Linux host, and the nftables tables, routes and devices that it keeps
//! there. Internal: it has no stable API.
//!
//! A feature describes what it needs as a [`Ruleset`] and hands that to [`HostState`], whose thread
//! (`sync`) applies the difference through `netlink` and `nftables`. All that it creates is tagged
//! with an [`Instance`], so `lock` and `orphans` can tell what a dead process has left.

pub mod blocking;
pub mod conntrack;
mod error;
pub mod files;
pub mod firewall;
mod host_state;
mod instance;
pub mod kube_proxy;
pub mod lock;
mod marks;
mod netlink;
pub mod nftables;
mod orphans;
pub mod process;
mod ruleset;
pub mod sock_diag;
mod sync;
pub mod sysctl;
pub mod tc_programs;
pub mod transparent;

pub use self::error::{Capability, Error};
pub use self::host_state::{Feature, HostState};
pub use self::instance::Instance;
pub use self::marks::Marks;
pub use self::netlink::{Address, Link, LinkKind, Path, Rtnetlink};
pub use self::orphans::TaggedObjects;
pub use self::ruleset::{
    Chain, Device, Element, Family, IpVersion, Literal, Mac, MapValue, NftExpr, Route, Rule,
    Ruleset, Set, Table, Transport, Tunnel,
};
