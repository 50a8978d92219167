//! The listener and pool keys that a Kubernetes Service may have, and their defaults.

use std::sync::Arc;

use ringway_lb::Protocol;
use ringway_lb::proxy_header::Version;

use super::merge::Overrides;
use crate::keys::{Error, Origin, Result, Section, Table, Value};
use crate::schema::{Kind, Listener, Pool};

/// Whoever may edit a Service may set these, so none names a file or an address of the host, or
/// takes its descriptors.
const LISTENER_KEYS: [&str; 15] = [
    "send_proxy",
    "send_proxy_udp",
    "accept_proxy_from",
    "allow",
    "deny",
    "max_connections",
    "max_connections_per_client",
    "idle_timeout",
    "keepalive",
    "handshake_timeout",
    "half_close_timeout",
    "udp_idle_timeout",
    "udp_max_flows",
    "udp_replies",
    "udp_requests",
];

const POOL_KEYS: [&str; 12] = [
    "balance",
    "failback",
    "connect_timeout",
    "retries",
    "slow_start",
    "queue_timeout",
    "on_backend_removed",
    "on_backend_down",
    "udp_on_backend_removed",
    "on_all_down",
    "passive_health",
    "health",
];

/// Where a Service's defaults are not a file's. Conntrack lets a half-closed connection wait an
/// hour, and a caller that a NetworkPolicy turns away must not get a pod ejected for everyone.
const SERVICE_DEFAULTS: [(&str, &str); 2] =
    [("half_close_timeout", "1h"), ("passive_health", "off")];

const BACKEND_LIMIT: &str = "a limit on a backend, which a Service cannot have";

/// The keys of one port. It has no address and no backend yet.
#[derive(Clone, Debug)]
pub struct Rules {
    pub listener: Listener,
    pub pool: Pool,
}

/// What holds for a port without annotations: the listener and pool flags.
#[derive(Clone, Debug)]
pub struct Defaults {
    keys: Table,
    rules: Rules,
}

impl Defaults {
    pub fn new(overrides: &Overrides) -> Result<Self> {
        let mut keys = Table::default();
        for (key, text) in SERVICE_DEFAULTS {
            keys.set(key, Value::new(text, Origin::Default));
        }
        for (key, value) in (overrides.listener.entries.iter()).chain(&overrides.pool.entries) {
            if !all_keys().any(|known| known == key) {
                return Err(
                    value.error("has no meaning for Services; leave it out with --kubernetes")
                );
            }
            keys.set(key, value.clone());
        }
        let rules = Rules::parse(&keys)?;
        Ok(Self { keys, rules })
    }

    pub fn listener(&self) -> &Listener {
        &self.rules.listener
    }

    /// A warning for each flag that no annotation could give an effect.
    pub fn unused_flags(&self) -> Option<Error> {
        let flag = self.keys.get("queue_timeout")?;
        Some(flag.error(format!("has no effect without {BACKEND_LIMIT}")))
    }

    /// These defaults under a port's annotations.
    pub fn with<'a>(
        &self,
        annotations: impl ExactSizeIterator<Item = (&'a str, &'a Value)>,
    ) -> Rules {
        if annotations.len() == 0 {
            return self.rules.clone();
        }
        let mut keys = self.keys.clone();
        for (key, value) in annotations {
            keys.set(key, value.clone());
        }
        // Each value has passed alone, and no key's parser looks at another key.
        Rules::parse(&keys).unwrap_or_else(|_| self.rules.clone())
    }
}

impl Rules {
    /// Whether nobody at all is let in.
    pub fn is_closed(&self) -> bool {
        let Listener { allow, deny, .. } = &self.listener;
        let denies_all = |is_ipv6| {
            (deny.iter()).any(|net| net.prefix_len() == 0 && net.addr().is_ipv6() == is_ipv6)
        };
        allow.0.as_ref().is_some_and(Vec::is_empty) || denies_all(false) && denies_all(true)
    }

    pub fn parse(keys: &Table) -> Result<Self> {
        // A listener needs an address and a pool a backend; these are dropped again.
        let part = |own: &[&str], required: &str| {
            let mut table = keys.clone();
            table.entries.retain(|(key, _)| own.contains(&key.as_str()));
            table.set(required, Value::new("127.0.0.1:1", Origin::Default));
            table
        };
        let mut listener = Listener::parse(&part(&LISTENER_KEYS, "listen"))?;
        let mut pool = Pool::parse(&part(&POOL_KEYS, "backends"))?;
        (listener.listen, pool.backends) = (Vec::new(), Vec::new());
        Ok(Self { listener, pool })
    }

    /// What `key` needs to have an effect, if that is missing. Nodes are probed without `health`.
    pub fn lack_of(&self, key: &str, backends_are_nodes: bool) -> Option<&'static str> {
        match key {
            "queue_timeout" => Some(BACKEND_LIMIT),
            "handshake_timeout" if self.listener.accept_proxy_from.is_empty() => {
                Some("`accept-proxy-from`")
            }
            "on_backend_down" | "on_all_down" if backends_are_nodes => None,
            _ => {
                let mut idle = self.pool.ineffective_keys().into_iter();
                idle.find_map(|(idle, lacks)| (idle == key).then_some(lacks))
            }
        }
    }

    /// Drops the header of the other protocol, and has probes send the one that is left.
    pub fn fit(&mut self, protocol: Option<Protocol>) {
        let listener = &mut self.listener;
        match protocol {
            Some(Protocol::Udp) => listener.send_proxy = None,
            _ => listener.send_proxy_udp = None,
        }
        if let Some(check) = self.pool.health.as_mut().map(Arc::make_mut) {
            check.traffic_header = match check.kind {
                Kind::Udp => listener.send_proxy_udp.map(|_| Version::V2),
                _ => listener.send_proxy,
            };
        }
    }
}

pub fn all_keys() -> impl Iterator<Item = &'static str> {
    LISTENER_KEYS.into_iter().chain(POOL_KEYS)
}
