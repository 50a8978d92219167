//! A set of backends with their health, prepared for choosing.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::queue::Queue;
use super::round_robin::WeightedRoundRobin;
use super::{Affinity, Backend, BackendId, MAGLEV_SLOTS, PassiveHealth, RemovedBackends, maglev};
use crate::addr::scope_id;
use crate::proxy_header::Version;
use crate::time::Time;
use crate::tls_client::BackendTlsConfig;

/// A pool at one moment. It is immutable: build a new one when its members, their health or its
/// settings change.
pub struct Pool {
    pub(crate) state: Arc<PoolState>,
    pub(crate) settings: PoolSettings,
    pub(super) members: Vec<Member>,
    /// The primaries that may take new clients, then the backups, together or one by one. An empty
    /// tier is left out.
    pub(super) tiers: Vec<Tier>,
    /// Indices into `members`, in the order of their backends' ids.
    by_id: Vec<u32>,
    /// Whether no backend is up and `on_all_down` says to try them anyway.
    trying_all: bool,
    /// A number that changes with the pool's configuration, and not with its health.
    pub(crate) revision: u64,
}

/// The part of a pool that outlives a change: its name, queue and balancing state.
#[derive(Default)]
pub struct PoolState {
    pub name: String,
    pub removed: RemovedBackends,
    pub(crate) queue: Queue,
    pub(super) turn: AtomicU64,
    /// The id of the backend that `first` without failback stays on.
    pub(super) current: AtomicU64,
    /// This is called on any thread when `current` has changed, so it must not block.
    pub on_failover: OnceLock<Box<dyn Fn() + Send + Sync>>,
    source_turn: AtomicUsize,
    pub(super) affinity: OnceLock<Box<Affinity>>,
    /// The latest Maglev tables of the primaries and of the backups, which a rebuilt pool reuses.
    maglev: Mutex<[Weak<maglev::Table>; 2]>,
}

#[derive(Clone, Debug, Eq, PartialEq)]
pub struct PoolSettings {
    pub balance: Balance,
    pub backups: Backups,
    /// The affinity timeout. A client address keeps its backend, while that takes new clients,
    /// until the address has opened no session for this long.
    pub affinity: Option<Duration>,
    pub connect_timeout: Duration,
    pub retries: u32,
    pub slow_start: Duration,
    pub queue_timeout: Duration,
    pub max_queue: Option<u32>,
    pub on_backend_removed: OnLoss,
    pub on_backend_down: OnLoss,
    pub udp_on_backend_removed: UdpOnRemoval,
    pub on_all_down: OnAllDown,
    pub passive_health: Option<PassiveHealth>,
    /// Overrides the listener's PROXY header version, if set. `Some(None)` switches the header off.
    pub send_proxy: Option<Option<Version>>,
    /// The addresses to dial from, in turn, each for the backends of its family. For a family that
    /// has none, the kernel chooses.
    pub source_addresses: Vec<SocketAddr>,
    /// TLS towards the backends. It applies to TCP only.
    pub tls: Option<BackendTlsConfig>,
    /// Whether the first health checks or DNS look-ups are still running. Until some backend is up,
    /// clients wait instead of being refused.
    pub starting: bool,
}

#[derive(Clone)]
pub struct Member {
    pub backend: Arc<Backend>,
    /// The backend's relative share of new clients. With 0 it gets none.
    pub weight: u32,
    pub backup: bool,
    /// The limit on TCP connections and UDP flows together.
    pub max_connections: Option<u32>,
    pub status: Status,
    /// When slow start began, or `None` for full weight at once.
    pub up_since: Option<Time>,
    /// The `SO_MARK` of sockets to this backend, or 0 for none.
    pub mark: u32,
    /// The DNS name that resolved to this backend, which TLS expects in its certificate.
    pub host: Option<Arc<str>>,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Status {
    Up,
    /// The backend gets no new clients. Its connections and flows stay.
    Draining,
    /// The backend gets no new clients. Its flows move, and its connections follow
    /// `on_backend_down`.
    Down,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Balance {
    RoundRobin,
    LeastConnections,
    Maglev,
    ClientIp,
    /// Takes the first member, in configured order, that is below its limit.
    First {
        failback: bool,
    },
}

/// Which backups take clients once no primary can.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Backups {
    All,
    First,
}

/// What happens to the TCP connections of a backend that is removed or goes down.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum OnLoss {
    Drain,
    Close,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum UdpOnRemoval {
    Move,
    Drain,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum OnAllDown {
    Reject,
    Try,
}

pub(super) struct Tier {
    /// Indices into the pool's members.
    pub(super) candidates: Vec<u32>,
    pub(super) method: Method,
}

pub(super) enum Method {
    RoundRobin(WeightedRoundRobin),
    Maglev(Arc<maglev::Table>),
    LeastConnections,
    InOrder,
}

impl Pool {
    pub fn new(state: Arc<PoolState>, settings: PoolSettings, members: Vec<Member>) -> Self {
        let in_state = |member: &Member, status| member.status == status && member.weight > 0;
        let trying_all = settings.on_all_down == OnAllDown::Try
            && !settings.starting
            && !members.iter().any(|member| in_state(member, Status::Up));
        let wanted = if trying_all { Status::Down } else { Status::Up };

        let indices = || 0..members.len() as u32;
        let [primaries, mut backups] = [false, true].map(|backup| {
            Vec::from_iter(indices().filter(|&index| {
                let member = &members[index as usize];
                member.backup == backup && in_state(member, wanted)
            }))
        });
        let later_backups = match settings.backups {
            Backups::All => Vec::new(),
            Backups::First => backups.split_off(backups.len().min(1)),
        };
        let balanced = |candidates| Tier::new(&state, settings.balance, &members, candidates);
        let alone = |index| Tier {
            candidates: vec![index],
            method: Method::InOrder,
        };
        let tiers = [primaries, backups].into_iter().filter_map(balanced);
        let tiers = Vec::from_iter(tiers.chain(later_backups.into_iter().map(alone)));
        // Fail over now, without waiting for a client. Otherwise an idle node would return to the
        // old backend when it recovers.
        let is_undecided = trying_all || settings.starting && state.current.load(Relaxed) == 0;
        if settings.balance == (Balance::First { failback: false }) && !is_undecided {
            let candidates = tiers.iter().flat_map(|tier| &tier.candidates);
            let mut backends = candidates.map(|&index| &members[index as usize].backend);
            let first = backends.clone().next();
            let current = state.current.load(Relaxed);
            if let Some(first) = first.filter(|_| backends.all(|it| it.id.0 != current)) {
                state.stay_on(first);
            }
        }
        let mut by_id: Vec<u32> = indices().collect();
        by_id.sort_unstable_by_key(|&index| members[index as usize].backend.id);
        Self {
            state,
            settings,
            members,
            tiers,
            by_id,
            trying_all,
            revision: 0,
        }
    }

    /// Sets the revision, which must be new whenever the pool's configuration changes.
    pub fn with_revision(self, revision: u64) -> Self {
        Self { revision, ..self }
    }

    pub fn state(&self) -> &Arc<PoolState> {
        &self.state
    }

    pub fn settings(&self) -> &PoolSettings {
        &self.settings
    }

    pub fn members(&self) -> &[Member] {
        &self.members
    }

    /// Lists the members that get new clients.
    pub fn candidates(&self) -> impl Iterator<Item = &Member> {
        let indices = self.tiers.iter().take(1).flat_map(|tier| &tier.candidates);
        indices.map(|&index| &self.members[index as usize])
    }

    /// Returns the backend that `first` without failback stays on.
    pub fn stays_on(&self) -> Option<&Backend> {
        let member = self.member(BackendId(self.state.current.load(Relaxed)))?;
        (self.settings.balance == Balance::First { failback: false }).then_some(&*member.backend)
    }

    /// Returns the backend to which `first` sends new clients while it has room.
    pub fn active_backend(&self, now: Time) -> Option<&Backend> {
        let Balance::First { .. } = self.settings.balance else {
            return None;
        };
        let indices = self.tiers.iter().flat_map(|tier| &tier.candidates);
        let backends = indices.map(|&index| &*self.members[index as usize].backend);
        let current = self.stays_on().map(|backend| backend.id);
        backends.min_by_key(|backend| (backend.is_ejected(now), Some(backend.id) != current))
    }

    /// Lists the members on which UDP flows may stay.
    pub fn members_keeping_flows(&self) -> impl Iterator<Item = &Member> {
        let members = self.members.iter();
        members.filter(|member| self.keeps_flows_on(member.backend.id))
    }

    /// Returns the index of the member that owns each Maglev slot, or `None` if the pool does not
    /// balance by hash or has no usable backend.
    pub fn maglev_slots(&self) -> Option<Vec<u32>> {
        let slots = 0..MAGLEV_SLOTS;
        slots.map(|slot| self.maglev_owner(slot)).collect()
    }

    /// Returns the entry of [`maglev_slots`](Self::maglev_slots) for one slot.
    pub(crate) fn maglev_owner(&self, slot: usize) -> Option<u32> {
        let tier = self.tiers.first()?;
        match &tier.method {
            Method::Maglev(table) => Some(tier.candidates[table.owner(slot)]),
            _ => None,
        }
    }

    /// Whether clients should wait for the first backend to come up.
    pub fn is_starting(&self) -> bool {
        self.settings.starting && self.tiers.is_empty()
    }

    pub(crate) fn member(&self, id: BackendId) -> Option<&Member> {
        let member = |index: u32| &self.members[index as usize];
        let id_of = |&index: &u32| member(index).backend.id;
        let found = self.by_id.binary_search_by_key(&id, id_of);
        found.ok().map(|position| member(self.by_id[position]))
    }

    /// Whether a UDP flow may stay on this backend.
    pub(crate) fn keeps_flows_on(&self, id: BackendId) -> bool {
        match self.member(id) {
            Some(member) => member.status != Status::Down || self.trying_all,
            None => self.settings.udp_on_backend_removed == UdpOnRemoval::Drain,
        }
    }

    /// Whether a new QUIC connection may join a flow to this backend.
    pub(crate) fn takes_clients_on(&self, id: BackendId) -> bool {
        let is_open = |member: &Member| member.status != Status::Draining && member.weight > 0;
        self.member(id).is_some_and(is_open) && self.keeps_flows_on(id)
    }

    /// The addresses that `target` may be dialled from, starting with the one whose turn it is.
    pub(crate) fn sources_for(
        &self,
        target: SocketAddr,
    ) -> impl Iterator<Item = Option<SocketAddr>> {
        let can_reach = move |source: &SocketAddr| {
            let zones = [scope_id(*source), scope_id(target)];
            source.is_ipv4() == target.is_ipv4() && (zones[0] == zones[1] || zones.contains(&0))
        };
        let sources = self.settings.source_addresses.iter().copied();
        let usable = sources.filter(can_reach);
        let count = usable.clone().count();
        let first = match count {
            0 | 1 => 0,
            _ => self.state.source_turn.fetch_add(1, Relaxed) % count,
        };
        let kernels_choice = (count == 0).then_some(None);
        let in_turn = usable.cycle().skip(first).take(count);
        in_turn.map(Some).chain(kernels_choice)
    }
}

impl PoolState {
    pub fn new(name: impl Into<String>) -> Arc<Self> {
        Arc::new(Self {
            name: name.into(),
            ..Self::default()
        })
    }

    /// Makes `backend` the one that `first` without failback stays on.
    pub fn stay_on(&self, backend: &Backend) {
        if self.current.swap(backend.id.0, Relaxed) != backend.id.0
            && let Some(notify) = self.on_failover.get()
        {
            notify();
        }
    }

    /// Returns the affinity table, which is made when the first client needs it.
    pub fn affinity(&self) -> Option<&Affinity> {
        self.affinity.get().map(|table| &**table)
    }

    /// How many connections wait for a backend to have room.
    pub fn queued(&self) -> usize {
        self.queue.len()
    }
}

impl Default for PoolSettings {
    fn default() -> Self {
        Self {
            balance: Balance::RoundRobin,
            backups: Backups::All,
            affinity: None,
            connect_timeout: Duration::from_secs(2),
            retries: 2,
            slow_start: Duration::ZERO,
            queue_timeout: Duration::from_secs(5),
            max_queue: None,
            on_backend_removed: OnLoss::Drain,
            on_backend_down: OnLoss::Drain,
            udp_on_backend_removed: UdpOnRemoval::Move,
            on_all_down: OnAllDown::Reject,
            passive_health: Some(PassiveHealth::default()),
            send_proxy: None,
            source_addresses: Vec::new(),
            tls: None,
            starting: false,
        }
    }
}

impl Member {
    /// A primary of weight 1 that is up.
    pub fn new(backend: Arc<Backend>) -> Self {
        Self {
            backend,
            weight: 1,
            backup: false,
            max_connections: None,
            status: Status::Up,
            up_since: None,
            mark: 0,
            host: None,
        }
    }
}

impl Tier {
    fn new(
        state: &PoolState,
        balance: Balance,
        members: &[Member],
        candidates: Vec<u32>,
    ) -> Option<Self> {
        let is_backup = members[*candidates.first()? as usize].backup;
        let method = match balance {
            Balance::RoundRobin => {
                let weights = candidates.iter().map(|&i| members[i as usize].weight);
                Method::RoundRobin(WeightedRoundRobin::new(&weights.collect::<Vec<_>>()))
            }
            Balance::Maglev | Balance::ClientIp => {
                let chosen = candidates.iter().map(|&index| &members[index as usize]);
                let weighted = chosen.map(|member| (member.backend.address, member.weight));
                let mut tables = state.maglev.lock();
                let latest = &mut tables[usize::from(is_backup)];
                let table = maglev::Table::new(weighted.collect(), latest.upgrade());
                *latest = Arc::downgrade(&table);
                Method::Maglev(table)
            }
            Balance::LeastConnections => Method::LeastConnections,
            Balance::First { .. } => Method::InOrder,
        };
        Some(Self { candidates, method })
    }
}
