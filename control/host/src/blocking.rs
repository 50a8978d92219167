//! Bounded threads for work that blocks.

use std::io;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit, oneshot};
use tokio::time::{Instant, sleep, timeout_at};

/// How long a job retries when the system refuses to create a thread. A job without a deadline also
/// waits this long for a free slot in its pool.
const START_TIMEOUT: Duration = Duration::from_secs(10);

const SPAWN_RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// A bounded number of threads for one kind of blocking work.
///
/// Each kind has a pool of its own, so work that hangs starves only its own kind. A thread lasts
/// for one job. A job cannot be cancelled: it counts against the bound until it returns.
///
/// Use this and not `spawn_blocking`, which panics when the system refuses a thread.
pub struct BlockingPool {
    name: &'static str,
    threads: Semaphore,
}

#[derive(Debug, thiserror::Error)]
pub enum BlockingError {
    #[error("every `{0}` thread is busy or hung; try again")]
    Busy(&'static str),
    #[error("cannot start a thread: {0}; raise the limit (ulimit -u, TasksMax or pids.max)")]
    NoThread(io::Error),
    #[error("it does not answer within {0:?}")]
    TimedOut(Duration),
    /// The job panicked, in a build that unwinds.
    #[error("its thread ended without a result")]
    Lost,
}

impl BlockingPool {
    /// Creates a pool whose threads are called `name`. The kernel shows the first 15 bytes of that.
    pub const fn new(name: &'static str, max_threads: usize) -> Self {
        Self {
            name,
            threads: Semaphore::const_new(max_threads),
        }
    }

    /// Runs `work` to its end. Only the wait for a thread has a deadline.
    pub async fn run<T: Send + 'static>(
        &'static self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, BlockingError> {
        let result = self.start(Instant::now() + START_TIMEOUT, work).await?;
        result.await.map_err(|_| BlockingError::Lost)
    }

    /// Runs `work`, but gives up when the wait for a thread and `work` together exceed `timeout`.
    pub async fn run_within<T: Send + 'static>(
        &'static self,
        timeout: Duration,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, BlockingError> {
        let deadline = Instant::now() + timeout;
        let result = self.start(deadline, work).await?;
        timeout_at(deadline, result)
            .await
            .map_err(|_| BlockingError::TimedOut(timeout))?
            .map_err(|_| BlockingError::Lost)
    }

    /// Like [`run_within`](Self::run_within), for a caller that may block. It does not wait for a
    /// thread.
    pub fn block_within<T: Send + 'static>(
        &'static self,
        timeout: Duration,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, BlockingError> {
        let permit = self.threads.try_acquire();
        let permit = permit.map_err(|_| BlockingError::Busy(self.name))?;
        let (sender, result) = mpsc::channel();
        let job = job(permit, work, move |value| drop(sender.send(value)));
        let thread = self.spawn(&job).map_err(BlockingError::NoThread)?;
        let value = result.recv_timeout(timeout).map_err(|error| match error {
            mpsc::RecvTimeoutError::Timeout => BlockingError::TimedOut(timeout),
            mpsc::RecvTimeoutError::Disconnected => BlockingError::Lost,
        })?;
        let _ = thread.join();
        Ok(value)
    }

    /// Starts `work` before `deadline`, and returns the channel for its result.
    pub async fn start<T: Send + 'static>(
        &'static self,
        deadline: Instant,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<oneshot::Receiver<T>, BlockingError> {
        let Ok(Ok(permit)) = timeout_at(deadline, self.threads.acquire()).await else {
            return Err(BlockingError::Busy(self.name));
        };
        let (sender, result) = oneshot::channel();
        let job = job(permit, work, move |value| drop(sender.send(value)));
        let deadline = deadline.min(Instant::now() + START_TIMEOUT);
        loop {
            match self.spawn(&job) {
                Ok(_) => return Ok(result),
                Err(_) if Instant::now() < deadline => sleep(SPAWN_RETRY_INTERVAL).await,
                Err(error) => return Err(BlockingError::NoThread(error)),
            }
        }
    }

    fn spawn(&self, job: &Job<impl FnOnce() + Send + 'static>) -> io::Result<JoinHandle<()>> {
        let job = job.clone();
        let run = move || {
            let job = job.lock().take();
            if let Some(job) = job {
                job();
            }
        };
        thread::Builder::new().name(self.name.into()).spawn(run)
    }
}

/// A closure that survives a failed attempt to start its thread.
type Job<F> = Arc<Mutex<Option<F>>>;

fn job<T>(
    permit: SemaphorePermit<'static>,
    work: impl FnOnce() -> T + Send + 'static,
    deliver: impl FnOnce(T) + Send + 'static,
) -> Job<impl FnOnce() + Send + 'static> {
    Arc::new(Mutex::new(Some(move || {
        let value = work();
        // Release the permit first, so that the caller's next job finds it free.
        drop(permit);
        deliver(value);
    })))
}

impl From<BlockingError> for io::Error {
    fn from(error: BlockingError) -> Self {
        match error {
            BlockingError::TimedOut(_) => Self::new(io::ErrorKind::TimedOut, error),
            _ => Self::other(error),
        }
    }
}
