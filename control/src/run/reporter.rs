//! Passes the workers' events to the logs and to the main thread.

use std::sync::Arc;

use ringway_lb::stats::Resource;
use ringway_lb::{CloseReason, Observer, Session, WorkerEvent};
use tokio::sync::Notify;
use tracing::warn;

use crate::log::AccessLog;

pub(super) struct WorkerObserver {
    pub(super) access_log: Arc<AccessLog>,
    pub(super) progress: Arc<Notify>,
}

impl Observer for WorkerObserver {
    fn notice(&self, notice: WorkerEvent) {
        match notice {
            WorkerEvent::Ejected {
                pool,
                backend,
                cause,
                duration,
            } => {
                warn!(
                    pool = pool.name,
                    backend = backend.name,
                    cause = cause.label(),
                    ?duration,
                    "backend ejected"
                );
            }
            WorkerEvent::HandshakeFailed {
                pool,
                backend,
                reason,
            } => {
                warn!(
                    pool = pool.name,
                    backend = backend.name,
                    reason,
                    "TLS handshake with backend failed"
                );
            }
            WorkerEvent::Exhausted(resource) => {
                let advice = match resource {
                    Resource::Descriptors => {
                        "new clients wait; raise the limit (ulimit -n, or LimitNOFILE)"
                    }
                    Resource::Ports => {
                        "add a source_address, or widen net.ipv4.ip_local_port_range"
                    }
                    _ => "service resumes as load falls",
                };
                warn!("out of {}: {advice}", resource.label());
            }
        }
    }

    fn session_ended(&self, session: Session, ending: CloseReason) {
        self.access_log.push(session, ending);
    }

    fn progressed(&self) {
        self.progress.notify_waiters();
    }
}
