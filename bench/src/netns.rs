//! Hosts made of network namespaces, joined by veth pairs.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::mount::{
    self, FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MountPropagationFlags,
};

use crate::host::find;
use crate::sys;

/// A network namespace. The kernel removes it once it is dropped and has no thread, process or
/// socket left.
pub(crate) struct Host(File);

impl Host {
    /// Moves the calling thread here, with whatever it starts from now on.
    pub(crate) fn enter(&self) -> Result<()> {
        Ok(rustix::thread::move_into_link_name_space(
            self.0.as_fd(),
            None,
        )?)
    }

    /// Makes a host. Like every method here, this leaves the calling thread on the host that it
    /// configures.
    pub(crate) fn new() -> Result<Self> {
        sys::enter_new_network().context("cannot make a network namespace; run as root")?;
        let host = Self(File::open("/proc/thread-self/ns/net")?);
        for scope in ["all", "default"] {
            host.set_ipv4(&format!("conf/{scope}/rp_filter"), "0")?;
        }
        // BBR would pace with timers, whose CPU time is charged to no one.
        host.set_ipv4("tcp_congestion_control", "reno")?;
        host.ip("link set lo up")?;
        Ok(host)
    }

    /// Joins two hosts by the device `linkN`. This one gets 10.0.N.1 and `far` gets 10.0.N.2.
    pub(crate) fn link_to(&self, far: &Self, number: usize) -> Result<()> {
        let peer = format!("/proc/{}/fd/{}", std::process::id(), far.0.as_raw_fd());
        self.ip(&format!(
            "link add link{number} type veth peer name link{number} netns {peer}"
        ))?;
        for (host, end) in [(self, 1), (far, 2)] {
            host.ip(&format!(
                "address add 10.0.{number}.{end}/24 dev link{number}"
            ))?;
            host.ip(&format!("link set link{number} up"))?;
        }
        Ok(())
    }

    /// Has RPS process the packets that arrive on `linkN` on the given cores.
    pub(crate) fn steer(&self, number: usize, cpus: &[usize]) -> Result<()> {
        self.enter()?;
        let write = || -> std::io::Result<()> {
            // A sysfs shows the devices of the namespace that it was made in. This one is attached
            // nowhere, and goes with its descriptor.
            let context = mount::fsopen("sysfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
            mount::fsconfig_create(&context)?;
            let flags = FsMountFlags::FSMOUNT_CLOEXEC;
            let sysfs = mount::fsmount(&context, flags, MountAttrFlags::empty())?;
            let root = format!("/proc/self/fd/{}", sysfs.as_raw_fd());
            let path = format!("{root}/class/net/link{number}/queues/rx-0/rps_cpus");
            fs::write(path, cpu_mask(cpus))
        };
        write().context("cannot set rps_cpus; run as root, outside a user namespace")
    }

    /// Sets a key under `net.ipv4`, given as a path.
    pub(crate) fn set_ipv4(&self, key: &str, value: &str) -> Result<()> {
        self.enter()?;
        fs::write(format!("/proc/sys/net/ipv4/{key}"), value)
            .with_context(|| format!("cannot set net/ipv4/{key}"))
    }

    pub(crate) fn ip(&self, arguments: &str) -> Result<()> {
        self.enter()?;
        let program = find("ip", "iproute2")?;
        let output = Command::new(program).args(arguments.split(' ')).output()?;
        let message = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "ip {arguments}: {}",
            message.trim()
        );
        Ok(())
    }
}

/// Gives the calling thread, and whatever it starts, a BPF file system that ends with them.
pub(crate) fn mount_own_bpffs() -> Result<()> {
    let steps = || {
        sys::enter_new_mounts()?;
        let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
        mount::mount_change("/", private)?;
        mount::mount("bpf", "/sys/fs/bpf", "bpf", MountFlags::empty(), None)?;
        std::io::Result::Ok(())
    };
    steps().context("cannot mount a BPF file system; run as root")
}

/// Writes cores as sysfs takes them: words of 32 bits in hexadecimal, the highest first.
fn cpu_mask(cpus: &[usize]) -> String {
    let word = |index: usize| {
        let members = cpus.iter().filter(|&cpu| cpu / 32 == index);
        format!(
            "{:x}",
            members.fold(0_u32, |word, cpu| word | 1 << (cpu % 32))
        )
    };
    let last = cpus.iter().max().map_or(0, |cpu| cpu / 32);
    Vec::from_iter((0..=last).rev().map(word)).join(",")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_mask_of_many_cores_has_several_words() {
        assert_eq!(super::cpu_mask(&[1]), "2");
        assert_eq!(super::cpu_mask(&[0, 4, 65]), "2,0,11");
    }
}
