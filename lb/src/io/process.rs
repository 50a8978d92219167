//! Tuning of the process's descriptor table and heap.

use rustix::pipe::{self, PipeFlags};
use rustix::process::{Resource, getrlimit};

/// The size that the descriptor table is grown to at start. An entry takes 8 bytes of kernel
/// memory.
const PREALLOCATED_DESCRIPTORS: u64 = 1 << 17;

/// Grows the descriptor table and tunes `malloc`, so that neither troubles the workers later.
#[expect(unsafe_code)]
pub(crate) fn prepare_process() {
    // Each doubling of the descriptor table stops a threaded process for milliseconds.
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let last = limit.min(PREALLOCATED_DESCRIPTORS).saturating_sub(1);
    if let Ok((read, _)) = pipe::pipe_with(PipeFlags::CLOEXEC) {
        let _ = rustix::io::fcntl_dupfd_cloexec(read, last as _);
    }
    // Fix the mmap threshold. Otherwise glibc raises it as it goes, and keeps what a burst took.
    #[cfg(target_env = "gnu")]
    // SAFETY: no pointers are involved.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 256 * 1024)
    };
}

/// Hands freed heap pages back to the kernel.
#[expect(unsafe_code)]
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: no pointers are involved.
    unsafe {
        libc::malloc_trim(0)
    };
}
