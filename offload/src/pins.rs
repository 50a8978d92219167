//! The folder in which an instance's maps are pinned, so that they outlive its process.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};

use rustix::mount::{MountFlags, mount};

use crate::error::Error;
use crate::layout::LAYOUT_VERSION;
use crate::sys;

/// The folder that holds each instance's folder, unless another is configured.
pub const DEFAULT_ROOT: &str = "/sys/fs/bpf/ringway";
const USUAL_MOUNT: &str = "/sys/fs/bpf";

pub struct Pins {
    path: PathBuf,
}

impl Pins {
    /// Opens an instance's folder, which it makes if there is none.
    pub fn open(root: &Path, instance: &str) -> Result<Self, Error> {
        if root.starts_with(USUAL_MOUNT) && !is_on_bpffs(root) {
            // Most hosts have this mount from boot. Like tc(8), we make it where it is missing.
            let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
            let _ = mount("bpf", USUAL_MOUNT, "bpf", flags, c"mode=0700");
        }
        if !is_on_bpffs(root) {
            return Err(Error::NoBpffs(root.to_owned()));
        }
        let open = || {
            let path = root.join(namespace_prefix()? + instance);
            let mut builder = DirBuilder::new();
            builder.recursive(true).mode(0o700).create(&path)?;
            Ok(Self { path })
        };
        open().map_err(|error| Error::Pins(root.to_owned(), error))
    }

    /// Lists the instances of this network namespace that have a folder.
    pub fn instances(root: &Path) -> Vec<String> {
        let (Ok(entries), Ok(prefix)) = (fs::read_dir(root), namespace_prefix()) else {
            return Vec::new();
        };
        let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        let instances = names.filter_map(|name| Some(name.strip_prefix(&prefix)?.to_owned()));
        instances.collect()
    }

    /// Removes the pins of other layout versions. Returns whether there were any.
    pub fn remove_other_layouts(&self) -> Result<bool, Error> {
        let ours = format!("v{LAYOUT_VERSION}-");
        let remove = || {
            let mut has_removed = false;
            for entry in fs::read_dir(&self.path)? {
                let entry = entry?;
                if !entry.file_name().to_string_lossy().starts_with(&ours) {
                    fs::remove_file(entry.path())?;
                    has_removed = true;
                }
            }
            Ok(has_removed)
        };
        remove().map_err(|error| Error::Pins(self.path.clone(), error))
    }

    /// Removes an instance's folder if there is one, and then `root` if nothing else is in that.
    pub fn remove(root: &Path, instance: &str) -> Result<(), Error> {
        if !is_on_bpffs(root) {
            return Ok(());
        }
        let remove = || fs::remove_dir_all(root.join(namespace_prefix()? + instance));
        match remove() {
            Ok(()) => drop(fs::remove_dir(root)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(Error::Pins(root.to_owned(), error)),
        }
        Ok(())
    }

    pub(crate) fn path_of(&self, map: &str) -> PathBuf {
        self.path.join(format!("v{LAYOUT_VERSION}-{map}"))
    }
}

/// Whether `path` is on a BPF file system, or would be once it is made.
fn is_on_bpffs(path: &Path) -> bool {
    const BPF_FS_MAGIC: u32 = 0xcafe_4a11;
    let mut existing = path
        .ancestors()
        .filter_map(|it| rustix::fs::statfs(it).ok());
    existing.next().map(|it| it.f_type as u32) == Some(BPF_FS_MAGIC)
}

/// Network namespaces can share a BPF file system, so a folder's name begins with its own.
fn namespace_prefix() -> io::Result<String> {
    let cookie = sys::namespace_cookie(UnixDatagram::unbound()?.as_fd())?;
    Ok(format!("net{cookie}-"))
}
