//! What the opt-in forwarding modes need on the host: `notrack`, transparent mode, direct
//! server return (DSR) and offload.

pub(crate) mod direct;
mod notrack;
pub(crate) mod offload;
mod preparation;

use std::net::IpAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ringway_config::schema::{self, Change, Desired, Settings};
use ringway_host::process::LocalAddresses;
use ringway_host::{Feature, HostState, Marks, transparent};

pub(crate) use self::preparation::Preparation;

const LOCAL_ADDRESSES_TTL: Duration = Duration::from_millis(100);

/// The host state of the forwarding modes. Its settings are those that the process started with.
pub(crate) struct Modes {
    pub(crate) host_state: HostState,
    pub(crate) marks: Marks,
    pub(crate) route_table: u32,
    pub(crate) direct: direct::Direct,
    pub(crate) offload: offload::Offload,
    /// `None` unless `notrack` is on.
    notrack: Option<Feature>,
    transparent: Feature,
    was_transparent: AtomicBool,
    /// A cache of the host's addresses, with the time at which they were read.
    local: Mutex<Option<(Instant, LocalAddresses)>>,
}

impl Modes {
    pub(crate) fn new(settings: &Settings) -> Self {
        let host_state = HostState::new(settings.instance.clone());
        Self {
            marks: settings.mark_bits,
            route_table: settings.route_table,
            notrack: settings.notrack.then(|| host_state.feature("notrack")),
            transparent: host_state.feature("transparent"),
            was_transparent: AtomicBool::default(),
            direct: direct::Direct::new(&host_state, settings),
            offload: offload::Offload::new(settings),
            local: Mutex::default(),
            host_state,
        }
    }

    /// Declares the rules of transparent mode.
    pub(crate) fn allow_transparency(&self) {
        self.was_transparent.store(true, Relaxed);
        self.transparent
            .edit(|state| transparent::declare(state, self.marks, self.route_table));
    }

    /// Whether the rules of transparent mode have been declared.
    pub(crate) fn was_transparent(&self) -> bool {
        self.was_transparent.load(Relaxed)
    }

    /// Updates the `notrack` sets for a change of listeners.
    pub(crate) fn follow(&self, change: &Change, old: &Desired) {
        let Some(feature) = &self.notrack else {
            return;
        };
        if change.listeners.is_empty() {
            return;
        }
        feature.edit(|state| {
            let changed = || change.listeners.iter();
            for spec in changed().filter_map(|(name, _)| old.listeners.get(name)) {
                notrack::set_listening(state, spec, false);
            }
            for spec in changed().filter_map(|(_, new)| new.as_ref()) {
                notrack::set_listening(state, spec, true);
            }
        });
    }

    /// Returns the `SO_MARK` for listening sockets; 0 for none.
    pub(crate) fn listener_mark(&self) -> u32 {
        self.notrack.as_ref().map_or(0, |_| self.marks.untracked)
    }

    /// Returns the `SO_MARK` for sockets to a backend; 0 for none.
    ///
    /// A backend on an address of this host gets no mark. Its traffic may need NAT, as a NodePort's
    /// does, and its replies pass conntrack before any rule could tell that they are for us.
    pub(crate) fn backend_mark(&self, pool: &schema::Pool, backend: IpAddr) -> u32 {
        if pool.untracked {
            return self.marks.untracked;
        }
        if self.notrack.is_none() || pool.conntrack {
            return 0;
        }
        let mut local = self.local.lock();
        local.take_if(|(read, _)| read.elapsed() > LOCAL_ADDRESSES_TTL);
        let (_, local) = local.get_or_insert_with(|| (Instant::now(), LocalAddresses::now()));
        if local.contains(backend) {
            0
        } else {
            self.marks.untracked
        }
    }
}
