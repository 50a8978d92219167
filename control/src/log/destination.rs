//! Opens and closes the destination of a log.

use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use ringway_config::schema::LogDestination;
use ringway_host::blocking::BlockingPool;
use ringway_host::files;
use rustix::fs::{Mode, OFlags, fcntl_getfl};
use rustix::io::Errno;

use super::output::Output;
use super::sys;
use super::syslog::SyslogSender;

const MAX_SYMLINKS: usize = 8;

static OPENS: BlockingPool = BlockingPool::new("log-open", 2);
static CLOSES: BlockingPool = BlockingPool::new("log-close", 2);

/// An open [`LogDestination`].
pub(crate) struct LogFile {
    pub(super) output: Output,
    /// The path of the file, if opening it created it.
    created: Option<PathBuf>,
}

impl LogFile {
    pub(crate) async fn open(destination: &LogDestination) -> io::Result<Self> {
        match destination {
            LogDestination::Stdout => Ok(Self::new(io::stdout().as_fd().try_clone_to_owned()?)),
            LogDestination::Stderr => Ok(Self::new(io::stderr().as_fd().try_clone_to_owned()?)),
            LogDestination::Syslog(syslog) => {
                let syslog = syslog.clone();
                let open = move || SyslogSender::open(&syslog);
                Ok(Self {
                    output: Output::Syslog(OPENS.run_within(files::TIMEOUT, open).await??),
                    created: None,
                })
            }
            LogDestination::File(path) => {
                let path = path.clone();
                OPENS.run(move || files::access(&path, open)).await?
            }
        }
    }

    /// Closes the file unused, and removes it if `open` created it and it is still empty.
    pub(crate) async fn discard(self) {
        let remove = |path: &Path| match path.metadata()?.len() {
            0 => fs::remove_file(path),
            _ => Ok(()),
        };
        if let Some(path) = self.created {
            let _ = OPENS.run(move || files::access(&path, remove)).await;
        }
    }

    fn new(file: OwnedFd) -> Self {
        Self {
            output: Output::new(file),
            created: None,
        }
    }
}

/// Closes a replaced output on another thread, since `close` can block on a network mount.
pub(super) fn close(output: Option<Arc<Output>>) {
    if output.is_some() {
        tokio::spawn(CLOSES.run(move || drop(output)));
    }
}

fn open(path: &Path) -> io::Result<LogFile> {
    // A path such as `/dev/stdout` cannot be opened if it is a socket or another user's pipe, so
    // the descriptor is duplicated.
    if let Some(number) = descriptor_behind(path) {
        let file = sys::duplicate_inherited(number)?;
        if fcntl_getfl(&file)?.intersects(OFlags::WRONLY | OFlags::RDWR) {
            return Ok(LogFile::new(file));
        }
    }
    // Without NONBLOCK, opening a FIFO would wait for its reader.
    let flags =
        OFlags::WRONLY | OFlags::APPEND | OFlags::NONBLOCK | OFlags::CLOEXEC | OFlags::NOCTTY;
    let open = |more| rustix::fs::open(path, flags | more, Mode::from(0o640));
    match open(OFlags::CREATE | OFlags::EXCL) {
        Ok(file) => Ok(LogFile {
            created: Some(path.to_owned()),
            ..LogFile::new(file)
        }),
        Err(Errno::EXIST) => Ok(LogFile::new(open(OFlags::CREATE)?)),
        Err(errno) => Err(errno.into()),
    }
}

/// The descriptor that `path` names, or that it is a symbolic link to, as in many container images.
fn descriptor_behind(path: &Path) -> Option<RawFd> {
    let follow = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
    std::iter::successors(Some(path.to_owned()), follow)
        .take(MAX_SYMLINKS)
        .find_map(|path| descriptor_named(&path))
}

fn descriptor_named(path: &Path) -> Option<RawFd> {
    let is_in = |folder: &str| path.parent() == Some(Path::new(folder));
    let descriptors = ["/dev/fd", "/proc/self/fd", "/proc/thread-self/fd"];
    match path.file_name()?.to_str()? {
        "stdout" if is_in("/dev") => Some(libc::STDOUT_FILENO),
        "stderr" if is_in("/dev") => Some(libc::STDERR_FILENO),
        number if descriptors.into_iter().any(is_in) => number.parse().ok(),
        _ => None,
    }
}
