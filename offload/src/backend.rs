//! The programs of `ringway backend`, and their maps. `bpf/backend.c` opens with how they work.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr};

use aya::maps::lpm_trie::Key;
use aya::maps::{Array, HashMap, LpmTrie, Map, MapData, MapError};
use aya::{Ebpf, EbpfLoader};
use ipnet::IpNet;

use crate::error::Error;
use crate::programs::{Program, has_capabilities};

static OBJECT: &[u8] = aya::include_bytes_aligned!("../bpf/backend.o");

/// The most peers that a backend can have.
pub const SLOTS: usize = 256;

// These are values of `enum kind`.
const PROBE: u8 = 4;
const ANSWER: u8 = 5;

/// A VXLAN header with the id 1, and an Ethernet header with a `struct message` and the EtherType for
/// experiments.
const PROBE_HEADERS: [u8; 22] = [
    8, 0, 0, 0, 0, 0, 1, 0, 2, PROBE, 0, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0x88, 0xb5,
];

/// A `struct address`: an IPv6 address, or an IPv4 address that is mapped to one.
type Address = [u8; 16];

pub struct Programs {
    /// For the ingress of the host's own devices.
    pub from_link: Program,
    /// For the ingress of the VXLAN devices from the balancers.
    pub from_tunnel: Program,
    /// For the ingress of the VXLAN device to the peers.
    pub from_peer: Program,
    /// For the egress of every device.
    pub to_client: Program,
}

pub struct Maps {
    settings: Array<MapData, [u32; 3]>,
    vips: HashMap<MapData, Address, u8>,
    allowed: LpmTrie<MapData, Address, u8>,
    peers: HashMap<MapData, u32, [u8; 20]>,
    heard: HashMap<MapData, Address, u8>,
    stranger: Array<MapData, Address>,
    budget: Array<MapData, [u64; 3]>,
}

pub struct Settings {
    /// The index of the VXLAN device to the peers.
    pub device: u32,
    /// The largest packet that fits through it.
    pub mtu: u32,
    /// Whether some backend may be missing from the peers. A packet that no peer takes is then
    /// dropped, and draws no reset.
    pub is_incomplete: bool,
}

/// What has come from a peer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Heard {
    /// It has probed us, or another peer has told us of it.
    Probe,
    Answer,
}

/// Makes a UDP payload that a peer's programs answer. It tells that peer of two more.
pub fn probe(introduced: [IpAddr; 2]) -> Vec<u8> {
    [&PROBE_HEADERS, introduced.map(address).as_flattened()].concat()
}

/// Loads the programs, with empty maps of their own.
pub fn load() -> Result<(Programs, Maps), Error> {
    if !has_capabilities() {
        return Err(Error::NoCapability);
    }
    // The programs use only the kernel's stable interface, so they need no relocation.
    let loaded = EbpfLoader::new().btf(None).load(OBJECT);
    let object = &mut loaded.map_err(Error::load)?;
    let programs = Programs {
        from_link: Program::load(object, "from_link")?,
        from_tunnel: Program::load(object, "from_tunnel")?,
        from_peer: Program::load(object, "from_peer")?,
        to_client: Program::load(object, "to_client")?,
    };
    let maps = Maps {
        settings: take(object, "settings")?,
        vips: take(object, "vips")?,
        allowed: take(object, "allowed")?,
        peers: take(object, "peers")?,
        heard: take(object, "heard")?,
        stranger: take(object, "stranger")?,
        budget: take(object, "budget")?,
    };
    Ok((programs, maps))
}

impl Maps {
    pub fn configure(&mut self, settings: &Settings) -> Result<(), Error> {
        let record = [settings.device, settings.mtu, settings.is_incomplete.into()];
        self.settings.set(0, record, 0).map_err(Error::map)
    }

    pub fn add_vip(&mut self, vip: IpAddr) -> Result<(), Error> {
        self.vips.insert(address(vip), 1, 0).map_err(Error::map)
    }

    /// Lets the hosts of a network be peers.
    pub fn allow(&mut self, network: IpNet) -> Result<(), Error> {
        self.allowed.insert(&key(network), 1, 0).map_err(Error::map)
    }

    /// Undoes [`allow`](Self::allow) for the same network.
    pub fn disallow(&mut self, network: IpNet) -> Result<(), Error> {
        self.allowed.remove(&key(network)).map_err(Error::map)
    }

    /// Replaces the peers that packets are offered to. A peer must keep its slot, or a search that
    /// is under way could miss it.
    pub fn set_peers(&mut self, peers: &BTreeMap<u8, IpAddr>) -> Result<(), Error> {
        for slot in 0..=u8::MAX {
            let Some((&own_slot, &ip)) = peers.range(slot..).chain(peers).next() else {
                // The entry may be absent already.
                let _ = self.peers.remove(&slot.into());
                continue;
            };
            let mut record = [0; 20];
            record[..16].copy_from_slice(&address(ip));
            record[16..].copy_from_slice(&u32::from(own_slot).to_ne_bytes());
            let inserted = self.peers.insert(u32::from(slot), record, 0);
            inserted.map_err(Error::map)?;
        }
        Ok(())
    }

    /// Returns what has come from each peer since the last call.
    pub fn take_heard(&mut self) -> Vec<(IpAddr, Heard)> {
        let senders = Vec::from_iter(self.heard.keys().map_while(Result::ok));
        let take = |sender: Address| {
            let kind = self.heard.get(&sender, 0).ok()?;
            self.heard.remove(&sender).ok()?;
            let heard = match kind {
                ANSWER => Heard::Answer,
                _ => Heard::Probe,
            };
            Some((ip(sender), heard))
        };
        senders.into_iter().filter_map(take).collect()
    }

    /// Returns the last host that has sent a probe and is not allowed, if one has since the last
    /// call.
    pub fn take_stranger(&mut self) -> Option<IpAddr> {
        let stranger = self.stranger.get(&0, 0).ok().filter(|it| *it != [0; 16])?;
        self.stranger.set(0, [0; 16], 0).ok()?;
        Some(ip(stranger))
    }

    /// Counts the packets that were dropped because too many searches were under way.
    pub fn dropped(&self) -> u64 {
        self.budget.get(&0, 0).map_or(0, |[.., dropped]| dropped)
    }
}

fn take<T: TryFrom<Map, Error = MapError>>(object: &mut Ebpf, name: &str) -> Result<T, Error> {
    let map = object.take_map(name).expect("the object has this map");
    map.try_into().map_err(Error::load)
}

fn address(ip: IpAddr) -> Address {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    }
}

fn ip(address: Address) -> IpAddr {
    Ipv6Addr::from(address).to_canonical()
}

fn key(network: IpNet) -> Key<Address> {
    let host_bits = network.max_prefix_len() - network.prefix_len();
    Key::new(128 - u32::from(host_bits), address(network.network()))
}
