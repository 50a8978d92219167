//! The thread that writes the state file after each change, at a bounded rate.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;
use tracing::{info, warn};

use super::disk;
use super::format::{self, Section};
use super::owner::Owner;
use crate::lifecycle::Lifecycle;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// The thread rests this many times as long as a poll took.
const REST_PER_POLL: u32 = 100;
/// After a write it rests a second for each MB, within these bounds.
const MIN_REST: Duration = Duration::from_millis(500);
const MAX_REST: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_secs(2);

/// Asks for a write. It is answered with the cause of a failure.
pub(super) type Request = oneshot::Sender<Result<(), String>>;

pub(super) struct Writer {
    pub(super) path: PathBuf,
    pub(super) owner: Owner,
    pub(super) sections: Vec<Arc<dyn Section>>,
    pub(super) lifecycle: Lifecycle,
    pub(super) errors: Arc<AtomicU64>,
}

impl Writer {
    /// Runs until `requests` is closed. A request ends the rest, and is answered after a write.
    pub(super) fn run(self, requests: &Receiver<Request>) {
        let path = self.path.display();
        let mut written = Vec::new();
        let mut last_error = None;
        let mut rest = POLL_INTERVAL;
        loop {
            let waiting = match requests.recv_timeout(rest) {
                Err(RecvTimeoutError::Disconnected) => return,
                first => Vec::from_iter(first.into_iter().chain(requests.try_iter())),
            };
            let began = Instant::now();
            let revisions = Vec::from_iter(self.sections.iter().map(|it| it.revision()));
            rest = (REST_PER_POLL * began.elapsed()).clamp(POLL_INTERVAL, MAX_REST);
            if self.is_ours() && (!waiting.is_empty() || revisions != written) {
                let fill = |file: &File| format::write(file, &self.owner, &self.sections);
                match disk::replace(&self.path, fill, || self.is_ours()) {
                    Ok(None) => {}
                    Ok(Some(len)) => {
                        written = revisions;
                        rest = rest.max(Duration::from_micros(len).clamp(MIN_REST, MAX_REST));
                        if last_error.take().is_some() {
                            info!(%path, "the state file is written again");
                        }
                    }
                    Err(error) => {
                        self.errors.fetch_add(1, Relaxed);
                        written.clear();
                        rest = RETRY_DELAY;
                        let cause = error.to_string();
                        if last_error.as_ref() != Some(&cause) {
                            warn!(%path, cause, "cannot write the state file; set state_file to a writable place, or to off");
                        }
                        last_error = Some(cause);
                    }
                }
            }
            for reply in waiting {
                let explain = |cause| Err(format!("cannot write the state file {path}: {cause}"));
                let _ = reply.send(last_error.as_ref().map_or(Ok(()), explain));
            }
        }
    }

    /// Of the two processes of a handover, only the one that accepts clients writes.
    fn is_ours(&self) -> bool {
        self.lifecycle.now().phase.accepts()
    }
}
