//! The control plane's threads, and tasks that end with their owner.

use std::time::Duration;
use std::{io, thread};

use tokio::runtime::{Builder, Handle, Runtime};
use tokio_util::task::AbortOnDropHandle;

/// A task that is cancelled when this is dropped.
#[derive(Debug)]
pub(crate) struct Task(AbortOnDropHandle<()>);

impl Task {
    pub(crate) fn spawn_on(
        runtime: &Handle,
        work: impl Future<Output = ()> + Send + 'static,
    ) -> Self {
        Self(AbortOnDropHandle::new(runtime.spawn(work)))
    }

    pub(crate) fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self::spawn_on(&Handle::current(), work)
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.0.is_finished()
    }
}

/// Makes a single-threaded runtime, whose blocking threads never end once started.
pub(crate) fn runtime() -> io::Result<Runtime> {
    Builder::new_current_thread()
        .enable_all()
        .thread_name("background")
        .max_blocking_threads(4)
        .thread_keep_alive(Duration::MAX)
        .build()
}

/// Starts a runtime on a thread of its own, so that no other job can hold its tasks up.
pub(crate) fn runtime_thread(name: &str) -> io::Result<Handle> {
    let runtime = runtime()?;
    let handle = runtime.handle().clone();
    let run = move || runtime.block_on(std::future::pending::<()>());
    thread::Builder::new().name(name.into()).spawn(run)?;
    Ok(handle)
}

/// Prepares `runtime` for a library that calls `spawn_blocking`, as hyper does for `getaddrinfo`.
///
/// If Tokio cannot spawn a blocking thread, it panics unless it already has one to queue the job
/// for. So this starts the first such thread, which never ends.
pub(crate) fn reserve_blocking_thread(runtime: &Handle) -> io::Result<()> {
    // Spawning a trial thread turns a thread limit that is already reached into an error, not a
    // panic.
    let _ = thread::Builder::new().spawn(|| ())?.join();
    // The kernel counts a thread for a moment after it has been joined.
    thread::sleep(Duration::from_millis(1));
    runtime.spawn_blocking(|| ());
    Ok(())
}
