//! Counting connections against their listener's limit and the process's together.

use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;

use super::Context;
use crate::snapshot::{Admission, Listener};
use crate::stats::TcpError;

impl<I> Context<I> {
    /// Counts a new connection, unless it would exceed a limit. Its client may not be known yet.
    pub(crate) fn admit(&self, listener: &Listener) -> Result<Admission, TcpError> {
        let admission = listener.admit()?;
        let budget = &self.shared.budget;
        let elsewhere = || budget.connections_elsewhere.load(Relaxed) as u32;
        let own_limit = |limit: u32| limit.saturating_sub(elsewhere());
        let limit = self.snapshot.max_connections.map(own_limit);
        let has_room = budget.admitted.raise_below(limit);
        has_room.then_some(admission).ok_or(TcpError::TotalLimit)
    }

    /// Counts a connection that another process admitted, whatever the limits are now.
    pub(crate) fn readmit(&self, listener: &Listener, client: Option<IpAddr>) -> Admission {
        self.shared.budget.admitted.raise();
        listener.readmit(client)
    }

    /// Takes a connection out of the process's count. Dropping `admission` takes it out of its
    /// listener's.
    pub(crate) fn uncount(&self, admission: &Admission) {
        if admission.is_counted {
            self.shared.budget.admitted.lower();
        }
    }
}
