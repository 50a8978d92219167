//! Successors that have failed and not ended. They still have copies of our sockets, which the
//! workers must allow for.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

use crate::state::ProcessState;

/// The rings of a process that was killed still accept for a moment.
const AFTERLIFE: Duration = Duration::from_secs(2);

/// The streams that lead to them.
#[derive(Default)]
pub(crate) struct StaleSuccessors(Mutex<Vec<Arc<OwnedFd>>>);

impl StaleSuccessors {
    /// Keeps the plane contested until the process at the other end of `stream` has hung up.
    pub(super) fn watch(inventory: &Arc<ProcessState>, stream: OwnedFd) {
        let (inventory, stream) = (inventory.clone(), Arc::new(stream));
        inventory.plane.begin_fd_sharing();
        inventory.stale_successors.lock().push(stream.clone());
        let wait = move || {
            let _ = retry_on_intr(|| poll(&mut [PollFd::new(&stream, PollFlags::empty())], None));
            (inventory.stale_successors.lock()).retain(|other| !Arc::ptr_eq(other, &stream));
            drop(stream);
            thread::sleep(AFTERLIFE);
            inventory.plane.end_fd_sharing();
        };
        // Without the thread the contest never ends, which is only a little slower.
        let _ = thread::Builder::new().name("rival".into()).spawn(wait);
    }

    pub(super) fn streams(&self) -> Vec<Arc<OwnedFd>> {
        self.lock().clone()
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Arc<OwnedFd>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
