//! Finds this process's listeners and backends for the names in a predecessor's records.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use ringway_lb::handover::{BackendRecord, Binding, DetachedSession, HeldSlots, Limit, Record};
use ringway_lb::{Backend, ListenerState, PoolState};

use crate::protocol::framing::protocol_error;
use crate::protocol::handover::{LimitName, Session};
use crate::views::Views;

/// Finds listeners and backends by name. One that this process lacks gets a placeholder, so that
/// its connections carry on as they do when a reload removes it.
pub(crate) struct SessionResolver {
    workers: usize,
    pools: HashMap<String, ResolvedPool>,
}

struct ResolvedPool {
    state: Arc<PoolState>,
    /// Several entries of a pool can have one address.
    backends: HashMap<SocketAddr, Vec<Arc<Backend>>>,
}

impl SessionResolver {
    pub(crate) fn new(workers: usize) -> Self {
        Self {
            workers,
            pools: HashMap::new(),
        }
    }

    pub(crate) fn resolve_sessions<S>(
        &mut self,
        views: &Views,
        sessions: Vec<Session<Record>>,
        sockets: Vec<S>,
        mut bytes: &[u8],
    ) -> io::Result<Vec<DetachedSession<S>>> {
        let needed = sessions.iter().map(|session| session.record.sockets());
        if needed.sum::<usize>() != sockets.len() {
            return Err(protocol_error("connections without their sockets"));
        }
        let mut sockets = sockets.into_iter();
        let mut next_bytes = |len| {
            let part = bytes.split_off(..len).map(<[u8]>::to_vec);
            part.ok_or_else(|| protocol_error("connections without their unsent bytes"))
        };
        let unpack = |Session { record, unsent }: Session<Record>| {
            Ok(DetachedSession {
                sockets: sockets.by_ref().take(record.sockets()).collect(),
                unsent: [next_bytes(unsent[0])?, next_bytes(unsent[1])?],
                binding: Binding {
                    listener: self.listener(views, &record.listener),
                    backend: record
                        .backend
                        .as_ref()
                        .map(|named| self.backend(views, named)),
                },
                held_slots: HeldSlots::default(),
                record,
            })
        };
        let sessions: io::Result<Vec<_>> = sessions.into_iter().map(unpack).collect();
        let sessions = sessions?;
        if !sessions.iter().all(DetachedSession::has_usable_tls) {
            return Err(protocol_error("TLS keys of an unknown kind"));
        }
        Ok(sessions)
    }

    pub(super) fn limit(&mut self, views: &Views, name: &LimitName) -> Limit {
        match name {
            LimitName::Listener(name) => Limit::Listener(self.listener(views, name)),
            LimitName::Client(name, client) => Limit::Client(self.listener(views, name), *client),
            LimitName::Backend(named) => {
                let (pool, backend) = self.backend(views, named);
                Limit::Backend(pool, backend)
            }
        }
    }

    fn listener(&self, views: &Views, name: &str) -> Arc<ListenerState> {
        views.states.listener(name, self.workers)
    }

    fn backend(&mut self, views: &Views, named: &BackendRecord) -> (Arc<PoolState>, Arc<Backend>) {
        let pool = self
            .pools
            .entry(named.pool.clone())
            .or_insert_with_key(|name| ResolvedPool::new(name, views));
        let at_address = pool.backends.entry(named.address).or_insert_with(|| {
            let removed = &pool.state.removed;
            let placeholder = removed
                .take(&named.name, named.address)
                .unwrap_or_else(|| Backend::new(&named.name, named.address, self.workers));
            removed.insert(placeholder.clone());
            vec![placeholder]
        });
        let same_name = at_address.iter().find(|found| found.name == named.name);
        (
            pool.state.clone(),
            same_name.unwrap_or(&at_address[0]).clone(),
        )
    }
}

impl ResolvedPool {
    fn new(name: &str, views: &Views) -> Self {
        let view = views.pools.get(name);
        let mut backends: HashMap<_, Vec<_>> = HashMap::new();
        for member in view.iter().flat_map(|view| view.serving.members()) {
            let backend = member.backend.clone();
            backends.entry(backend.address).or_default().push(backend);
        }
        Self {
            state: views.states.pool(name),
            backends,
        }
    }
}
