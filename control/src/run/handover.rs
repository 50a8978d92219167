//! The main thread's part in a handover, on either side.

use std::time::{Duration, SystemTime};

use ringway_config::certs::tickets;
use ringway_config::text::format_duration;
use ringway_host::blocking::BlockingPool;
use tokio::runtime::Handle;
use tokio::time::{Instant, timeout};
use tracing::{error, info, warn};

use super::signals::ShutdownSignals;
use super::{Process, cannot_start, notify};
use crate::error::CommandError;
use crate::handover::{Receiver, Step, TakeoverRequest, Transferred};
use crate::lifecycle::Phase;
use crate::log;
use crate::protocol::handover::ControlState;
use crate::reconcile::WARM_UP_TIMEOUT;

/// How long a successor waits for its first sync with the API server. It is shorter than the
/// predecessor's timeout, so that the predecessor is told why the takeover failed.
const CLUSTER_TIMEOUT: Duration = Duration::from_secs(55);

static HANDOVER_THREADS: BlockingPool = BlockingPool::new("hand-over", 2);

impl Process {
    /// Receives the predecessor's sockets and state. The process then starts on them, without
    /// serving.
    pub(super) fn inherit(&self, predecessor: &Receiver) -> Result<(), CommandError> {
        let state = &self.state;
        self.handover.enter(Phase::TakingOver);
        let memory = predecessor.receive_fds(&self.handover)?.unwrap_or_default();
        state.lifecycle.set_drained(memory.is_drained);
        state.announcer.inherit(&memory.announced);
        tickets::inherit(memory.ticket_keys);
        if memory.was_transparent {
            state.modes.allow_transparency();
        }
        let mut reconciler = self.reconciler.borrow_mut();
        reconciler
            .inherit(memory.pools, memory.names)
            .map_err(cannot_start)
    }

    /// Follows the predecessor's steps until this process serves. After an error, call
    /// [`abort_takeover`](Self::abort_takeover).
    pub(super) async fn take_over(
        &self,
        predecessor: &Receiver,
        stop: &mut ShutdownSignals,
    ) -> Result<(), CommandError> {
        tokio::select! {
            prepared = self.prepare_to_serve() => prepared?,
            () = stop.requested() => return Err(CommandError::Runtime("stopped before taking over".into())),
        }
        predecessor.send_ready(&self.handover)?;
        let began = Instant::now();
        let host_state = &self.state.modes.host_state;
        loop {
            let receiver = predecessor.clone();
            let parts = self.handover.clone();
            let step = HANDOVER_THREADS
                .run(move || receiver.next_step(&parts))
                .await;
            match step.map_err(|error| CommandError::Runtime(error.to_string()))?? {
                Step::Host { lock, failing } => {
                    if lock.is_some() {
                        let predecessor = predecessor.clone();
                        host_state.set_provisional(move || predecessor.has_revoked());
                    }
                    host_state.resume(lock);
                    self.settle_host(&failing).await?;
                    predecessor.acknowledge()?;
                }
                Step::Commit => self.start_accepting(),
                Step::End => break,
                Step::PeerGone => {
                    warn!("the old process is gone, with the connections that it still had");
                    if host_state.is_suspended() {
                        host_state.resume(None);
                    }
                    self.start_accepting();
                    break;
                }
            }
        }
        host_state.confirm();
        self.state.plane.set_connections_elsewhere(0);
        self.own_socket_file(true);
        let took = Duration::from_millis(began.elapsed().as_millis() as u64);
        info!(?took, "took over {}", predecessor.taken());
        Ok(())
    }

    /// Leaves the ports to the predecessor, and serves the connections that have already moved
    /// until they end.
    pub(super) async fn abort_takeover(
        &self,
        predecessor: &Receiver,
        why: &CommandError,
        stop: &mut ShutdownSignals,
    ) {
        predecessor.refuse(why);
        self.retire().await;
        predecessor.hang_up();
        let connections = self.state.plane.connections();
        if connections > 0 {
            error!(
                connections,
                "{why}; serving the connections that have come until they end"
            );
            tokio::select! {
                () = self.wait_no_connections() => {}
                () = stop.requested() => self.drain_remaining(stop).await,
            }
        }
    }

    /// Hands over to a successor. Returns what has moved, and whether the handover is complete. If
    /// it is, call [`retire`](Self::retire).
    pub(super) async fn hand_over(
        &self,
        successor: TakeoverRequest,
    ) -> (Transferred, Result<(), CommandError>) {
        let state = self.state.clone();
        let pid = successor.pid;
        let stall = (!state.lifecycle.now().is_live())
            .then(|| "a worker is stalled; restart it".to_owned());
        if let Some(cause) = successor.incompatibility(&self.handover).or(stall) {
            error!(pid, "takeover refused: {cause}");
            successor.refuse(cause.clone());
            return (Transferred::default(), Err(CommandError::Runtime(cause)));
        }
        info!(pid, "handing over");
        self.handover.enter(Phase::AwaitingSuccessor);
        // The socket file must outlive this process, because the successor carries on with it.
        self.own_socket_file(false);
        let announced = state.announcer.addresses().into_iter();
        let handover_payload = self.reconciler.borrow().handover_payload(ControlState {
            is_drained: state.lifecycle.now().is_drained,
            was_transparent: state.modes.was_transparent(),
            announced: announced.filter_map(|(ip, is)| is.then_some(ip)).collect(),
            ..ControlState::default()
        });
        let runtime = Handle::current();
        let parts = self.handover.clone();
        let sending = HANDOVER_THREADS
            .run(move || successor.run(parts, runtime, handover_payload))
            .await;
        let (transferred, result) =
            sending.unwrap_or_else(|error| (Transferred::default(), Err(error.into())));
        let Err(cause) = result else {
            info!(pid, "handed over {transferred}{}", self.staying_behind());
            if let Some(pid) = pid {
                notify::succeeded_by(pid);
            }
            self.successor_pid.set(pid);
            return (transferred, Ok(()));
        };
        self.handover.enter(Phase::Serving);
        self.own_socket_file(true);
        self.reconciler.borrow().reclaim_ports();
        let rest = if transferred.is_empty() {
            String::new()
        } else {
            format!(" without the {transferred} that it has taken")
        };
        let cause =
            format!("the new process has not taken over, and the old one serves on{rest}: {cause}");
        error!(pid, "{cause}");
        (transferred, Err(CommandError::Runtime(cause)))
    }

    /// Describes the connections that could not move, as a clause to append to a message. Returns
    /// an empty string if there are none.
    pub(super) fn staying_behind(&self) -> String {
        let subject = match self.state.plane.connections() {
            0 => return String::new(),
            1 => "1 connection stays".to_owned(),
            count => format!("{count} connections stay"),
        };
        let drain_timeout = self.settings.borrow().drain_timeout;
        let end = SystemTime::now().checked_add(drain_timeout);
        format!(
            "; {subject} behind in the old process, pid {}, until {} at the latest (drain_timeout = {})",
            std::process::id(),
            log::timestamp(end.unwrap_or_else(SystemTime::now)),
            format_duration(drain_timeout),
        )
    }

    /// Lets go of the sockets and the host state that another process now serves, without changing
    /// them.
    pub(super) async fn retire(&self) {
        self.reconciler.borrow_mut().close_all_ports();
        self.handover.inherited_fds.clear();
        self.handover.enter(Phase::Retired);
        self.withdraw_host_state().await;
        let _ = self.settle().await;
        self.handover.control_sockets.wait_idle().await;
    }

    async fn prepare_to_serve(&self) -> Result<(), CommandError> {
        let late = format!("the API server has not answered for {CLUSTER_TIMEOUT:?}");
        (timeout(CLUSTER_TIMEOUT, self.wait_first_sync()).await)
            .map_err(|_| CommandError::Runtime(late))?;
        let is_warm = || !self.reconciler.borrow().is_starting();
        let _ = timeout(WARM_UP_TIMEOUT, self.wait_until(is_warm)).await;
        self.reconciler.borrow_mut().adopt_covered_ports();
        self.settle().await
    }

    /// Waits for the host state to be applied, and fails if a feature could not be. Features that
    /// were `failing` in the predecessor too are ignored.
    async fn settle_host(&self, failing: &[String]) -> Result<(), CommandError> {
        self.settle().await?;
        let mut failures = self.state.modes.host_state.failures().into_iter();
        match failures.find(|(part, _)| !failing.iter().any(|known| known == part)) {
            Some((part, error)) => Err(CommandError::Runtime(format!(
                "host state ({part}): {error}"
            ))),
            None => Ok(()),
        }
    }

    fn own_socket_file(&self, is_ours: bool) {
        if let Some(file) = &mut *self.socket_file.borrow_mut() {
            file.set_owned(is_ours);
        }
    }

    fn start_accepting(&self) {
        self.handover.enter(Phase::Serving);
        self.reconciler.borrow_mut().drop_unused_inherited();
        self.handover.inherited_fds.clear();
    }
}
