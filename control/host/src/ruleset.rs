//! The nftables tables, routes, rules and tunnels that a feature wants on the host, as plain data.
//! [`HostState`](super::HostState) applies them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use imbl::OrdMap;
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

/// A set, or a map from elements to their values.
#[derive(Clone, Debug, PartialEq)]
pub struct Set {
    pub(crate) kind: SetKind,
    /// The type and flags, as in `type ipv4_addr; flags interval`.
    pub(crate) definition: NftExpr,
    /// The elements, each with its value if this is a map. Copies share what has not changed, so
    /// copying and comparing cost only what has.
    pub(crate) elements: OrdMap<Element, Option<MapValue>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum SetKind {
    Set,
    /// A set to which rules add the elements.
    Dynamic,
    Map,
}

/// What a map has for a key.
#[derive(Clone, Debug, PartialEq)]
pub enum MapValue {
    /// A verdict: go to this chain.
    Goto(NftExpr),
    /// An address and a port, for DNAT.
    Destination(SocketAddr),
}

/// A key in a set or map.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Element {
    Number(u32),
    Address(IpAddr),
    /// A network, in an interval set. The networks of one set must not overlap.
    Network(IpNet),
    /// An address in a dynamic set, which expires after this many seconds.
    Expiring(IpAddr, u64),
    /// A source and a destination address.
    Addresses(IpAddr, IpAddr),
    Port(Transport, u16),
    Socket(IpAddr, Transport, u16),
    /// An address and a port, with a number that `numgen` draws.
    Slot(IpAddr, u16, u32),
}

/// A protocol with ports. The kernel can carry one more than the workers can.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum Transport {
    Tcp = libc::IPPROTO_TCP as isize,
    Udp = libc::IPPROTO_UDP as isize,
    Sctp = libc::IPPROTO_SCTP as isize,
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

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum IpVersion {
    V4,
    V6,
}

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Mac(pub [u8; 6]);

/// The name of a network device, which is safe to put between quotes.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Device(String);

/// A piece of nftables syntax. Only [`nft!`] makes one, so untrusted text cannot be injected.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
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
    /// Adds the chains and sets of `part`. A set that the table has already keeps its elements.
    pub fn include(&mut self, part: Self) {
        self.chains.extend(part.chains);
        for (name, set) in part.sets {
            self.sets.entry(name).or_insert(set);
        }
    }

    /// Removes the chains and sets that `part` has.
    pub fn exclude(&mut self, part: &Self) {
        self.chains
            .retain(|name, _| !part.chains.contains_key(name));
        self.sets.retain(|name, _| !part.sets.contains_key(name));
    }

    /// Returns the set of this name, and adds it if there is none.
    pub fn set(&mut self, name: NftExpr, definition: impl Literal) -> &mut Set {
        let new = || Set::new(SetKind::Set, nft!("{}", definition));
        self.sets.entry(name).or_insert_with(new)
    }

    /// Like [`set`](Self::set) for a map, whose definition ends in the type of its values.
    pub fn map(&mut self, name: NftExpr, definition: impl Literal) -> &mut Set {
        let new = || Set::new(SetKind::Map, nft!("{}", definition));
        self.sets.entry(name).or_insert_with(new)
    }

    /// Like [`set`](Self::set) for a set that rules fill, whose definition has `flags dynamic`. What
    /// they have added outlives a restart. Never remove an element from it, as that may have expired.
    pub fn dynamic_set(&mut self, name: NftExpr, definition: impl Literal) -> &mut Set {
        let new = || Set::new(SetKind::Dynamic, nft!("{}", definition));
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
    pub(crate) fn is_dynamic(&self) -> bool {
        self.kind == SetKind::Dynamic
    }

    fn new(kind: SetKind, definition: NftExpr) -> Self {
        Self {
            kind,
            definition,
            elements: OrdMap::new(),
        }
    }

    pub fn insert(&mut self, element: Element) {
        self.elements.insert(element, None);
    }

    /// Adds `element : value` to a map.
    pub fn put(&mut self, element: Element, value: MapValue) {
        self.elements.insert(element, Some(value));
    }

    pub fn remove(&mut self, element: Element) {
        self.elements.remove(&element);
    }
}

impl Transport {
    pub const ALL: [Self; 3] = [Self::Tcp, Self::Udp, Self::Sctp];

    /// Returns the protocol's number. Rules use it, since `nft` would look a name up in
    /// /etc/protocols, which a container may lack.
    pub fn number(self) -> u16 {
        self as u16
    }

    pub(crate) fn from_number(number: u8) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|it| it.number() == u16::from(number))
    }

    /// Returns the workers' name for the protocol, if they can carry it.
    pub fn protocol(self) -> Option<Protocol> {
        match self {
            Self::Tcp => Some(Protocol::Tcp),
            Self::Udp => Some(Protocol::Udp),
            Self::Sctp => None,
        }
    }
}

impl From<Protocol> for Transport {
    fn from(protocol: Protocol) -> Self {
        match protocol {
            Protocol::Tcp => Self::Tcp,
            Protocol::Udp => Self::Udp,
        }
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
literals!(u16, u32, u64, usize, &'static str, NftExpr);
literals!(IpAddr, IpNet, SocketAddr, Mac, Transport);

/// A list of networks stands for an anonymous set, which must not be empty.
impl Literal for Vec<IpNet> {
    fn literal(&self) -> String {
        let networks = Vec::from_iter(self.iter().map(IpNet::to_string));
        format!("{{ {} }}", networks.join(", "))
    }
}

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
            Self::Set | Self::Dynamic => "set",
            Self::Map => "map",
        })
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
            Self::Sctp => "sctp",
        })
    }
}

impl fmt::Display for MapValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Goto(chain) => write!(f, "goto {chain}"),
            Self::Destination(address) => write!(f, "{} . {}", address.ip(), address.port()),
        }
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Number(number) => number.fmt(f),
            Self::Address(ip) => ip.fmt(f),
            Self::Network(network) => network.fmt(f),
            Self::Expiring(ip, seconds) => write!(f, "{ip} timeout {seconds}s"),
            Self::Addresses(source, destination) => write!(f, "{source} . {destination}"),
            Self::Port(protocol, port) => write!(f, "{} . {port}", protocol.number()),
            Self::Socket(ip, protocol, port) => write!(f, "{ip} . {} . {port}", protocol.number()),
            Self::Slot(ip, port, slot) => write!(f, "{ip} . {port} . {slot}"),
        }
    }
}
