//! The instance lock, which tells other processes that an instance runs and owns its host state.
//!
//! The lock is a `NETLINK_NETFILTER` socket whose bitmask of multicast groups encodes a hash of the
//! instance's name. Joining a group needs CAP_NET_ADMIN, so an unprivileged user cannot hold or
//! fake the lock. Like host state, the socket belongs to a network namespace, where
//! `/proc/net/netlink` lists it. It closes when its process exits. The kernel sends nothing to the
//! groups that we use.
//!
//! An instance's offload programs have a lock of the same kind, which the two processes of a handover
//! hold together.
//!
//! Earlier builds of Ringway use an abstract Unix socket as the lock. We bind that too if it is
//! free, so that they see us. Any user can bind it, so it counts as a lock only while the instance
//! has host state from such a build: a table without [`MARKER_CHAIN`], or a device and no table.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::{Duration, Instant};
use std::{fs, thread};

use parking_lot::Mutex;
use rustix::net::netlink::{NETFILTER, SocketAddrNetlink};
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with, sockopt};

use crate::nftables::{self, MARKER_CHAIN};
use crate::{Error, Instance, Rtnetlink};

const LEGACY_PREFIX: &str = "ringway/instance/";
/// Groups 12 to 31 carry the hash. Netfilter's own are 1 to 9.
const HASH_GROUPS: u32 = 0x7fff_f800;
/// Group 32, which every lock joins.
const LOCK_GROUP: u32 = 1 << 31;
/// Group 11, which only an [`OffloadLock`] joins.
const OFFLOAD_GROUP: u32 = 1 << 10;
/// How long to wait for the lock, since a process that was just killed may still hold it.
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(1);

/// The lock's socket. Its holder may change the instance's host state.
pub type Lock = OwnedFd;

/// The instances that run in this network namespace, our own included.
pub struct Running {
    /// The multicast groups and the inode of each lock. The lock of an earlier build has inode 0.
    locks: BTreeSet<(u32, u64)>,
}

/// A share in an instance's offload programs and maps.
pub struct OffloadLock {
    groups: u32,
    inode: u64,
    socket: Mutex<Option<OwnedFd>>,
}

/// Takes the lock, unless another process has it.
pub fn acquire(instance: &Instance) -> Result<Lock, Error> {
    let groups = groups(instance.metric());
    join_alone(instance, groups, || {
        Ok(Running::find()?.holders(instance.metric()))
    })
}

/// Takes the netlink lock if `inherited` is the abstract socket of an earlier build.
pub(crate) fn upgrade_legacy(instance: &Instance, inherited: &Lock) -> Option<Lock> {
    let is_legacy = sockopt::socket_domain(inherited) == Ok(AddressFamily::UNIX);
    is_legacy.then(|| join(groups(instance.metric())).ok())?
}

/// Binds the abstract socket that earlier builds look for, if it is free.
pub fn bind_legacy(instance: &Instance) -> Option<OwnedFd> {
    let address = SocketAddr::from_abstract_name(format!("{LEGACY_PREFIX}{instance}")).ok()?;
    Some(UnixDatagram::bind_addr(&address).ok()?.into())
}

impl Running {
    pub fn find() -> Result<Self, Error> {
        let mut locks = netlink_locks()?;
        locks.retain(|(groups, _)| groups & OFFLOAD_GROUP == 0);
        let mut running = Self { locks };
        let mut claimed = legacy_claims()?;
        claimed.retain(|instance| !running.contains(instance));
        if !claimed.is_empty() {
            let with_state = instances_with_legacy_state()?;
            let trusted = claimed.intersection(&with_state);
            let locks = trusted.map(|instance| (groups(instance.metric()), 0));
            running.locks.extend(locks);
        }
        Ok(running)
    }

    pub fn contains(&self, instance: &Instance) -> bool {
        self.has_metric(instance.metric())
    }

    /// Whether the owner of the routes with this metric runs.
    pub(crate) fn has_metric(&self, metric: u32) -> bool {
        self.holders(metric) > 0
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.locks.is_empty()
    }

    pub(crate) fn is_only(&self, instance: &Instance) -> bool {
        let ours = groups(instance.metric());
        self.locks.iter().all(|&(groups, _)| groups == ours)
    }

    fn holders(&self, metric: u32) -> usize {
        let wanted = groups(metric);
        let locks = self.locks.iter();
        locks.filter(|&&(groups, _)| groups == wanted).count()
    }
}

impl OffloadLock {
    /// Takes the lock, unless another process has it.
    pub fn acquire(instance: &Instance) -> Result<Self, Error> {
        let groups = offload_groups(instance);
        let socket = join_alone(instance, groups, || Ok(inodes_in(groups)?.len()))?;
        Self::new(groups, socket)
    }

    /// Takes the lock beside a predecessor.
    pub fn share(instance: &Instance) -> Result<Self, Error> {
        let groups = offload_groups(instance);
        Self::new(groups, join(groups)?)
    }

    pub fn is_held(instance: &Instance) -> Result<bool, Error> {
        Ok(!inodes_in(offload_groups(instance))?.is_empty())
    }

    /// Whether another process has the lock too, or may have it.
    pub fn is_shared(&self) -> bool {
        let is_alone = |inodes: Vec<u64>| inodes.iter().all(|&inode| inode == self.inode);
        !inodes_in(self.groups).is_ok_and(is_alone)
    }

    /// Gives up the lock, and returns whether no other process has it. Of two processes that leave
    /// together, at least one is the last.
    pub fn leave(&self) -> bool {
        self.socket.lock().take();
        !self.is_shared()
    }

    fn new(groups: u32, socket: OwnedFd) -> Result<Self, Error> {
        let stat = rustix::fs::fstat(&socket);
        let stat = stat.map_err(|errno| Error::system("take offload's lock", errno.into()))?;
        Ok(Self {
            groups,
            inode: stat.st_ino,
            socket: Mutex::new(Some(socket)),
        })
    }
}

/// Opens a lock socket once `holders` counts no other.
fn join_alone(
    instance: &Instance,
    groups: u32,
    holders: impl Fn() -> Result<usize, Error>,
) -> Result<Lock, Error> {
    let deadline = Instant::now() + ACQUIRE_TIMEOUT;
    loop {
        if holders()? == 0 {
            // If two processes join at the same time, at least one of them then sees the other.
            let lock = join(groups)?;
            if holders()? <= 1 {
                return Ok(lock);
            }
        }
        if Instant::now() >= deadline {
            return Err(Error::Running(instance.clone()));
        }
        // A random pause keeps the two from colliding again.
        thread::sleep(Duration::from_millis(fastrand::u64(5..15)));
    }
}

/// Opens a lock socket, whether or not another process has one.
fn join(groups: u32) -> Result<Lock, Error> {
    let failed = |errno: rustix::io::Errno| Error::system("take the instance's lock", errno.into());
    let flags = SocketFlags::CLOEXEC;
    let socket = socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        flags,
        Some(NETFILTER),
    )
    .map_err(failed)?;
    let address = SocketAddrNetlink::new(0, groups);
    bind(&socket, &address).map_err(failed)?;
    Ok(socket)
}

fn groups(metric: u32) -> u32 {
    LOCK_GROUP | metric & HASH_GROUPS
}

fn offload_groups(instance: &Instance) -> u32 {
    groups(instance.metric()) | OFFLOAD_GROUP
}

fn inodes_in(groups: u32) -> Result<Vec<u64>, Error> {
    let locks = netlink_locks()?.into_iter();
    Ok(locks.filter(|it| it.0 == groups).map(|it| it.1).collect())
}

fn netlink_locks() -> Result<BTreeSet<(u32, u64)>, Error> {
    // The columns are: sk, Eth (the protocol), Pid, Groups, Rmem, Wmem, Dump, Locks, Drops, Inode.
    let lock = |row: &str| {
        let mut columns = row.split_whitespace();
        let protocol: i32 = columns.nth(1)?.parse().ok()?;
        let groups = u32::from_str_radix(columns.nth(1)?, 16).ok()?;
        let inode = columns.nth(5)?.parse().ok()?;
        let is_lock = protocol == libc::NETLINK_NETFILTER
            && groups & !(HASH_GROUPS | OFFLOAD_GROUP) == LOCK_GROUP;
        is_lock.then_some((groups, inode))
    };
    // Read twice, because the kernel can skip a row when sockets come and go during a read.
    let rows = sockets("netlink")? + &sockets("netlink")?;
    Ok(rows.lines().filter_map(lock).collect())
}

/// Lists the instances whose abstract socket is bound, by anyone.
fn legacy_claims() -> Result<BTreeSet<Instance>, Error> {
    let claim = |row: &str| Instance::new(row.split_once(" @")?.1.strip_prefix(LEGACY_PREFIX)?);
    Ok(sockets("unix")?.lines().filter_map(claim).collect())
}

/// Lists the instances that have host state of an earlier build.
fn instances_with_legacy_state() -> Result<BTreeSet<Instance>, Error> {
    let links = Rtnetlink::open()?.links()?.into_iter();
    let mut found = BTreeSet::from_iter(links.filter_map(|link| link.owner()));
    let tables = nftables::tables()?;
    let chains = nftables::chains()?.into_iter();
    let marked: BTreeSet<String> = chains
        .filter_map(|(table, chain)| (chain == MARKER_CHAIN).then_some(table))
        .collect();
    for instance in marked.iter().filter_map(|table| Instance::of_table(table)) {
        found.remove(&instance);
    }
    let unmarked = tables.iter().filter(|(_, table)| !marked.contains(table));
    found.extend(unmarked.filter_map(|(_, table)| Instance::of_table(table)));
    Ok(found)
}

/// Reads the kernel's table of the sockets of one family in this network namespace.
fn sockets(family: &str) -> Result<String, Error> {
    let path = format!("/proc/thread-self/net/{family}");
    let rows = fs::read(&path).map_err(|error| Error::system(format!("read {path}"), error))?;
    Ok(String::from_utf8_lossy(&rows).into_owned())
}
