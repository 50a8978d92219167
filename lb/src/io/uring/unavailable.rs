//! Why the kernel would not give us a ring.

use std::{fs, io};

/// The oldest kernel that has all that the engine uses.
const MIN_KERNEL: (u32, u32) = (6, 1);

/// A call that failed while a ring was set up.
#[derive(Debug, thiserror::Error)]
#[error("{}; {}", self.describe(), self.cause.advice())]
pub struct UringUnavailable {
    call: &'static str,
    error: io::Error,
    cause: Cause,
}

/// The likely cause. An error number rarely tells it alone, so some variants name several.
#[derive(Debug, Eq, PartialEq, thiserror::Error)]
enum Cause {
    #[error("the sysctl kernel.io_uring_disabled is {0}")]
    Sysctl(u8),
    #[error("Linux {0} is too old")]
    OldKernel(String),
    #[error("a seccomp filter is in force, and container runtimes' default ones block it")]
    Seccomp,
    #[error("a security module forbids it")]
    SecurityModule,
    #[error("a security module forbids it, or else the seccomp filter that is in force")]
    SecurityModuleOrSeccomp,
    #[error("the kernel was built without it, or a sandbox such as gVisor hides it")]
    Absent,
    #[error(
        "Linux {0} is not older than the 6.1 that it needs, but this build rejects the request"
    )]
    Rejected(String),
    #[error("there is too little lockable memory")]
    LockedMemory,
    #[error("setting up a ring failed")]
    Other,
}

/// What `/proc` says about the kernel and this process.
struct HostInfo {
    release: String,
    sysctl: Option<u8>,
    is_filtered: bool,
}

impl UringUnavailable {
    pub(super) fn new(call: &'static str, error: io::Error) -> Self {
        let host = HostInfo {
            release: fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default(),
            sysctl: sysctl(),
            is_filtered: is_filtered(),
        };
        let cause = Cause::of(error.raw_os_error().unwrap_or(0), &host);
        Self { call, error, cause }
    }

    pub fn describe(&self) -> String {
        format!("{} ({}: {})", self.cause, self.call, self.error)
    }

    pub fn advice(&self) -> &'static str {
        self.cause.advice()
    }
}

impl Cause {
    fn of(errno: i32, host: &HostInfo) -> Self {
        let release = host.release.trim().to_owned();
        let mut numbers = release.split(['.', '-']).map(|part| part.parse().ok());
        let version = numbers.next().flatten().zip(numbers.next().flatten());
        match errno {
            _ if version.is_some_and(|version| version < MIN_KERNEL) => Self::OldKernel(release),
            libc::EPERM if let Some(value @ 1..) = host.sysctl => Self::Sysctl(value),
            libc::EPERM | libc::ENOSYS if host.is_filtered => Self::Seccomp,
            // SELinux and AppArmor answer EACCES, which no common seccomp profile does.
            libc::EACCES if host.is_filtered => Self::SecurityModuleOrSeccomp,
            libc::EPERM | libc::EACCES => Self::SecurityModule,
            libc::ENOSYS => Self::Absent,
            libc::EINVAL => Self::Rejected(release),
            libc::ENOMEM => Self::LockedMemory,
            _ => Self::Other,
        }
    }

    fn advice(&self) -> &'static str {
        match self {
            Self::Sysctl(_) => "set it to 0",
            Self::OldKernel(_) => "use Linux 6.1 or later",
            Self::Seccomp => "allow io_uring_setup, io_uring_enter and io_uring_register",
            Self::SecurityModule => "allow io_uring in the SELinux or AppArmor policy",
            Self::SecurityModuleOrSeccomp => {
                "look for a denial in the audit log, and allow io_uring in the SELinux or AppArmor \
                 policy, or in the filter"
            }
            Self::Absent => "use a kernel with CONFIG_IO_URING, outside such a sandbox",
            Self::Rejected(_) => "try another build of the kernel, or run with --io epoll",
            Self::LockedMemory => "raise memlock (ulimit -l, or LimitMEMLOCK)",
            Self::Other => "run with --io epoll",
        }
    }
}

fn sysctl() -> Option<u8> {
    let text = fs::read_to_string("/proc/sys/kernel/io_uring_disabled").ok()?;
    text.trim().parse().ok()
}

fn is_filtered() -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mut modes = status.lines().filter_map(|it| it.strip_prefix("Seccomp:"));
    modes.any(|mode| mode.trim() == "2")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cause(errno: i32, release: &str, is_filtered: bool) -> Cause {
        let host = HostInfo {
            release: release.into(),
            sysctl: Some(0),
            is_filtered,
        };
        Cause::of(errno, &host)
    }

    #[test]
    fn only_an_old_kernel_is_called_old() {
        let (old, new) = ("5.15.0-91-generic", "6.8.0-50-generic");
        assert_eq!(
            cause(libc::EINVAL, old, false),
            Cause::OldKernel(old.into())
        );
        assert_eq!(cause(libc::EPERM, old, true), Cause::OldKernel(old.into()));
        assert_eq!(cause(libc::EINVAL, new, false), Cause::Rejected(new.into()));
        assert_eq!(cause(libc::ENOSYS, new, false), Cause::Absent);
    }

    #[test]
    fn a_filter_does_not_take_the_blame_for_selinux() {
        assert_eq!(
            cause(libc::EACCES, "6.12.0", true),
            Cause::SecurityModuleOrSeccomp
        );
        assert_eq!(cause(libc::EACCES, "6.12.0", false), Cause::SecurityModule);
        assert_eq!(cause(libc::EPERM, "6.12.0", true), Cause::Seccomp);
    }
}
