//! The access log. Workers queue finished sessions; a thread of its own formats and writes them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use ringway_lb::{CloseReason, Session};
use tracing::{Level, warn};

use super::destination::{LogFile, close};
use super::output::{Lost, Output};
use super::queue::Queue;
use super::record::Record;

const MAX_QUEUED_BYTES: usize = 8 << 20;
/// Between batches the writer sleeps, so that busy workers need not wake it for each line.
const BATCH_GAP: Duration = Duration::from_millis(5);
const MAX_BATCH_LINES: usize = 256;
const MAX_BATCH_BYTES: usize = 256 << 10;
/// A write to a file that has been replaced counts as hung after this long.
const WRITE_TIMEOUT: Duration = Duration::from_secs(1);
/// The most writer threads at once. Only one is current; the others hang on replaced files.
const MAX_WRITERS: usize = 8;

#[derive(Default)]
pub(crate) struct AccessLog {
    queue: Queue<Record, MAX_QUEUED_BYTES>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    output: Option<Arc<Output>>,
    /// What the current writer is writing to, and since when.
    writing: Option<(Arc<Output>, Instant)>,
    /// Identifies the current writer thread. A replaced one exits when its write returns.
    generation: u64,
    writers: usize,
    /// The last attempt to start a writer failed, and that has been logged.
    lacks_thread: bool,
}

#[derive(Default)]
struct Batch {
    text: String,
    /// The room that its records take in the queue.
    size: usize,
    is_full: bool,
}

impl AccessLog {
    /// Switches to another file, or to none.
    pub(crate) fn write_to(self: &Arc<Self>, file: Option<LogFile>) {
        let output = file.map(|file| Arc::new(file.output));
        let old = std::mem::replace(&mut self.state.lock().output, output);
        close(old);
        self.ensure_writer();
    }

    /// Starts a writer if there is none, or if it hangs on a file that has been replaced.
    pub(crate) fn ensure_writer(self: &Arc<Self>) {
        let mut state = self.state.lock();
        let is_hung = |(output, since): &(Arc<Output>, Instant)| {
            !state.is_current(output) && since.elapsed() > WRITE_TIMEOUT
        };
        let is_needed = state.writers == 0 || state.writing.as_ref().is_some_and(is_hung);
        if state.output.is_none() || !is_needed || state.writers == MAX_WRITERS {
            return;
        }
        let log = self.clone();
        let generation = state.generation + 1;
        let thread = thread::Builder::new().name("access-log".into());
        let started = thread.spawn(move || log.write(generation));
        match &started {
            Ok(_) => {
                state.generation = generation;
                state.writers += 1;
                state.writing = None;
            }
            Err(_) if state.lacks_thread => {}
            Err(error) => warn!("the access log waits for a thread: {error}"),
        }
        state.lacks_thread = started.is_err();
    }

    /// Queues a session's record, or drops and counts it. Takes no lock and never waits.
    pub(crate) fn push(&self, session: Session, reason: CloseReason) {
        let record = Record {
            time: SystemTime::now(),
            session,
            reason,
        };
        self.queue.push(record.size(), record);
    }

    pub(crate) fn dropped(&self) -> u64 {
        self.queue.dropped.load(Relaxed)
    }

    /// Waits for the queue to be written, but for no longer than `timeout`.
    pub(crate) fn flush(&self, timeout: Duration) {
        self.queue.flush(timeout);
    }

    /// The loop of a writer thread, which ends once a newer writer has replaced it.
    fn write(&self, generation: u64) {
        let mut failing = false;
        let mut was_behind = false;
        while self.state.lock().generation == generation
            && let Some(batch) = self.next_batch()
        {
            let lost = self.write_batch(batch.text.as_bytes(), generation).err();
            if let Some(lost) = &lost {
                self.queue.dropped.fetch_add(lost.lines, Relaxed);
                if !failing {
                    warn!(
                        "cannot write the access log, so its lines are dropped: {}",
                        lost.cause
                    );
                }
            }
            failing = lost.is_some();
            was_behind |= self.queue.release(batch.size) > MAX_QUEUED_BYTES / 4;
            if !batch.is_full {
                if std::mem::take(&mut was_behind) {
                    ringway_lb::trim_heap();
                }
                thread::sleep(BATCH_GAP);
            }
        }
        self.state.lock().writers -= 1;
    }

    /// Waits for a record, and formats it together with those queued behind it.
    fn next_batch(&self) -> Option<Batch> {
        let records = self.queue.receiver.lock();
        let first = records.recv().ok()?;
        let mut batch = Batch::default();
        for (count, record) in (1..).zip([first].into_iter().chain(records.try_iter())) {
            record.format(&mut batch.text, *super::FORMAT.read());
            batch.size += record.size();
            batch.is_full = count == MAX_BATCH_LINES || batch.text.len() >= MAX_BATCH_BYTES;
            if batch.is_full {
                break;
            }
        }
        Some(batch)
    }

    /// Writes `lines` to the current file. If that is replaced while it has no room, the remaining
    /// lines go to the new one.
    fn write_batch(&self, mut lines: &[u8], generation: u64) -> Result<(), Lost> {
        while !lines.is_empty() {
            let Some(output) = self.state.lock().output.clone() else {
                break;
            };
            self.set_writing(generation, Some((output.clone(), Instant::now())));
            let rest = output.write(lines, Level::INFO, || self.state.lock().is_current(&output));
            self.set_writing(generation, None);
            lines = rest?;
        }
        Ok(())
    }

    fn set_writing(&self, generation: u64, writing: Option<(Arc<Output>, Instant)>) {
        let mut state = self.state.lock();
        if state.generation == generation {
            state.writing = writing;
        }
    }
}

impl State {
    fn is_current(&self, output: &Arc<Output>) -> bool {
        let current = self.output.as_ref();
        current.is_some_and(|current| Arc::ptr_eq(current, output))
    }
}
