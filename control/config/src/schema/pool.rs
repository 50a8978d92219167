//! The keys of a pool and of its backends.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ringway_lb::proxy_header::Version;
use ringway_lb::{Backups, Balance, OnAllDown, OnLoss, PassiveHealth, PoolSettings, UdpOnRemoval};

use super::{Agent, BackendTls, Check, Target};
use crate::keys::parse::{
    self, Auto, duration, keyword, keywords, limit, number, or_auto, or_off, timeout,
};
use crate::keys::section::keys;
use crate::keys::show::Show;
use crate::keys::{Error, Result, ScopedIp, Section, Value};
use crate::text::{quote, split_port};

keys! {
    struct Pool {
        /// The backends, each an address or a table
        backends [Direct]: Vec<Backend> => backends,
        /// How a backend is chosen: round_robin, least_connections, maglev, client_ip or first
        balance("METHOD") [Direct, Service]: Balance = "round_robin" => keyword,
        /// With `first`: go back to an earlier backend once it is up again
        failback("BOOL") [Service]: bool = "true" => parse::boolean,
        /// How long a client's address keeps its backend after its last new connection or flow, or off
        sticky("DURATION"): Option<Duration> = "off" => or_off(timeout),
        /// Which backups take clients once no other backend is up: all, or the first that is up
        backups("WHICH") [Direct]: Backups = "all" => keyword,
        /// How long a backend has to accept a connection
        connect_timeout("DURATION") [Tcp, Service]: Duration = "2s" => timeout,
        /// How many other backends are tried after a failure to connect
        retries("N") [Service]: u32 = "2" => number(0, 100),
        /// The time over which a backend that has just come up gains its full share
        slow_start("DURATION") [Service]: Duration = "0s" => duration,
        /// How long a client waits while every backend is at its limit
        queue_timeout("DURATION") [Tcp, Service]: Duration = "5s" => duration,
        /// How many clients may wait while every backend is at its limit
        max_queue("N") [Tcp]: Option<u32> = "none" => or_off(number(0, 1_000_000_000)),
        /// What happens to the connections of a removed backend: drain or close
        on_backend_removed("ACTION") [Tcp, Service]: OnLoss = "drain" => keyword,
        /// What happens to the connections of a backend that fails its check: drain or close
        on_backend_down("ACTION") [Tcp, Service]: OnLoss = "drain" => keyword,
        /// What happens to the UDP flows of a removed backend: move or drain
        udp_on_backend_removed("ACTION") [Udp, Service]: UdpOnRemoval = "move" => keyword,
        /// What happens to new clients while every backend fails its check: reject or try
        on_all_down("ACTION") [Direct, Service]: OnAllDown = "reject" => keyword,
        /// Ejects a backend that fails clients: off, or a table
        passive_health("TABLE") [Service]: Option<Passive> = "{ fall = 3, duration = \"10s\" }" =>
            or_off(|value| Passive::parse(value.table()?)),
        /// The active check: off, tcp, http, https, udp, mysql, postgresql, redis, smtp, dns, or a table such as
        /// '{ kind = "http", path = "/healthz" }'
        health("CHECK") [Direct, Service]: Option<Arc<Check>> = "off" => or_off(|value| Check::read(value).map(Arc::new)),
        /// The agent that reports each backend's state and weight: off, a port, or a table
        agent [Direct]: Option<Arc<Agent>> = "off" => or_off(|value| Agent::read(value).map(Arc::new)),
        /// The PROXY header for TCP backends, whatever the listener says
        send_proxy: Auto<Option<Version>> = "auto" => or_auto(or_off(keyword)),
        /// Encrypts TCP to the backends: off, true, or a table
        tls: Option<BackendTls> = "off" => or_off(BackendTls::read),
        /// The addresses to connect from, in turn
        source_address("IP...") [Direct]: Auto<Vec<ScopedIp>> = "auto" => or_auto(|value| value.list(parse::ip)),
        /// How direct_return reaches a backend: none (on the same link) or vxlan
        encapsulation("KIND") [Direct]: Encapsulation = "none" => keyword,
        /// Leave its backends to conntrack in spite of `notrack`, as those behind NAT on this host need
        conntrack [Direct]: bool = "false" => parse::boolean,
    }
    derived {
        /// Whether its sockets bear our `SO_MARK` even without `notrack`, for a Kubernetes role's
        /// own rules.
        untracked: bool,
        /// Whether nftables chooses among its backends, for DNAT.
        in_kernel: bool,
    }
}

keys! {
    struct Backend {
        /// An address, a DNS name, an SRV name or a Unix socket.
        address: Target => Target::parse,
        /// What logs, metrics and commands call it.
        name: Auto<String> = "auto" => or_auto(parse::name),
        /// Its share of new clients.
        weight: u32 = "1" => number(0, 65_535),
        /// Used only while no other backend is up.
        backup: bool = "false" => parse::boolean,
        /// The address to probe, whatever the pool's check says.
        health_address: Option<ScopedIp> = "none" => or_off(parse::ip),
        /// The port to probe, whatever the pool's check says.
        health_port: Option<u16> = "none" => or_off(parse::port),
        /// The most TCP connections and UDP flows at once.
        max_connections: Option<u32> = "none" => or_off(limit),
    }
}

keys! {
    struct Passive {
        /// Failures in a row that eject a backend.
        fall: u32 = "3" => number(1, 1_000_000),
        /// How long it stays out.
        duration: Duration = "10s" => timeout,
    }
}

/// How direct return carries a packet to a backend.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Encapsulation {
    None,
    Vxlan,
}

keywords!(Encapsulation { "none" => Encapsulation::None, "vxlan" => Encapsulation::Vxlan });
keywords!(Balance {
    "round_robin" => Balance::RoundRobin,
    "least_connections" => Balance::LeastConnections,
    "maglev" => Balance::Maglev,
    "client_ip" => Balance::ClientIp,
    "first" => FIRST,
});
keywords!(Backups { "all" => Backups::All, "first" => Backups::First });
keywords!(OnLoss { "drain" => OnLoss::Drain, "close" => OnLoss::Close });
keywords!(UdpOnRemoval { "move" => UdpOnRemoval::Move, "drain" => UdpOnRemoval::Drain });
keywords!(OnAllDown { "reject" => OnAllDown::Reject, "try" => OnAllDown::Try });

/// `balance = "first"` as it is parsed; `failback` is a key of its own.
const FIRST: Balance = Balance::First { failback: true };

impl Pool {
    /// Lists the keys that have no effect in this pool, each with the setting that it would need.
    pub(crate) fn ineffective_keys(&self) -> Vec<(&'static str, &'static str)> {
        let mut ineffective = Vec::new();
        if self.balance != FIRST {
            ineffective.push(("failback", "balance = \"first\""));
        } else {
            ineffective.push(("slow_start", "a `balance` other than \"first\""));
        }
        if self.stays() {
            ineffective.push(("sticky", "`failback`, as all clients stay on one backend"));
        }
        if self.health.is_none() && self.agent.is_none() {
            ineffective.extend([("on_backend_down", "`health`"), ("on_all_down", "`health`")]);
        }
        ineffective
    }

    /// Whether the pool stays on one backend until that fails.
    pub fn stays(&self) -> bool {
        self.balance == FIRST && !self.failback
    }

    pub fn source_addresses(&self) -> impl Iterator<Item = ScopedIp> {
        self.source_address.get().into_iter().flatten().copied()
    }

    /// Returns the first `source_address` that can reach `target`.
    pub fn source_for(&self, target: SocketAddr) -> Option<ScopedIp> {
        self.source_addresses()
            .find(|source| source.can_reach(target))
    }

    /// Translates the keys into the data plane's settings.
    pub fn settings(&self, starting: bool) -> PoolSettings {
        let passive = self.passive_health.as_ref();
        PoolSettings {
            balance: match self.balance {
                FIRST => Balance::First {
                    failback: self.failback,
                },
                balance => balance,
            },
            backups: self.backups,
            affinity: self.sticky.filter(|_| !self.stays()),
            connect_timeout: self.connect_timeout,
            retries: self.retries,
            slow_start: self.slow_start,
            queue_timeout: self.queue_timeout,
            max_queue: self.max_queue,
            on_backend_removed: self.on_backend_removed,
            on_backend_down: self.on_backend_down,
            udp_on_backend_removed: self.udp_on_backend_removed,
            on_all_down: self.on_all_down,
            passive_health: passive
                .map(|&Passive { fall, duration }| PassiveHealth { fall, duration }),
            send_proxy: self.send_proxy.value(),
            source_addresses: self.source_addresses().map(Into::into).collect(),
            tls: self.tls.as_ref().map(BackendTls::encryption),
            starting,
        }
    }
}

impl Backend {
    /// Reads a table, or a bare address.
    pub fn read(value: &Value) -> Result<Self> {
        if value.text().is_ok() {
            return Ok(Self::at(Target::parse(value)?));
        }
        let table = value.table()?;
        let mut backend = Self::parse(table)?;
        if matches!(backend.address, Target::Srv(_)) && table.has("weight") {
            return Err(table.error("weight", "comes from the SRV records; remove it"));
        }
        backend.name = Auto(
            backend
                .name
                .value()
                .or_else(|| fixed_label(&backend.address)),
        );
        Ok(backend)
    }

    /// Makes a backend whose other keys have their defaults.
    pub fn at(address: Target) -> Self {
        Self {
            name: Auto(fixed_label(&address)),
            address,
            weight: 1,
            backup: false,
            health_address: None,
            health_port: None,
            max_connections: None,
        }
    }

    /// Whether an operator's `selector` is this entry's name or address, with or without its port.
    pub fn is_named(&self, selector: &str) -> bool {
        let address = self.address.to_string();
        let host = self.address.port().map(|_| split_port(&address).0);
        self.label() == selector || address == selector || host == Some(selector)
    }

    /// Returns the backend's name, or else its address. A label is unique within its pool.
    pub fn label(&self) -> String {
        let name = self.name.get().cloned();
        name.unwrap_or_else(|| self.address.to_string())
    }
}

impl Show for Backend {
    fn show(&self) -> String {
        if *self == Self::at(self.address.clone()) {
            self.address.show()
        } else {
            self.show_inline(&[])
        }
    }
}

impl Show for Passive {
    fn show(&self) -> String {
        self.show_inline(&[])
    }
}

/// Returns a permanent label for an address with an IPv6 zone. A zone is printed as its interface's
/// name, which may change, but a label must not change.
fn fixed_label(address: &Target) -> Option<String> {
    address.has_zone().then(|| address.to_string())
}

fn backends(value: &Value) -> Result<Vec<Backend>> {
    let backends = value.list(|item| Ok((Backend::read(item)?, item.origin.clone())))?;
    let mut labels = HashMap::new();
    for (backend, origin) in &backends {
        if let Some(first) = labels.insert(backend.label(), origin) {
            let hint = "give one a larger `weight`, or each its own `name`";
            let also = if first == origin {
                String::new()
            } else {
                format!(", also at {first}")
            };
            let cause = format!("{} is listed twice{also}; {hint}", quote(&backend.label()));
            return Err(Error::new(origin, cause));
        }
    }
    Ok(backends.into_iter().map(|(backend, _)| backend).collect())
}
