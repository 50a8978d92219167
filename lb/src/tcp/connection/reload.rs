//! Choosing between the old listener and the new, for a client that has no backend yet at a reload.

use std::sync::Arc;

use super::Connection;
use crate::context::Context;
use crate::snapshot::Listener;
use crate::stats::TcpError;

impl Connection {
    /// Moves the client to the newest listener and pool, if it can. Call it before a backend is
    /// chosen.
    pub(super) fn follow_reload<I>(&mut self, cx: &Context<I>) -> Result<(), TcpError> {
        let client = self.client();
        let dialer = self.dialer.as_mut().ok_or(TcpError::NoBackend)?;
        if !dialer.is_new_snapshot(cx) {
            return Ok(());
        }
        let old = &self.listener;
        // A client with a TLS session cannot move: it was verified under the old certificates and
        // rules.
        let would_pass = |new: &Listener| {
            old.tls.is_none()
                && new.reads_hello() == old.reads_hello()
                && new.accept_proxy_from.contains(self.peer.ip()) == self.proxied.is_some()
                && new.permits(client.ip())
        };
        let tls_info = self.client_tls.as_ref().map(|client_tls| &client_tls.info);
        let newest = dialer.port(&cx.snapshot).and_then(|port| {
            let new = port.listener_for(self.peer.ip(), self.local);
            let key = new.pool_for(tls_info)?;
            let pool = cx.snapshot.pools.get(key)?;
            (Arc::ptr_eq(new, old) || would_pass(new)).then_some((new, key, pool))
        });
        let Some((new, key, pool)) = newest else {
            return dialer.keep_old_pool(&cx.snapshot);
        };
        dialer.switch_to(key, pool);
        if !Arc::ptr_eq(new, old) {
            // The connection is still counted by the listener that admitted it.
            self.listener = Arc::new(Listener {
                state: old.state.clone(),
                ..Listener::clone(new)
            });
        }
        Ok(())
    }
}
