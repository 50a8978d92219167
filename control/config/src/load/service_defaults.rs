//! The listener and pool keys that a Kubernetes Service may have, and their defaults.

use std::sync::Arc;

use ringway_lb::Protocol;

use super::merge::Overrides;
use crate::keys::{Data, Error, Origin, Result, Section, Table, Tag, Value};
use crate::schema::{Listener, Pool};

/// The defaults that differ between a Service and a file. A half-closed connection may wait an
/// hour, as it may in conntrack. Passive health is off, because one client that a NetworkPolicy
/// blocks would otherwise get a pod ejected for all clients.
const SERVICE_DEFAULTS: [(&str, &str); 2] =
    [("half_close_timeout", "1h"), ("passive_health", "off")];

const BACKEND_LIMIT: &str = "a limit on a backend, which a Service cannot have";

/// The listener and pool keys of one Service port, with no address and no backend yet.
#[derive(Clone, Debug)]
pub struct Rules {
    pub listener: Listener,
    pub pool: Pool,
}

/// The keys of a port without annotations, which come from the listener and pool flags.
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
        let listener_flags = overrides.listener.entries.iter();
        for (key, value) in listener_flags.chain(&overrides.pool.entries) {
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

    /// Warns of `--queue-timeout`, which cannot affect any Service, whatever its annotations.
    pub(crate) fn unused_flags(&self) -> Option<Error> {
        let flag = self.keys.get("queue_timeout")?;
        Some(flag.error(format!("has no effect without {BACKEND_LIMIT}")))
    }

    /// Lays a port's annotations over these defaults.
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
        // This should not fail: each annotation was validated by itself, and no key's parser looks
        // at another key.
        Rules::parse(&keys).unwrap_or_else(|_| self.rules.clone())
    }
}

impl Rules {
    /// Whether nobody at all is let in.
    pub fn is_closed(&self) -> bool {
        let Listener { allow, deny, .. } = &self.listener;
        let denies_all = |is_ipv6| {
            deny.iter()
                .any(|net| net.prefix_len() == 0 && net.addr().is_ipv6() == is_ipv6)
        };
        allow.0.as_ref().is_some_and(Vec::is_empty) || denies_all(false) && denies_all(true)
    }

    pub fn parse(keys: &Table) -> Result<Self> {
        Ok(Self {
            listener: parse_part(keys, "listen")?,
            pool: parse_part(keys, "backends")?,
        })
    }

    /// If `key` has no effect, returns what else must be set for it to have one. Backends that are
    /// Nodes get health checks even without `health`.
    pub fn lack_of(&self, key: &str, backends_are_nodes: bool) -> Option<&'static str> {
        match key {
            "queue_timeout" => Some(BACKEND_LIMIT),
            "handshake_timeout" if self.listener.accept_proxy_from.is_empty() => {
                Some("`accept-proxy-from`")
            }
            "on_backend_down" | "on_all_down" if backends_are_nodes => None,
            _ => {
                let mut ineffective = self.pool.ineffective_keys().into_iter();
                ineffective.find_map(|(ineffective, lacks)| (ineffective == key).then_some(lacks))
            }
        }
    }

    /// Adapts the rules to a port's protocol. Clears the other protocol's PROXY header option, and
    /// makes health checks send the same header as the traffic.
    pub fn fit(&mut self, protocol: Option<Protocol>) {
        let listener = &mut self.listener;
        match protocol {
            Some(Protocol::Udp) => listener.send_proxy = None,
            _ => listener.send_proxy_udp = None,
        }
        if let Some(check) = self.pool.health.as_mut().map(Arc::make_mut) {
            check.set_traffic_header(listener.send_proxy, listener.send_proxy_udp);
        }
    }
}

/// Lists the keys that an annotation may set.
pub fn all_keys() -> impl Iterator<Item = &'static str> {
    Listener::keys_with(Tag::Service).chain(Pool::keys_with(Tag::Service))
}

/// Parses those of `keys` that belong to section `S`. The required key named by `addresses` is set
/// to an empty list, which the planner fills in later.
fn parse_part<S: Section>(keys: &Table, addresses: &str) -> Result<S> {
    let mut table = keys.clone();
    table
        .entries
        .retain(|(key, _)| S::keys_with(Tag::Service).any(|own| own == key));
    table.set(addresses, Value::of(Data::List(vec![]), Origin::Default));
    S::parse(&table)
}
