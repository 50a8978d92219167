//! Choosing the port of a socket that is dialled from a client's address.
//!
//! The client may reach the same backend directly, from one of its own ephemeral ports. If we took
//! that port too, the backend would see one connection where there are two. The kernel cannot
//! choose for us: it knows only this host's ephemeral range, which is usually the client's too.
//!
//! Ports are tried at random, and the kernel refuses one that is taken. So workers, and the two
//! processes of a handover, share nothing.

use std::hash::{BuildHasher, RandomState};
use std::iter;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use foldhash::HashMap;

use crate::addr::Protocol;
use crate::io::Syscalls;
use crate::time::Time;

type Ports = RangeInclusive<u16>;

/// The ports above Linux's ephemeral range. Hardly any server listens on one.
const HIGH: Ports = 61_000..=65_535;
/// The ports between those of most servers and Kubernetes's NodePorts.
const MIDDLE: Ports = 11_000..=29_999;
/// The last resort, since a port that we hold can keep a server on this host from binding it.
const LOW: Ports = 1024..=10_999;
/// The dynamic ports of RFC 6335, which are the ephemeral range of Windows and macOS.
const DYNAMIC: Ports = 49_152..=65_535;

/// How many ports of each range one dial tries. All of them are taken only if the range is nearly
/// full.
const TRIES_PER_RANGE: usize = 16;
const MAX_CLIENTS: usize = 4096;
const RESERVED_PORTS_LIFE: Duration = Duration::from_secs(10);

/// What one worker knows of the ports to avoid.
#[derive(Default)]
pub(super) struct SourcePorts {
    clients: HashMap<(Protocol, IpAddr), PortsSeen>,
    reserved: Vec<Ports>,
    reserved_expires: Time,
    /// A keyed hash of `draws` gives ports that a forger of replies cannot predict.
    key: RandomState,
    draws: u64,
}

/// Where a client's own ports have been, which is all that we can learn of its ephemeral range.
#[derive(Default)]
struct PortsSeen {
    below_dynamic: bool,
    high: bool,
}

impl SourcePorts {
    /// Returns the ranges to try for this client, the best first.
    pub(super) fn ranges_for(
        &mut self,
        protocol: Protocol,
        client: SocketAddr,
    ) -> impl Iterator<Item = Ports> + use<> {
        if self.clients.len() >= MAX_CLIENTS {
            self.clients.clear();
        }
        let seen = self.clients.entry((protocol, client.ip())).or_default();
        seen.below_dynamic |= (*LOW.start()..*DYNAMIC.start()).contains(&client.port());
        seen.high |= HIGH.contains(&client.port());
        let order = if seen.below_dynamic && !seen.high {
            [HIGH, MIDDLE, LOW]
        } else {
            [MIDDLE, LOW, HIGH]
        };
        let tries = |range| iter::repeat_n(range, TRIES_PER_RANGE);
        order.into_iter().flat_map(tries)
    }

    /// Returns a random port of `range`, unless the host has reserved that one.
    pub(super) fn draw(
        &mut self,
        range: Ports,
        syscalls: &mut impl Syscalls,
        now: Time,
    ) -> Option<u16> {
        if now >= self.reserved_expires {
            self.reserved_expires = now + RESERVED_PORTS_LIFE;
            if let Some(reserved) = syscalls.reserved_ports() {
                self.reserved = reserved;
            }
        }
        self.draws += 1;
        let offset = self.key.hash_one(self.draws) % range.len() as u64;
        let port = range.start() + offset as u16;
        let is_reserved = self.reserved.iter().any(|range| range.contains(&port));
        (!is_reserved).then_some(port)
    }
}
