//! The access log. Workers queue finished sessions; a thread of its own formats and writes them.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, mpsc};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use ringway_config::keys::parse::Keyword;
use ringway_host::blocking::BlockingPool;
use ringway_lb::stats::Direction;
use ringway_lb::tls::TlsInfo;
use ringway_lb::{CloseReason, Session, Side};
use tracing::warn;

use super::LogFile;
use super::line::Line;
use super::output::{Lost, Output};

const MAX_QUEUED_BYTES: usize = 8 << 20;
/// Between batches the writer sleeps, so that busy workers need not wake it for each line.
const BATCH_GAP: Duration = Duration::from_millis(5);
const MAX_BATCH_LINES: usize = 256;
const MAX_BATCH_BYTES: usize = 256 << 10;
/// A write to a file that has been replaced counts as hung after this long.
const WRITE_TIMEOUT: Duration = Duration::from_secs(1);
/// All but one of them are hung.
const MAX_WRITERS: usize = 8;

/// `close` waits for a network mount.
static CLOSES: BlockingPool = BlockingPool::new("log-close", 2);

#[derive(Default)]
pub(crate) struct AccessLog {
    /// Made with the first file.
    queue: OnceLock<Queue>,
    queued_bytes: AtomicUsize,
    state: Mutex<State>,
    dropped: AtomicU64,
}

struct Queue {
    sender: mpsc::Sender<Record>,
    receiver: Mutex<mpsc::Receiver<Record>>,
}

#[derive(Default)]
struct State {
    output: Option<Arc<Output>>,
    /// What the current writer is writing to, and since when.
    writing: Option<(Arc<Output>, Instant)>,
    /// The number of the current writer. An earlier one ends when its write returns.
    generation: u64,
    writers: usize,
    /// The last attempt to start a writer failed, and that has been logged.
    lacks_thread: bool,
}

#[derive(Default)]
struct Batch {
    text: String,
    /// What its records counted for in the queue.
    size: usize,
    is_full: bool,
}

struct Record {
    time: SystemTime,
    session: Session,
    reason: CloseReason,
}

impl AccessLog {
    pub(crate) fn write_to(self: &Arc<Self>, file: Option<LogFile>) {
        let output = file.map(|file| Arc::new(file.output));
        let old = std::mem::replace(&mut self.state().output, output);
        if old.is_some() {
            tokio::spawn(CLOSES.run(move || drop(old)));
        }
        self.ensure_writer();
    }

    /// Starts a writer if there is none, or if it hangs on a file that has been replaced.
    pub(crate) fn ensure_writer(self: &Arc<Self>) {
        let mut state = self.state();
        let is_hung = |(output, since): &(Arc<Output>, Instant)| {
            !state.is_current(output) && since.elapsed() > WRITE_TIMEOUT
        };
        let is_needed = state.writers == 0 || state.writing.as_ref().is_some_and(is_hung);
        if state.output.is_none() || !is_needed || state.writers == MAX_WRITERS {
            return;
        }
        self.queue.get_or_init(|| {
            let (sender, receiver) = mpsc::channel();
            let receiver = Mutex::new(receiver);
            Queue { sender, receiver }
        });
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

    /// Takes no lock and never waits: a record that does not fit is dropped and counted.
    pub(crate) fn push(&self, session: Session, reason: CloseReason) {
        let record = Record {
            time: SystemTime::now(),
            session,
            reason,
        };
        let size = record.size();
        let fits = self.queued_bytes.fetch_add(size, Relaxed) < MAX_QUEUED_BYTES;
        if !(fits
            && self
                .queue
                .get()
                .is_some_and(|queue| queue.sender.send(record).is_ok()))
        {
            self.queued_bytes.fetch_sub(size, Relaxed);
            self.dropped.fetch_add(1, Relaxed);
        }
    }

    pub(crate) fn dropped(&self) -> u64 {
        self.dropped.load(Relaxed)
    }

    /// Waits for the queue to be written, but for no longer than `timeout`.
    pub(crate) fn flush(&self, timeout: Duration) {
        let deadline = Instant::now() + timeout;
        while self.queued_bytes.load(Relaxed) > 0 && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
    }

    fn write(&self, generation: u64) {
        let (mut failing, mut was_behind) = (false, false);
        while self.state().generation == generation
            && let Some(batch) = self.next_batch()
        {
            let lost = self.write_batch(batch.text.as_bytes(), generation).err();
            if let Some(lost) = &lost {
                self.dropped.fetch_add(lost.lines, Relaxed);
                if !failing {
                    warn!(
                        "cannot write the access log, so its lines are dropped: {}",
                        lost.cause
                    );
                }
            }
            failing = lost.is_some();
            was_behind |= self.queued_bytes.fetch_sub(batch.size, Relaxed) > MAX_QUEUED_BYTES / 4;
            if !batch.is_full {
                if std::mem::take(&mut was_behind) {
                    ringway_lb::trim_heap();
                }
                thread::sleep(BATCH_GAP);
            }
        }
        self.state().writers -= 1;
    }

    /// Waits for a record.
    fn next_batch(&self) -> Option<Batch> {
        let receiver = self.queue.get()?.receiver.lock();
        let records = receiver.unwrap_or_else(PoisonError::into_inner);
        let first = records.recv().ok()?;
        let mut batch = Batch::default();
        for (count, record) in (1..).zip([first].into_iter().chain(records.try_iter())) {
            record.format(&mut batch.text);
            batch.size += record.size();
            batch.is_full = count == MAX_BATCH_LINES || batch.text.len() >= MAX_BATCH_BYTES;
            if batch.is_full {
                break;
            }
        }
        Some(batch)
    }

    /// The lines that a replaced file has no room for go to the new one.
    fn write_batch(&self, mut lines: &[u8], generation: u64) -> Result<(), Lost> {
        while !lines.is_empty() {
            let Some(output) = self.state().output.clone() else {
                break;
            };
            self.set_writing(generation, Some((output.clone(), Instant::now())));
            let rest = output.write(lines, || self.state().is_current(&output));
            self.set_writing(generation, None);
            lines = rest?;
        }
        Ok(())
    }

    fn set_writing(&self, generation: u64, writing: Option<(Arc<Output>, Instant)>) {
        let mut state = self.state();
        if state.generation == generation {
            state.writing = writing;
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn is_current(&self, output: &Arc<Output>) -> bool {
        let current = self.output.as_ref();
        current.is_some_and(|current| Arc::ptr_eq(current, output))
    }
}

impl Record {
    fn size(&self) -> usize {
        // Each of the texts about TLS is bounded.
        const TLS: usize = 1024;
        size_of::<Self>()
            + self.session.tls.as_ref().map_or(0, |_| TLS)
            + self
                .session
                .tlvs
                .iter()
                .map(|(_, value)| value.len() + 3)
                .sum::<usize>()
    }

    fn format(&self, out: &mut String) {
        let session = &self.session;
        let mut line = Line::start(out, super::format(), self.time);
        line.text("listener", &session.listener.name);
        line.text("protocol", session.protocol.word());
        line.text("client", &session.client.to_string());
        line.text("destination", &session.destination.to_string());
        if session.peer != session.client {
            line.text("peer", &session.peer.to_string());
        }
        if let Some((pool, backend, address)) = &session.backend {
            line.text("pool", &pool.name);
            line.text("backend", &backend.name);
            line.text("backend_address", &address.to_string());
        }
        line.bare("bytes_to_backend", session.bytes[Direction::ToBackend]);
        line.bare("bytes_to_client", session.bytes[Direction::ToClient]);
        line.bare(
            "duration_seconds",
            format_args!("{:.3}", session.age.as_secs_f64()),
        );
        let (side, reason) = match self.reason {
            CloseReason::Closed(side) => (Some(side), "closed"),
            CloseReason::Failed(error) => (error.side(), error.label()),
            CloseReason::Expired => (None, "idle_timeout"),
            CloseReason::Answered => (None, "answered"),
            CloseReason::Evicted => (None, "evicted"),
            CloseReason::Moved => (None, "moved"),
            CloseReason::Stopped => (None, "stopped"),
        };
        line.text(
            "closed_by",
            match side {
                Some(Side::Client) => "client",
                Some(Side::Backend) => "backend",
                None => "ringway",
            },
        );
        line.text("reason", reason);
        let tlvs: Vec<String> = session
            .tlvs
            .iter()
            .map(|(kind, value)| tlv(kind, value))
            .collect();
        if !tlvs.is_empty() {
            line.text("tlvs", &tlvs.join(","));
        }
        if let Some(tls) = &session.tls {
            format_tls(tls, &mut line);
        }
        line.finish();
    }
}

fn format_tls(tls: &TlsInfo, line: &mut Line<'_>) {
    let negotiated = tls.negotiated.as_ref();
    let alpn = negotiated.and_then(|negotiated| str::from_utf8(negotiated.alpn.as_deref()?).ok());
    for (field, value) in [
        ("server_name", tls.server_name.as_deref()),
        (
            "tls_version",
            negotiated.map(|negotiated| negotiated.version),
        ),
        ("tls_cipher", negotiated.map(|negotiated| negotiated.cipher)),
        ("tls_alpn", alpn),
        (
            "tls_client_name",
            negotiated.and_then(|negotiated| negotiated.common_name.as_deref()),
        ),
        ("tls_error", tls.error.as_deref()),
    ] {
        if let Some(value) = value {
            line.text(field, value);
        }
    }
}

/// Type and value in hexadecimal, from which the bytes can be had back.
fn tlv(kind: u8, value: &[u8]) -> String {
    let value: String = value.iter().map(|byte| format!("{byte:02x}")).collect();
    format!("{kind:02x}:{value}")
}
