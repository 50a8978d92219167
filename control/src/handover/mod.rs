//! Passes everything to another process over the admin socket: ports, host state and connections.
//!
//! ```text
//! predecessor (`sender`)                    successor (`taking`)
//!                            <── hello
//! terms, sockets, memory     ──>            starts up on the `inherited_fds`, and serves nothing
//!                            <── ready
//! host                       ──>            keeps the host's rules from here on
//! connections, in batches    ──>
//! habits, flows in batches   ──>            relays their replies, while requests are forwarded
//! ports, in batches          ──>            takes their clients (neither reads a batch meanwhile)
//! forwarded requests, habits ──>
//! commit                     ──>            serves all its ports, and opens its `control_sockets`
//! connections that were late ──>
//! end                        ──>
//! ```
//!
//! From `host` on, the successor acknowledges each step. If it does not, the predecessor takes
//! back all but the connections that were acknowledged. `socket` sees to it that the two agree on
//! which those are. What cannot move is counted in a `ledger`.

mod ledger;
mod receive;
mod resolve;
mod send;
mod stale;

use std::fmt;
use std::sync::Arc;

use ringway_lb::{DataPlane, Protocol};

use self::ledger::Ledgers;
pub(crate) use self::receive::{Receiver, Step};
pub(crate) use self::send::TakeoverRequest;
use self::stale::StaleSuccessors;
use crate::announce::Announcer;
use crate::fds::{ControlSockets, InheritedFds};
use crate::lifecycle::{Lifecycle, Phase};
use crate::modes::Modes;
use crate::views::SharedViews;

#[cfg(fuzzing)]
pub(crate) use self::resolver::SessionResolver;

/// The parts of the process that a handover moves or pauses, on either side.
pub(crate) struct Handover {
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
    pub(crate) fn new(
        plane: Arc<DataPlane>,
        lifecycle: Lifecycle,
        views: SharedViews,
        modes: Arc<Modes>,
        announcer: Arc<Announcer>,
        inherited_fds: Arc<InheritedFds>,
    ) -> Self {
        Self {
            control_sockets: Arc::new(ControlSockets::new(lifecycle.clone())),
            stale_successors: Arc::new(StaleSuccessors::new(plane.clone())),
            ledgers: Arc::new(Ledgers::new(plane.clone(), views.clone())),
            plane,
            lifecycle,
            views,
            modes,
            announcer,
            inherited_fds,
        }
    }

    /// Moves the process to a phase, and has the workers and the host state follow. This is the
    /// only place where the phase changes.
    pub(crate) fn enter(&self, next: Phase) {
        let (plane, host_state) = (&self.plane, &self.modes.host_state);
        let last = self.lifecycle.now().phase;
        self.lifecycle.enter(next);
        match next {
            Phase::TakingOver => {
                host_state.suspend();
                plane.hold(Protocol::Tcp);
                plane.hold(Protocol::Udp);
            }
            Phase::AwaitingSuccessor => plane.set_handing_over(true),
            Phase::HandingOver => host_state.suspend(),
            // The sender holds the ports itself, between two batches of flows.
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

/// How much has changed hands.
#[derive(Clone, Copy, Default)]
pub(crate) struct Transferred {
    pub(crate) connections: usize,
    pub(crate) flows: usize,
    /// Flows that ended, because no listener of the successor takes their clients.
    pub(crate) unserved_flows: usize,
    /// The successor may have taken clients of its own.
    pub(crate) ports: bool,
}

impl Transferred {
    pub(crate) fn is_empty(self) -> bool {
        self.connections + self.flows == 0
    }

    fn count(&mut self, parcels: &[ringway_lb::handover::DetachedSession]) {
        for session in parcels {
            self.flows += usize::from(session.record.is_flow());
            self.connections += usize::from(session.record.is_connection());
        }
    }
}

impl fmt::Display for Transferred {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ending = |count| if count == 1 { "" } else { "s" };
        let (connections, flows) = (self.connections, self.flows);
        let (c, u) = (ending(connections), ending(flows));
        write!(f, "{connections} connection{c} and {flows} UDP flow{u}")?;
        match self.unserved_flows {
            0 => Ok(()),
            ended => write!(
                f,
                " ({ended} more ended: no listener takes their clients now)"
            ),
        }
    }
}
