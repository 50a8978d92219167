//! The bounded queue between the threads that log and the thread that writes.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// A channel of log entries that holds about `MAX_BYTES`. An entry counts against that limit until
/// the writer calls [`Self::release`] for it.
pub(super) struct Queue<T, const MAX_BYTES: usize> {
    sender: Sender<T>,
    pub(super) receiver: Mutex<Receiver<T>>,
    bytes: AtomicUsize,
    /// The number of entries that did not fit, or could not be written.
    pub(super) dropped: AtomicU64,
}

impl<T, const MAX_BYTES: usize> Default for Queue<T, MAX_BYTES> {
    fn default() -> Self {
        let (sender, receiver) = mpsc::channel();
        Self {
            sender,
            receiver: Mutex::new(receiver),
            bytes: AtomicUsize::new(0),
            dropped: AtomicU64::new(0),
        }
    }
}

impl<T, const MAX_BYTES: usize> Queue<T, MAX_BYTES> {
    /// Queues an entry of `size` bytes, or drops and counts it. Takes no lock and never waits.
    pub(super) fn push(&self, size: usize, entry: T) {
        let fits = self.bytes.fetch_add(size, Relaxed) < MAX_BYTES;
        if !fits || self.sender.send(entry).is_err() {
            self.release(size);
            self.dropped.fetch_add(1, Relaxed);
        }
    }

    /// Frees the room of entries that have been written. Returns the bytes in use before.
    pub(super) fn release(&self, size: usize) -> usize {
        self.bytes.fetch_sub(size, Relaxed)
    }

    /// Waits for the queue to be written, but for no longer than `timeout`.
    pub(super) fn flush(&self, timeout: Duration) {
        let deadline = Instant::now() + timeout;
        while self.bytes.load(Relaxed) > 0 && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
    }
}
