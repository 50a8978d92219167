//! The nftables tables, routes, rules and tunnels that a feature wants on the host, as plain data.
//! [`HostState`](super::HostState) applies them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use ringway_lb::Protocol;

/// The ruleset of each feature, by the feature's name.
pub(crate) type Features = BTreeMap<&'static str, Arc<Ruleset>>;

/// Everything that one feature wants on the host.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ruleset {
    /// At most one table for each family. They all change in one transaction.
    pub tables: BTreeMap<Family, Table>,
    pub rules: BTreeSet<Rule>,
    pub routes: BTreeSet<Route>,
    pub tunnels: BTreeMap<Device, Tunnel>,
}

/// An nftables address family.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Family {
    Inet,
    Netdev,
    Bridge,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Table {
    pub chains: BTreeMap<NftExpr, Chain>,
    pub sets: BTreeMap<NftExpr, Set>,
    /// Named counters. Each keeps its count for as long as it is listed.
    pub counters: BTreeSet<NftExpr>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chain {
    /// The hook of a base chain, as in `type filter hook prerouting priority raw`; `None` for a
    /// chain that is jumped to.
    pub hook: Option<NftExpr>,
    pub rules: Vec<NftExpr>,
    /// Changing this recreates the chain, which puts it ahead of older hooks of the same priority.
    pub generation: u64,
}

/// A set, or a map from elements to the chains that they go to.
#[derive(Clone, Debug, PartialEq)]
pub struct Set {
    pub(crate) kind: SetKind,
    /// The type and flags, as in `type ipv4_addr; flags interval`.
    pub(crate) definition: &'static str,
    /// The elements, each with its chain if this is a map. Copies of the set share the `Arc` until
    /// one is changed, so an unchanged set is recognised by its pointer.
    pub(crate) elements: Arc<BTreeMap<Element, Option<NftExpr>>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum SetKind {
    Set,
    VerdictMap,
}

/// A key in a set or map.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Element {
    Number(u32),
    Address(IpAddr),
    /// A network, in an interval set. The networks of one set must not overlap.
    Network(IpNet),
    Port(Protocol, u16),
    Socket(IpAddr, Protocol, u16),
}

/// A policy routing rule, which sends the packets that bear a mark to a routing table.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Rule {
    pub version: IpVersion,
    pub priority: u32,
    /// The mark and its mask: a packet matches if it has all of these bits.
    pub mark: u32,
    /// Matches only what this host sends (`iif lo`).
    pub from_this_host: bool,
    pub table: u32,
}

#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Route {
    pub table: u32,
    pub destination: IpNet,
    /// The output device; `None` makes it a `local` route, which delivers to this host.
    pub device: Option<Device>,
}

/// A VXLAN device that only sends.
#[derive(Clone, Debug, PartialEq)]
pub struct Tunnel {
    /// The IP version of the outer packets.
    pub version: IpVersion,
    pub id: u32,
    pub port: u16,
    /// The remote endpoint for each destination MAC address.
    pub peers: BTreeMap<Mac, IpAddr>,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum IpVersion {
    V4,
    V6,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Mac(pub [u8; 6]);

/// The name of a network device, which is safe to put between quotes.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Device(String);

/// A piece of nftables syntax. Only [`nft!`] makes one, so untrusted text cannot be injected.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct NftExpr(Arc<str>);

/// A value that may stand in a [`NftExpr`].
pub trait Literal {
    fn literal(&self) -> String;
}

/// Like `format!` with a literal and `{}` only, for arguments that are [`Literal`]s.
#[macro_export]
macro_rules! nft {
    ($format:literal $(, $value:expr)* $(,)?) => {
        // `concat!` disables inline arguments such as `{name}`, which would bypass `Literal`.
        $crate::NftExpr::trusted(format!(
            concat!($format) $(, $crate::Literal::literal(&$value))*
        ))
    };
}

impl Ruleset {
    /// Returns the table of this family, and adds it if there is none.
    pub fn table(&mut self, family: Family) -> &mut Table {
        self.tables.entry(family).or_default()
    }
}

impl Table {
    /// Returns the set of this name, and adds it if there is none.
    pub fn set(&mut self, name: NftExpr, definition: &'static str) -> &mut Set {
        let new = || Set::new(SetKind::Set, definition);
        self.sets.entry(name).or_insert_with(new)
    }

    /// Like [`set`](Self::set) for a verdict map, whose definition ends in `: verdict`.
    pub fn map(&mut self, name: NftExpr, definition: &'static str) -> &mut Set {
        let new = || Set::new(SetKind::VerdictMap, definition);
        self.sets.entry(name).or_insert_with(new)
    }
}

impl Chain {
    /// Returns a base chain.
    pub fn hooked(hook: NftExpr, rules: Vec<NftExpr>) -> Self {
        Self {
            hook: Some(hook),
            ..Self::plain(rules)
        }
    }

    /// Returns a regular chain, which only a jump reaches.
    pub fn plain(rules: Vec<NftExpr>) -> Self {
        Self {
            rules,
            ..Self::default()
        }
    }
}

impl Set {
    /// Whether rules add elements to the set, which its definition allows with `flags dynamic`.
    pub(crate) fn is_dynamic(&self) -> bool {
        self.definition.contains("dynamic")
    }

    fn new(kind: SetKind, definition: &'static str) -> Self {
        Self {
            kind,
            definition,
            elements: Arc::default(),
        }
    }

    pub fn insert(&mut self, element: Element) {
        Arc::make_mut(&mut self.elements).insert(element, None);
    }

    /// Adds `element : goto chain` to a verdict map.
    pub fn send_to(&mut self, element: Element, chain: NftExpr) {
        Arc::make_mut(&mut self.elements).insert(element, Some(chain));
    }

    pub fn remove(&mut self, element: Element) {
        Arc::make_mut(&mut self.elements).remove(&element);
    }
}

impl Route {
    pub const MAIN_TABLE: u32 = 254;
}

impl IpVersion {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    /// Returns the value for this IP version.
    pub fn pick<T>(self, v4: T, v6: T) -> T {
        match self {
            Self::V4 => v4,
            Self::V6 => v6,
        }
    }

    /// Returns `0.0.0.0/0` or `::/0`.
    pub fn everything(self) -> IpNet {
        self.pick(IpNet::V4(Default::default()), IpNet::V6(Default::default()))
    }
}

impl Device {
    pub fn new(name: &str) -> Option<Self> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.@+".contains(&byte);
        let is_valid = (1..libc::IFNAMSIZ).contains(&name.len()) && name.bytes().all(is_plain);
        is_valid.then(|| Self(name.to_owned()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl NftExpr {
    /// Wraps text unchecked. Only [`nft!`] may call this.
    pub fn trusted(text: String) -> Self {
        Self(text.into())
    }
}

macro_rules! literals {
    ($($type:ty),+) => {$(
        impl Literal for $type {
            fn literal(&self) -> String {
                self.to_string()
            }
        }
    )+};
}
literals!(u16, u32, u64, usize, IpAddr, IpNet, Mac, Protocol, NftExpr);
literals!(&'static str);

impl Literal for Device {
    fn literal(&self) -> String {
        format!("\"{self}\"")
    }
}

/// An IP version stands for the keyword that selects its header: `ip` or `ip6`.
impl Literal for IpVersion {
    fn literal(&self) -> String {
        self.pick("ip", "ip6").to_owned()
    }
}

impl fmt::Display for NftExpr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Inet => "inet",
            Self::Netdev => "netdev",
            Self::Bridge => "bridge",
        })
    }
}

impl fmt::Display for SetKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Set => "set",
            Self::VerdictMap => "map",
        })
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A protocol's name would need /etc/protocols, which a container may lack.
        let number = |protocol| match protocol {
            Protocol::Tcp => libc::IPPROTO_TCP,
            Protocol::Udp => libc::IPPROTO_UDP,
        };
        match *self {
            Self::Number(number) => number.fmt(f),
            Self::Address(ip) => ip.fmt(f),
            Self::Network(network) => network.fmt(f),
            Self::Port(protocol, port) => write!(f, "{} . {port}", number(protocol)),
            Self::Socket(ip, protocol, port) => write!(f, "{ip} . {} . {port}", number(protocol)),
        }
    }
}
