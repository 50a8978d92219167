//! Keeping a client's listener and pool from one configuration, while reloads replace both.
//!
//! A client without a backend takes the new listener and its pool if the new rules would have
//! brought it to the same point. Otherwise it keeps the old listener and the old pool.

use std::sync::Arc;

use super::{Dialer, State};
use crate::balance::{OnLoss, Pool};
use crate::context::Context;
use crate::cow_table::Key;
use crate::snapshot::{Port, Snapshot};
use crate::stats::TcpError;

impl Dialer {
    /// Saves the current pools, so that [`route_to`](Self::route_to) can choose among them once the
    /// server name is known.
    pub(in crate::tcp) fn await_server_name(&mut self, snapshot: &Snapshot) {
        self.pools = Some(snapshot.pools.clone());
    }

    /// Sets the pool that the client's hello has chosen.
    pub(in crate::tcp) fn route_to(&mut self, key: Key<Pool>) -> Result<(), TcpError> {
        let pools = self.pools.take();
        if key != self.pool_key {
            let pool = pools.as_ref().and_then(|pools| pools.get(key));
            self.switch_to(key, pool.ok_or(TcpError::NoBackend)?);
        }
        Ok(())
    }

    /// Returns true once for each new snapshot, but never in the middle of an attempt.
    pub(in crate::tcp) fn is_new_snapshot<I>(&mut self, cx: &Context<I>) -> bool {
        !matches!(self.state, State::Connecting { .. } | State::BackendTls(_))
            && std::mem::replace(&mut self.checked_version, cx.snapshot_version)
                != cx.snapshot_version
    }

    /// The port that the client came by, if that is still open.
    pub(in crate::tcp) fn port<'a>(&self, snapshot: &'a Snapshot) -> Option<&'a Arc<Port>> {
        snapshot.ports.get(self.port)
    }

    pub(in crate::tcp) fn switch_to(&mut self, key: Key<Pool>, pool: &Arc<Pool>) {
        self.pool_key = key;
        if !Arc::ptr_eq(pool, &self.pool) {
            self.pool = pool.clone();
        }
    }

    /// Keeps the client on its old pool. A newer version is taken only if it differs in health and
    /// not in configuration.
    pub(in crate::tcp) fn keep_old_pool(&mut self, snapshot: &Snapshot) -> Result<(), TcpError> {
        let newest = snapshot.pools.get(self.pool_key);
        if let Some(pool) = newest.filter(|pool| pool.revision == self.pool.revision) {
            self.switch_to(self.pool_key, pool);
            return Ok(());
        }
        // The old pool gets no more health updates. So refuse the client if the pool is still
        // starting, or if connections to removed backends must be closed.
        let closes = newest.unwrap_or(&self.pool).settings.on_backend_removed == OnLoss::Close;
        if closes || self.pool.is_starting() {
            return Err(TcpError::NoBackend);
        }
        Ok(())
    }
}
