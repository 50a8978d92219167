//! The flags and variables of `ringway backend`.

use std::net::IpAddr;

use ipnet::IpNet;
use ringway_host::Instance;
use tracing::Level;

use super::address::Target;
use super::keywords::LogFormat;
use super::pool::Encapsulation;
use super::settings::instance;
use crate::keys::parse::{self, keyword};
use crate::keys::section::keys;
use crate::keys::{Result, ScopedIp, Section, Table, Value};

/// The most entries in each list. The BPF maps have room for them.
const MAX_ENTRIES: usize = 256;

keys! {
    struct BackendSettings {
        /// The addresses of the direct_return listeners, which this host is to hold, with commas between
        /// them; at least one is needed
        vip("IP..."): Vec<ScopedIp> = "off" => off_or_list(vip),
        /// The pool's backends that run this command, by address or DNS name; it may include this host
        peers("HOST..."): Vec<Target> = "off" => off_or_list(peer),
        /// The networks from which other backends may join, besides those in --peers
        allow_peers("NETWORK..."): Vec<IpNet> = "off" => parse::networks,
        /// The UDP port on which the backends reach each other
        peer_port("PORT"): u16 = "7248" => parse::port,
        /// The pool's encapsulation: none or vxlan
        encapsulation("KIND"): Encapsulation = "none" => keyword,
        /// The balancers' VXLAN network identifier
        vxlan_id("N"): u32 = "1" => parse::number(0, 0xff_ffff),
        /// The balancers' VXLAN port
        vxlan_port("PORT"): u16 = "4789" => parse::port,
        /// The name that tags this process's devices and programs
        instance("NAME"): Instance = "backend" => instance,
        /// The log's format: text or json
        log_format("FORMAT"): LogFormat = "text" => keyword,
        /// The least that is logged: error, warn, info, debug or trace
        log_level("LEVEL"): Level = "info" => keyword,
    }
}

impl BackendSettings {
    /// Parses the keys, and checks that they go together.
    pub fn read(table: &Table) -> Result<Self> {
        let settings = Self::parse(table)?;
        if settings.vip.is_empty() {
            let cause = "is needed; name the listener's address, as in --vip 192.0.2.10";
            return Err(table.error("vip", cause));
        }
        for (key, len) in [
            ("vip", settings.vip.len()),
            ("peers", settings.peers.len()),
            ("allow_peers", settings.allow_peers.len()),
        ] {
            if len > MAX_ENTRIES {
                let cause = format!("has {len} entries; list at most {MAX_ENTRIES}");
                return Err(table.error(key, cause));
            }
        }
        let mut peers = settings.peers.iter().filter_map(Target::socket_address);
        if let Some(peer) = peers.find(|peer| settings.vips().any(|vip| vip == peer.ip())) {
            let cause = format!("{} is a VIP; name the backend's own address", peer.ip());
            return Err(table.error("peers", cause));
        }
        let mut vxlan_keys = ["vxlan_id", "vxlan_port"].into_iter();
        match (
            settings.encapsulation,
            vxlan_keys.find(|key| table.has(key)),
        ) {
            (Encapsulation::None, Some(key)) => {
                Err(table.error(key, "needs --encapsulation vxlan; add that, or remove it"))
            }
            (Encapsulation::Vxlan, _) if settings.peer_port == settings.vxlan_port => {
                Err(table.error("peer_port", "is the VXLAN port too; choose another"))
            }
            _ => Ok(settings),
        }
    }

    pub fn vips(&self) -> impl Iterator<Item = IpAddr> {
        self.vip.iter().map(|vip| vip.ip())
    }
}

fn off_or_list<T>(item: fn(&Value) -> Result<T>) -> impl Fn(&Value) -> Result<Vec<T>> {
    move |value| {
        let list = parse::or_off(|value| value.list(item))(value)?;
        Ok(list.unwrap_or_default())
    }
}

fn vip(value: &Value) -> Result<ScopedIp> {
    if value.text()?.parse::<IpNet>().is_ok() {
        return Err(value.invalid("has a prefix length; write the address alone"));
    }
    let vip = parse::ip(value)?;
    let ip = vip.ip();
    let is_of_link = match ip {
        IpAddr::V4(ip) => ip.is_broadcast(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    };
    if vip.has_zone() || is_of_link || ip.is_unspecified() || ip.is_loopback() || ip.is_multicast()
    {
        return Err(value.invalid("cannot be a VIP; name the address that clients connect to"));
    }
    Ok(vip)
}

fn peer(value: &Value) -> Result<Target> {
    if value.text()?.parse::<IpNet>().is_ok() {
        return Err(value.invalid("is a network; give it to --allow-peers, and name hosts here"));
    }
    let peer = Target::parse(value);
    let peer = peer.map_err(|_| value.invalid("is neither an IP address nor a DNS name"))?;
    if !peer.lacks_port() || peer.has_zone() {
        return Err(value.invalid("is not a plain address or DNS name; write no port or zone"));
    }
    Ok(peer)
}
