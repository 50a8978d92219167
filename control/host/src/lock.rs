//! The lock that says that an instance runs, and that its host state is not to be touched.
//!
//! The lock is a netfilter netlink socket whose multicast groups spell a hash of the instance's
//! name. Joining a group needs CAP_NET_ADMIN, so no local user can hold or fake it. Like host state
//! it belongs to a network namespace, where `/proc/net/netlink` lists it, and it ends with its
//! process. The kernel sends nothing to the groups that we use.
//!
//! Earlier builds hold an abstract socket instead, which anyone can bind. We bind it too when it is
//! free, so that they see us. Its holder is believed only while the instance has host state that
//! such a build made: a table without [`MARKER_CHAIN`], or a device and no table.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::net::netlink::{NETFILTER, SocketAddrNetlink};
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with, sockopt};

use crate::{Error, Instance, Rtnetlink, nftables};

/// An empty chain in each of our tables, which says that its owner holds the netlink lock.
pub const MARKER_CHAIN: &str = "netlink_lock";
const LEGACY_PREFIX: &str = "ringway/instance/";
/// Groups 12 to 31 carry the hash. Netfilter's own are 1 to 9.
const HASH_GROUPS: u32 = 0x7fff_f800;
/// Group 32, which every lock joins.
const LOCK_GROUP: u32 = 1 << 31;
/// A killed predecessor may not be quite gone.
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(1);

/// The right to change an instance's state.
pub type Lock = OwnedFd;

/// The instances that run in this network namespace, our own included.
pub struct Running {
    /// The groups of each, by the inode of its lock. One of an earlier build has inode 0.
    locks: BTreeSet<(u32, u64)>,
}

/// Takes the lock, unless another process has it.
pub fn acquire(instance: &Instance) -> Result<Lock, Error> {
    let deadline = Instant::now() + ACQUIRE_TIMEOUT;
    loop {
        if !Running::find()?.contains(instance) {
            // Of two that start together and join, at least one then sees the other.
            let lock = join(instance)?;
            if Running::find()?.holders(instance.metric()) <= 1 {
                return Ok(lock);
            }
        }
        if Instant::now() >= deadline {
            return Err(Error::Running(instance.clone()));
        }
        // The clock varies the pause, so that the two do not meet again.
        let jitter = deadline.duration_since(Instant::now()).subsec_nanos() % 10;
        thread::sleep(Duration::from_millis(5 + u64::from(jitter)));
    }
}

/// Returns a lock beside `inherited`, if that is the abstract socket of an earlier build.
pub fn upgrade_legacy(instance: &Instance, inherited: &Lock) -> Option<Lock> {
    let is_legacy = sockopt::socket_domain(inherited) == Ok(AddressFamily::UNIX);
    is_legacy.then(|| join(instance).ok())?
}

/// Binds the abstract socket that earlier builds look for, if it is free.
pub fn bind_legacy(instance: &Instance) -> Option<OwnedFd> {
    let address = SocketAddr::from_abstract_name(format!("{LEGACY_PREFIX}{instance}")).ok()?;
    Some(UnixDatagram::bind_addr(&address).ok()?.into())
}

impl Running {
    pub fn find() -> Result<Self, Error> {
        // The kernel can skip a row when sockets come and go during a read, so there are two.
        let mut running = Self {
            locks: netlink_locks()?,
        };
        running.locks.extend(netlink_locks()?);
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
    pub fn has_metric(&self, metric: u32) -> bool {
        self.holders(metric) > 0
    }

    pub fn is_empty(&self) -> bool {
        self.locks.is_empty()
    }

    pub fn is_only(&self, instance: &Instance) -> bool {
        let ours = groups(instance.metric());
        self.locks.iter().all(|&(groups, _)| groups == ours)
    }

    fn holders(&self, metric: u32) -> usize {
        let wanted = groups(metric);
        let locks = self.locks.iter();
        locks.filter(|&&(groups, _)| groups == wanted).count()
    }
}

fn join(instance: &Instance) -> Result<Lock, Error> {
    let failed = |errno: rustix::io::Errno| Error::system("take the instance's lock", errno.into());
    let socket = socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        Some(NETFILTER),
    );
    let socket = socket.map_err(failed)?;
    let address = SocketAddrNetlink::new(0, groups(instance.metric()));
    bind(&socket, &address).map_err(failed)?;
    Ok(socket)
}

fn groups(metric: u32) -> u32 {
    LOCK_GROUP | metric & HASH_GROUPS
}

fn netlink_locks() -> Result<BTreeSet<(u32, u64)>, Error> {
    // The columns are: sk, Eth (the protocol), Pid, Groups, Rmem, Wmem, Dump, Locks, Drops, Inode.
    let lock = |row: &str| {
        let mut columns = row.split_whitespace();
        let protocol: i32 = columns.nth(1)?.parse().ok()?;
        let groups = u32::from_str_radix(columns.nth(1)?, 16).ok()?;
        let inode = columns.nth(5)?.parse().ok()?;
        let is_lock = protocol == libc::NETLINK_NETFILTER && groups & !HASH_GROUPS == LOCK_GROUP;
        is_lock.then_some((groups, inode))
    };
    Ok(sockets("netlink")?.lines().filter_map(lock).collect())
}

fn legacy_claims() -> Result<BTreeSet<Instance>, Error> {
    let claim = |row: &str| Instance::new(row.split_once(" @")?.1.strip_prefix(LEGACY_PREFIX)?);
    Ok(sockets("unix")?.lines().filter_map(claim).collect())
}

fn instances_with_legacy_state() -> Result<BTreeSet<Instance>, Error> {
    let links = Rtnetlink::open()?.links()?.into_iter();
    let devices = links.filter(|link| link.is_ours);
    let mut found: BTreeSet<_> = devices
        .filter_map(|link| Instance::of_device(&link.name))
        .collect();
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

fn sockets(family: &str) -> Result<String, Error> {
    let path = format!("/proc/thread-self/net/{family}");
    let rows = fs::read(&path).map_err(|error| Error::system(format!("read {path}"), error))?;
    Ok(String::from_utf8_lossy(&rows).into_owned())
}
