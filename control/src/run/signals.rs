//! The signals that we act on, and those that must not end the process.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

/// Starts listening for SIGHUP. It also catches the signals that log rotation tools and
/// `RLIMIT_FSIZE` send, which by default would end the process.
pub(super) fn hangups() -> io::Result<Signal> {
    for harmless in [libc::SIGUSR1, libc::SIGUSR2, libc::SIGALRM, libc::SIGXFSZ] {
        // The handler stays when the stream is dropped.
        drop(signal(SignalKind::from_raw(harmless))?);
    }
    signal(SignalKind::hangup())
}

pub(super) struct ShutdownSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl ShutdownSignals {
    pub(super) fn listen() -> io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    pub(super) async fn requested(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => tracing::info!("interrupt again to stop at once"),
        }
    }

    /// Waits for a SIGINT. A second SIGTERM does not count, because wrappers often repeat the
    /// first.
    pub(super) async fn forced(&mut self) {
        self.interrupt.recv().await;
    }
}
