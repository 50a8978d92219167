//! Follows backends that are given by DNS name or SRV name, asking again as TTLs run out.
//!
//! The C library makes every look-up, so a name means what it means to the host's other programs.

mod calls;
mod lookup;
mod sources;
mod sys;
mod system;

use std::net::{IpAddr, SocketAddr, SocketAddrV6, UdpSocket};
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use ringway_host::process::wildcard_of;
use rustix::io::Errno;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use tracing::warn;

use self::calls::{LOCAL_THREADS, MAX_QUERIES_IN_FLIGHT};
use self::lookup::{Answer, Lookup};
use self::sources::FileStamps;
use self::system::LookupError;
use crate::task::Task;

/// The most backends that one name may stand for.
const MAX_RECORDS: usize = 4096;
const MIN_TTL: Duration = Duration::from_secs(1);
const MAX_TTL: Duration = Duration::from_secs(3600);
/// After a failure we ask again in a second, then ever more slowly, up to this.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);
/// How long a part of an answer waits for the rest. Some servers never answer for AAAA.
const PARTIAL_ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
/// A name with many SRV targets is put together less often, since that takes longer.
const BATCH_DELAY_PER_QUESTION: Duration = Duration::from_micros(20);
const FILE_CHECK_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(crate) enum Query {
    Host(Arc<str>),
    Srv(Arc<str>),
}

/// One backend in an answer.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct Record {
    pub(crate) ip: IpAddr,
    /// The interface index of a link-local address, or 0.
    pub(crate) zone: u32,
    pub(crate) host: Arc<str>,
    pub(crate) service: Option<Service>,
}

impl Record {
    pub(crate) fn address(&self, port: u16) -> SocketAddr {
        socket_address(self.ip, self.zone, port)
    }
}

/// What an SRV record adds.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct Service {
    pub(crate) port: u16,
    pub(crate) priority: u16,
    pub(crate) weight: u16,
}

/// A sorted answer that is never empty, or the reason for having none.
pub(crate) type Outcome = Result<Vec<Record>, String>;

pub(crate) struct Resolver {
    runtime: Handle,
    refresh: Arc<Notify>,
    /// It runs while any name is followed.
    file_watcher: Weak<Task>,
}

impl Resolver {
    pub(crate) fn new(runtime: Handle) -> Self {
        Self {
            runtime,
            refresh: Arc::default(),
            file_watcher: Weak::new(),
        }
    }

    /// Calls `changed` with the first outcome and each that differs, until the task is dropped.
    pub(crate) fn follow(
        &mut self,
        query: Query,
        changed: impl Fn(Outcome) + Send + 'static,
    ) -> Task {
        let file_watcher = self.file_watcher.upgrade().unwrap_or_else(|| {
            let watching = watch_files(self.refresh.clone());
            Arc::new(Task::spawn_on(&self.runtime, watching))
        });
        self.file_watcher = Arc::downgrade(&file_watcher);
        let progress = Arc::default();
        let watcher = NameWatcher {
            query,
            lookup: Lookup::new(&progress),
            progress,
            known: Vec::new(),
            reported: None,
            changed: Box::new(changed),
            _file_watcher: file_watcher,
        };
        Task::spawn_on(&self.runtime, watcher.run(self.refresh.clone()))
    }

    /// Asks for every name again now, whatever its TTL.
    pub(crate) fn refresh(&self) {
        self.refresh.notify_waiters();
    }

    /// About how many sockets the look-ups of this many names need at once.
    pub(crate) fn descriptors(names: usize) -> usize {
        (4 * names).min(MAX_QUERIES_IN_FLIGHT)
    }
}

struct NameWatcher {
    query: Query,
    lookup: Lookup,
    progress: Arc<Notify>,
    /// The last good answer.
    known: Vec<Record>,
    reported: Option<Outcome>,
    changed: Box<dyn Fn(Outcome) + Send>,
    _file_watcher: Arc<Task>,
}

impl NameWatcher {
    /// Each round asks every question once. An answer that comes late is still used in its round.
    async fn run(mut self, refresh: Arc<Notify>) {
        let mut retry_delay = MIN_TTL;
        loop {
            let mut refreshed = pin!(refresh.notified());
            let mut ttl = self.update().await;
            let answered = Instant::now();
            let is_refresh = loop {
                tokio::select! {
                    biased;
                    () = self.progress.notified() => {}
                    () = &mut refreshed => break true,
                    () = sleep_until(answered + ttl.unwrap_or(retry_delay)) => break false,
                }
                ttl = self.update().await;
            };
            retry_delay = match ttl {
                Some(_) => MIN_TTL,
                None => MAX_RETRY_DELAY.min(retry_delay.mul_f32(1.5)),
            };
            self.lookup.end_round(is_refresh);
        }
    }

    /// Waits for an outcome and reports it. Returns its TTL if it is an answer.
    async fn update(&mut self) -> Option<Duration> {
        let result = self.wait_for_answer().await;
        let ttl = result.as_ref().ok().map(|answer| answer.ttl);
        let outcome = match result {
            Ok(answer) => Ok(self.store_answer(answer.records)),
            Err(error) => Err(error.to_string()),
        };
        if self.reported.as_ref() != Some(&outcome) {
            (self.changed)(self.reported.insert(outcome).clone());
        }
        ttl.map(|ttl| ttl.clamp(MIN_TTL, MAX_TTL))
    }

    async fn wait_for_answer(&mut self) -> Result<Answer<Record>, LookupError> {
        let mut deadline = None;
        loop {
            let result = self.lookup.resolve(&self.query, &self.known);
            if !self.lookup.is_waiting() {
                return result;
            }
            if result.is_ok() {
                let deadline = *deadline.get_or_insert(Instant::now() + PARTIAL_ANSWER_TIMEOUT);
                if Instant::now() >= deadline {
                    return result;
                }
                let _ = timeout_at(deadline, self.progress.notified()).await;
            } else {
                self.progress.notified().await;
            }
            sleep(BATCH_DELAY_PER_QUESTION * self.lookup.questions() as u32).await;
        }
    }

    fn store_answer(&mut self, mut records: Vec<Record>) -> Vec<Record> {
        if records.len() > MAX_RECORDS && self.known.len() < MAX_RECORDS {
            let (Query::Host(name) | Query::Srv(name)) = &self.query;
            warn!(
                name = &**name,
                "over {MAX_RECORDS} addresses; the rest are left out"
            );
        }
        records.sort();
        records.dedup();
        records.truncate(MAX_RECORDS);
        self.known.clone_from(&records);
        records
    }
}

/// Has every name asked for again when a file that governs look-ups changes.
async fn watch_files(refresh: Arc<Notify>) {
    let mut last = None;
    loop {
        if let Ok(stamps) = LOCAL_THREADS.run(FileStamps::current).await {
            if last.is_some_and(|last| last != stamps) {
                refresh.notify_waiters();
            }
            last = Some(stamps);
        }
        sleep(FILE_CHECK_INTERVAL).await;
    }
}

/// Whether this host has a route to `address`, and an address of its own to send from.
pub(crate) fn has_route(address: SocketAddr) -> bool {
    // Connecting a UDP socket consults the routing table and sends nothing.
    let socket = UdpSocket::bind((wildcard_of(address.ip()), 0));
    let error = socket.and_then(|socket| socket.connect(address)).err();
    !matches!(
        error.and_then(|error| Errno::from_io_error(&error)),
        Some(
            Errno::NETUNREACH
                | Errno::HOSTUNREACH
                | Errno::AFNOSUPPORT
                | Errno::ADDRNOTAVAIL
                // A link-local address without a zone.
                | Errno::INVAL
        )
    )
}

fn socket_address(ip: IpAddr, zone: u32, port: u16) -> SocketAddr {
    match ip {
        IpAddr::V4(_) => SocketAddr::new(ip, port),
        IpAddr::V6(ip) => SocketAddrV6::new(ip, port, 0, zone).into(),
    }
}
