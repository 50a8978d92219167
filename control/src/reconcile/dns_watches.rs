//! The DNS names in use, each followed once however many pools have it.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use ringway_config::schema::{Name, Target};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tracing::{info, warn};

use super::event::Event;
use crate::dns::{Outcome, Query, Record, Resolver, Service};
use crate::protocol::handover::{SavedName, SavedRecord};
use crate::task::Task;

pub(super) struct DnsWatches {
    pub(super) resolver: Resolver,
    events: mpsc::UnboundedSender<Event>,
    watches: HashMap<Query, DnsWatch>,
    /// The names that a pool has released, which may have no user left.
    released: Vec<Query>,
    /// The old process's answers, which serve until we have our own.
    inherited: HashMap<Query, Vec<Record>>,
}

pub(super) struct DnsWatch {
    /// The last good answer.
    pub(super) records: Vec<Record>,
    /// Why the last look-up failed, if it did.
    pub(super) error: Option<String>,
    pools: HashSet<Name>,
    _task: Task,
}

impl DnsWatch {
    /// Whether the first look-up is still under way.
    pub(super) fn is_pending(&self) -> bool {
        self.records.is_empty() && self.error.is_none()
    }
}

impl DnsWatches {
    pub(super) fn new(runtime: Handle, events: mpsc::UnboundedSender<Event>) -> Self {
        Self {
            resolver: Resolver::new(runtime),
            events,
            watches: HashMap::new(),
            released: Vec::new(),
            inherited: HashMap::new(),
        }
    }

    /// Returns the last good answers, for a handover.
    pub(super) fn save(&self) -> Vec<SavedName> {
        let record = |it: &Record| SavedRecord {
            ip: it.ip,
            scope_id: Some(it.zone).filter(|&zone| zone != 0),
            host: it.host.to_string(),
            service: it.service.map(|srv| [srv.port, srv.priority, srv.weight]),
        };
        let name = |(query, watch): (&Query, &DnsWatch)| {
            let (Query::Host(name) | Query::Srv(name)) = query;
            SavedName {
                name: name.to_string(),
                is_srv: matches!(query, Query::Srv(_)),
                records: watch.records.iter().map(record).collect(),
            }
        };
        self.watches.iter().map(name).collect()
    }

    /// Replaces the inherited answers.
    pub(super) fn inherit(&mut self, names: Vec<SavedName>) {
        let record = |saved: SavedRecord| Record {
            ip: saved.ip,
            zone: saved.scope_id.unwrap_or(0),
            host: saved.host.into(),
            service: saved.service.map(|[port, priority, weight]| Service {
                port,
                priority,
                weight,
            }),
        };
        let answer = |saved: SavedName| {
            let kind = if saved.is_srv {
                Query::Srv
            } else {
                Query::Host
            };
            let records = saved.records.into_iter().map(record).collect();
            (kind(saved.name.into()), records)
        };
        self.inherited = names.into_iter().map(answer).collect();
    }

    /// Keeps `target` resolved for `pool`, unless it is an IP address.
    pub(super) fn follow(&mut self, target: &Target, pool: &Name) {
        let Some(query) = query_for(target) else {
            return;
        };
        let watch = self.watches.entry(query).or_insert_with_key(|query| {
            let events = self.events.clone();
            let asked = query.clone();
            let report = move |outcome| drop(events.send(Event::Resolved(asked.clone(), outcome)));
            let _task = self.resolver.follow(query.clone(), report);
            DnsWatch {
                records: self.inherited.remove(query).unwrap_or_default(),
                error: None,
                pools: HashSet::new(),
                _task,
            }
        });
        watch.pools.insert(pool.clone());
    }

    /// Undoes [`Self::follow`]. The name keeps its answer until [`Self::forget_unused`].
    pub(super) fn release(&mut self, target: &Target, pool: &Name) {
        if let Some(query) = query_for(target)
            && let Some(watch) = self.watches.get_mut(&query)
        {
            watch.pools.remove(pool);
            self.released.push(query);
        }
    }

    /// Stops resolving the released names that no pool has taken up again.
    pub(super) fn forget_unused(&mut self) {
        for query in std::mem::take(&mut self.released) {
            if let Entry::Occupied(watch) = self.watches.entry(query)
                && watch.get().pools.is_empty()
            {
                watch.remove();
            }
        }
    }

    /// Returns the watch of a name, or `None` for an IP address.
    pub(super) fn get(&self, target: &Target) -> Option<&DnsWatch> {
        self.watches.get(&query_for(target)?)
    }

    /// Stores the outcome of a look-up, and returns the pools that use the name.
    pub(super) fn record(&mut self, query: &Query, outcome: Outcome) -> Vec<Name> {
        let Some(watch) = self.watches.get_mut(query) else {
            return Vec::new();
        };
        let (Query::Host(name) | Query::Srv(name)) = query;
        let name = &**name;
        match outcome {
            Ok(records) => {
                info!(name, addresses = records.len(), "name resolved");
                watch.records = records;
                watch.error = None;
            }
            Err(reason) => {
                let addresses_kept = watch.records.len();
                warn!(name, reason, addresses_kept, "name does not resolve");
                watch.error = Some(reason);
            }
        }
        watch.pools.iter().cloned().collect()
    }

    /// About how many sockets look-ups need at once.
    pub(super) fn descriptors(&self) -> usize {
        Resolver::descriptors(self.watches.len())
    }
}

fn query_for(target: &Target) -> Option<Query> {
    match target {
        Target::Ip(_) | Target::Unix(_) => None,
        Target::Name(name, _) => Some(Query::Host(name.as_str().into())),
        Target::Srv(name) => Some(Query::Srv(name.as_str().into())),
    }
}
