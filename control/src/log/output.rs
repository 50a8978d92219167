//! Writes whole lines to a file, a pipe, a socket or a syslog daemon that may be full, blocked or gone.

use std::io::ErrorKind::{Interrupted, WouldBlock};
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{io, thread};

use memchr::{memchr, memchr_iter, memrchr};
use ringway_host::files::wait_for;
use rustix::event::PollFlags;
use rustix::fs::{FileType, SeekFrom, fstat, ftruncate, seek};
use rustix::io::{Errno, ioctl_fionread};
use rustix::pipe::{PIPE_BUF, fcntl_getpipe_size};
use tracing::Level;

use super::syslog::SyslogSender;

/// How often a writer that waits for room asks whether it should go on.
const RECHECK_INTERVAL: Duration = Duration::from_millis(100);
/// How often a pipe is checked for room for a long line. `poll` reports it writable as soon as one
/// page is free, so it cannot wait for more.
const PIPE_POLL_INTERVAL: Duration = Duration::from_millis(2);

pub(super) enum Output {
    Stream(Stream),
    Syslog(SyslogSender),
}

pub(super) struct Stream {
    file: OwnedFd,
    kind: FileType,
    /// Whether a failed write has left a partial line in the output that could not be removed.
    is_mid_line: AtomicBool,
}

/// A failed write, and the number of lines that it cost.
pub(super) struct Lost {
    pub(super) lines: u64,
    pub(super) cause: io::Error,
}

impl Output {
    pub(super) fn new(file: OwnedFd) -> Self {
        Self::Stream(Stream::new(file))
    }

    /// Writes `lines`, waiting for room as long as `is_wanted`. Returns the lines that it had not
    /// begun when it gave up. Only syslog has a use for their `level`.
    pub(super) fn write<'a>(
        &self,
        mut lines: &'a [u8],
        level: Level,
        is_wanted: impl Fn() -> bool,
    ) -> Result<&'a [u8], Lost> {
        let sender = match self {
            Self::Stream(stream) => return stream.write(lines, is_wanted),
            Self::Syslog(sender) => sender,
        };
        while !lines.is_empty() {
            let (line, rest) =
                lines.split_at(memchr(b'\n', lines).map_or(lines.len(), |at| at + 1));
            match sender.send(level, line) {
                Ok(()) => lines = rest,
                Err(cause) if !matches!(cause.kind(), WouldBlock | Interrupted) => {
                    let lines = memchr_iter(b'\n', lines).count() as u64;
                    return Err(Lost { lines, cause });
                }
                Err(_) if is_wanted() => {}
                Err(_) => break,
            }
        }
        Ok(lines)
    }
}

impl Stream {
    fn new(file: OwnedFd) -> Self {
        let kind = fstat(&file).map(|stat| FileType::from_raw_mode(stat.st_mode));
        Self {
            kind: kind.unwrap_or(FileType::Unknown),
            is_mid_line: AtomicBool::new(false),
            file,
        }
    }

    fn write<'a>(
        &self,
        mut lines: &'a [u8],
        is_wanted: impl Fn() -> bool,
    ) -> Result<&'a [u8], Lost> {
        while !lines.is_empty() {
            let (chunk, rest) = lines.split_at(chunk_len(lines));
            if !self.wait_for_room(chunk.len()) {
                if is_wanted() {
                    continue;
                }
                break;
            }
            if let Err((written, cause)) = self.write_chunk(chunk) {
                let line_start = memrchr(b'\n', &chunk[..written]).map_or(0, |at| at + 1);
                self.truncate_partial_line(written - line_start);
                let lines = memchr_iter(b'\n', &lines[written..]).count() as u64;
                return Err(Lost { lines, cause });
            }
            lines = rest;
        }
        Ok(lines)
    }

    /// Waits for room to write `len` bytes. Returns false after [`RECHECK_INTERVAL`] without any.
    fn wait_for_room(&self, len: usize) -> bool {
        if self.kind == FileType::RegularFile {
            return true;
        }
        let deadline = Instant::now() + RECHECK_INTERVAL;
        // If `poll` fails, go on to the write, which reports the error.
        while wait_for(&self.file, PollFlags::OUT, deadline).unwrap_or(true) {
            if self.kind != FileType::Fifo || len <= PIPE_BUF || self.pipe_has_room(len) {
                return true;
            }
            if Instant::now() >= deadline {
                break;
            }
            thread::sleep(PIPE_POLL_INTERVAL);
        }
        false
    }

    /// Whether the pipe has room for a whole line of `len` bytes. A write longer than `PIPE_BUF` is
    /// not atomic, so the pipe would keep whatever part of it fits.
    fn pipe_has_room(&self, len: usize) -> bool {
        let unread = ioctl_fionread(&self.file).unwrap_or(0) as usize;
        let capacity = fcntl_getpipe_size(&self.file).unwrap_or(0);
        // A pipe's capacity is in pages. At worst those in use are half empty, and the first and
        // the last are emptier still.
        let needed = 2 * unread + len + 3 * rustix::param::page_size();
        let has_no_reader = || wait_for(&self.file, PollFlags::empty(), Instant::now());
        unread == 0 || needed <= capacity || has_no_reader().unwrap_or(true)
    }

    /// Writes `chunk`, after ending any cut line. An error comes with the number of bytes written.
    fn write_chunk(&self, chunk: &[u8]) -> Result<(), (usize, io::Error)> {
        if self.is_mid_line.load(Relaxed) {
            self.write_all(b"\n").map_err(|(_, cause)| (0, cause))?;
            self.is_mid_line.store(false, Relaxed);
        }
        self.write_all(chunk)
    }

    fn write_all(&self, bytes: &[u8]) -> Result<(), (usize, io::Error)> {
        let mut written = 0;
        while written < bytes.len() {
            match rustix::io::write(&self.file, &bytes[written..]) {
                Ok(0) => return Err((written, io::ErrorKind::WriteZero.into())),
                Ok(more) => written += more,
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => {
                    let deadline = Instant::now() + RECHECK_INTERVAL;
                    let _ = wait_for(&self.file, PollFlags::OUT, deadline);
                }
                Err(errno) => return Err((written, errno.into())),
            }
        }
        Ok(())
    }

    /// Removes the `len` bytes of a line that a full disk or a size limit has cut.
    fn truncate_partial_line(&self, len: usize) {
        let truncate = || {
            let end = seek(&self.file, SeekFrom::Current(0)).ok()?;
            // Another writer's lines after ours must stay.
            if fstat(&self.file).ok()?.st_size as u64 != end {
                return None;
            }
            let start = end.checked_sub(len as u64)?;
            ftruncate(&self.file, start).ok()?;
            seek(&self.file, SeekFrom::Start(start)).ok()
        };
        if len > 0 && truncate().is_none() {
            self.is_mid_line.store(true, Relaxed);
        }
    }
}

/// The length of the next write: the whole lines that fit in `PIPE_BUF`, or one longer line. A pipe
/// keeps that much together, so two logs that share it do not mix.
fn chunk_len(lines: &[u8]) -> usize {
    let window = &lines[..lines.len().min(PIPE_BUF)];
    let end = memrchr(b'\n', window).or_else(|| memchr(b'\n', lines));
    end.map_or(lines.len(), |at| at + 1)
}
