//! The keys of a listener.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use ringway_lb::proxy_header::Version;
use ringway_lb::{DatagramHeader, Networks, OnLimit, Protocol, Rate, ReplyPorts};

use super::rate::rate;
use super::{AnnounceMethod, Certificate, FirstBytes, Listen, Name, Preference, Sni, StartTls};
use crate::keys::parse::{
    self, Auto, keyword, keywords, limit, networks, number, or_auto, or_off, timeout,
};
use crate::keys::section::keys;
use crate::keys::show::{self, Show};
use crate::keys::{Result, Section, Value};

keys! {
    struct Listener {
        /// Where to listen: tcp://:80, udp://192.0.2.1:53, udp://[::1]:5000-5100
        listen("ADDRESS...") [Direct]: Vec<Listen> => |value: &Value| value.list(Listen::parse),
        // The loader turns `to` into a pool, so the field holds nothing.
        /// The backends: 10.0.0.1:80, db.internal:5432, srv://_db._tcp.internal
        to("BACKEND...") [Direct]: () = "" => |_: &Value| Ok(()),
        /// The pool that takes the traffic. With `to`, it bears the listener's name
        pool [Direct]: String = "" => |value: &Value| value.text().map(str::to_owned),
        /// The pool for each TLS server name; `pool` then takes the other names
        sni: Sni = "off" => Sni::read,
        /// Applies `sni` to the UDP addresses too, by the name in a QUIC client's first packets
        quic [Udp]: bool = "false" => parse::boolean,
        /// The pool for each way to begin without TLS
        first_bytes [Tcp]: FirstBytes = "off" => FirstBytes::read,
        /// The pool for clients that send nothing until handshake_timeout
        on_silence [Tcp]: Option<String> = "off" => or_off(|value: &Value| value.text().map(str::to_owned)),
        /// The protocol in which clients ask for TLS first: off or postgresql
        starttls("PROTOCOL") [Tcp]: Option<StartTls> = "off" => or_off(keyword),
        /// Terminates TLS: off, or a table such as '{ cert = "chain.pem", key = "key.pem" }'
        tls("TABLE"): Vec<Certificate> = "off" => Certificate::read_all,
        /// How traffic is carried: proxy, transparent (from the client's address) or direct_return
        mode("MODE") [Direct]: Mode = "proxy" => keyword,
        /// The PROXY header for TCP backends: off, v1 or v2
        send_proxy("VERSION") [Tcp, Service]: Option<Version> = "off" => or_off(keyword),
        /// Which datagrams of a UDP flow carry a PROXY v2 header: off, every or first
        send_proxy_udp("WHICH") [Udp, Service]: Option<DatagramHeader> = "off" => or_off(keyword),
        /// Peers that must send a PROXY header; no other is believed
        accept_proxy_from("CIDR...") [Service]: Vec<IpNet> = "none" => networks,
        /// The clients that are let in
        allow("CIDR...") [Direct, Service]: Allow = "all" => allow,
        /// The clients that are refused, whatever `allow` says
        deny("CIDR...") [Direct, Service]: Vec<IpNet> = "none" => networks,
        /// The most TCP connections at once
        max_connections("N") [Tcp, Service]: Option<u32> = "none" => or_off(limit),
        /// What happens to a client beyond max_connections or total_max_connections: reject, or wait
        /// in the backlog
        on_limit("ACTION") [Tcp]: OnLimit = "reject" => keyword,
        /// The most TCP connections at once from one address
        max_connections_per_client("N") [Tcp, Service]: Option<u32> = "none" => or_off(limit),
        /// The most new connections and UDP flows in any span of time, such as 500/s or 10/3s
        rate_limit("RATE") [Service]: Option<Rate> = "none" => or_off(rate),
        /// The same for each IPv4 address and each IPv6 /64
        rate_limit_per_client("RATE") [Service]: Option<Rate> = "none" => or_off(rate),
        /// Ends a TCP connection that has carried nothing for this long
        idle_timeout("DURATION") [Tcp, Service]: Option<Duration> = "off" => or_off(timeout),
        /// The quiet time before TCP keepalive probes start, or off
        keepalive("DURATION") [Tcp, Service]: Option<Duration> = "60s" => or_off(keepalive),
        /// How long a client has for its PROXY header and its TLS handshake
        handshake_timeout("DURATION") [Tcp, Service]: Duration = "5s" => timeout,
        /// Ends a half-closed connection that has been silent for this long
        half_close_timeout("DURATION") [Tcp, Service]: Duration = "5m" => timeout,
        /// Ends a UDP flow that has carried nothing for this long
        udp_idle_timeout("DURATION") [Udp, Service]: Duration = "60s" => timeout,
        /// The most UDP flows; beyond it the longest idle is evicted
        udp_max_flows("N") [Udp, Service]: u32 = "65536" => limit,
        /// Ends a flow once each request has had this many replies (DNS: 1, syslog: 0)
        udp_replies("N") [Udp, Service]: Option<u32> = "none" => or_off(number(0, 1_000_000)),
        /// Chooses a backend anew after this many requests
        udp_requests("N") [Udp, Service]: Option<u32> = "none" => or_off(limit),
        /// The ports of a backend that may reply: same, or any as TFTP needs
        udp_reply_ports("WHICH") [Udp]: ReplyPorts = "same" => keyword,
        /// With auto, the kernel carries lasting flows between nearby peers, past this host's firewall
        offload("WHEN"): OffloadMode = "off" => keyword,
        /// Offloads a TCP connection only if its two round-trip times add up to less than this
        offload_max_rtt("DURATION") [Tcp]: Duration = "1ms" => parse::between(Duration::from_micros(1), Duration::MAX),
        /// Draws clients to its addresses while they can be served: l2, or route for a BGP daemon
        announce [Direct]: Option<AnnounceMethod> = "off" => or_off(keyword),
        /// Sockets for each address; auto is one, or one for each worker on a single UDP port
        shards("N"): Auto<u32> = "auto" => or_auto(number(1, 1024)),
    }
    derived {
        /// Whether TPROXY rules deliver the listener's traffic to a shared socket. Its own
        /// addresses are then not bound.
        captured: bool,
        /// Whether nftables carries the listener's traffic by DNAT, so that no worker sees it.
        in_kernel: bool,
        /// How well this balancer suits its announced addresses.
        preference: Preference,
        /// Whether its backends have just changed, so that their probes may be out of date.
        awaits_probes: bool,
        /// Its SCTP addresses, which only DNAT can carry.
        sctp: Vec<SocketAddr>,
        /// The backends that see our address (SNAT) even in transparent mode.
        masquerade_backends: Vec<IpNet>,
        /// Rules by source network. The first that contains the peer applies.
        source_overrides: Vec<SourceOverride>,
    }
}

/// Another pool and mode for the clients from some networks.
#[derive(Clone, Debug, PartialEq)]
pub struct SourceOverride {
    pub peers: Arc<Networks>,
    pub pool: Name,
    pub mode: Mode,
    pub masquerade_backends: Vec<IpNet>,
}

/// How a listener forwards: from our address, from the client's, or by direct server return (DSR).
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Mode {
    Proxy,
    Transparent,
    DirectReturn,
}

/// Whether the kernel may carry a listener's established flows.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum OffloadMode {
    Off,
    Auto,
}

keywords!(OffloadMode { "off" => OffloadMode::Off, "auto" => OffloadMode::Auto });
keywords!(Mode {
    "proxy" => Mode::Proxy,
    "transparent" => Mode::Transparent,
    "direct_return" => Mode::DirectReturn,
});
keywords!(OnLimit { "reject" => OnLimit::Reject, "wait" => OnLimit::Wait });
keywords!(ReplyPorts { "same" => ReplyPorts::Same, "any" => ReplyPorts::Any });
keywords!(Version { "v1" => Version::V1, "v2" => Version::V2 });
keywords!(DatagramHeader { "every" => DatagramHeader::Every, "first" => DatagramHeader::First });

impl Listener {
    /// Returns the addresses that need a socket. Direct return and DNAT need none, since they
    /// intercept packets before those would reach a socket.
    pub fn sockets(&self) -> &[Listen] {
        match self.mode {
            Mode::Proxy | Mode::Transparent if !self.in_kernel => &self.listen,
            _ => &[],
        }
    }

    /// Returns the name of the default pool. Only a listener with routes may have none.
    pub fn fallback(&self) -> Option<&str> {
        Some(&*self.pool).filter(|pool| !pool.is_empty())
    }

    /// Lists each of its pools once, the fall-back first. There is at least one.
    pub fn pools(&self) -> impl Iterator<Item = &str> {
        let named = self.sni.0.values().chain(self.pools_without_tls());
        let named = named.filter(|pool| **pool != self.pool);
        let named: BTreeSet<&str> = named.map(String::as_str).collect();
        self.fallback().into_iter().chain(named)
    }

    /// Lists the pools of `first_bytes` and `on_silence`.
    pub fn pools_without_tls(&self) -> impl Iterator<Item = &String> {
        self.first_bytes.0.values().chain(&self.on_silence)
    }

    /// Whether what a client says first may choose its pool.
    pub fn has_routes(&self) -> bool {
        !self.sni.0.is_empty() || self.pools_without_tls().next().is_some()
    }

    /// Whether it answers a request for TLS. That needs a use for the hello.
    pub fn starts_tls(&self) -> bool {
        self.starttls.is_some() && !(self.sni.0.is_empty() && self.tls.is_empty())
    }

    /// Whether the listener routes datagrams by `sni`.
    pub fn reads_quic(&self) -> bool {
        self.quic && !self.sni.0.is_empty() && self.serves(Protocol::Udp)
    }

    pub fn sends_datagrams_to(&self, pool: &str) -> bool {
        self.pool == pool && self.serves(Protocol::Udp)
            || self.reads_quic() && self.sni.0.values().any(|it| it == pool)
    }

    /// Lists the keys that are for a protocol which the listener does not serve.
    pub fn keys_lacking(&self, protocol: Protocol) -> Vec<&'static str> {
        let mut keys = Self::keys_of(protocol);
        let is_read = |key: &str| key == "handshake_timeout" && self.reads_quic();
        keys.retain(|key| !self.serves(protocol) && !is_read(key));
        keys
    }

    pub fn serves(&self, protocol: Protocol) -> bool {
        self.listen.iter().any(|listen| listen.protocol == protocol)
    }
}

/// The clients that are let in. `None` admits everyone, and an empty list no one.
#[derive(Clone, Debug, PartialEq)]
pub struct Allow(pub Option<Vec<IpNet>>);

impl Show for Allow {
    fn show(&self) -> String {
        match &self.0 {
            None => show::string("all"),
            Some(networks) if networks.is_empty() => show::string("none"),
            Some(networks) => networks.show(),
        }
    }
}

fn allow(value: &Value) -> Result<Allow> {
    if value.is(&["all"]) {
        return Ok(Allow(None));
    }
    match networks(value)? {
        // Some would read an empty list as "no rule", and others as "no one".
        empty if empty.is_empty() && !value.is(&["none"]) => {
            Err(value.error("names no network; write \"all\", \"none\" or some CIDRs"))
        }
        networks => Ok(Allow(Some(networks))),
    }
}

/// Parses `TCP_KEEPIDLE`, which the kernel counts in whole seconds, up to 32,767.
fn keepalive(value: &Value) -> Result<Duration> {
    parse::between(Duration::from_secs(1), Duration::from_hours(9))(value)
}
