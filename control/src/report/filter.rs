//! Selects sessions by an operator's filters, and refuses a name that stands for nothing.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ringway_config::schema::{self, Mode, matches_selector};
use ringway_config::text::{quote, suggest};
use ringway_lb::{Backend, Session};

use crate::error::CommandError;
use crate::protocol::admin::Filter;
use crate::state::ProcessState;
use crate::views::{ListenerView, PoolView};

/// How long the workers have to answer.
pub(crate) const WORKER_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) struct Matcher {
    filter: Filter,
    listeners: Vec<Arc<ListenerView>>,
    pools: Vec<Arc<PoolView>>,
    /// The labels of the entries that `filter.backend` names, each with its pool.
    entries: Vec<(String, String)>,
    /// Whether any session has the listener, the pool and the backend of `filter`. Such a name is
    /// valid even if it is no longer configured, since sessions outlive a removal.
    in_use: [AtomicBool; 3],
}

impl Matcher {
    pub(crate) fn new(process: &ProcessState, filter: Filter) -> Arc<Self> {
        let (listeners, pools) = process.views.lock().list_with_tproxy();
        let mut matcher = Self {
            filter,
            listeners,
            pools,
            entries: Vec::new(),
            in_use: Default::default(),
        };
        if let Some(name) = &matcher.filter.backend {
            let named = matcher.pools().flat_map(|pool| {
                let entries = pool.spec.backends.iter().filter(|it| it.is_named(name));
                entries.map(|it: &schema::Backend| (pool.serving.state().name.clone(), it.label()))
            });
            matcher.entries = named.collect();
        }
        Arc::new(matcher)
    }

    /// Returns the test that the workers run on their sessions.
    pub(crate) fn test(self: &Arc<Self>) -> impl Fn(&Session) -> bool + Send + Sync + use<> {
        let matcher = self.clone();
        move |session| matcher.matches(session)
    }

    /// Lists the configured pools that pass the filter.
    pub(crate) fn pools(&self) -> impl Clone + Iterator<Item = &Arc<PoolView>> {
        let wanted = self.filter.pool.as_ref();
        let pools = self.pools.iter();
        pools.filter(move |pool| wanted.is_none_or(|name| *name == pool.serving.state().name))
    }

    /// Whether a backend of `pool`, dialled at `address`, passes the filter.
    pub(crate) fn has_backend(&self, pool: &str, backend: &Backend, address: SocketAddr) -> bool {
        let is_selected = |selector: &String| matches_selector(&backend.name, address, selector);
        let mut entries = self.entries.iter();
        self.filter.backend.as_ref().is_none_or(is_selected)
            || entries.any(|(of, label)| of == pool && is_selected(label))
    }

    /// Fails if the filter has an unknown name, since an empty list for a mistyped one would read as
    /// "drained". Call it once every worker has run the test.
    pub(crate) fn check_names(&self) -> Result<(), CommandError> {
        let [has_listener, has_pool, has_backend] =
            self.in_use.each_ref().map(|it| it.load(Relaxed));
        let listeners = self.listeners.iter().map(|view| view.state.name.as_str());
        check(
            "listener",
            self.filter.listener.as_ref().filter(|_| !has_listener),
            listeners,
        )?;
        let pools = self.pools.iter().map(|view| &*view.serving.state().name);
        check(
            "pool",
            self.filter.pool.as_ref().filter(|_| !has_pool),
            pools,
        )?;

        // A DNS name is a backend even while it has no address.
        let is_known = has_backend || !self.entries.is_empty();
        let Some(name) = self.filter.backend.as_ref().filter(|_| !is_known) else {
            return Ok(());
        };
        let members = self.pools().flat_map(|pool| pool.serving.members());
        let removed = Vec::from_iter(
            self.pools()
                .flat_map(|it| it.serving.state().removed.in_use()),
        );
        let backends = members.map(|member| &member.backend).chain(&removed);
        if backends
            .clone()
            .any(|it| matches_selector(&it.name, it.address, name))
        {
            return Ok(());
        }
        check("backend", Some(name), backends.map(|it| it.name.as_str()))
    }

    /// Returns a warning if the filter selects a listener whose traffic no worker sees.
    pub(crate) fn unseen_traffic(&self) -> Option<String> {
        let Filter {
            listener, backend, ..
        } = &self.filter;
        let is_selected_pool = |view: &&Arc<PoolView>| {
            let name = &view.serving.state().name;
            let mut backends = view.serving.members().iter().map(|it| &it.backend);
            backend.is_none() || backends.any(|it| self.has_backend(name, it, it.address))
        };
        let pools = self.pools().filter(is_selected_pool);
        let pools: BTreeSet<&str> = pools.map(|it| &*it.serving.state().name).collect();
        let view = self.listeners.iter().find(|view| {
            (view.spec.in_kernel || view.spec.mode == Mode::DirectReturn)
                && listener
                    .as_ref()
                    .is_none_or(|name| *name == view.state.name)
                && view.spec.pools().any(|pool| pools.contains(pool))
        })?;
        let way = if view.spec.in_kernel {
            "the kernel path"
        } else {
            "direct return"
        };
        let name = quote(&view.state.name);
        Some(format!(
            "listener {name} uses {way}, so Ringway cannot see its connections"
        ))
    }

    fn matches(&self, session: &Session) -> bool {
        let Filter {
            listener,
            pool,
            backend,
            client,
        } = &self.filter;
        let dialled = session.backend.as_ref();
        let own_pool = session.queue.as_ref().or(dialled.map(|(pool, ..)| pool));
        let passes = [
            listener
                .as_ref()
                .is_none_or(|it| *it == session.listener.name),
            pool.as_ref()
                .is_none_or(|name| own_pool.is_some_and(|pool| *name == pool.name)),
            backend.is_none()
                || dialled.is_some_and(|(pool, backend, address)| {
                    self.has_backend(&pool.name, backend, *address)
                }),
        ];
        for (in_use, passes) in self.in_use.iter().zip(passes) {
            if passes && !in_use.load(Relaxed) {
                in_use.store(true, Relaxed);
            }
        }
        passes == [true; 3] && client.is_none_or(|it| it.contains(session.client))
    }
}

fn check<'a>(
    kind: &str,
    name: Option<&String>,
    known: impl Iterator<Item = &'a str>,
) -> Result<(), CommandError> {
    let Some(name) = name else { return Ok(()) };
    let known = BTreeSet::from_iter(known);
    if known.contains(name.as_str()) {
        return Ok(());
    }
    let hint = suggest(name, known);
    Err(CommandError::Usage(format!(
        "there is no {kind} {}; {hint}",
        quote(name)
    )))
}
