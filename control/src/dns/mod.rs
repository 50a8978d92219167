//! Resolves backends that are given by DNS name or SRV name, and again when their TTLs expire.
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
/// A failed look-up is retried after a second. The delay then grows up to this limit.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);
/// How long to wait for the remaining replies before a partial answer is used. Some servers never
/// answer AAAA queries.
const PARTIAL_ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
/// The pause between rebuilds of a partial answer is this times its number of questions. An answer
/// with many SRV targets takes longer to build, so it is built less often.
const BATCH_DELAY_PER_QUESTION: Duration = Duration::from_micros(20);
/// How often `/etc/hosts` and the resolver's configuration are checked for changes.
const FILE_CHECK_INTERVAL: Duration = Duration::from_secs(5);

/// A name to resolve: to its A and AAAA records, or through its SRV records.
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
    /// The name that has this address: the queried host, or an SRV target.
    pub(crate) host: Arc<str>,
    pub(crate) service: Option<Service>,
}

impl Record {
    pub(crate) fn address(&self, port: u16) -> SocketAddr {
        socket_address(self.ip, self.zone, port)
    }
}

/// The fields of an SRV record, apart from its target.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct Service {
    pub(crate) port: u16,
    pub(crate) priority: u16,
    pub(crate) weight: u16,
}

/// A sorted answer that is never empty, or the reason for having none.
pub(crate) type Outcome = Result<Vec<Record>, String>;

/// Starts a task for each name that is followed.
pub(crate) struct Resolver {
    runtime: Handle,
    refresh: Arc<Notify>,
    /// The task of [`watch_files`], which runs while any name is followed.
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

    /// Keeps `query` resolved until the task is dropped. Calls `changed` with the first outcome,
    /// and with each that differs from the one before.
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

/// The task that keeps one name resolved.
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
    /// Resolves the name in rounds, each of which lasts for a TTL or a retry delay. A round asks
    /// every question once, and still uses an answer that comes late.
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

    /// Waits for the look-up and reports its outcome. Returns the TTL, or `None` if it failed.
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

    /// Waits until every question has ended, or a partial answer has waited long enough.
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

    /// Sorts and caps `records`, and keeps them as the last good answer.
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

/// Notifies `refresh` whenever a file that governs look-ups changes.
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
