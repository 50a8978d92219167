//! Opening a socket to a backend: the choice of source address, and the check for loops.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::path::Path;

use ringway_offload::Mirror;

use super::Context;
use crate::addr::Protocol;
use crate::balance::{BackendPermit, Pool};
use crate::io::{Errno, Fd, Io, Source, Syscalls};
use crate::loop_detect::{LocalSocket, MAX_HOPS};
use crate::snapshot::{Listener, ReplyPorts};
use crate::stats::{BackendError, Resource};

/// Why a backend could not be reached.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum DialError {
    /// We ran out of a resource. It does not count against the backend.
    Exhausted(Resource),
    Backend(BackendError),
}

const NO_PORTS: DialError = DialError::Exhausted(Resource::Ports);

impl<I: Io> Context<I> {
    /// Begins to connect to the permit's backend, for a client whose socket is `arrival`. It dials
    /// from `client` in transparent mode, and otherwise tries the pool's source addresses in turn.
    pub(crate) fn dial(
        &mut self,
        arrival: LocalSocket,
        client: SocketAddr,
        listener: &Listener,
        pool: &Pool,
        permit: &mut BackendPermit,
        mirror: Option<&Mirror>,
    ) -> Result<OwnedFd, DialError> {
        let protocol = arrival.protocol;
        if let Some(path) = permit.backend.socket_path() {
            return self.dial_unix(path);
        }
        let target = permit.backend.target(arrival.to_port);
        let mut peer = target;
        if protocol == Protocol::Udp && listener.udp_reply_ports == ReplyPorts::Any {
            // Linux gives a socket that is connected to port 0 the datagrams of all the host's ports.
            peer.set_port(0);
        }
        let is_masqueraded = || listener.masquerade_backends.contains(target.ip());
        // Do not dial from the backend's own address: its replies would never leave its host.
        let is_usable = |&client: &IpAddr| client != target.ip() && !is_masqueraded();
        let transparent_source = listener.transparent_source(client.ip()).filter(is_usable);
        let transparent = transparent_source.is_some();
        let mut attempt = |address| {
            let from = Source {
                address,
                transparent,
                mark: permit.mark,
                mirror,
            };
            self.dial_from(protocol, from, client.port(), peer)
        };
        let as_client = transparent_source.map(|client| SocketAddr::new(client, 0));
        let mut sources = pool.sources_for(target).filter(|_| !transparent);
        let mut result = attempt(sources.next().unwrap_or(as_client));
        while result.is_err()
            && let Some(source) = sources.next()
        {
            result = attempt(source);
        }
        let socket = result?;
        let fd = Fd::of(&socket);
        if let Err(cause) = self.refuse_loops(arrival, permit, fd, target) {
            if protocol == Protocol::Tcp {
                self.io.syscalls().reset_on_close(fd);
            }
            self.io.close(socket);
            return Err(DialError::Backend(cause));
        }
        Ok(socket)
    }

    fn dial_unix(&mut self, path: &Path) -> Result<OwnedFd, DialError> {
        self.io
            .syscalls()
            .dial_unix(path)
            .map_err(|error| match error {
                // The server's backlog is full. The dialer tries again, as TCP would repeat its SYN.
                Errno::AGAIN => NO_PORTS,
                Errno::NOENT => DialError::Backend(BackendError::Refused),
                error => {
                    let error = error.into();
                    if let DialError::Exhausted(resource) = error {
                        self.exhausted(resource);
                    }
                    error
                }
            })
    }

    fn dial_from(
        &mut self,
        protocol: Protocol,
        from: Source<'_>,
        client_port: u16,
        target: SocketAddr,
    ) -> Result<OwnedFd, DialError> {
        // Only TCP backs off. UDP frees a port by evicting a flow, so it may try again at once.
        let is_tcp = protocol == Protocol::Tcp;
        let path = (from.address, target);
        if is_tcp && !self.port_shortages.may_try(path, self.now) {
            return Err(NO_PORTS);
        }
        let result = match from.address.filter(|_| from.transparent) {
            Some(address) => {
                let client = SocketAddr::new(address.ip(), client_port);
                self.dial_as_client(protocol, from, client, target)
            }
            None => self.dial_once(protocol, from, target),
        };
        if let Err(DialError::Exhausted(resource)) = result {
            self.exhausted(resource);
        }
        if is_tcp && matches!(result, Err(NO_PORTS)) {
            self.port_shortages.note(path, self.now);
        }
        result
    }

    /// Dials from the client's address, and from a port that the client does not use itself.
    fn dial_as_client(
        &mut self,
        protocol: Protocol,
        mut from: Source<'_>,
        client: SocketAddr,
        target: SocketAddr,
    ) -> Result<OwnedFd, DialError> {
        for range in self.source_ports.ranges_for(protocol, client) {
            let port = self.source_ports.draw(range, self.io.syscalls(), self.now);
            // A client that is the backend's peer, as in gossip, listens on the same port as it.
            let is_free = |port: &u16| ![client.port(), target.port()].contains(port);
            let Some(port) = port.filter(is_free) else {
                continue;
            };
            from.address = Some(SocketAddr::new(client.ip(), port));
            match self.dial_once(protocol, from, target) {
                Err(NO_PORTS) => {}
                result => return result,
            }
        }
        Err(NO_PORTS)
    }

    fn dial_once(
        &mut self,
        protocol: Protocol,
        from: Source<'_>,
        target: SocketAddr,
    ) -> Result<OwnedFd, DialError> {
        Ok(self.io.syscalls().dial(protocol, from, target)?)
    }

    fn refuse_loops(
        &mut self,
        arrival: LocalSocket,
        permit: &mut BackendPermit,
        fd: Fd,
        target: SocketAddr,
    ) -> Result<(), BackendError> {
        let is_local = |from: &SocketAddr| from.ip() == target.ip() || target.ip().is_loopback();
        let Some(from) = self.io.syscalls().local_address(fd).ok().filter(is_local) else {
            return Ok(());
        };
        // If nothing listens on the target port, the kernel can pick it as the source port, and the
        // socket then connects to itself.
        if from == target {
            return Err(BackendError::Refused);
        }
        let hops = self.shared.loop_table.hops_before(arrival) + 1;
        if hops > MAX_HOPS {
            return Err(BackendError::Loop);
        }
        let departure = LocalSocket::new(arrival.protocol, from, target.port());
        permit.loop_guard = Some(self.shared.loop_table.register(departure, hops));
        Ok(())
    }
}

impl From<Errno> for DialError {
    fn from(error: Errno) -> Self {
        match error {
            Errno::MFILE | Errno::NFILE => Self::Exhausted(Resource::Descriptors),
            Errno::NOMEM | Errno::NOBUFS => Self::Exhausted(Resource::Memory),
            Errno::ADDRNOTAVAIL | Errno::ADDRINUSE | Errno::AGAIN => {
                Self::Exhausted(Resource::Ports)
            }
            Errno::CONNREFUSED => Self::Backend(BackendError::Refused),
            Errno::TIMEDOUT => Self::Backend(BackendError::Timeout),
            _ => Self::Backend(BackendError::Unreachable),
        }
    }
}
