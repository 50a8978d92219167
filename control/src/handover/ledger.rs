//! Makes the connections that stay in older processes count against this process's limits.
//!
//! A process that hands over keeps a ledger: a memfd to which it appends a [`LedgerLine`] whenever
//! a count changes. It also holds the write end of a pipe, so readers see when it has exited. Each
//! successor reads the file from the start, and passes the file and the pipe on to its own
//! successor.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, PipeWriter, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ringway_lb::DataPlane;
use ringway_lb::handover::{BackendRecord, HeldSlots, Limit};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use tracing::warn;

use super::resolve::SessionResolver;
use crate::fds::InheritedFds;
use crate::protocol::handover::{FdKind, LedgerLine, LimitName};
use crate::views::SharedViews;

const POLL_INTERVAL: Duration = Duration::from_millis(10);
const MAX_COUNT_INTERVAL: Duration = Duration::from_secs(1);
const COUNT_TIMEOUT: Duration = Duration::from_secs(1);

type Descriptors = Vec<(FdKind, Arc<OwnedFd>)>;

/// This process's ledger.
pub(super) struct Ledger {
    file: File,
    _alive: PipeWriter,
    written: HashMap<LimitName, u32>,
}

/// The ledgers of the older processes that still run.
pub(super) struct Ledgers {
    plane: Arc<DataPlane>,
    views: SharedViews,
    readers: Mutex<Vec<Reader>>,
}

struct Reader {
    file: Arc<OwnedFd>,
    alive: Arc<OwnedFd>,
    offset: u64,
    /// How many of the older process's connections we now count against each limit.
    counted: HashMap<LimitName, (Limit, u32)>,
}

impl Ledger {
    /// Makes an empty ledger, and returns it with the descriptors that a reader needs.
    pub(super) fn create() -> io::Result<(Self, Descriptors)> {
        let file = memfd_create("ringway-ledger", MemfdFlags::CLOEXEC)?;
        let (pipe, alive) = io::pipe()?;
        let for_reader = vec![
            (FdKind::Ledger, Arc::new(file.try_clone()?)),
            (FdKind::LedgerPipe, Arc::new(pipe.into())),
        ];
        let ledger = Self {
            file: file.into(),
            _alive: alive,
            written: HashMap::new(),
        };
        Ok((ledger, for_reader))
    }

    /// Appends the counts that have changed. If a worker is stalled, it writes nothing.
    pub(super) fn update(&mut self, plane: &DataPlane) -> io::Result<()> {
        let Some(by_worker) = plane.count_limits(COUNT_TIMEOUT) else {
            return Ok(());
        };
        let mut counts: HashMap<LimitName, u32> = HashMap::new();
        for (limit, count) in by_worker {
            *counts.entry(name_of(&limit)).or_default() += count;
        }
        let ended = self
            .written
            .keys()
            .filter(|name| !counts.contains_key(name));
        let changed = counts
            .iter()
            .filter(|&(name, count)| self.written.get(name) != Some(count));
        let mut lines = Vec::new();
        for (name, &count) in changed.chain(ended.map(|name| (name, &0))) {
            let limit = name.clone();
            serde_json::to_writer(&mut lines, &LedgerLine { limit, count })?;
            lines.push(b'\n');
        }
        self.written = counts;
        self.file.write_all(&lines)
    }

    /// Updates the ledger, on a thread, until our last connection has ended. Meanwhile the sessions
    /// that have moved still count against our limits. Otherwise a client that is queued here could
    /// be admitted over a limit.
    pub(super) fn maintain(mut self, plane: Arc<DataPlane>, held_slots: Vec<HeldSlots>) {
        if plane.connections() == 0 {
            return;
        }
        spawn(move || {
            let _held_slots = held_slots;
            while plane.connections() > 0 {
                let began = Instant::now();
                if let Err(error) = self.update(&plane) {
                    return warn_of_failure(&error);
                }
                // Counting visits every connection, so the pause limits it to about 5% of the time.
                thread::sleep((20 * began.elapsed()).clamp(POLL_INTERVAL, MAX_COUNT_INTERVAL));
            }
        });
    }
}

impl Ledgers {
    pub(super) fn new(plane: Arc<DataPlane>, views: SharedViews) -> Self {
        let readers = Mutex::default();
        Self {
            plane,
            views,
            readers,
        }
    }

    /// Starts to follow the inherited ledgers. Call it once the listeners are known.
    pub(super) fn follow(self: &Arc<Self>, inherited_fds: &InheritedFds) {
        let files = inherited_fds.take_all(FdKind::Ledger).into_iter();
        let pipes = inherited_fds.take_all(FdKind::LedgerPipe);
        let readers = files.zip(pipes).map(|(file, alive)| Reader {
            file: Arc::new(file),
            alive: Arc::new(alive),
            offset: 0,
            counted: HashMap::new(),
        });
        self.readers.lock().extend(readers);
        let this = self.clone();
        let is_following = spawn(move || {
            while !this.readers.lock().is_empty() {
                thread::sleep(POLL_INTERVAL);
                this.read();
            }
        });
        if !is_following {
            self.readers.lock().clear();
        }
    }

    /// Applies the lines that have been appended, and drops the counts of processes that have
    /// ended.
    pub(super) fn read(&self) {
        let mut resolver = SessionResolver::new(self.plane.workers().len());
        self.readers.lock().retain_mut(|reader| {
            let lines = reader.new_lines().ok().filter(|_| reader.is_alive());
            let Some(lines) = lines else {
                for (limit, count) in reader.counted.values() {
                    self.plane.recount_elsewhere(limit, *count, 0);
                }
                return false;
            };
            for line in lines {
                reader.count(self, &mut resolver, line);
            }
            true
        });
    }

    pub(super) fn descriptors(&self) -> Descriptors {
        let both = |reader: &Reader| {
            [
                (FdKind::Ledger, reader.file.clone()),
                (FdKind::LedgerPipe, reader.alive.clone()),
            ]
        };
        self.readers.lock().iter().flat_map(both).collect()
    }
}

impl Reader {
    fn is_alive(&self) -> bool {
        let mut pipe = [PollFd::new(&self.alive, PollFlags::empty())];
        poll(&mut pipe, Some(&Timespec::default())) != Ok(1)
    }

    fn new_lines(&mut self) -> io::Result<Vec<LedgerLine>> {
        let len = rustix::fs::fstat(self.file.as_fd())?.st_size as u64;
        let mut bytes = vec![0; len.saturating_sub(self.offset) as usize];
        let read = rustix::io::pread(&*self.file, &mut bytes, self.offset)?;
        bytes.truncate(read);
        let lines = bytes.split_inclusive(|&byte| byte == b'\n');
        let whole = lines.filter(|line| line.ends_with(b"\n"));
        // Lines that do not parse are skipped: a later release may have limits that we lack.
        let known = whole.filter_map(|line| {
            self.offset += line.len() as u64;
            serde_json::from_slice(line).ok()
        });
        Ok(known.collect())
    }

    fn count(&mut self, ledgers: &Ledgers, resolver: &mut SessionResolver, line: LedgerLine) {
        // Listeners and backends keep their identity over reloads, so a name is looked up once.
        let known = self.counted.remove(&line.limit);
        let (limit, before) =
            known.unwrap_or_else(|| (resolver.limit(&ledgers.views.lock(), &line.limit), 0));
        ledgers.plane.recount_elsewhere(&limit, before, line.count);
        if line.count > 0 {
            self.counted.insert(line.limit, (limit, line.count));
        }
    }
}

fn name_of(limit: &Limit) -> LimitName {
    match limit {
        Limit::Listener(listener) => LimitName::Listener(listener.name.clone()),
        Limit::Client(listener, client) => LimitName::Client(listener.name.clone(), *client),
        Limit::Backend(pool, backend) => LimitName::Backend(BackendRecord {
            pool: pool.name.clone(),
            name: backend.name.clone(),
            address: backend.address,
        }),
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> bool {
    let spawned = thread::Builder::new().name("ledger".into()).spawn(work);
    spawned.inspect_err(warn_of_failure).is_ok()
}

pub(super) fn warn_of_failure(error: &io::Error) {
    warn!("connections that stay in an old process will not count against limits: {error}");
}
