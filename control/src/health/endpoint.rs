//! Connects to a backend, for a probe or for a question to its agent.

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use ringway_lb::Protocol;
use ringway_lb::proxy_header::{Addresses, Tlvs, Version, encode, encode_local};
use rustix::io::Errno;
use socket2::{Domain, Socket, Type};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpSocket, UdpSocket, UnixStream};

use super::io::{Connection, ProbeError};
use super::sys;
use crate::dns::has_route;

/// Where to connect, and how.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Endpoint {
    pub(crate) address: SocketAddr,
    /// The Unix socket to connect to, in place of `address`.
    pub(crate) socket_path: Option<Arc<Path>>,
    /// The source address to bind, with port 0.
    pub(crate) source: Option<SocketAddr>,
    /// The `SO_MARK` that client traffic uses, so that probes bypass conntrack too. Otherwise a
    /// full table would fail probes to a working backend.
    pub(crate) mark: u32,
    /// The version of the PROXY header to send first.
    pub(crate) header: Option<Version>,
}

impl Endpoint {
    /// Connects, and sends the PROXY header if there is one.
    pub(super) async fn connect(&self) -> Result<Connection, ProbeError> {
        if let Some(path) = &self.socket_path {
            return self.connect_unix(path).await;
        }
        let socket = TcpSocket::from_std_stream(self.socket(Type::STREAM)?.into());
        let mut stream = socket.connect(self.address).await.map_err(|error| {
            // `EADDRNOTAVAIL` means either that no port is left, or that this host has no address
            // to send from.
            if error.kind() == io::ErrorKind::AddrNotAvailable
                && (self.source.is_some() || has_route(self.address))
            {
                return ProbeError::Shortage("ports", error);
            }
            error.into()
        })?;
        stream.set_nodelay(true)?;
        let addresses = Addresses {
            source: stream.local_addr()?,
            destination: self.address,
        };
        self.reject_self_connection(addresses.source)?;
        let header = match self.header {
            None => return Ok(Box::new(stream)),
            Some(Version::V2) => encode_local(Version::V2),
            // PROXY protocol v1 has no LOCAL command, and not every server accepts UNKNOWN.
            Some(Version::V1) => encode(Version::V1, Protocol::Tcp, addresses, &Tlvs::default()),
        };
        stream.write_all(&header).await?;
        Ok(Box::new(stream))
    }

    async fn connect_unix(&self, path: &Path) -> Result<Connection, ProbeError> {
        let mut stream = UnixStream::connect(path)
            .await
            .map_err(|error| match error.kind() {
                io::ErrorKind::WouldBlock => {
                    ProbeError::Backend("the socket's backlog is full".to_owned())
                }
                io::ErrorKind::NotFound => {
                    ProbeError::Backend("the socket does not exist".to_owned())
                }
                _ => error.into(),
            })?;
        stream
            .write_all(&self.header.map(encode_local).unwrap_or_default())
            .await?;
        Ok(Box::new(stream))
    }

    /// Makes a connected UDP socket. The caller puts the PROXY header in each datagram.
    pub(super) async fn connect_udp(&self) -> io::Result<UdpSocket> {
        let socket = UdpSocket::from_std(self.socket(Type::DGRAM)?.into())?;
        socket.connect(self.address).await?;
        self.reject_self_connection(socket.local_addr()?)?;
        Ok(socket)
    }

    fn socket(&self, kind: Type) -> io::Result<Socket> {
        let socket = Socket::new(Domain::for_address(self.address), kind.nonblocking(), None)?;
        if self.mark != 0 {
            socket.set_mark(self.mark)?;
        }
        if let Some(source) = self.source {
            sys::defer_port_choice(&socket)?;
            socket.bind(&source.into())?;
        }
        Ok(socket)
    }

    /// Fails if the socket is connected to itself. That happens now and then in probing a closed
    /// local port in the ephemeral range.
    fn reject_self_connection(&self, source: SocketAddr) -> io::Result<()> {
        if source == self.address {
            return Err(Errno::CONNREFUSED.into());
        }
        Ok(())
    }
}
