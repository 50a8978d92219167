//! Access to files that may never answer: a FIFO without a writer, or a file on a dead mount.

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use crate::blocking::{BlockingError, BlockingPool};

pub const TIMEOUT: Duration = Duration::from_secs(10);
/// The most operations that may hang in one folder. Without it, repeated reloads from a dead mount
/// would use up every thread.
const MAX_HUNG_PER_FOLDER: usize = 3;

static FILES: BlockingPool = BlockingPool::new("file", 16);
/// The folder of each operation that has not returned, and when it began.
static IN_FLIGHT: Mutex<Vec<(PathBuf, Instant)>> = Mutex::new(Vec::new());

/// Reads a whole file of up to `max_bytes`. Blocks for [`TIMEOUT`] at most.
pub fn read(path: &Path, max_bytes: u64) -> io::Result<Vec<u8>> {
    let deadline = Instant::now() + TIMEOUT;
    access(path, move |path| read_until(path, max_bytes, deadline))
}

/// Runs an operation on `path`. Blocks for [`TIMEOUT`] at most.
pub fn access<T: Send + 'static>(
    path: &Path,
    operation: impl FnOnce(&Path) -> io::Result<T> + Clone + Send + 'static,
) -> io::Result<T> {
    if hung_in_folder(path) >= MAX_HUNG_PER_FOLDER {
        return Err(io::Error::new(
            ErrorKind::TimedOut,
            "its folder does not answer; repair the mount, or use another folder",
        ));
    }
    let owned = path.to_owned();
    let on_thread = operation.clone();
    match FILES.block_within(TIMEOUT, move || tracked(&owned, on_thread)) {
        // No thread could be created. Use this one, so that a good file can still be read.
        Err(BlockingError::NoThread(_)) => tracked(path, operation),
        result => result?,
    }
}

/// Calls `stat` on this thread, for polling many files. If it hangs, [`is_hung`] says so later.
pub fn metadata(path: &Path) -> io::Result<Metadata> {
    tracked(path, Path::metadata)
}

/// A file's device, inode, size and change time. Editing or replacing the file changes them.
pub type Stamp = (u64, u64, u64, i64, i64);

pub fn stamp(it: Metadata) -> Stamp {
    (it.dev(), it.ino(), it.len(), it.ctime(), it.ctime_nsec())
}

/// Whether an operation in the folder of `path` has hung. Code that polls files must then skip
/// `path`, or each round would block another thread.
pub fn is_hung(path: &Path) -> bool {
    hung_in_folder(path) > 0
}

/// Waits until `file` has one of `events`, an error or a hang-up. Returns false at `deadline`.
pub fn wait_for(file: impl AsFd, events: PollFlags, deadline: Instant) -> io::Result<bool> {
    poll_until(&mut [PollFd::new(&file, events)], deadline)
}

/// Waits until one of `files` is ready. Returns false at `deadline`.
pub(crate) fn poll_until(files: &mut [PollFd<'_>], deadline: Instant) -> io::Result<bool> {
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        let left = Timespec::try_from(left).map_err(io::Error::other)?;
        match poll(files, Some(&left)) {
            Err(Errno::INTR) => {}
            ready => return Ok(ready? > 0),
        }
    }
}

/// Reads a file by `deadline`. It is opened with `O_NONBLOCK`, since a blocking `open` of a FIFO
/// would keep the thread even after the FIFO has been replaced by a file.
fn read_until(path: &Path, max_bytes: u64, deadline: Instant) -> io::Result<Vec<u8>> {
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(path)?;
    let mut bounded = (&file).take(max_bytes + 1);
    let mut bytes = Vec::new();
    loop {
        // The wait comes first, because a FIFO reads as empty until it has had a writer.
        if !wait_for(&file, PollFlags::IN, deadline)? || Instant::now() > deadline {
            return Err(BlockingError::TimedOut(TIMEOUT).into());
        }
        match bounded.read_to_end(&mut bytes) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
            Ok(_) if bytes.len() as u64 > max_bytes => {
                let cause = format!("it is over the limit of {} MiB", max_bytes >> 20);
                return Err(io::Error::new(ErrorKind::FileTooLarge, cause));
            }
            Ok(_) => return Ok(bytes),
        }
    }
}

/// Runs `operation`, and lists it in [`IN_FLIGHT`] meanwhile.
fn tracked<T>(path: &Path, operation: impl FnOnce(&Path) -> T) -> T {
    let entry = (folder(path).to_owned(), Instant::now());
    IN_FLIGHT.lock().push(entry.clone());
    let result = operation(path);
    let mut all = IN_FLIGHT.lock();
    if let Some(index) = all.iter().position(|other| *other == entry) {
        all.swap_remove(index);
    }
    result
}

fn hung_in_folder(path: &Path) -> usize {
    let is_hung = |(other, began): &&(PathBuf, Instant)| {
        other == folder(path) && began.elapsed() > TIMEOUT / 2
    };
    IN_FLIGHT.lock().iter().filter(is_hung).count()
}

fn folder(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}
