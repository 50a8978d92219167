//! The listening socket that a client has arrived on.

use std::sync::Arc;

use crate::addr::Protocol;
use crate::balance::Pool;
use crate::cow_table::Key;
use crate::io::Fd;
use crate::record::ShardRecord;
use crate::snapshot::{Port, Snapshot};

/// One of the `SO_REUSEPORT` sockets of a [`Port`].
pub(crate) struct PortShard {
    pub(crate) key: Key<Port>,
    pub(crate) port: Arc<Port>,
    /// The socket, which `port` owns.
    pub(crate) fd: Fd,
    /// Set once the port has left the snapshot.
    pub(crate) retirement: Option<Retirement>,
}

/// What a removed port needs to serve the clients that were still queued on it.
pub(crate) struct Retirement {
    /// Its listener's pool, which may have left the snapshot too.
    pub(crate) pool: Option<Arc<Pool>>,
}

impl PortShard {
    pub(crate) fn new(key: Key<Port>, port: &Arc<Port>, fd: Fd) -> Self {
        Self {
            key,
            port: port.clone(),
            fd,
            retirement: None,
        }
    }

    /// The pool of one of the port's listeners.
    pub(crate) fn pool<'a>(
        &'a self,
        snapshot: &'a Snapshot,
        key: Key<Pool>,
    ) -> Option<&'a Arc<Pool>> {
        match &self.retirement {
            Some(Retirement { pool }) if key == self.port.listener.pool => pool.as_ref(),
            _ => snapshot.pools.get(key),
        }
    }

    pub(crate) fn protocol(&self) -> Protocol {
        self.port.socket.address().protocol
    }

    /// Returns the record that identifies this socket to the other process of a handover.
    pub(crate) fn record(&self) -> Option<ShardRecord> {
        let socket = &self.port.socket;
        Some(ShardRecord {
            address: socket.address().into(),
            index: socket.shards.iter().position(|&fd| fd == self.fd)?,
        })
    }
}
