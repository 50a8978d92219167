//! Predicts which connections and flows a reload would end, for `ringway reload --dry-run`.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ringway_config::schema::{Change, Desired, Listener, Name, Pool};
use ringway_config::text::counted;
use ringway_lb::{Host, Networks, OnLoss, Phase, Protocol, Session, UdpOnRemoval};

use crate::report::filter::WORKER_TIMEOUT;
use crate::state::ProcessState;
use crate::views::PoolView;

const MAX_LISTED: usize = 20;

/// The parts of a change that can end a session. The workers test their sessions against it.
pub(super) struct Cuts {
    /// The backends that leave each pool, and whose TCP connections are then reset.
    closed: HashMap<Name, HashSet<SocketAddr>>,
    /// The listeners that change or leave.
    replaced: HashSet<Name>,
    /// The changed and new listeners, by each of their UDP ports.
    successors: HashMap<u16, Vec<(Host, Arc<Successor>)>>,
    /// The pool of each listener with UDP that stays as it is.
    unchanged: HashMap<Name, Option<Name>>,
    /// The backends that leave each pool.
    leaving: HashMap<Name, HashSet<SocketAddr>>,
    /// The pools that move a flow whose backend is not theirs.
    moving: HashSet<Name>,
}

/// A listener as the new file has it.
struct Successor {
    name: Name,
    pool: Option<Name>,
    allow: Option<Networks>,
    deny: Networks,
    udp_idle_timeout: Duration,
}

impl Cuts {
    pub(super) fn new(
        pools: &BTreeMap<Name, Arc<PoolView>>,
        change: &Change,
        new: &Desired,
    ) -> Self {
        let replaced = HashSet::from_iter(change.listeners.iter().map(|(name, _)| name.clone()));
        let stays = |(name, it): &(&Name, &Arc<Listener>)| {
            it.serves(Protocol::Udp) && !replaced.contains(*name)
        };
        let unchanged = new.listeners.iter().filter(stays);
        let moving = new
            .pools
            .iter()
            .filter(|(_, it)| it.udp_on_backend_removed == UdpOnRemoval::Move);
        let mut cuts = Self {
            closed: HashMap::new(),
            successors: HashMap::new(),
            unchanged: unchanged
                .map(|(name, it)| (name.clone(), pool_of_flows(it)))
                .collect(),
            leaving: HashMap::new(),
            moving: moving.map(|(name, _)| name.clone()).collect(),
            replaced,
        };
        for (name, spec) in &change.pools {
            let Some(old) = pools.get(name) else { continue };
            let addresses = leaving(old, spec.as_deref());
            if spec.as_ref().unwrap_or(&old.spec).on_backend_removed == OnLoss::Close {
                cuts.closed.insert(name.clone(), addresses.clone());
            }
            cuts.leaving.insert(name.clone(), addresses);
            cuts.moving.extend(spec.is_none().then(|| name.clone()));
        }
        for (name, listener) in &change.listeners {
            if let Some(listener) = listener {
                cuts.add_successor(name, listener);
            }
        }
        cuts
    }

    /// Asks the workers, and describes the sessions that would end. It blocks.
    pub(super) fn describe(self, process: &ProcessState) -> Vec<String> {
        let shared = Arc::new((self, [AtomicUsize::new(0), AtomicUsize::new(0)]));
        let (cuts, counts) = &*shared;
        let on_workers = shared.clone();
        let is_cut = move |session: &Session| {
            let (cuts, counts) = &*on_workers;
            let count = |_: &&str| _ = counts[session.protocol as usize].fetch_add(1, Relaxed);
            cuts.cause(session).inspect(count).is_some()
        };
        let (listed, stalled) = process
            .plane
            .list_sessions(is_cut, MAX_LISTED, WORKER_TIMEOUT);
        let [connections, flows] = counts.each_ref().map(|count| count.load(Relaxed));
        let mut lines = vec![match connections + flows {
            0 => "would cut no connection or flow".to_owned(),
            _ => format!(
                "would cut {} and {}:",
                counted(connections, "TCP connection"),
                counted(flows, "UDP flow")
            ),
        }];
        for session in &listed {
            let Session {
                protocol,
                client,
                listener,
                ..
            } = session;
            let backend = session.backend.as_ref().map_or("-", |(_, it, _)| &it.name);
            let cause = cuts.cause(session).unwrap_or_default();
            lines.push(format!(
                "  {protocol} {client} on {} to {backend}: {cause}",
                listener.name
            ));
        }
        if let more @ 1.. = (connections + flows).saturating_sub(listed.len()) {
            lines.push(format!("  and {more} more"));
        }
        if stalled > 0 {
            lines.push(format!(
                "that leaves out {}, which did not answer",
                counted(stalled, "worker")
            ));
        }
        lines
    }

    fn add_successor(&mut self, name: &Name, listener: &Listener) {
        let networks = |list: &Vec<_>| list.iter().copied().collect();
        let successor = Arc::new(Successor {
            name: name.clone(),
            pool: pool_of_flows(listener),
            allow: listener.allow.0.as_ref().map(networks),
            deny: networks(&listener.deny),
            udp_idle_timeout: listener.udp_idle_timeout,
        });
        let udp = listener
            .sockets()
            .iter()
            .filter(|it| it.protocol == Protocol::Udp);
        for address in udp.flat_map(|listen| listen.addresses()) {
            let on_port = self.successors.entry(address.port).or_default();
            on_port.push((address.host, successor.clone()));
        }
    }

    fn cause(&self, session: &Session) -> Option<&'static str> {
        const REMOVED: &str = "its backend is removed";
        let (pool, backend, _) = session.backend.as_ref()?;
        let is_in = |pools: &HashMap<Name, HashSet<SocketAddr>>| {
            pools
                .get(&*pool.name)
                .is_some_and(|it| it.contains(&backend.address))
        };
        if session.protocol == Protocol::Tcp {
            // A client that is still connecting is given another backend.
            let is_established = !matches!(session.phase, Phase::Queued | Phase::Connecting);
            return (is_established && is_in(&self.closed)).then_some(REMOVED);
        }
        let next_pool = if self.replaced.contains(&*session.listener.name) {
            let Some(successor) = self.successor_of(session) else {
                return Some("its port is closed");
            };
            let client = session.client.ip();
            if successor.deny.contains(client)
                || successor
                    .allow
                    .as_ref()
                    .is_some_and(|it| !it.contains(client))
            {
                return Some("its client is denied");
            }
            if session.idle >= successor.udp_idle_timeout {
                return Some("it has been idle for longer than the new udp_idle_timeout");
            }
            &successor.pool
        } else {
            self.unchanged.get(&*session.listener.name)?
        };
        let next_pool = next_pool.as_deref().unwrap_or(&pool.name);
        let cause = if next_pool == pool.name {
            is_in(&self.leaving).then_some(REMOVED)
        } else {
            Some("its listener has another pool")
        };
        cause.filter(|_| self.moving.contains(next_pool))
    }

    /// Finds the listener that would have a flow's address.
    fn successor_of(&self, session: &Session) -> Option<&Successor> {
        if session.peer != session.client {
            // The destination is the one in a PROXY header, so only the name is left to go by.
            let mut all = self.successors.values().flatten().map(|(_, it)| &**it);
            return all.find(|it| *it.name == *session.listener.name);
        }
        let host = Host::reached(session.destination, session.peer);
        let on_port = self.successors.get(&session.destination.port())?.iter();
        let found = on_port.filter(|(own, _)| own.covers(host));
        found
            .max_by_key(|(own, _)| *own == host)
            .map(|(_, it)| &**it)
    }
}

/// Returns the pool of a listener's flows. It is `None` for QUIC, whose flows keep their own.
fn pool_of_flows(listener: &Listener) -> Option<Name> {
    (!listener.reads_quic()).then(|| listener.pool.as_str().into())
}

/// Lists the addresses that a pool would lose. A DNS name that is new to it is not looked up, so it
/// is taken to have none of them.
fn leaving(old: &PoolView, new: Option<&Pool>) -> HashSet<SocketAddr> {
    let targets = new
        .iter()
        .flat_map(|pool| &pool.backends)
        .map(|it| &it.address);
    let fixed: HashSet<SocketAddr> = targets
        .clone()
        .filter_map(|it| it.fixed_address())
        .collect();
    let names: HashSet<String> = targets.map(ToString::to_string).collect();
    let entries = old.spec.backends.iter();
    let staying = entries.filter(|entry| names.contains(&entry.address.to_string()));
    let staying: HashSet<String> = staying.map(|entry| entry.label()).collect();
    let members = old
        .members()
        .filter(|(_, view)| !staying.contains(&view.entry_label));
    let addresses = members.map(|(member, _)| member.backend.address);
    addresses.filter(|it| !fixed.contains(it)).collect()
}
