//! The steps from a Service to listeners and pools that both planners share.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use ipnet::IpNet;
use ringway_config::schema::{Change, Desired, Listen, Listener, Name, Pool};
use ringway_config::text::{cidr, quote};
use ringway_host::IpVersion;
use ringway_lb::{Host, Protocol};

use crate::objects::{Id, Port, Service};
use crate::warning::{EventReason, Warning};

/// The listeners and pools that serve one Service.
#[derive(Default)]
pub struct Resources {
    pub(crate) listeners: BTreeMap<Name, Listener>,
    pub(crate) pools: BTreeMap<Name, Pool>,
}

/// The names of the [`Resources`] in effect, kept to work out the next change.
#[derive(Default)]
pub struct ResourceNames {
    listeners: Box<[Name]>,
    pools: Box<[Name]>,
}

impl Resources {
    /// Adds to `change` the steps that replace `old` with these resources. With `must_bind`,
    /// unchanged listeners are included, so that addresses that failed to bind are retried.
    pub fn replace(
        self,
        old: &ResourceNames,
        current: &Desired,
        must_bind: bool,
        change: &mut Change,
    ) -> ResourceNames {
        let Change { listeners, pools } = change;
        ResourceNames {
            listeners: diff(
                &old.listeners,
                self.listeners,
                &current.listeners,
                must_bind,
                listeners,
            ),
            pools: diff(&old.pools, self.pools, &current.pools, false, pools),
        }
    }
}

/// Names a listener or pool: `namespace/name:port`, the suffix, and `/ipv6` for that family.
pub(crate) fn name(service: &Service, port: &Port, suffix: &str, version: IpVersion) -> Name {
    let family = version.pick("", "/ipv6");
    format!("{}:{}{suffix}{family}", service.id, port.label()).into()
}

/// Returns the Service that a listener or pool of this name belongs to.
pub fn service_of(name: &str) -> Option<Id> {
    let (namespace, name) = name.split_once(':')?.0.split_once('/')?;
    Some(Id::new(namespace, name))
}

pub(crate) fn listen(protocol: Protocol, address: SocketAddr) -> Listen {
    Listen {
        protocol,
        host: Host::Ip(address.ip()),
        ports: address.port()..=address.port(),
    }
}

/// Returns the port's protocol, or warns if it is one that we cannot serve.
pub(crate) fn protocol(port: &Port, warnings: &mut Vec<Warning>) -> Option<Protocol> {
    if port.protocol.is_none() {
        let message = format!("{port} is not served, since Ringway proxies only TCP and UDP");
        warnings.push(Warning::new(EventReason::UnsupportedProtocol, message));
    }
    port.protocol
}

/// Parses `loadBalancerSourceRanges`. `None` admits every client; an invalid range admits none.
pub(crate) fn source_ranges(service: &Service, warnings: &mut Vec<Warning>) -> Option<Vec<IpNet>> {
    let read = |text: &String| {
        cidr(text).or_else(|| {
            let message = format!(
                "loadBalancerSourceRanges: {} is not a network, and lets no one in",
                quote(text)
            );
            warnings.push(Warning::new(EventReason::InvalidSourceRange, message));
            None
        })
    };
    let ranges = &service.source_ranges;
    (!ranges.is_empty()).then(|| ranges.iter().filter_map(read).collect())
}

/// Narrows the listener's `allow` list to the [`source_ranges`].
pub(crate) fn restrict(listener: &mut Listener, ranges: Option<&[IpNet]>) {
    if let Some(ranges) = ranges {
        let own = listener.allow.0.as_deref();
        listener.allow.0 =
            Some(own.map_or_else(|| ranges.to_vec(), |own| intersection(own, ranges)));
    }
}

/// Returns the networks that both lists cover. Two networks are either nested or disjoint.
fn intersection(these: &[IpNet], those: &[IpNet]) -> Vec<IpNet> {
    let within = |inner: &[IpNet], outer: &[IpNet]| -> Vec<IpNet> {
        let outer: BTreeSet<IpNet> = outer.iter().copied().collect();
        let is_inside = |net: &IpNet| {
            std::iter::successors(Some(*net), IpNet::supernet).any(|wider| outer.contains(&wider))
        };
        inner.iter().copied().filter(is_inside).collect()
    };
    [within(these, those), within(those, these)].concat()
}

/// Adds to `steps` the changes that replace the entries named in `old` with `new`. With `restate`,
/// it adds the unchanged entries too. Returns the names in `new`.
fn diff<T: PartialEq>(
    old: &[Name],
    new: BTreeMap<Name, T>,
    current: &BTreeMap<Name, Arc<T>>,
    restate: bool,
    steps: &mut Vec<(Name, Option<Arc<T>>)>,
) -> Box<[Name]> {
    let removed = old.iter().filter(|name| !new.contains_key(*name));
    steps.extend(removed.map(|name| (name.clone(), None)));
    let step = |(name, value): (Name, T)| {
        let known = current.get_key_value(&name);
        let name = known.map_or(name, |(name, _)| name.clone());
        if restate || known.is_none_or(|(_, known)| **known != value) {
            steps.push((name.clone(), Some(Arc::new(value))));
        }
        name
    };
    new.into_iter().map(step).collect()
}
