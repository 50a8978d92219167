//! The backend: echoes TCP and UDP, and streams or closes when a client's hello asks for it.

mod tcp;
mod udp;

use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mio::event::Event;
use mio::net::{TcpListener, UdpSocket};
use mio::{Events, Interest, Poll, Registry, Token};
use slab::Slab;
use socket2::{Domain, Socket, Type};

use crate::endpoint::{Endpoint, Protocol};
use crate::{host, payload};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// [tcp://|udp://]HOST:PORT[-PORT]; both protocols unless one is named. Repeats
    #[arg(long, required = true, value_name = "ADDRESS")]
    listen: Vec<Endpoint>,
    /// Require a PROXY header: v1 or v2 on each connection, v2 on each flow's first datagram
    #[arg(long)]
    expect_proxy: bool,
    /// Event loops to run
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: u16,
}

pub(crate) fn command(args: Args) -> Result<()> {
    let mut wanted = Vec::new();
    for endpoint in &args.listen {
        for protocol in [Protocol::Tcp, Protocol::Udp] {
            if endpoint.protocol.is_none_or(|only| only == protocol) {
                wanted.extend(endpoint.addresses.iter().map(|&at| (protocol, at)));
            }
        }
    }
    host::reserve_descriptors(2 * wanted.len() * usize::from(args.threads))?;
    let shards = Listeners::bind(&wanted, args.threads.into())?;
    for (protocol, socket) in &shards[0].0 {
        eprintln!("listening on {protocol}://{}", local_address(socket)?);
    }
    eprintln!("ready");

    let (failures, first_failure) = mpsc::channel();
    for listeners in shards {
        let failures = failures.clone();
        thread::spawn(move || failures.send(serve_forever(&listeners, args.expect_proxy)));
    }
    first_failure.recv()?.context("cannot go on serving")
}

/// One thread's bound sockets.
pub(crate) struct Listeners(Vec<(Protocol, Socket)>);

impl Listeners {
    /// Binds every address once for each thread; the kernel spreads clients over them.
    pub(crate) fn bind(wanted: &[(Protocol, SocketAddr)], threads: usize) -> Result<Vec<Self>> {
        let mut shards: Vec<_> = (0..threads).map(|_| Self(Vec::new())).collect();
        for &(protocol, mut address) in wanted {
            for (index, shard) in shards.iter_mut().enumerate() {
                let socket = bind(protocol, address, index > 0)
                    .with_context(|| format!("cannot listen on {protocol}://{address}"))?;
                // The first socket binds without SO_REUSEPORT, so that a port in use is an error.
                socket.set_reuse_port(threads > 1)?;
                address = local_address(&socket)?;
                shard.0.push((protocol, socket));
            }
        }
        Ok(shards)
    }

    /// Selects Reno, which every user may do. On loopback, the pacing timers of a congestion
    /// control such as BBR cost more than the sending.
    pub(crate) fn disable_pacing(&self) {
        for (protocol, socket) in &self.0 {
            if *protocol == Protocol::Tcp {
                // If the kernel refuses, the run is only slower.
                _ = socket.set_tcp_congestion(b"reno");
            }
        }
    }
}

/// One thread's share of the backend. It borrows an event loop, so that `compare` can run it on
/// the generator's thread and spare both the context switches.
pub(crate) struct Backend {
    sockets: Slab<Entry>,
    expect_proxy: bool,
    buffer: Vec<u8>,
    udp: udp::Echo,
    /// Listeners whose clients wait for a descriptor to come free.
    awaiting_descriptor: Vec<usize>,
    errors: ErrorLog,
}

impl Backend {
    /// The lowest of the backend's tokens. Smaller ones belong to the event loop's owner.
    pub(crate) const FIRST_TOKEN: usize = 1 << (usize::BITS - 1);

    pub(crate) fn new(
        from: &Listeners,
        registry: &Registry,
        expect_proxy: bool,
    ) -> io::Result<Self> {
        let mut sockets = Slab::new();
        for (protocol, socket) in &from.0 {
            let socket = socket.try_clone()?;
            let token = token(sockets.vacant_key());
            sockets.insert(match protocol {
                Protocol::Tcp => {
                    let mut listener = TcpListener::from_std(socket.into());
                    registry.register(&mut listener, token, Interest::READABLE)?;
                    Entry::Listener(listener)
                }
                Protocol::Udp => {
                    let mut socket = UdpSocket::from_std(socket.into());
                    registry.register(&mut socket, token, Interest::READABLE)?;
                    Entry::Datagrams(socket)
                }
            });
        }
        Ok(Self {
            sockets,
            expect_proxy,
            buffer: vec![0; payload::CHUNK],
            udp: udp::Echo::new(expect_proxy),
            awaiting_descriptor: Vec::new(),
            errors: ErrorLog::default(),
        })
    }

    pub(crate) fn handle(&mut self, registry: &Registry, event: &Event) -> io::Result<()> {
        let key = event.token().0 - Self::FIRST_TOKEN;
        match self.sockets.get_mut(key) {
            None => {}
            Some(Entry::Listener(_)) => self.accept(registry, key),
            Some(Entry::Datagrams(socket)) => {
                let more = self.udp.echo(socket, &mut self.errors);
                if more {
                    registry.reregister(socket, event.token(), Interest::READABLE)?;
                }
            }
            Some(Entry::Connection(connection)) => {
                let end = match connection.handle(registry, event, &mut self.buffer) {
                    Ok(()) => return Ok(()),
                    Err(end) => end,
                };
                if let tcp::End::BadProxyHeader(reason) = end {
                    self.errors
                        .add(format_args!("refused a connection: {reason}"));
                }
                self.sockets.remove(key);
                if let Some(listener) = self.awaiting_descriptor.pop() {
                    self.accept(registry, listener);
                }
            }
        }
        Ok(())
    }

    /// Ends every connection with a reset, which leaves nothing in TIME_WAIT.
    pub(crate) fn reset_connections(self) {
        for (_, entry) in self.sockets {
            if let Entry::Connection(connection) = entry {
                connection.reset();
            }
        }
    }

    fn accept(&mut self, registry: &Registry, key: usize) {
        while let Entry::Listener(listener) = &self.sockets[key] {
            let token = token(self.sockets.vacant_key());
            let accepted = listener.accept().and_then(|(mut stream, _)| {
                registry.register(&mut stream, token, Interest::READABLE)?;
                Ok(tcp::Connection::new(stream, self.expect_proxy))
            });
            match accepted {
                Ok(connection) => _ = self.sockets.insert(Entry::Connection(connection)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    self.errors.add(format_args!("cannot accept: {error}"));
                    if !self.awaiting_descriptor.contains(&key) {
                        self.awaiting_descriptor.push(key);
                    }
                    return;
                }
            }
        }
    }
}

enum Entry {
    Listener(TcpListener),
    Datagrams(UdpSocket),
    Connection(tcp::Connection),
}

/// A log of at most one line a second.
#[derive(Default)]
struct ErrorLog {
    total: u64,
    last_printed: Option<Instant>,
}

impl ErrorLog {
    fn add(&mut self, message: std::fmt::Arguments<'_>) {
        self.total += 1;
        let quiet = Duration::from_secs(1);
        if self.last_printed.is_none_or(|at| at.elapsed() >= quiet) {
            self.last_printed = Some(Instant::now());
            _ = writeln!(io::stderr(), "{message} ({} problems so far)", self.total);
        }
    }
}

fn serve_forever(listeners: &Listeners, expect_proxy: bool) -> io::Result<()> {
    let mut poll = Poll::new()?;
    let mut events = Events::with_capacity(256);
    let mut backend = Backend::new(listeners, poll.registry(), expect_proxy)?;
    loop {
        match poll.poll(&mut events, None) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            other => other?,
        }
        for event in &events {
            backend.handle(poll.registry(), event)?;
        }
    }
}

fn bind(protocol: Protocol, address: SocketAddr, join: bool) -> io::Result<Socket> {
    let kind = match protocol {
        Protocol::Tcp => Type::STREAM,
        Protocol::Udp => Type::DGRAM,
    };
    let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
    socket.set_reuse_port(join)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    match protocol {
        Protocol::Tcp => {
            socket.set_reuse_address(true)?;
            // Accepted sockets inherit TCP_NODELAY.
            socket.set_tcp_nodelay(true)?;
            socket.bind(&address.into())?;
            socket.listen(i32::MAX)?;
        }
        Protocol::Udp => {
            // Every flow shares this socket, and what it drops would be blamed on the proxy.
            socket.set_recv_buffer_size(16 << 20)?;
            socket.set_send_buffer_size(16 << 20)?;
            socket.bind(&address.into())?;
        }
    }
    Ok(socket)
}

fn local_address(socket: &Socket) -> Result<SocketAddr> {
    socket.local_addr()?.as_socket().context("not an IP socket")
}

fn token(key: usize) -> Token {
    Token(Backend::FIRST_TOKEN + key)
}
