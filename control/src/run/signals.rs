//! The signals that we act on, and those that must not end the process.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

/// The signals that have the process open its files again.
pub(crate) struct ReloadSignals {
    /// SIGHUP.
    pub(crate) reload: Signal,
    /// SIGUSR1.
    pub(crate) reopen_logs: Signal,
}

pub(crate) struct ShutdownSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl ReloadSignals {
    /// Starts listening. It also catches the signals that other tools and `RLIMIT_FSIZE` send, which
    /// by default would end the process.
    pub(crate) fn listen() -> io::Result<Self> {
        for harmless in [libc::SIGUSR2, libc::SIGALRM, libc::SIGXFSZ] {
            // The handler stays when the stream is dropped.
            drop(signal(SignalKind::from_raw(harmless))?);
        }
        Ok(Self {
            reload: signal(SignalKind::hangup())?,
            reopen_logs: signal(SignalKind::user_defined1())?,
        })
    }
}

impl ShutdownSignals {
    pub(crate) fn listen() -> io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    pub(crate) async fn requested(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => tracing::info!("interrupt again to stop at once"),
        }
    }

    /// Waits for a SIGINT. A second SIGTERM does not count, because wrappers often repeat the
    /// first.
    pub(crate) async fn forced(&mut self) {
        self.interrupt.recv().await;
    }
}
