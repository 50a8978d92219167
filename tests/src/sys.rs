//! The system calls that have no safe wrapper.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, io, thread};

use rustix::process::{Pid, Resource, Rlimit, Signal};
use rustix::thread::CapabilitySet;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

/// Something that a seccomp filter makes the kernel refuse, with this `errno`.
#[derive(Clone, Copy, Debug)]
pub enum Refusal {
    IoUring(i32),
    Ipv6Sockets(i32),
    Pipes(i32),
}

pub(crate) fn refuse(command: &mut Command, refusal: Refusal) {
    let (call, rules, errno) = match refusal {
        Refusal::IoUring(errno) => (libc::SYS_io_uring_setup, vec![], errno),
        Refusal::Pipes(errno) => (libc::SYS_pipe2, vec![], errno),
        Refusal::Ipv6Sockets(errno) => {
            let family = SeccompCondition::new(
                0,
                SeccompCmpArgLen::Dword,
                SeccompCmpOp::Eq,
                libc::AF_INET6 as u64,
            );
            (
                libc::SYS_socket,
                vec![SeccompRule::new(vec![family.unwrap()]).unwrap()],
                errno,
            )
        }
    };
    let architecture = env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(
        [(call, rules)].into(),
        SeccompAction::Allow,
        SeccompAction::Errno(errno as u32),
        architecture,
    );
    let program = BpfProgram::try_from(filter.unwrap()).unwrap();
    let install =
        move || seccompiler::apply_filter(&program).map_err(|_| io::Error::last_os_error());
    // SAFETY: between fork and exec the closure only makes system calls; its program is built already.
    unsafe { command.pre_exec(install) };
}

pub(crate) fn limit(command: &mut Command, resource: Resource, limit: Rlimit) {
    // SAFETY: between fork and exec the closure makes one system call, and allocates nothing.
    unsafe { command.pre_exec(move || Ok(rustix::process::setrlimit(resource, limit)?)) };
}

/// Keeps a child that runs as root from gaining this capability.
pub(crate) fn withhold(command: &mut Command, capability: CapabilitySet) {
    let withhold = move || {
        let mut sets = rustix::thread::capabilities(None)?;
        sets.inheritable -= capability;
        rustix::thread::set_capabilities(None, sets)?;
        Ok(rustix::thread::remove_capability_from_bounding_set(
            capability,
        )?)
    };
    // SAFETY: between fork and exec the closure only makes system calls, and allocates nothing.
    unsafe { command.pre_exec(withhold) };
}

/// Has the kernel kill the child when the thread that starts it ends.
pub(crate) fn die_with_parent(command: &mut Command) {
    let ask = || {
        Ok(rustix::process::set_parent_process_death_signal(Some(
            Signal::KILL,
        ))?)
    };
    // SAFETY: between fork and exec the closure makes one system call, and allocates nothing.
    unsafe { command.pre_exec(ask) };
}

/// Sets up a ring of the kind that Linux 6.1 brought, and closes it.
pub(crate) fn try_io_uring() -> io::Result<()> {
    const SINGLE_ISSUER_AND_DEFER_TASKRUN: u32 = 1 << 12 | 1 << 13;
    let mut params = [0_u32; 30];
    params[2] = SINGLE_ISSUER_AND_DEFER_TASKRUN;
    // SAFETY: `params` has the size of `struct io_uring_params`, and outlives the call.
    let ring = check(unsafe { libc::syscall(libc::SYS_io_uring_setup, 2, params.as_mut_ptr()) })?;
    // SAFETY: the call returned a new descriptor, which nothing else owns.
    drop(unsafe { OwnedFd::from_raw_fd(ring as i32) });
    Ok(())
}

pub(crate) fn new_network_namespace() -> File {
    let create = || {
        // SAFETY: this changes only the network namespace of a thread that is about to end.
        check(unsafe { libc::unshare(libc::CLONE_NEWNET) }.into()).unwrap();
        File::open("/proc/thread-self/ns/net").unwrap()
    };
    thread::spawn(create).join().unwrap()
}

/// Makes a TAP device, which lasts as long as the file.
pub(crate) fn open_tap(name: &str) -> File {
    let mut options = File::options();
    let tap = options.read(true).write(true).open("/dev/net/tun").unwrap();
    // This is `struct ifreq`: the name, and then the flags.
    let mut request = [0_u8; size_of::<libc::ifreq>()];
    request[..name.len()].copy_from_slice(name.as_bytes());
    let flags = (libc::IFF_TAP | libc::IFF_NO_PI) as libc::c_short;
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_ne_bytes());
    // SAFETY: the request reads and writes one `ifreq`, which outlives the call.
    check(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) }.into())
        .unwrap();
    tap
}

/// Stops one thread of a child, and leaves the others running.
pub(crate) fn freeze(thread: Pid) -> io::Result<()> {
    let id = thread.as_raw_nonzero().get();
    // SAFETY: these requests read and write none of our memory, and `waitpid` accepts a null status.
    unsafe {
        check(libc::ptrace(libc::PTRACE_SEIZE, id, 0_usize, 0_usize))?;
        check(libc::ptrace(libc::PTRACE_INTERRUPT, id, 0_usize, 0_usize))?;
        check(libc::waitpid(id, std::ptr::null_mut(), libc::__WALL).into())?;
    }
    Ok(())
}

pub(crate) fn thaw(thread: Pid) {
    // SAFETY: the request reads and writes none of our memory.
    unsafe {
        libc::ptrace(
            libc::PTRACE_DETACH,
            thread.as_raw_nonzero().get(),
            0_usize,
            0_usize,
        )
    };
}

/// Bytes written to a TCP socket that its peer has not acknowledged.
pub(crate) fn unacknowledged(socket: impl AsFd) -> usize {
    let mut count: libc::c_int = 0;
    // SAFETY: the request writes one `int`, which outlives the call.
    check(
        unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &raw mut count) }.into(),
    )
    .unwrap();
    count as usize
}

/// Makes the kernel cut each later send into datagrams of `size` bytes.
pub(crate) fn set_udp_segment(socket: impl AsFd, size: libc::c_int) {
    let fd = socket.as_fd().as_raw_fd();
    let len = size_of_val(&size) as libc::socklen_t;
    // SAFETY: the call reads `len` bytes of `size`, which outlives it.
    let result = unsafe {
        libc::setsockopt(
            fd,
            libc::SOL_UDP,
            libc::UDP_SEGMENT,
            (&raw const size).cast(),
            len,
        )
    };
    check(result.into()).unwrap();
}

fn check(result: libc::c_long) -> io::Result<libc::c_long> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}
