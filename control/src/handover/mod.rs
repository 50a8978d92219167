//! Passes everything to another process over the admin socket: ports, host state and connections.
//!
//! ```text
//! predecessor (`giving`)                    successor (`taking`)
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
//! back all but the connections that were acknowledged. `link` sees to it that the two agree on
//! which those are. What cannot move is counted in a `ledger`.

mod ledger;
mod receive;
mod resolve;
mod send;
mod stale;

use std::fmt;

pub(crate) use self::ledger::Ledgers;
pub(crate) use self::receive::{Receiver, Step};
pub(crate) use self::send::{HandoverPayload, TakeoverRequest};
pub(crate) use self::stale::StaleSuccessors;

#[cfg(fuzzing)]
pub(crate) use self::homes::SessionResolver;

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
        for parcel in parcels {
            self.flows += usize::from(parcel.record.is_flow());
            self.connections += usize::from(parcel.record.is_connection());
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
