//! The TPROXY sockets, to which the host's rules deliver: one for each protocol and IP version.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::num::NonZeroUsize;
use std::sync::Arc;

use ringway_config::schema::{self, Listen};
use ringway_host::{IpVersion, sysctl};
use ringway_lb::{Host, Key, ListenAddress, ListenSocket, Port, Protocol, Snapshot};

use super::context::PoolContext;
use super::ports::Rules;
use crate::fds::InheritedFds;
use crate::protocol::handover::FdKind;

#[derive(Default)]
pub(super) struct TproxySockets(Vec<TproxySocket>);

struct TproxySocket {
    key: Key<Port>,
    port: Port,
    has_changed: bool,
}

impl TproxySockets {
    /// Opens or inherits the sockets of a protocol.
    ///
    /// `unclaimed` gets the clients of an address that no listener has. Returns the new sockets'
    /// addresses, which are on loopback and have ports of the kernel's choice.
    pub(super) fn open(
        &mut self,
        protocol: Protocol,
        context: &PoolContext,
        unclaimed: &Rules,
        inherited_fds: &InheritedFds,
        snapshot: &mut Snapshot,
    ) -> io::Result<Vec<ListenAddress>> {
        let shards = NonZeroUsize::new(context.workers).filter(|_| protocol == Protocol::Udp);
        let shards = shards.unwrap_or(NonZeroUsize::MIN);
        let bind = |version: IpVersion| {
            let ip: IpAddr = version.pick(Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into());
            let address = ListenAddress {
                protocol,
                host: Host::Ip(ip),
                port: 0,
            };
            let inherited = inherited_fds.take_all(FdKind::Tproxy(address.into()));
            let socket = if inherited.is_empty() {
                ListenSocket::bind(address, shards, false).map_err(io::Error::other)
            } else {
                ListenSocket::inherit(address, inherited)
            };
            socket?.capture(context.modes.marks.untracked)
        };
        let sockets: Vec<_> = sysctl::versions().map(bind).collect::<io::Result<_>>()?;
        let addresses = sockets.iter().map(ListenSocket::address).collect();
        self.0.extend(sockets.into_iter().map(|socket| {
            let port = Port::new(Arc::new(socket), unclaimed.clone());
            TproxySocket {
                key: snapshot.ports.insert(port.clone()),
                port,
                has_changed: false,
            }
        }));
        Ok(addresses)
    }

    /// Gives a listener's addresses to `rules`, or with `None` takes them away.
    pub(super) fn set(&mut self, listener: &schema::Listener, rules: Option<&Rules>) {
        for address in listener.listen.iter().flat_map(Listen::addresses) {
            let local = address.local();
            let takes_it = |tproxy: &&mut TproxySocket| {
                let own = tproxy.port.socket.address();
                own.protocol == address.protocol && own.local().is_ipv4() == local.is_ipv4()
            };
            if let Some(tproxy) = self.0.iter_mut().find(takes_it) {
                tproxy.port.destinations.set(local, rules.cloned());
                tproxy.has_changed = true;
            }
        }
    }

    /// Puts what [`Self::set`] has changed into the snapshot.
    pub(super) fn commit(&mut self, snapshot: &mut Snapshot) {
        for tproxy in &mut self.0 {
            if std::mem::take(&mut tproxy.has_changed) {
                snapshot.ports.replace(tproxy.key, tproxy.port.clone());
            }
        }
    }

    pub(super) fn sockets(&self) -> impl Iterator<Item = (FdKind, Arc<ListenSocket>)> {
        self.0.iter().map(|TproxySocket { port, .. }| {
            let address = ListenAddress {
                port: 0,
                ..port.socket.address()
            };
            (FdKind::Tproxy(address.into()), port.socket.clone())
        })
    }

    pub(super) fn close(&mut self, snapshot: &mut Snapshot) {
        for tproxy in self.0.drain(..) {
            snapshot.ports.remove(tproxy.key);
        }
    }

    /// How many descriptors the sockets take, with room for the raw socket beside each UDP one.
    pub(super) fn descriptors(&self) -> usize {
        let shards = self.0.iter().map(|it| it.port.socket.descriptors().len());
        2 * shards.sum::<usize>()
    }
}
