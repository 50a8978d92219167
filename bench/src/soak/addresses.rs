//! Where the listeners and backends on loopback are.

use std::net::{Ipv4Addr, SocketAddr};

/// The loopback addresses of the listeners and backends. The ports are below the ephemeral range,
/// so that none is taken by chance while its backend is dead.
#[derive(Clone, Copy)]
pub(super) struct Addresses(pub(super) Ipv4Addr);

impl Addresses {
    pub(super) const BACKENDS: usize = 4;

    /// Derives the IP address from the PID, so that several soaks can run on one host.
    pub(super) fn of_this_process() -> Self {
        Self(Ipv4Addr::from_bits(0x7f80_0000 | std::process::id()))
    }

    pub(super) fn front(self) -> SocketAddr {
        (self.0, 17_900).into()
    }

    /// The listener that forwards to [`inner`](Self::inner), with a PROXY header.
    pub(super) fn outer(self) -> SocketAddr {
        (self.0, 17_901).into()
    }

    pub(super) fn inner(self) -> SocketAddr {
        (self.0, 17_902).into()
    }

    /// The listener that reloads add and remove.
    pub(super) fn spare(self) -> SocketAddr {
        (self.0, 17_903).into()
    }

    pub(super) fn tls(self) -> SocketAddr {
        (self.0, 17_904).into()
    }

    pub(super) fn backend(self, index: usize) -> SocketAddr {
        (self.0, 17_910 + index as u16).into()
    }
}
