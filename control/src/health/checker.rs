//! Schedules probes and records their results.
//!
//! Pools that check one address in the same way share a probe, as all of an edge's pools do for a
//! node.

use std::collections::{BTreeMap, HashMap};
use std::hash::BuildHasher;
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use ringway_config::schema::Check;
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep_until};
use tracing::warn;

use super::agent::{AgentQuestion, SharedAgentState};
use super::io::ProbeError;
use super::queue::{PoolQueue, Queue};
use super::{Health, Probe, ProbeState, command};
use crate::task::Task;

/// The delay before we retry a first probe that this host lacked the resources for. It doubles each
/// time.
const MIN_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);
const SHORTAGE_WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// Starts probing tasks, and keeps their demand for descriptors bounded.
pub(crate) struct Checker {
    runtime: Handle,
    queue: Arc<Queue>,
    /// The check and the queue of the pool that last started a probe.
    last_pool: (Weak<Check>, Weak<PoolQueue>),
    /// The queue of all agents, which take their turns as one pool does.
    agents: Arc<PoolQueue>,
    /// Each task holds a clone, so the reference count also counts the tasks.
    shortage_log: Arc<ShortageLog>,
    /// The running probes, by their hash.
    running: HashMap<u64, Vec<Weak<ProbeTask>>>,
    next_subscriber_id: u64,
}

/// A backend's subscription to a probe. The probe runs until its last subscription is dropped.
pub(crate) struct Subscription {
    running: Arc<ProbeTask>,
    id: u64,
}

/// Owns the task of a probe. The task itself holds only the [`SharedProbe`].
struct ProbeTask {
    shared: Arc<SharedProbe>,
    _task: Task,
}

/// A probe, and the backends that receive its results.
struct SharedProbe {
    probe: Probe,
    /// The subscribers by id, so the oldest comes first.
    subscribers: Mutex<BTreeMap<u64, Subscriber>>,
}

struct Subscriber {
    health: Arc<Health>,
    changed: Box<dyn Fn() + Send + Sync>,
}

impl Checker {
    pub(crate) fn new(runtime: Handle, descriptor_limit: usize) -> Self {
        let queue = Arc::new(Queue::new((descriptor_limit / 4).clamp(4, 4096)));
        Self {
            runtime,
            agents: Arc::new(PoolQueue::new(queue.clone())),
            queue,
            last_pool: Default::default(),
            shortage_log: Arc::default(),
            running: HashMap::new(),
            next_subscriber_id: 0,
        }
    }

    /// About how many sockets probes hold at once. It is more only if many backends are timing out.
    pub(crate) fn descriptors(&self) -> usize {
        let tasks = Arc::strong_count(&self.shortage_log) + Arc::strong_count(&self.agents) - 2;
        tasks.min(self.queue.max_in_flight / 4)
    }

    /// Keeps `health` up to date, and calls `changed` whenever a probe changes its verdict. If the
    /// probe is running already, a backend without a verdict starts with the oldest subscriber's.
    pub(crate) fn watch(
        &mut self,
        probe: Probe,
        health: Arc<Health>,
        changed: impl Fn() + Send + Sync + 'static,
    ) -> Subscription {
        let changed = Box::new(changed);
        let subscriber = Subscriber { health, changed };
        let id = self.next_subscriber_id;
        self.next_subscriber_id += 1;

        let hash = self.running.hasher().hash_one(&probe);
        let alike = self.running.get(&hash).into_iter().flatten();
        let mut alike = alike.filter_map(Weak::upgrade);
        if let Some(running) = alike.find(|running| running.shared.matches(&probe)) {
            running.shared.subscribe(id, subscriber);
            return Subscription { running, id };
        }
        let subscribers = Mutex::new(BTreeMap::from([(id, subscriber)]));
        let running = self.start(hash, Arc::new(SharedProbe { probe, subscribers }));
        Subscription { running, id }
    }

    /// Keeps `state` up to date. It calls `changed` after the first question, and whenever the
    /// advice changes or the agent starts or stops answering.
    pub(crate) fn follow_agent(
        &self,
        question: AgentQuestion,
        state: SharedAgentState,
        changed: impl Fn() + Send + Sync + 'static,
    ) -> Task {
        let queue = self.agents.clone();
        Task::spawn_on(&self.runtime, async move {
            let mut is_new = !state.lock().was_asked();
            let mut gap = first_gap(question.agent.interval);
            Box::pin(queue.wait_to_start(is_new)).await;
            let mut due = Instant::now();
            loop {
                let permit = Box::pin(queue.permit(is_new)).await;
                let advice = state.lock().advice.clone();
                let answer = Box::pin(question.ask(advice)).await;
                drop(permit);
                if state.lock().record(answer) | std::mem::take(&mut is_new) {
                    changed();
                }
                due = Instant::now().max(due + gap);
                gap = question.agent.interval;
                sleep_until(due).await;
            }
        })
    }

    fn start(&mut self, hash: u64, shared: Arc<SharedProbe>) -> Arc<ProbeTask> {
        let queue = self.queue_of(&shared.probe.check);
        let probing = shared.clone().run(queue, self.shortage_log.clone());
        let _task = Task::spawn_on(&self.runtime, probing);
        let running = Arc::new(ProbeTask { shared, _task });

        if self.running.len() == self.running.capacity() {
            let is_live = |one: &Weak<ProbeTask>| one.strong_count() > 0;
            self.running.retain(|_, all| all.iter().any(is_live));
            self.running.reserve(self.running.len());
        }
        let same_hash = self.running.entry(hash).or_default();
        same_hash.retain(|other| other.strong_count() > 0);
        same_hash.push(Arc::downgrade(&running));
        running
    }

    /// Returns the queue of the pool that has `check`. A pool's backends share one `Check` and are
    /// started one after another, so it is enough to remember the last pool.
    fn queue_of(&mut self, check: &Arc<Check>) -> Arc<PoolQueue> {
        let (last_check, last_queue) = &self.last_pool;
        let is_same_pool = last_check.as_ptr() == Arc::as_ptr(check);
        let queue = last_queue.upgrade().filter(|_| is_same_pool);
        let queue = queue.unwrap_or_else(|| Arc::new(PoolQueue::new(self.queue.clone())));
        self.last_pool = (Arc::downgrade(check), Arc::downgrade(&queue));
        queue
    }
}

impl Subscription {
    pub(crate) fn is_of(&self, probe: &Probe) -> bool {
        self.running.shared.matches(probe)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.running.shared.subscribers.lock().remove(&self.id);
    }
}

impl SharedProbe {
    /// Whether `probe` does the same as this one. The `traffic_*` fields of the checks are ignored,
    /// since they have already gone into each probe's address and header.
    fn matches(&self, probe: &Probe) -> bool {
        let bare = |probe: &Probe| {
            let mut probe = probe.clone();
            let check = Arc::make_mut(&mut probe.check);
            check.traffic_port = None;
            check.traffic_header = None;
            probe
        };
        self.probe == *probe || bare(&self.probe) == bare(probe)
    }

    fn subscribe(&self, id: u64, subscriber: Subscriber) {
        let mut subscribers = self.subscribers.lock();
        let oldest = subscribers.values().next();
        let known = oldest.map(|oldest| oldest.health.state().clone());
        let mut state = subscriber.health.state();
        if let Some(known) = known.filter(|_| state.up.is_none()) {
            *state = ProbeState {
                passed: 0,
                failed: 0,
                ..known
            };
        }
        drop(state);
        subscribers.insert(id, subscriber);
    }

    async fn run(self: Arc<Self>, queue: Arc<PoolQueue>, shortage_log: Arc<ShortageLog>) {
        let mut is_first = true;
        let mut retry_delay = MIN_RETRY_DELAY;
        // These futures are boxed, so that a sleeping task needs no memory for them or their
        // buffers.
        Box::pin(queue.wait_to_start(self.lacks_verdict())).await;
        let mut due = Instant::now();
        loop {
            let turn = Box::pin(command::turn(&self.probe.check)).await;
            let permit = Box::pin(queue.permit(self.lacks_verdict())).await;
            let result = Box::pin(self.probe.run()).await;
            drop((permit, turn));
            self.report(&result);
            let interval = self.interval();
            if let Err(failure @ ProbeError::Shortage(..)) = &result {
                shortage_log.warn(&self.probe, failure);
            }
            if self.lacks_verdict() {
                due = Instant::now() + retry_delay.min(interval);
                retry_delay = MAX_RETRY_DELAY.min(2 * retry_delay);
            } else {
                let gap = if is_first {
                    first_gap(interval)
                } else {
                    interval
                };
                due = Instant::now().max(due + gap);
                is_first = false;
            }
            sleep_until(due).await;
        }
    }

    /// Records a result for every subscriber. A failure on our own side changes no existing
    /// verdict.
    fn report(&self, result: &Result<(), ProbeError>) {
        let check = &self.probe.check;
        for subscriber in self.subscribers.lock().values() {
            let mut state = subscriber.health.state();
            match (result, state.up) {
                (Err(ProbeError::Shortage(..) | ProbeError::Local(_)), Some(_)) => continue,
                // The status then tells why the backend has no verdict yet.
                (Err(failure @ ProbeError::Shortage(..)), None) => {
                    state.last_failure = Some((SystemTime::now(), failure.to_string()));
                    continue;
                }
                _ => {}
            }
            let result = result.as_ref().copied().map_err(ProbeError::to_string);
            if state.record(result, check.rise, check.fall) {
                (subscriber.changed)();
            }
        }
    }

    /// Returns the shortest interval that the state of a subscriber calls for.
    fn interval(&self) -> Duration {
        let check = &self.probe.check;
        let subscribers = self.subscribers.lock();
        let intervals = subscribers
            .values()
            .map(|it| it.health.state().interval(check));
        intervals.min().unwrap_or(check.interval)
    }

    fn lacks_verdict(&self) -> bool {
        let subscribers = self.subscribers.lock();
        let mut subscribers = subscribers.values();
        subscribers.any(|subscriber| subscriber.health.state().up.is_none())
    }
}

/// When we last warned of a probe that could not be made.
#[derive(Default)]
struct ShortageLog(Mutex<Option<Instant>>);

impl ShortageLog {
    fn warn(&self, probe: &Probe, reason: &ProbeError) {
        let mut last = self.0.lock();
        if last.is_none_or(|last| last.elapsed() >= SHORTAGE_WARNING_INTERVAL) {
            *last = Some(Instant::now());
            warn!(address = %probe.endpoint.address, %reason, "probe skipped; the backend keeps its state");
        }
    }
}

/// Returns a random delay between the first probe and the second, which spreads all later ones over
/// the interval.
fn first_gap(interval: Duration) -> Duration {
    interval.mul_f64(0.5 + fastrand::f64())
}

#[cfg(test)]
mod tests {
    use super::*;
    use ringway_config::keys::Section;
    use ringway_config::keys::Table;

    #[test]
    fn a_new_probe_is_compared_with_no_other_check_of_its_address() {
        let runtime = crate::task::runtime().unwrap();
        let mut checker = Checker::new(runtime.handle().clone(), 1024);
        let plain = Check::parse(&Table::default()).unwrap();
        let mut watch = |number: usize| {
            let mut check = plain.clone();
            check.host.0 = Some(format!("site{}.test", number % 2000));
            let probe = Probe {
                check: Arc::new(check),
                endpoint: crate::health::Endpoint {
                    socket_path: None,
                    address: ([127, 0, 0, 1], 80).into(),
                    source: None,
                    mark: 0,
                    header: None,
                },
                name: None,
                tls: None,
                starttls: false,
                server_name: None,
            };
            checker.watch(probe, Arc::new(Health::starting_at(None)), || {})
        };
        let _watches: Vec<_> = (0..4000).map(&mut watch).collect();
        assert_eq!(checker.running.len(), 2000);
        assert!(checker.running.values().all(|alike| alike.len() == 1));
    }

    #[test]
    fn second_probes_fall_evenly_on_the_interval() {
        let mut counts = [0; 10];
        for _ in 0..10_000 {
            counts[first_gap(Duration::from_secs(10)).as_secs() as usize % 10] += 1;
        }
        assert!(counts.iter().all(|&count| count > 700), "{counts:?}");
    }
}
