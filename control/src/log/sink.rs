//! A bounded queue in front of a file that may be slow, blocked or gone.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::output::Output;

const MAX_QUEUED_BYTES: usize = 1 << 20;

/// Takes lines without ever waiting for the file; what does not fit is dropped and counted.
pub(super) struct Sink {
    queue: Mutex<Queue>,
    changed: Condvar,
    dropped: AtomicU64,
}

#[derive(Default)]
struct Queue {
    lines: Vec<u8>,
    writing: bool,
}

impl Sink {
    pub(super) fn start(file: OwnedFd) -> io::Result<Arc<Self>> {
        let sink = Arc::new(Self {
            queue: Mutex::default(),
            changed: Condvar::new(),
            dropped: AtomicU64::new(0),
        });
        let writer = sink.clone();
        std::thread::Builder::new()
            .name("log".into())
            .spawn(move || writer.write_to(&Output::new(file)))?;
        Ok(sink)
    }

    pub(super) fn push(&self, line: &[u8]) {
        let mut queue = self.lock();
        if queue.lines.len() + line.len() > MAX_QUEUED_BYTES {
            self.dropped.fetch_add(1, Ordering::Relaxed);
            return;
        }
        queue.lines.extend_from_slice(line);
        self.changed.notify_all();
    }

    /// Waits for the queue to be written, but for no longer than `timeout`.
    pub(super) fn flush(&self, timeout: Duration) {
        let busy = |queue: &mut Queue| queue.writing || !queue.lines.is_empty();
        drop(self.changed.wait_timeout_while(self.lock(), timeout, busy));
    }

    pub(super) fn dropped(&self) -> u64 {
        self.dropped.load(Ordering::Relaxed)
    }

    fn write_to(&self, output: &Output) {
        loop {
            let mut queue = self.lock();
            queue.writing = false;
            self.changed.notify_all();
            let waited = self
                .changed
                .wait_while(queue, |queue| queue.lines.is_empty());
            queue = waited.unwrap_or_else(PoisonError::into_inner);
            queue.writing = true;
            let lines = std::mem::take(&mut queue.lines);
            drop(queue);
            if let Err(lost) = output.write(&lines, || true) {
                self.dropped.fetch_add(lost.lines, Ordering::Relaxed);
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn a_blocked_file_costs_lines_and_never_time() {
        let (mut reader, writer) = io::pipe().unwrap();
        let sink = Sink::start(writer.into()).unwrap();
        let line = [&[b'x'; 999][..], b"\n"].concat();
        for _ in 0..5000 {
            sink.push(&line);
        }
        let dropped = sink.dropped() as usize;
        assert!(dropped > 2000);
        let mut kept = vec![0; (5000 - dropped) * line.len()];
        reader.read_exact(&mut kept).unwrap();
        assert!(kept.chunks(line.len()).all(|chunk| chunk == line));
    }
}
