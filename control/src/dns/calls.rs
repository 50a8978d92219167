//! Runs [`Question`]s, which are blocking calls into the C library's resolver, on a bounded number
//! of threads. Their answers are kept for one round: one resolution of a name, until its TTL or
//! retry delay ends.
//!
//! A call into the C library cannot be cancelled, and may never return, so nobody waits for one.
//! [`Calls::get`] returns what is known now, and a [`Notify`] signals when there is more.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use ringway_host::blocking::BlockingPool;
use rustix::process::{Resource, getrlimit};
use tokio::sync::{Notify, Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout};

use super::system::{LookupError, Question};
use crate::task::Task;

pub(super) const MAX_QUERIES_IN_FLIGHT: usize = 128;
/// After this long without a reply, a second call is started, since the first may be stuck.
const REPEAT_AFTER: Duration = Duration::from_secs(8);
const MAX_CALLS_PER_QUESTION: usize = 6;

/// The threads for calls that read only files, which a silent DNS server must not hold up.
pub(super) static LOCAL_THREADS: BlockingPool = BlockingPool::new("hosts", 4);
static QUERY_THREADS: BlockingPool = BlockingPool::new("lookup", MAX_QUERIES_IN_FLIGHT);
static LIMITS: LazyLock<Limits> = LazyLock::new(Limits::new);

type Reply<Q> = Result<<Q as Question>::Answer, LookupError>;

/// The calls of one kind, such as `getaddrinfo`, that are made to resolve one backend name.
pub(super) struct Calls<Q: Question> {
    entries: HashMap<Q, Entry<Q>>,
    /// The questions that got no answer in time in the last round.
    slow: HashSet<Q>,
    progress: Arc<Notify>,
}

struct Entry<Q: Question> {
    state: Arc<Mutex<State<Q>>>,
    /// Whether the current round has asked this question.
    is_used: bool,
    _task: Task,
}

enum State<Q: Question> {
    Running,
    /// The call counts as timed out, though its answer may yet come.
    Overdue,
    Done(Reply<Q>),
}

impl<Q: Question> Calls<Q> {
    pub(super) fn new(progress: Arc<Notify>) -> Self {
        Self {
            entries: HashMap::new(),
            slow: HashSet::new(),
            progress,
        }
    }

    /// Returns the reply to `question`, and starts the call if this round has not made it yet. The
    /// error is `Pending` until the call ends.
    pub(super) fn get(&mut self, question: Q) -> Reply<Q> {
        let entry = self.entries.entry(question).or_insert_with_key(|question| {
            let is_slow = self.slow.contains(question);
            Entry::start(question.clone(), is_slow, self.progress.clone())
        });
        entry.is_used = true;
        match &*entry.state.lock() {
            State::Running => Err(LookupError::Pending),
            State::Overdue => Err(LookupError::Timeout),
            State::Done(reply) => reply.clone(),
        }
    }

    pub(super) fn is_waiting(&self) -> bool {
        let mut entries = self.entries.values();
        entries.any(|entry| entry.is_used && matches!(*entry.state.lock(), State::Running))
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    /// Forgets the answers, so that the next round asks again. Running calls that this round used
    /// carry on, but `restart` abandons the overdue ones.
    pub(super) fn end_round(&mut self, restart: bool) {
        self.slow = HashSet::new();
        self.entries.retain(|question, entry| {
            let was_used = std::mem::take(&mut entry.is_used);
            match *entry.state.lock() {
                State::Running => return was_used,
                State::Overdue if !restart => return was_used,
                State::Overdue
                | State::Done(Err(LookupError::Timeout | LookupError::Temporary)) => {
                    self.slow.insert(question.clone());
                }
                State::Done(_) => {}
            }
            false
        });
        self.entries.shrink_to_fit();
    }
}

impl<Q: Question> Entry<Q> {
    fn start(question: Q, is_slow: bool, progress: Arc<Notify>) -> Self {
        let state = Arc::new(Mutex::new(State::Running));
        let shared = state.clone();
        let set = move |state| {
            *shared.lock() = state;
            progress.notify_one();
        };
        let _task = Task::spawn(async move {
            let reply = first_reply(&question, is_slow, || set(State::Overdue)).await;
            set(State::Done(reply));
        });
        Self {
            state,
            is_used: true,
            _task,
        }
    }
}

/// Makes the call, and repeats it at growing intervals until one of them returns.
async fn first_reply<Q: Question>(question: &Q, is_slow: bool, overdue: impl Fn()) -> Reply<Q> {
    let mut calls = FuturesUnordered::new();
    let permits = LIMITS.acquire(question.queries(), is_slow).await;
    calls.push(call(question.clone(), Some(permits)));
    let started = Instant::now();
    loop {
        let pause = REPEAT_AFTER.max(started.elapsed());
        if let Ok(Some(reply)) = timeout(pause, calls.next()).await {
            return reply;
        }
        if started.elapsed() >= 2 * REPEAT_AFTER {
            overdue();
        }
        if calls.len() < MAX_CALLS_PER_QUESTION {
            calls.push(call(question.clone(), None));
        }
    }
}

/// Asks `question` on a thread. A repeated call has no permits yet, and waits for them as a slow
/// query.
async fn call<Q: Question>(question: Q, permits: Option<Permits>) -> Reply<Q> {
    let permits = match permits {
        Some(permits) => permits,
        None => LIMITS.acquire(question.queries(), true).await,
    };
    let threads = match question.queries() {
        0 => &LOCAL_THREADS,
        _ => &QUERY_THREADS,
    };
    let work = move || {
        // The thread holds the permits, since it runs on even when nobody wants its answer.
        let _permits = permits;
        question.ask()
    };
    let result = threads.run(work).await;
    result.unwrap_or_else(|error| Err(LookupError::Other(error.to_string())))
}

/// Bounds the DNS queries in flight, over all names.
struct Limits {
    queries: Semaphore,
    /// The share of `queries` that questions which have timed out may use. The rest stays free for
    /// the others.
    slow_queries: Semaphore,
}

type Permits = [Option<SemaphorePermit<'static>>; 2];

impl Limits {
    fn new() -> Self {
        // Each query takes a thread, and a reload must still get one.
        let thread_limit = getrlimit(Resource::Nproc).current.unwrap_or(u64::MAX);
        let queries = (thread_limit / 4).clamp(4, MAX_QUERIES_IN_FLIGHT as u64) as usize;
        Self {
            queries: Semaphore::new(queries),
            slow_queries: Semaphore::new(queries * 3 / 4),
        }
    }

    async fn acquire(&'static self, queries: u32, is_slow: bool) -> Permits {
        if queries == 0 {
            return Permits::default();
        }
        let mut share = None;
        if is_slow {
            share = self.slow_queries.acquire_many(queries).await.ok();
        }
        [share, self.queries.acquire_many(queries).await.ok()]
    }
}
