//! Addresses, and hosts made of network namespaces.

use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};
use std::process::{self, Command};
use std::sync::atomic::{AtomicU8, AtomicU16, Ordering};

use rustix::thread::move_into_link_name_space;

use crate::lab::find_program;
use crate::{eventually, sys};

/// The port of the listener under test. The test may also use the next 999 ports.
pub const PORT: u16 = 18000;
pub const FRONT: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), PORT);
pub const FRONT6: SocketAddr = SocketAddr::new(IpAddr::V6(Ipv6Addr::LOCALHOST), PORT);
pub const HEALTH: SocketAddr = SocketAddr::new(FRONT.ip(), 7256);
pub const METRICS: SocketAddr = SocketAddr::new(FRONT.ip(), 7249);

#[track_caller]
pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

#[track_caller]
pub fn addr(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

/// A loopback address where nothing listens, with a port that the kernel never hands out.
pub fn unused() -> SocketAddr {
    static NEXT: AtomicU16 = AtomicU16::new(PORT + 1000);
    SocketAddr::new(FRONT.ip(), NEXT.fetch_add(1, Ordering::Relaxed))
}

pub fn unused6() -> SocketAddr {
    SocketAddr::new(FRONT6.ip(), unused().port())
}

/// A network namespace that belongs to the test.
pub struct Host {
    namespace: File,
}

/// A veth pair. Both ends bear the same name, and have an address of each family.
pub struct Link {
    pub device: String,
    pub near: [IpAddr; 2],
    pub far: [IpAddr; 2],
}

impl Host {
    pub(crate) fn current() -> Self {
        Self::boot(current_namespace())
    }

    fn boot(namespace: File) -> Self {
        let host = Self { namespace };
        host.ip("link set lo up");
        // Duplicate address detection would keep each new IPv6 address unusable for a second.
        host.sysctl("net.ipv6.conf.default.accept_dad", "0");
        host
    }

    /// Makes a host with no link.
    pub fn alone() -> Self {
        Self::boot(sys::new_network_namespace())
    }

    /// Makes another host, linked to this one, which is its default gateway.
    pub fn add_neighbour(&self) -> (Self, Link) {
        let neighbour = Self::alone();
        let link = self.link_to(&neighbour);
        for gateway in link.near {
            neighbour.ip(&format!("route add default via {gateway}"));
        }
        (neighbour, link)
    }

    /// Joins two hosts. The test's Nth link has the subnets 10.0.N.0/24 and fd00:N::/64.
    pub fn link_to(&self, other: &Self) -> Link {
        self.address_link(other, self.cable_to(other))
    }

    /// Gives addresses to the two ends of a link, by the number in its name.
    pub(crate) fn address_link(&self, other: &Self, device: String) -> Link {
        let number = device.trim_start_matches(char::is_alphabetic);
        let [near, far] = [(self, 1), (other, 2)].map(|(host, end)| {
            let (v4, v6) = (
                ip(&format!("10.0.{number}.{end}")),
                ip(&format!("fd00:{number}::{end}")),
            );
            host.ip(&format!("address add {v4}/24 dev {device}"));
            host.ip(&format!("address add {v6}/64 dev {device} nodad"));
            [v4, v6]
        });
        Link { device, near, far }
    }

    /// Joins two hosts with a veth pair that has no addresses, and returns the name of both ends.
    pub fn cable_to(&self, other: &Self) -> String {
        let device = Self::next_device("veth");
        let namespace = other.namespace_path();
        self.ip(&format!(
            "link add {device} up type veth peer name {device} netns {namespace}"
        ));
        other.ip(&format!("link set {device} up"));
        for host in [self, other] {
            eventually("the link is up", || {
                host.ip(&format!("link show {device}")).contains("state UP")
            });
        }
        device
    }

    pub(crate) fn next_device(kind: &str) -> String {
        static LINKS: AtomicU8 = AtomicU8::new(1);
        format!("{kind}{}", LINKS.fetch_add(1, Ordering::Relaxed))
    }

    /// Returns a path by which another program can open this host's network namespace.
    pub(crate) fn namespace_path(&self) -> String {
        format!("/proc/{}/fd/{}", process::id(), self.namespace.as_raw_fd())
    }

    /// Runs `action` on this host. The sockets, threads and processes that it makes stay there.
    pub fn enter<T>(&self, action: impl FnOnce() -> T) -> T {
        let home = current_namespace();
        move_into_link_name_space(self.namespace.as_fd(), None).unwrap();
        let result = action();
        move_into_link_name_space(home.as_fd(), None).unwrap();
        result
    }

    pub fn add_address(&self, address: &str) -> IpAddr {
        self.ip(&format!("address add {address} dev lo"));
        // An IPv6 address gets its local route a moment later.
        let route = format!("route show table local {address}");
        let family = if ip(address).is_ipv6() { "-6" } else { "-4" };
        eventually("the address is local", || {
            !self.ip(&format!("{family} {route}")).is_empty()
        });
        ip(address)
    }

    /// Silently drops the arriving packets that match an nft expression.
    pub fn drop_packets(&self, matching: &str) {
        self.nft(&format!("table inet test {{ chain input {{ type filter hook input priority 0; {matching} drop; }}; }}"));
    }

    /// Sets one of the `net.*` keys, the only ones that a namespace keeps to itself.
    pub fn sysctl(&self, key: &str, value: &str) {
        let key = key
            .strip_prefix("net.")
            .expect("that key belongs to the whole machine");
        self.enter(|| fs::write(format!("/proc/sys/net/{}", key.replace('.', "/")), value))
            .expect(key);
    }

    /// Reads one of the kernel's counters, by the name that `nstat` gives it.
    #[track_caller]
    pub fn counter(&self, name: &str) -> usize {
        let report = self.run("nstat", &format!("--ignore --noupdate --zeros {name}"));
        let mut words = report.split_whitespace().skip_while(|word| *word != name);
        words.nth(1).expect(name).parse().unwrap()
    }

    #[track_caller]
    pub fn ip(&self, arguments: &str) -> String {
        self.run("ip", arguments)
    }

    #[track_caller]
    pub fn nft(&self, script: &str) -> String {
        self.run("nft", script)
    }

    /// Runs a program that must succeed, with arguments split at spaces, and returns its output.
    #[track_caller]
    pub fn run(&self, program: &str, arguments: &str) -> String {
        let mut command = Command::new(find_program(program.as_ref()));
        let output = self
            .enter(|| command.args(arguments.split_whitespace()).output())
            .unwrap();
        assert!(
            output.status.success(),
            "{program} {arguments}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    }
}

fn current_namespace() -> File {
    File::open("/proc/thread-self/ns/net").unwrap()
}
