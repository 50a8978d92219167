//! Response bodies that are written on a thread of their own, as fast as the client reads them.
//!
//! With 10,000 listeners an answer is megabytes long. Making it on the HTTP thread would hold up
//! `/healthz`, and making it whole would let slow clients pin that much memory each.

use std::io::{self, Write};
use std::pin::Pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use hyper::body::{Bytes, Frame, SizeHint};
use ringway_host::blocking::{BlockingError, BlockingPool};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout};

/// Every chunk but the last is at least this long.
const CHUNK_BYTES: usize = 64 << 10;
/// How long a request waits for a thread.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(20);
/// Once a writer thread has waited this long in total for its client, it drops that client if
/// another request needs a thread.
const SLOW_CLIENT_TIMEOUT: Duration = Duration::from_millis(500);
const SLOW_CLIENT_CHECK_INTERVAL: Duration = Duration::from_millis(100);

static WRITERS: BlockingPool = BlockingPool::new("http-body", 6);
/// The number of requests that wait for one of [`WRITERS`].
static QUEUED: AtomicUsize = AtomicUsize::new(0);

pub(super) struct Body {
    first: Option<Bytes>,
    /// The chunks after the first. `None` once the last has come.
    rest: Option<mpsc::Receiver<Bytes>>,
}

impl Body {
    pub(super) fn whole(bytes: impl Into<Bytes>) -> Self {
        Self {
            first: Some(bytes.into()),
            rest: None,
        }
    }

    /// Runs `write` on a thread, and streams its output. A body that fits in one chunk has a known
    /// length.
    pub(super) async fn written_by(
        write: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static,
    ) -> Result<Self, BlockingError> {
        let (sender, mut chunks) = mpsc::channel(1);
        let mut writer = ChunkWriter {
            sender,
            chunk: Vec::new(),
            runtime: Handle::current(),
            idle: Duration::ZERO,
        };
        // The only failure is that the client has gone, or is too slow.
        let job = move || drop(write(&mut writer).and_then(|()| writer.send_chunk()));
        let queued = Queued::enter();
        WRITERS.start(Instant::now() + QUEUE_TIMEOUT, job).await?;
        drop(queued);
        let first = chunks.recv().await.ok_or(BlockingError::Lost)?;
        let rest = (first.len() >= CHUNK_BYTES).then_some(chunks);
        Ok(Self {
            first: Some(first),
            rest,
        })
    }
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        if let Some(first) = self.first.take() {
            return Poll::Ready(Some(Ok(Frame::data(first))));
        }
        let Some(rest) = &mut self.rest else {
            return Poll::Ready(None);
        };
        // The error makes hyper omit the terminating chunk, so the client sees the truncation.
        let Some(chunk) = ready!(rest.poll_recv(context)) else {
            return Poll::Ready(Some(Err(io::ErrorKind::UnexpectedEof.into())));
        };
        if chunk.len() < CHUNK_BYTES {
            self.rest = None;
        }
        Poll::Ready(Some(Ok(Frame::data(chunk))))
    }

    fn size_hint(&self) -> SizeHint {
        match &self.rest {
            None => SizeHint::with_exact(self.first.as_ref().map_or(0, Bytes::len) as u64),
            Some(_) => SizeHint::default(),
        }
    }
}

/// Counts a request in [`QUEUED`] until it is dropped.
struct Queued;

impl Queued {
    fn enter() -> Self {
        QUEUED.fetch_add(1, Relaxed);
        Self
    }
}

impl Drop for Queued {
    fn drop(&mut self) {
        QUEUED.fetch_sub(1, Relaxed);
    }
}

/// The writing thread's end of a [`Body`].
struct ChunkWriter {
    sender: mpsc::Sender<Bytes>,
    chunk: Vec<u8>,
    runtime: Handle,
    /// How long this thread has waited for the client so far.
    idle: Duration,
}

impl ChunkWriter {
    /// Waits for the client to take the chunk. Gives up on a slow client if requests are queued.
    fn send_chunk(&mut self) -> io::Result<()> {
        loop {
            let began = Instant::now();
            let room = async { timeout(SLOW_CLIENT_CHECK_INTERVAL, self.sender.reserve()).await };
            let room = self.runtime.block_on(room);
            self.idle += began.elapsed();
            match room {
                Ok(Ok(room)) => {
                    room.send(std::mem::take(&mut self.chunk).into());
                    return Ok(());
                }
                Ok(Err(_)) => return Err(io::ErrorKind::BrokenPipe.into()),
                Err(_) if self.idle >= SLOW_CLIENT_TIMEOUT && QUEUED.load(Relaxed) > 0 => {
                    return Err(io::ErrorKind::TimedOut.into());
                }
                Err(_) => {}
            }
        }
    }
}

impl Write for ChunkWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.chunk.extend_from_slice(bytes);
        if self.chunk.len() >= CHUNK_BYTES {
            self.send_chunk()?;
        }
        Ok(bytes.len())
    }

    /// Sends nothing, since a short chunk marks the end.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
