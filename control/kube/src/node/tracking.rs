//! Puts the proxy's open TCP connections into conntrack. A filter that arrives lets established
//! connections go on, and would drop ours for being untracked.
//!
//! The kernel lists the sockets, so the workers take no part, and those of an old process count too.

use std::collections::HashSet;
use std::net::SocketAddr;

use ringway_host::conntrack::{self, Entry, TcpState};
use ringway_host::sock_diag::{Socket, tcp_sockets};
use ringway_host::{Error, IpVersion, Marks, Transport, nft, nftables};

use super::syntax::set;

/// The sets of the connections that `notrack` spares. A key is that of a packet to our socket.
pub(super) const TRACKED: &str = "tracked";

/// Tells the proxy's sockets from the host's others.
pub struct ProxySockets {
    pub marks: Marks,
    /// The TCP addresses of the Services. A NodePort's socket bears no mark, and is known by these.
    pub frontends: HashSet<SocketAddr>,
}

impl ProxySockets {
    /// Has conntrack follow each socket that is open now, and returns their number. `table` must have
    /// the rules of both paths.
    pub fn track(&self, table: &str) -> Result<usize, Error> {
        let sockets = self.list()?;
        if sockets.is_empty() {
            return Ok(0);
        }
        // An earlier connection between the same ports may have left an entry with DNAT.
        let marked = self.ends_of_marked(&sockets);
        conntrack::delete(Transport::Tcp, |entry| {
            entry.server != entry.destination && marked.contains(&(entry.client, entry.destination))
        })?;

        // The entries come first. Without one, conntrack would take a packet for a new connection,
        // and translate it.
        let open = sockets.iter().filter(|socket| !socket.is_closing);
        let closing = sockets.iter().filter(|socket| socket.is_closing);
        conntrack::create(TcpState::TimeWait, closing.map(|it| self.ends(it)))?;
        let tracked =
            conntrack::create(TcpState::Established, open.clone().map(|it| self.ends(it)))
                .and_then(|()| self.fill_sets(table, &sockets));

        // Conntrack has missed the end of a connection that closed meanwhile. Its entry would stay
        // for days, and keep a new connection between the same ports from DNAT.
        let remaining: HashSet<_> = self.list()?.into_iter().collect();
        let ended = open.filter(|socket| tracked.is_err() || !remaining.contains(socket));
        conntrack::create(TcpState::TimeWait, ended.map(|it| self.ends(it)))?;
        tracked.map(|()| sockets.len())
    }

    /// Whether a connection still needs the rules of the kernel path, because they translate it or
    /// because it was [tracked](Self::track).
    pub fn has_any_in_conntrack(&self) -> Result<bool, Error> {
        // Where sockets cannot be listed, none was tracked.
        let marked = self.ends_of_marked(&self.list().unwrap_or_default());
        conntrack::any(Transport::Tcp, |entry: &Entry| {
            if entry.server == entry.destination {
                marked.contains(&(entry.client, entry.destination))
            } else {
                self.frontends.contains(&entry.destination)
            }
        })
    }

    fn list(&self) -> Result<Vec<Socket>, Error> {
        tcp_sockets(|socket| self.is_marked(socket) || self.frontends.contains(&socket.local))
    }

    /// Lists the marked sockets in the [`TRACKED`] sets. No rule keeps the others from conntrack.
    fn fill_sets(&self, table: &str, sockets: &[Socket]) -> Result<(), Error> {
        let key = |Socket { local, peer, .. }: &Socket| {
            let from = nft!("{} . {}", peer.ip(), peer.port());
            let protocol = Transport::Tcp.number();
            nft!(
                "{} . {} . {} . {}",
                from,
                local.ip(),
                local.port(),
                protocol
            )
        };
        for version in IpVersion::BOTH {
            let is_listed =
                |it: &&Socket| self.is_marked(it) && IpVersion::of(it.local.ip()) == version;
            let keys = Vec::from_iter(sockets.iter().filter(is_listed).map(key));
            nftables::refill(table, &set(version, TRACKED), &keys)?;
        }
        Ok(())
    }

    fn is_marked(&self, socket: &Socket) -> bool {
        socket.mark & self.marks.untracked != 0
    }

    /// Returns the client and the server of a socket's connection.
    fn ends(&self, socket: &Socket) -> (SocketAddr, SocketAddr) {
        if self.frontends.contains(&socket.local) {
            (socket.peer, socket.local)
        } else {
            (socket.local, socket.peer)
        }
    }

    fn ends_of_marked(&self, sockets: &[Socket]) -> HashSet<(SocketAddr, SocketAddr)> {
        let marked = sockets.iter().filter(|socket| self.is_marked(socket));
        marked.map(|socket| self.ends(socket)).collect()
    }
}
