//! The TCP clients: round trips, a connection per request, and bulk.

use std::io;
use std::net::SocketAddr;

use mio::event::Event;
use mio::net::TcpStream;
use mio::{Interest, Token};

use super::Nanos;
use super::clients::{Client, Context, Status};
use super::stream::Stream;
use super::tally::Failure;
use crate::payload::{Cursor, Hello};
use crate::report::format::{Kind, Traffic};
use crate::tls::Connector;

pub(super) struct TcpClient {
    target: SocketAddr,
    token: Token,
    kind: Kind,
    size: usize,
    tls: bool,
    /// The key that sets the next connection's offset in the payload pattern.
    key: u64,
    intended: Nanos,
    conn: Option<Connection>,
}

impl Client for TcpClient {
    fn new(traffic: &Traffic, target: SocketAddr, token: Token, id: u64) -> Self {
        Self {
            target,
            token,
            kind: traffic.kind,
            size: traffic.size,
            tls: traffic.tls,
            key: id << 32,
            intended: 0,
            conn: None,
        }
    }

    fn begin(&mut self, cx: &mut Context<'_>, intended: Nanos) -> Result<(), Failure> {
        self.intended = intended;
        let mut conn = match self.conn.take() {
            Some(conn) => conn,
            None => self.connect(cx.tls)?,
        };
        if self.kind != Kind::Bulk {
            conn.sending.left = self.size;
            conn.receiving.left = self.size;
        }
        conn.flush(cx, self.token)?;
        self.conn = Some(conn);
        Ok(())
    }

    fn handle(&mut self, cx: &mut Context<'_>, event: &Event) -> Result<Status, Failure> {
        let status = self.advance(cx, event);
        if status.is_err() {
            self.conn = None;
        }
        status
    }

    fn time_out(&mut self, cx: &mut Context<'_>) -> Result<(), Failure> {
        if self.kind != Kind::Bulk {
            // The operation took at least this long. Leaving it out would understate the tail
            // latency.
            cx.tally.waited(self.intended, cx.shared.now(), 1);
        }
        self.conn = None;
        Err(Failure::Timeout)
    }

    fn reset(self) {
        if let Some(mut conn) = self.conn {
            crate::sys::reset_on_close(conn.stream.socket());
        }
    }
}

impl TcpClient {
    fn connect(&mut self, tls: Option<&Connector>) -> io::Result<Connection> {
        let stream = TcpStream::connect(self.target)?;
        // Nagle's algorithm never delays a lone first segment, so that case needs no TCP_NODELAY.
        if self.kind != Kind::Connect || self.size > 512 || self.tls {
            stream.set_nodelay(true)?;
        }
        let stream = match (tls, self.kind) {
            (None, _) => Stream::plain(stream),
            (Some(tls), Kind::Bulk) => Stream::secure(stream, tls.connect()?, 256 << 10),
            (Some(tls), _) => Stream::secure(stream, tls.connect()?, 4 << 10),
        };
        self.key += 1;
        let mut sending = Half::new(self.key);
        let mut receiving = sending;
        match self.kind {
            Kind::Connect => {
                sending.open_with(Hello::EchoAndClose {
                    len: self.size as u64,
                });
                receiving = sending;
            }
            Kind::Bulk => {
                sending.open_with(Hello::Stream { key: self.key });
                sending.left = Hello::LEN;
            }
            _ => {}
        }
        Ok(Connection {
            stream,
            sending,
            receiving,
            interest: None,
        })
    }

    fn advance(&mut self, cx: &mut Context<'_>, event: &Event) -> Result<Status, Failure> {
        const READS_PER_TURN: usize = 4;
        let Some(conn) = &mut self.conn else {
            return Ok(Status::Waiting);
        };
        conn.flush(cx, self.token)?;
        let ended = event.is_read_closed() || event.is_error();
        let mut status = Status::Waiting;
        if !event.is_readable() && !ended && !self.tls {
            return Ok(status);
        }
        // rustls returns one record for each read.
        let reads = READS_PER_TURN * if self.tls { 8 } else { 1 };
        for _ in 0..reads {
            let len = match conn.stream.read(&mut cx.buffer) {
                // The backend closes first. That puts TIME_WAIT on the accepting side of both
                // hops, where it holds no ephemeral port of ours or the proxy's.
                Ok(0) if self.kind == Kind::Connect && conn.receiving.left == 0 => {
                    if let Some(conn) = self.conn.take() {
                        conn.stream.close();
                    }
                    cx.tally.completed(self.intended, cx.shared.now());
                    return Ok(Status::Done);
                }
                Ok(0) => return Err(Failure::Closed),
                Ok(len) => len,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(status),
                Err(error) => return Err(error.into()),
            };
            if self.kind == Kind::Bulk {
                conn.receiving.left = len;
                status = Status::Done;
            }
            if !conn.receiving.verify(&cx.buffer[..len]) {
                return Err(Failure::Corrupt);
            }
            let now = cx.shared.now();
            cx.tally.received(len, now);
            if conn.receiving.left == 0 && matches!(self.kind, Kind::RoundTrip | Kind::Idle) {
                cx.tally.completed(self.intended, now);
                status = Status::Done;
            }
            // After a short read the socket is empty, so skip the read that would return EAGAIN.
            if len < cx.buffer.len() && !ended && !self.tls {
                return Ok(status);
            }
        }
        // Registering again repeats the event after the other connections have had their turn.
        // Bytes that TLS has buffered raise no read event, so ask for a write event too.
        let interest = if self.tls {
            Interest::READABLE | Interest::WRITABLE
        } else {
            conn.interest.unwrap_or(Interest::READABLE)
        };
        cx.registry
            .reregister(conn.stream.socket(), self.token, interest)?;
        Ok(status)
    }
}

struct Connection {
    stream: Stream,
    sending: Half,
    receiving: Half,
    interest: Option<Interest>,
}

impl Connection {
    /// Sends as much as the socket takes. Asks for write events only once the socket has been full.
    fn flush(&mut self, cx: &Context<'_>, token: Token) -> io::Result<()> {
        while self.sending.left > 0 {
            let (hello, pattern) = self.sending.peek();
            match self.stream.write(hello, pattern) {
                Ok(len) => self.sending.advance(len),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        let wanted = if self.stream.flush()? && self.sending.left == 0 {
            self.interest.unwrap_or(Interest::READABLE)
        } else {
            Interest::READABLE | Interest::WRITABLE
        };
        match self.interest.replace(wanted) {
            None => cx.registry.register(self.stream.socket(), token, wanted),
            Some(old) if old != wanted => {
                cx.registry.reregister(self.stream.socket(), token, wanted)
            }
            Some(_) => Ok(()),
        }
    }
}

/// The byte stream of one direction: an optional hello, then the pattern.
#[derive(Clone, Copy)]
struct Half {
    hello: [u8; Hello::LEN],
    hello_left: usize,
    cursor: Cursor,
    /// What remains of the current message, its hello included.
    left: usize,
}

impl Half {
    fn new(key: u64) -> Self {
        Self {
            hello: [0; Hello::LEN],
            hello_left: 0,
            cursor: Cursor::new(key),
            left: 0,
        }
    }

    fn open_with(&mut self, hello: Hello) {
        self.hello = hello.encode();
        self.hello_left = Hello::LEN;
    }

    fn peek(&self) -> (&[u8], &[u8]) {
        let hello = &self.hello[Hello::LEN - self.hello_left..];
        (hello, self.cursor.peek(self.left - hello.len()))
    }

    fn advance(&mut self, len: usize) {
        let of_hello = len.min(self.hello_left);
        self.hello_left -= of_hello;
        self.cursor.advance(len - of_hello);
        self.left -= len;
    }

    fn verify(&mut self, bytes: &[u8]) -> bool {
        let (hello, pattern) = self.peek();
        let (head, tail) = bytes.split_at(bytes.len().min(hello.len()));
        let expected = hello.starts_with(head) && pattern.starts_with(tail);
        if expected {
            self.advance(bytes.len());
        }
        expected
    }
}
