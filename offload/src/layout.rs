//! The records in the maps, as `bpf/layout.h` declares and explains them.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicU64};

/// Rises with any change to a map or to the meaning of its records. It is part of the name of each
/// pin and each tc filter.
pub const LAYOUT_VERSION: u32 = 1;

pub const MAX_NOTE_LEN: usize = 1920;

pub(crate) type Key = [u8; 40];
pub(crate) type Note = [u8; MAX_NOTE_LEN];

/// The values of [`Flow::state`].
pub(crate) mod state {
    pub(crate) const FREE: u32 = 0;
    pub(crate) const OFFERED: u32 = 1;
    pub(crate) const CARRIED: u32 = 2;
    pub(crate) const CLOSED: u32 = 3;
    pub(crate) const ABORTED: u32 = 4;
    pub(crate) const WITHDRAWN: u32 = 5;
}

/// The values of [`Leg::request`].
pub(crate) mod request {
    pub(crate) const KEEPALIVE_PROBE: u32 = 1;
    pub(crate) const WINDOW_UPDATE: u32 = 2;
}

/// The bits of [`Leg::flags`] that the process reads.
pub(crate) mod flag {
    pub(crate) const SEEN_IN: u32 = 1 << 1;
    pub(crate) const SENT_FIRST_FIN: u32 = 1 << 3;
    pub(crate) const FIN_WAS_ACKED: u32 = 1 << 4;
    pub(crate) const SENT_RESET: u32 = 1 << 5;
    pub(crate) const OWES_ACK: u32 = 1 << 6;
    pub(crate) const WINDOW_IS_SHUT: u32 = 1 << 7;
    pub(crate) const IS_HELD: u32 = 1 << 9;
}

/// The [`Flow::process`] of a free record.
pub(crate) const NO_PROCESS: u32 = 0;
/// The [`Flow::process`] of a flow on its way to another worker or process.
pub(crate) const IN_TRANSIT: u32 = 1;

/// Every field is atomic, since the programs and other processes share the memory.
#[repr(C)]
pub(crate) struct Flow {
    pub(crate) state: AtomicU32,
    pub(crate) process: AtomicU32,
    pub(crate) owner: AtomicU64,
    pub(crate) offered_ns: AtomicU64,
    pub(crate) active_ns: AtomicU64,
    pub(crate) legs: [Leg; 2],
}

const _: () = assert!(size_of::<Flow>() == 368, "bpf/layout.h must agree");

#[repr(C)]
pub(crate) struct Leg {
    key: [AtomicU64; 5],
    pub(crate) cookie: AtomicU64,
    pub(crate) bytes: AtomicU64,
    pub(crate) datagrams: AtomicU64,
    pub(crate) counted_bytes: AtomicU64,
    pub(crate) counted_datagrams: AtomicU64,
    pub(crate) heard_ns: AtomicU64,
    acked_ns: AtomicU64,
    pub(crate) flags: AtomicU32,
    pub(crate) request: AtomicU32,
    pub(crate) needs_probe: AtomicU32,
    pub(crate) added: AtomicI32,
    pub(crate) scale: AtomicU32,
    pub(crate) our_scale: AtomicU32,
    pub(crate) mtu: AtomicU32,
    /// The fields that only the programs use.
    learnt: [AtomicU32; 11],
}

/// The two ends of one leg.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Endpoints {
    pub local: SocketAddr,
    pub remote: SocketAddr,
}

impl Flow {
    pub(crate) fn change_state(&self, from: u32, to: u32) -> bool {
        let result = self.state.compare_exchange(from, to, SeqCst, SeqCst);
        result.is_ok()
    }
}

impl Leg {
    /// Forgets the record's last flow.
    pub(crate) fn reset(&self, key: &Key) {
        for (word, bytes) in self.key.iter().zip(key.as_chunks().0) {
            word.store(u64::from_ne_bytes(*bytes), Relaxed);
        }
        let counts = [&self.bytes, &self.datagrams, &self.heard_ns, &self.acked_ns];
        let counted = [&self.counted_bytes, &self.counted_datagrams];
        for count in counts.into_iter().chain(counted) {
            count.store(0, Relaxed);
        }
        let words = [&self.flags, &self.request, &self.needs_probe, &self.mtu];
        for word in words.into_iter().chain(&self.learnt) {
            word.store(0, Relaxed);
        }
    }

    pub(crate) fn key(&self) -> Key {
        let mut key = [0; _];
        for (bytes, word) in key.as_chunks_mut().0.iter_mut().zip(&self.key) {
            *bytes = word.load(Relaxed).to_ne_bytes();
        }
        key
    }

    pub(crate) fn protocol(&self) -> i32 {
        let [.., low, high, _, _] = self.key();
        u16::from_ne_bytes([low, high]).into()
    }

    pub(crate) fn has(&self, flag: u32) -> bool {
        self.flags.load(Relaxed) & flag != 0
    }
}

impl Endpoints {
    pub(crate) fn to_key(self, protocol: i32) -> Key {
        let mut key = [0; _];
        for (bytes, end) in key.chunks_mut(16).zip([self.remote, self.local]) {
            match end.ip() {
                IpAddr::V4(ip) => bytes[..4].copy_from_slice(&ip.octets()),
                IpAddr::V6(ip) => bytes.copy_from_slice(&ip.octets()),
            }
        }
        let rest = [
            self.remote.port().to_be_bytes(),
            self.local.port().to_be_bytes(),
            (protocol as u16).to_ne_bytes(),
            u16::from(self.remote.is_ipv6()).to_ne_bytes(),
        ];
        key[32..].copy_from_slice(rest.as_flattened());
        key
    }

    pub(crate) fn of_key(key: &Key) -> Self {
        let (ips, rest) = key.as_chunks::<16>();
        let rest = rest.as_chunks::<2>().0;
        let is_ipv6 = rest[3] != [0, 0];
        let [remote, local] = [0, 1].map(|end| {
            let [a, b, c, d, ..] = ips[end];
            let ip = if is_ipv6 {
                IpAddr::from(ips[end])
            } else {
                IpAddr::from([a, b, c, d])
            };
            SocketAddr::new(ip, u16::from_be_bytes(rest[end]))
        });
        Self { local, remote }
    }
}
