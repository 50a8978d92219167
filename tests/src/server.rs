//! TCP backends: one that the test drives itself, and one that serves on its own threads.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use rustix::event::PollFlags;
use socket2::{Domain, SockRef, Socket, Type};

use crate::tcp::is_ready;
use crate::{Conn, KIB, TIMEOUT, unused};

/// A listening socket whose connections the test accepts. It displays as its address.
pub struct Backend {
    pub addr: SocketAddr,
    listener: TcpListener,
}

impl Backend {
    #[expect(clippy::new_without_default, reason = "it binds a port")]
    pub fn new() -> Self {
        Self::at(unused())
    }

    pub fn at(addr: SocketAddr) -> Self {
        Self {
            addr,
            listener: listen(addr, i32::MAX),
        }
    }

    /// A backend that answers no SYN, since its queue is full.
    pub fn unresponsive() -> Self {
        let addr = unused();
        let backend = Self {
            addr,
            listener: listen(addr, 0),
        };
        drop(Conn::open(addr));
        assert!(is_ready(&backend.listener, PollFlags::IN, TIMEOUT));
        backend
    }

    #[track_caller]
    pub fn accept(&self) -> Conn {
        assert!(
            is_ready(&self.listener, PollFlags::IN, TIMEOUT),
            "nobody dialled {self}"
        );
        Conn::new(self.listener.accept().unwrap().0)
    }

    /// Connects through `front`, and returns the client's end and the backend's.
    #[track_caller]
    pub fn connect(&self, front: SocketAddr) -> (Conn, Conn) {
        let client = Conn::open(front);
        let server = self.accept();
        client.pair_with(&server);
        (client, server)
    }

    /// Whether a connection waits to be accepted.
    pub fn was_dialled(&self) -> bool {
        is_ready(&self.listener, PollFlags::IN, Duration::ZERO)
    }
}

impl Display for Backend {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.addr.fmt(out)
    }
}

/// Serves each connection on a thread. Dropping it closes its port, and leaves its connections.
/// It displays as its address.
pub struct Server {
    pub addr: SocketAddr,
    listener: Arc<TcpListener>,
    accepted: Arc<AtomicUsize>,
}

impl Server {
    pub fn echo() -> Self {
        Self::echo_at(unused())
    }

    pub fn echo_at(addr: SocketAddr) -> Self {
        Self::serve(addr, echo)
    }

    /// Starts a server that greets with its name on a line, then echoes.
    pub fn named(name: &str) -> Self {
        Self::named_at(name, unused())
    }

    pub fn named_at(name: &str, addr: SocketAddr) -> Self {
        let greeting = format!("{name}\n");
        Self::serve(addr, move |conn| {
            conn.io().write_all(greeting.as_bytes())?;
            echo(conn)
        })
    }

    pub fn serve(
        addr: SocketAddr,
        handler: impl Fn(&Conn) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        let server = Self {
            addr,
            listener: listen(addr, i32::MAX).into(),
            accepted: Arc::default(),
        };
        let listener = server.listener.clone();
        let accepted = server.accepted.clone();
        let handler = Arc::new(handler);
        thread::spawn(move || {
            while let Ok((stream, _)) = listener.accept() {
                accepted.fetch_add(1, Relaxed);
                let conn = Conn::new(stream);
                let handler = handler.clone();
                conn.io().set_read_timeout(None).unwrap();
                thread::spawn(move || handler(&conn));
            }
        });
        server
    }

    /// This backend as an inline table with these further keys.
    pub fn with(&self, keys: &str) -> String {
        format!("{{ address = '{self}', {keys} }}")
    }

    pub fn accepted(&self) -> usize {
        self.accepted.load(Relaxed)
    }

    /// Closes the port, as dropping does.
    pub fn stop(&self) {
        let _ = SockRef::from(&*self.listener).shutdown(Shutdown::Both);
    }
}

impl Display for Server {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.addr.fmt(out)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop();
    }
}

/// The names of the [`Server::named`] that `count` clients reach, one after another.
#[track_caller]
pub fn greetings(front: SocketAddr, count: usize) -> Vec<String> {
    (0..count).map(|_| greeted(front).0).collect()
}

/// Opens a connection to a [`Server::named`], and returns the name with it.
#[track_caller]
pub fn greeted(front: SocketAddr) -> (String, Conn) {
    let client = Conn::open(front);
    (client.read_line(), client)
}

/// Counts names, and writes the counts as `a=2 b=1`.
pub fn tally(names: impl IntoIterator<Item = String>) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    for name in names {
        *counts.entry(name).or_default() += 1;
    }
    counts
        .iter()
        .map(|(name, count)| format!("{name}={count}"))
        .collect::<Vec<_>>()
        .join(" ")
}

fn echo(conn: &Conn) -> io::Result<()> {
    let mut buffer = vec![0; 64 * KIB];
    loop {
        match conn.io().read(&mut buffer)? {
            0 => return Ok(()),
            len => conn.io().write_all(&buffer[..len])?,
        }
    }
}

fn listen(addr: SocketAddr, backlog: i32) -> TcpListener {
    let socket = Socket::new(Domain::for_address(addr), Type::STREAM, None).unwrap();
    socket.set_reuse_address(true).unwrap();
    socket
        .bind(&addr.into())
        .unwrap_or_else(|error| panic!("cannot bind {addr}: {error}"));
    socket.listen(backlog).unwrap();
    socket.into()
}
