//! The order in which probes start. Pools take turns, so a large one does not hold up a small one.
//!
//! Waiting is done on Tokio's mutex and semaphore, which are fair, and which a cancelled task
//! leaves without a trace.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep_until};

/// First probes start this far apart, so that a pool of thousands does not arrive as one burst.
const FIRST_PROBE_GAP: Duration = Duration::from_micros(200);
/// How far behind schedule first probes may be and still catch up in a burst. They fall behind
/// because timers are coarser than [`FIRST_PROBE_GAP`].
const MAX_CATCH_UP: Duration = Duration::from_millis(5);

/// One `T` for backends without a verdict, whose clients may be waiting, and one for the rest.
#[derive(Default)]
struct ByPriority<T> {
    new: T,
    checked: T,
}

impl<T> ByPriority<T> {
    fn get(&self, is_new: bool) -> &T {
        if is_new { &self.new } else { &self.checked }
    }
}

/// The pacing of first probes and the limit on probes in flight, which all pools share.
pub(super) struct Queue {
    pub(super) max_in_flight: usize,
    in_flight: Semaphore,
    last_start: ByPriority<Mutex<Option<Instant>>>,
    permit_turn: ByPriority<Mutex<()>>,
}

impl Queue {
    pub(super) fn new(max_in_flight: usize) -> Self {
        Self {
            max_in_flight,
            in_flight: Semaphore::new(max_in_flight),
            last_start: ByPriority::default(),
            permit_turn: ByPriority::default(),
        }
    }
}

/// A pool's entry to the shared [`Queue`]. It lets only one of the pool's probes wait at each of
/// the queue's locks.
pub(super) struct PoolQueue {
    shared: Arc<Queue>,
    start_turn: ByPriority<Mutex<()>>,
    permit_turn: ByPriority<Mutex<()>>,
}

impl PoolQueue {
    pub(super) fn new(shared: Arc<Queue>) -> Self {
        Self {
            shared,
            start_turn: ByPriority::default(),
            permit_turn: ByPriority::default(),
        }
    }

    /// Waits until a task may make its first probe.
    pub(super) async fn wait_to_start(&self, is_new: bool) {
        let _turn = self.start_turn.get(is_new).lock().await;
        let mut last = self.shared.last_start.get(is_new).lock().await;
        let now = Instant::now();
        let start = last.map_or(now, |last| (last + FIRST_PROBE_GAP).max(now - MAX_CATCH_UP));
        if start > now {
            sleep_until(start).await;
        }
        *last = Some(start);
    }

    /// Waits until a probe may open its socket.
    pub(super) async fn permit(&self, is_new: bool) -> Option<SemaphorePermit<'_>> {
        let _pool_turn = self.permit_turn.get(is_new).lock().await;
        let _priority_turn = self.shared.permit_turn.get(is_new).lock().await;
        self.shared.in_flight.acquire().await.ok()
    }
}
