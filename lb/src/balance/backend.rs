//! One backend: its address, counters and passive health.

use std::net::{Ipv6Addr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use super::passive::{Failures, PassiveHealth, Step};
use crate::addr::Protocol;
use crate::stats::BackendStats;
use crate::time::Time;

/// One address in one pool. Reuse the same `Backend` for as long as the address stays in the pool.
pub struct Backend {
    /// The name in logs and metrics. Maglev hashes the address instead.
    pub name: String,
    /// The address to dial. Port 0 stands for the port that the client used.
    pub address: SocketAddr,
    /// The Unix socket to dial instead. `address` then only [identifies](Self::address_of) it.
    socket_path: Option<Arc<Path>>,
    pub stats: BackendStats,
    pub(crate) id: BackendId,
    /// The connections that older processes still serve. They count towards the load and the limit.
    pub(crate) elsewhere: Arc<AtomicU32>,
    /// Whether the backend is among its pool's [`RemovedBackends`](super::RemovedBackends).
    pub(super) is_removed: Arc<AtomicBool>,
    /// Passive health for each [`Protocol`], since one may be dead while the other answers.
    passive: Arc<[Failures; 2]>,
}

/// Identifies a backend. An id is never reused within a process.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct BackendId(pub(super) u64);

// In the methods below, `port` is the listening port that the client connected to.
impl Backend {
    pub fn new(name: impl Into<String>, address: SocketAddr, workers: usize) -> Arc<Self> {
        Self::with_socket_path(name, address, None, workers)
    }

    pub fn with_socket_path(
        name: impl Into<String>,
        address: SocketAddr,
        socket_path: Option<Arc<Path>>,
        workers: usize,
    ) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        Arc::new(Self {
            name: name.into(),
            address,
            socket_path,
            stats: BackendStats::new(workers),
            id: BackendId(NEXT_ID.fetch_add(1, Relaxed)),
            elsewhere: Arc::default(),
            is_removed: Arc::default(),
            passive: Arc::default(),
        })
    }

    /// The same backend under another name. It keeps its active connections and its passive
    /// health, while its counters start anew.
    pub fn renamed(&self, name: impl Into<String>, workers: usize) -> Arc<Self> {
        Arc::new(Self {
            name: name.into(),
            address: self.address,
            socket_path: self.socket_path.clone(),
            stats: BackendStats {
                active: self.stats.active.clone(),
                ..BackendStats::new(workers)
            },
            id: self.id,
            elsewhere: self.elsewhere.clone(),
            is_removed: self.is_removed.clone(),
            passive: self.passive.clone(),
        })
    }

    /// Returns the address by which hashes, handovers and the state file know a Unix socket. It is a
    /// hash of the path within the discard prefix (RFC 6666), so no real backend has it.
    pub fn address_of(socket_path: &Path) -> SocketAddr {
        let bytes = socket_path.as_os_str().as_bytes();
        let reversed = Vec::from_iter(bytes.iter().rev().copied());
        let [high, low] = [bytes, &reversed].map(|it| u128::from(crc32c::crc32c(it)));
        (Ipv6Addr::from_bits(0x100 << 112 | high << 32 | low), 1).into()
    }

    pub fn socket_path(&self) -> Option<&Path> {
        self.socket_path.as_deref()
    }

    /// Writes a [`target`](Self::target) of this backend as operators know it.
    pub fn describe(&self, target: impl ToString) -> String {
        match self.socket_path() {
            Some(path) => format!("unix:{}", path.display()),
            None => target.to_string(),
        }
    }

    /// The sessions that count against the backend's limit, those of older processes included.
    pub fn load(&self) -> u32 {
        let elsewhere = self.elsewhere.load(Relaxed);
        self.stats.active.get().saturating_add(elsewhere)
    }

    /// Whether the whole backend is ejected, for either protocol. A backend that is dialled on
    /// several ports is only ever ejected port by port.
    pub fn is_ejected(&self, now: Time) -> bool {
        let mut records = self.passive.iter().filter_map(Failures::of_only_port);
        records.any(|(_, until)| now < until)
    }

    /// If the backend has failed its last client, returns how many it has failed in a row, and when
    /// it last did.
    pub fn failing(&self) -> Option<(u32, Time)> {
        let failures = self.passive.iter().filter_map(Failures::lately);
        failures.max_by_key(|&(_, last)| last)
    }

    /// Returns the address to dial for a client that came in on `port`.
    pub fn target(&self, port: u16) -> SocketAddr {
        let mut target = self.address;
        if target.port() == 0 {
            target.set_port(port);
        }
        target
    }

    pub(crate) fn is_removed(&self) -> bool {
        self.is_removed.load(Relaxed)
    }

    pub(crate) fn ejected_until(&self, protocol: Protocol, port: u16) -> Time {
        self.failures(protocol)
            .ejected_until(self.target(port).port())
    }

    pub(crate) fn failed_lately(&self, protocol: Protocol, port: u16) -> bool {
        self.failures(protocol).in_a_row(self.target(port).port()) > 0
    }

    /// Counts a failure, and returns whether it began an ejection.
    pub(crate) fn record_failure(
        &self,
        protocol: Protocol,
        port: u16,
        step: Step,
        passive: Option<PassiveHealth>,
        now: Time,
    ) -> bool {
        let failures = self.failures(protocol);
        let began = failures.record_failure(self.target(port).port(), step, passive, now);
        if began {
            self.stats.ejections.add(1);
        }
        began
    }

    pub(crate) fn record_success(&self, protocol: Protocol, port: u16, step: Step, now: Time) {
        self.failures(protocol)
            .record_success(self.target(port).port(), step, now);
    }

    pub(super) fn failures(&self, protocol: Protocol) -> &Failures {
        &self.passive[protocol as usize]
    }
}
