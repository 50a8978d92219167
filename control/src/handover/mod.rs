//! Passes ports, host state and connections to another process over the admin socket.
//!
//! ```text
//! predecessor (`send`)                  successor (`receive`)
//!                                 <──   Hello
//! Header, Sockets, ControlState   ──>   starts on the inherited sockets, and serves nothing
//!                                 <──   Ready
//! Host                            ──>   keeps the host state from here on
//! connections, in batches         ──>
//! BalancerState, flows in batches ──>   relays their replies, while we forward their requests
//! Ports, in batches               ──>   takes their clients; neither process reads a moving batch
//! forwarded requests              ──>
//! Counts                          ──>   adds them to its counters
//! Commit                          ──>   serves all its ports, and HTTP and admin
//! connections that were late      ──>
//! Counts                          ──>
//! End                             ──>
//! ```
//!
//! From `Host` on, the successor acknowledges each step. If it does not, the predecessor takes back
//! everything but the connections that were acknowledged. `protocol::framing` makes sure that the
//! two agree on which those are. That matters most for TLS: the successor encrypts nothing before
//! its acknowledgement has been written, and the predecessor nothing unless it is sure that none
//! was. Connections that cannot move are counted in a `ledger`.

mod counts;
mod ledger;
mod receive;
mod resolve;
mod send;
mod stale;
mod workers;

use std::fmt;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use ringway_config::text::counted;
use ringway_lb::{DataPlane, Protocol, offload};
use ringway_offload::Table;

use self::ledger::Ledgers;
pub(crate) use self::receive::{Receiver, Step};
pub(crate) use self::send::TakeoverRequest;
use self::stale::StaleSuccessors;
use crate::announce::Announcer;
use crate::fds::{ControlSockets, InheritedFds};
use crate::lifecycle::{Lifecycle, Phase};
use crate::modes::Modes;
use crate::protocol::handover::Session;
use crate::state::ProcessState;
use crate::views::SharedViews;

#[cfg(fuzzing)]
pub(crate) use self::resolve::SessionResolver;

/// The parts of the process that a handover moves or pauses, on either side.
pub(crate) struct Handover {
    state: Arc<ProcessState>,
    plane: Arc<DataPlane>,
    lifecycle: Lifecycle,
    views: SharedViews,
    modes: Arc<Modes>,
    announcer: Arc<Announcer>,
    pub(crate) control_sockets: Arc<ControlSockets>,
    pub(crate) inherited_fds: Arc<InheritedFds>,
    stale_successors: Arc<StaleSuccessors>,
    ledgers: Arc<Ledgers>,
}

impl Handover {
    pub(crate) fn new(state: Arc<ProcessState>, inherited_fds: Arc<InheritedFds>) -> Self {
        let (plane, views) = (state.plane.clone(), state.views.clone());
        let lifecycle = state.lifecycle.clone();
        Self {
            control_sockets: Arc::new(ControlSockets::new(lifecycle.clone())),
            stale_successors: Arc::new(StaleSuccessors::new(plane.clone())),
            ledgers: Arc::new(Ledgers::new(plane.clone(), views.clone())),
            plane,
            lifecycle,
            views,
            modes: state.modes.clone(),
            announcer: state.announcer.clone(),
            inherited_fds,
            state,
        }
    }

    /// Adopts offloaded sessions whose process has died, by their places in the table. Each comes
    /// with the socket that reserves its port.
    pub(crate) fn recover(
        &self,
        table: &Arc<Table>,
        orphans: Vec<(u32, Option<OwnedFd>)>,
        adopted: &mut Transferred,
    ) {
        let recovered = orphans
            .into_iter()
            .filter_map(|(index, reservation)| offload::recover(table, index, reservation));
        let (records, sockets): (Vec<_>, Vec<_>) = recovered.unzip();
        let unsent = [0; 2];
        let sessions = records.into_iter().map(|record| Session { record, unsent });
        let sockets = sockets.into_iter().flatten().collect();
        let mut resolver = resolve::SessionResolver::new(self.plane.workers().len());
        let resolved =
            resolver.resolve_sessions(&self.views.lock(), sessions.collect(), sockets, &[]);
        let detached_sessions = resolved.expect("each record came with its sockets");
        adopted.count(&detached_sessions);
        self.plane.adopt(detached_sessions);
    }

    /// Moves the process to a phase, and has the workers and the host state follow. This is the
    /// only place where the phase changes.
    pub(crate) fn enter(&self, next: Phase) {
        let plane = &self.plane;
        let host_state = &self.modes.host_state;
        let last = self.lifecycle.now().phase;
        self.lifecycle.enter(next);
        match next {
            Phase::TakingOver => {
                host_state.suspend();
                for protocol in [Protocol::Tcp, Protocol::Udp] {
                    for () in plane.hold(protocol) {}
                }
            }
            Phase::AwaitingSuccessor => plane.set_handing_over(true),
            Phase::HandingOver => host_state.suspend(),
            // `send` stops the workers' reading of the ports itself, between two batches of flows.
            Phase::Committing => {}
            Phase::Serving if matches!(last, Phase::TakingOver | Phase::Serving) => plane.resume(),
            Phase::Serving => {
                plane.set_connections_elsewhere(0);
                plane.resume();
                host_state.resume(None);
                plane.set_handing_over(false);
            }
            Phase::Retired => {
                self.announcer.stop();
                if let Some(direct) = self.modes.direct.running() {
                    direct.forwarder.stop();
                }
            }
        }
    }
}

/// What a handover has moved so far.
#[derive(Clone, Copy, Default)]
pub(crate) struct Transferred {
    pub(crate) connections: usize,
    pub(crate) flows: usize,
    /// Flows that ended, because no listener of the successor takes their clients.
    pub(crate) unserved_flows: usize,
    /// Some ports were offered, so the successor may have accepted clients of its own.
    pub(crate) ports: bool,
}

impl Transferred {
    pub(crate) fn is_empty(self) -> bool {
        self.connections + self.flows == 0
    }

    fn count(&mut self, detached_sessions: &[ringway_lb::handover::DetachedSession]) {
        for session in detached_sessions {
            self.flows += usize::from(session.record.is_flow());
            self.connections += usize::from(session.record.is_connection());
        }
    }
}

impl fmt::Display for Transferred {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let connections = counted(self.connections, "connection");
        write!(f, "{connections} and {}", counted(self.flows, "UDP flow"))?;
        match self.unserved_flows {
            0 => Ok(()),
            ended => write!(
                f,
                " ({ended} more ended: no listener takes their clients now)"
            ),
        }
    }
}
