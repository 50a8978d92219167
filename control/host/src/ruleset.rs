//! What a feature wants the host to have. Plain data: [`HostState`](super::HostState) makes it so.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use ringway_lb::Protocol;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ruleset {
    /// All of them change in one transaction.
    pub tables: BTreeMap<Family, Table>,
    pub rules: BTreeSet<Rule>,
    pub routes: BTreeSet<Route>,
    pub tunnels: BTreeMap<Device, Tunnel>,
}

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
    /// Each keeps its count for as long as it is listed.
    pub counters: BTreeSet<NftExpr>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chain {
    /// As in `type filter hook prerouting priority raw`; `None` for a chain that is jumped to.
    pub hook: Option<NftExpr>,
    pub rules: Vec<NftExpr>,
    /// A change makes the chain anew, which puts it ahead of older hooks of the same priority.
    pub generation: u64,
}

/// A set, or a map from elements to the chains that they go to.
#[derive(Clone, Debug, PartialEq)]
pub struct Set {
    /// As in `type ipv4_addr; flags interval`.
    pub definition: &'static str,
    /// Shared between versions until it changes, so that comparing those is free.
    pub elements: Arc<BTreeMap<Element, Option<NftExpr>>>,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Element {
    Number(u32),
    Address(IpAddr),
    /// The networks of one set must not overlap.
    Modes(IpNet),
    Port(Protocol, u16),
    Socket(IpAddr, Protocol, u16),
}

/// Sends the packets that bear a mark to a routing table.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Rule {
    pub version: IpVersion,
    pub priority: u32,
    /// All of these bits are set; the others do not matter.
    pub mark: u32,
    /// `iif lo`
    pub from_this_host: bool,
    pub table: u32,
}

#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Route {
    pub table: u32,
    pub destination: IpNet,
    /// `None` delivers to this host.
    pub device: Option<Device>,
}

/// A VXLAN device that only sends.
#[derive(Clone, Debug, PartialEq)]
pub struct Tunnel {
    /// That of the outer packets.
    pub version: IpVersion,
    pub id: u32,
    pub port: u16,
    /// Where the frames for each address are sent.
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

/// A piece of nftables syntax. It comes from [`nft!`], so it holds no outside text.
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
        // Through `concat!`, the format cannot capture a variable unchecked.
        $crate::NftExpr::trusted(format!(
            concat!($format) $(, $crate::Literal::literal(&$value))*
        ))
    };
}

impl Ruleset {
    pub fn table(&mut self, family: Family) -> &mut Table {
        self.tables.entry(family).or_default()
    }
}

impl Table {
    /// The set of this name, which is made if there is none.
    pub fn set(&mut self, name: NftExpr, definition: &'static str) -> &mut Set {
        self.sets
            .entry(name)
            .or_insert_with(|| Set::new(definition))
    }
}

impl Chain {
    pub fn hooked(hook: NftExpr, rules: Vec<NftExpr>) -> Self {
        Self {
            hook: Some(hook),
            ..Self::plain(rules)
        }
    }

    pub fn plain(rules: Vec<NftExpr>) -> Self {
        Self {
            rules,
            ..Self::default()
        }
    }
}

impl Set {
    /// Whether rules add to it.
    pub fn is_dynamic(&self) -> bool {
        self.definition.contains("dynamic")
    }

    pub fn new(definition: &'static str) -> Self {
        Self {
            definition,
            elements: Arc::default(),
        }
    }

    pub fn insert(&mut self, element: Element) {
        Arc::make_mut(&mut self.elements).insert(element, None);
    }

    /// For a map, whose definition ends in `: verdict`.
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

    /// Chooses between two values.
    pub fn pick<T>(self, v4: T, v6: T) -> T {
        match self {
            Self::V4 => v4,
            Self::V6 => v6,
        }
    }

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
    /// For [`nft!`] alone.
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

/// The keyword that selects its header.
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
            Self::Modes(network) => network.fmt(f),
            Self::Port(protocol, port) => write!(f, "{} . {port}", number(protocol)),
            Self::Socket(ip, protocol, port) => write!(f, "{ip} . {} . {port}", number(protocol)),
        }
    }
}
