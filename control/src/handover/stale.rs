//! Successors that have failed and are still running. They have copies of our sockets, which the
//! workers must allow for.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use ringway_lb::DataPlane;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

/// How long the sockets still count as shared after a successor has exited. The kernel tears down
/// an io_uring asynchronously, so that of a killed process still accepts for a moment.
const RING_TEARDOWN_DELAY: Duration = Duration::from_secs(2);

pub(super) struct StaleSuccessors {
    plane: Arc<DataPlane>,
    /// Our handover connection to each such successor. It hangs up when that process exits.
    streams: Mutex<Vec<Arc<OwnedFd>>>,
}

impl StaleSuccessors {
    pub(super) fn new(plane: Arc<DataPlane>) -> Self {
        let streams = Mutex::default();
        Self { plane, streams }
    }

    /// Tells the workers that their sockets are shared, until the peer of `stream` has hung up.
    pub(super) fn watch(self: &Arc<Self>, stream: OwnedFd) {
        let this = self.clone();
        let stream = Arc::new(stream);
        this.plane.begin_fd_sharing();
        this.streams.lock().push(stream.clone());
        let wait = move || {
            let _ = retry_on_intr(|| poll(&mut [PollFd::new(&stream, PollFlags::empty())], None));
            this.streams.lock().retain(|it| !Arc::ptr_eq(it, &stream));
            drop(stream);
            thread::sleep(RING_TEARDOWN_DELAY);
            this.plane.end_fd_sharing();
        };
        // Without the thread the sockets count as shared for good, which is only a little slower.
        let _ = thread::Builder::new().name("rival".into()).spawn(wait);
    }

    pub(super) fn streams(&self) -> Vec<Arc<OwnedFd>> {
        self.streams.lock().clone()
    }
}
