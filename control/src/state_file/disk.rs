//! Reads the state file, and replaces it atomically.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use ringway_host::files;

use super::format::Unusable;

const MAX_BYTES: u64 = 256 << 20;
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) fn read(path: &Path) -> Result<Vec<u8>, Unusable> {
    let bytes = files::access(path, refuse_special).and_then(|()| files::read(path, MAX_BYTES));
    bytes.map_err(|error| match error.kind() {
        ErrorKind::NotFound => Unusable::Absent,
        _ => Unusable::Unreadable(error),
    })
}

/// Has `fill` write a temporary file, and renames that to `path`. Returns its length, or `None` if
/// `is_wanted` has turned false meanwhile.
///
/// The folder is locked throughout. So a predecessor's last write cannot land after its successor's
/// first. The lock also allows a fixed temporary name, so crashes leave one stray file at most.
pub(super) fn replace(
    path: &Path,
    fill: impl FnOnce(&File) -> io::Result<()>,
    is_wanted: impl Fn() -> bool,
) -> io::Result<Option<u64>> {
    refuse_special(path)?;
    let folder = path.parent().filter(|it| !it.as_os_str().is_empty());
    let folder = lock(folder.unwrap_or(Path::new(".")))?;
    if !is_wanted() {
        return Ok(None);
    }
    let temporary = path.with_added_extension("tmp");
    let _ = fs::remove_file(&temporary);
    let mut options = File::options();
    let file = options.write(true).create_new(true).mode(0o600);
    let file = file.open(&temporary)?;
    let finish = || {
        fill(&file)?;
        let len = file.metadata()?.len();
        if len > MAX_BYTES {
            let cause = format!("it would be over the limit of {} MiB", MAX_BYTES >> 20);
            return Err(io::Error::new(ErrorKind::FileTooLarge, cause));
        }
        file.sync_all()?;
        fs::rename(&temporary, path)?;
        folder.sync_all()?;
        Ok(Some(len))
    };
    finish().inspect_err(|_| drop(fs::remove_file(&temporary)))
}

/// Fails for a device, a FIFO or a folder, which a rename must not replace.
fn refuse_special(path: &Path) -> io::Result<()> {
    match path.metadata() {
        Ok(found) if !found.is_file() => Err(io::Error::other("it is not a regular file")),
        _ => Ok(()),
    }
}

fn lock(folder: &Path) -> io::Result<File> {
    let mut options = File::options();
    let folder = options
        .read(true)
        .custom_flags(libc::O_DIRECTORY)
        .open(folder)?;
    let deadline = Instant::now() + LOCK_TIMEOUT;
    // Any other error means that the file system has no such locks, and we do without.
    while let Err(TryLockError::WouldBlock) = folder.try_lock() {
        if Instant::now() >= deadline {
            return Err(io::Error::other("another process has locked its folder"));
        }
        thread::sleep(Duration::from_millis(10));
    }
    Ok(folder)
}
