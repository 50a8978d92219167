//! The listener and pool keys that a Kubernetes Service may have, and their defaults.

use std::sync::Arc;

use ringway_lb::Protocol;

use super::merge::Overrides;
use crate::keys::{Data, Error, Origin, Result, Section, Table, Tag, Value};
use crate::schema::{Listener, Pool, Settings};

/// The defaults that differ between a Service and a file. A half-closed connection may wait an
/// hour, as it may in conntrack. Passive health is off, because one client that a NetworkPolicy
/// blocks would otherwise get a pod ejected for all clients.
const SERVICE_DEFAULTS: [(&str, &str); 2] =
    [("half_close_timeout", "1h"), ("passive_health", "off")];

const BACKEND_LIMIT: &str = "a limit on a backend, which a Service cannot have";
pub(super) const THE_PROXY: &str = "the proxy, which service_path = \"kernel\" rules out";

/// The keys that DNAT can honour. [`Defaults::for_kernel`] keeps the same ones.
const KERNEL_KEYS: [&str; 5] = ["allow", "deny", "slow_start", "health", "on_all_down"];

/// The listener and pool keys of one Service port, with no address and no backend yet.
#[derive(Clone, Debug, PartialEq)]
pub struct Rules {
    pub listener: Listener,
    pub pool: Pool,
}

/// The keys of a port without annotations, which come from the listener and pool flags.
#[derive(Clone, Debug)]
pub struct Defaults {
    keys: Table,
    rules: Rules,
    /// The rules without any flag.
    built_in: Rules,
}

impl Defaults {
    pub fn new(overrides: &Overrides) -> Result<Self> {
        let mut keys = Table::default();
        for (key, text) in SERVICE_DEFAULTS {
            keys.set(key, Value::new(text, Origin::Default));
        }
        let built_in = Rules::parse(&keys)?;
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
        Ok(Self {
            keys,
            rules,
            built_in,
        })
    }

    pub fn listener(&self) -> &Listener {
        &self.rules.listener
    }

    /// Warns of the flags that cannot affect any Service, whatever its annotations.
    pub(crate) fn unused_flags(&self, settings: &Settings) -> Vec<Error> {
        let mut unused = vec![("queue_timeout", BACKEND_LIMIT)];
        if settings.never_proxies() {
            let keys = self.rules.needing_proxy_beyond(&self.built_in);
            unused.extend(keys.map(|key| (key, THE_PROXY)));
        }
        let warning = |(key, lacks)| {
            let flag = self.keys.get(key)?;
            Some(flag.error(format!("has no effect without {lacks}")))
        };
        unused.into_iter().filter_map(warning).collect()
    }

    /// Lists the keys of a port that only the proxy can honour. With each, it says whether the
    /// value comes from an annotation, and not from a flag.
    pub fn needing_proxy(
        &self,
        rules: &Rules,
        protocol: Option<Protocol>,
    ) -> Vec<(&'static str, bool)> {
        if *rules == self.built_in {
            return Vec::new();
        }
        let mut foreign = Vec::new();
        for other in [Protocol::Tcp, Protocol::Udp] {
            if protocol != Some(other) {
                foreign.extend(Listener::keys_of(other));
                foreign.extend(Pool::keys_of(other));
            }
        }
        let annotated = Vec::from_iter(rules.needing_proxy_beyond(&self.rules));
        let keys = rules.needing_proxy_beyond(&self.built_in);
        keys.filter(|key| !foreign.contains(key))
            .map(|key| (key, annotated.contains(&key)))
            .collect()
    }

    /// Returns the part of `rules` that DNAT can honour.
    pub fn for_kernel(&self, Rules { listener, pool }: Rules) -> Rules {
        let mut rules = self.built_in.clone();
        rules.listener.allow = listener.allow;
        rules.listener.deny = listener.deny;
        rules.pool.slow_start = pool.slow_start;
        rules.pool.health = pool.health;
        rules.pool.on_all_down = pool.on_all_down;
        // Traffic gets no PROXY header, so the health check must send none.
        rules.fit(None);
        rules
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

    /// Lists the keys that need the proxy, have an effect, and differ from those of `base`.
    fn needing_proxy_beyond(&self, base: &Self) -> impl Iterator<Item = &'static str> {
        let listener = Listener::keys_with(Tag::Service);
        let listener = listener.filter(|key| self.listener.differs_in(&base.listener, key));
        let pool = Pool::keys_with(Tag::Service);
        let pool = pool.filter(|key| self.pool.differs_in(&base.pool, key));
        let needs_proxy =
            |key: &&str| !KERNEL_KEYS.contains(key) && self.lack_of(key, false).is_none();
        listener.chain(pool).filter(needs_proxy)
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
