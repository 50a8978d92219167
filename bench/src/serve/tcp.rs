//! One connection to the backend.

use std::io::{self, Read, Write};
use std::mem;

use mio::event::Event;
use mio::net::TcpStream;
use mio::{Interest, Registry};
use ppp::PartialResult;

use crate::payload::{CHUNK, Cursor, Hello};

pub(super) struct Connection {
    stream: TcpStream,
    mode: Mode,
    /// The bytes that the socket did not take. Nothing more is read until they are sent.
    unsent: Vec<u8>,
    watching_writes: bool,
}

/// Why a connection is over.
pub(super) enum End {
    Closed,
    BadProxyHeader(String),
}

impl Connection {
    pub(super) fn new(stream: TcpStream, expect_proxy: bool) -> Self {
        Self {
            stream,
            mode: if expect_proxy {
                Mode::ProxyHeader(Vec::new())
            } else {
                Mode::Opening(Vec::new())
            },
            unsent: Vec::new(),
            watching_writes: false,
        }
    }

    pub(super) fn handle(
        &mut self,
        registry: &Registry,
        event: &Event,
        buffer: &mut [u8],
    ) -> Result<(), End> {
        let wait = self.advance(buffer, event.is_read_closed())?;
        if wait == Wait::Turn || (wait == Wait::Writable && !self.watching_writes) {
            // Registering again also repeats the event for a socket that is still ready.
            let both = Interest::READABLE | Interest::WRITABLE;
            registry.reregister(&mut self.stream, event.token(), both)?;
            self.watching_writes = true;
        }
        Ok(())
    }

    pub(super) fn reset(self) {
        crate::sys::reset_on_close(self.stream);
    }

    fn advance(&mut self, buffer: &mut [u8], peer_closed: bool) -> Result<Wait, End> {
        let mut drained = false;
        for _ in 0..STEPS_PER_TURN {
            if !self.unsent.is_empty() {
                let sent = write(&self.stream, &self.unsent)?;
                self.unsent = self.unsent.split_off(sent);
                if !self.unsent.is_empty() {
                    return Ok(Wait::Writable);
                }
            }
            match &mut self.mode {
                Mode::EchoAndClose { left: 0 } => return Err(End::Closed),
                Mode::Stream(cursor) => {
                    let sent = write(&self.stream, cursor.peek(CHUNK))?;
                    cursor.advance(sent);
                    if sent < CHUNK {
                        return Ok(Wait::Writable);
                    }
                }
                _ if drained => return Ok(Wait::Readable),
                _ => match self.stream.read(buffer) {
                    Ok(0) => return Err(End::Closed),
                    Ok(len) => {
                        // After a short read the socket is empty, so skip the read that would
                        // return EAGAIN.
                        drained = len < buffer.len() && !peer_closed;
                        self.consume(&buffer[..len])?;
                    }
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => drained = true,
                    Err(error) => return Err(error.into()),
                },
            }
        }
        Ok(Wait::Turn)
    }

    fn consume(&mut self, bytes: &[u8]) -> Result<(), End> {
        match &mut self.mode {
            Mode::ProxyHeader(seen) => {
                seen.extend_from_slice(bytes);
                let Some(len) = proxy_header_len(seen).map_err(End::BadProxyHeader)? else {
                    return Ok(());
                };
                let rest = seen.split_off(len);
                self.mode = Mode::Opening(Vec::new());
                self.consume(&rest)
            }
            Mode::Opening(seen) if !seen.is_empty() => {
                let mut joined = mem::take(seen);
                joined.extend_from_slice(bytes);
                self.consume(&joined)
            }
            Mode::Opening(seen) if Hello::is_incomplete(bytes) => {
                seen.extend_from_slice(bytes);
                Ok(())
            }
            Mode::Opening(_) => {
                self.mode = match Hello::decode(bytes) {
                    None => Mode::Echo,
                    Some(Hello::EchoAndClose { len }) => Mode::EchoAndClose { left: len },
                    Some(Hello::Stream { key }) => Mode::Stream(Cursor::new(key)),
                };
                self.consume(bytes)
            }
            Mode::Echo => self.echo(bytes),
            Mode::EchoAndClose { left } => {
                *left = left.saturating_sub(bytes.len() as u64);
                self.echo(bytes)
            }
            Mode::Stream(_) => Ok(()),
        }
    }

    fn echo(&mut self, bytes: &[u8]) -> Result<(), End> {
        let sent = write(&self.stream, bytes)?;
        self.unsent.extend_from_slice(&bytes[sent..]);
        Ok(())
    }
}

impl From<io::Error> for End {
    fn from(_: io::Error) -> Self {
        Self::Closed
    }
}

/// Bounds one connection's turn, so that a fast stream does not starve the rest.
const STEPS_PER_TURN: usize = 4;

enum Mode {
    /// Holds the start of a header that has not all arrived.
    ProxyHeader(Vec<u8>),
    /// Holds the start of what may be a hello.
    Opening(Vec<u8>),
    Echo,
    EchoAndClose {
        left: u64,
    },
    Stream(Cursor),
}

#[derive(PartialEq)]
enum Wait {
    Readable,
    Writable,
    Turn,
}

fn write(mut stream: &TcpStream, bytes: &[u8]) -> io::Result<usize> {
    match stream.write(bytes) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(0),
        other => other,
    }
}

/// The length of the PROXY header that opens `bytes`, or `None` until all of it is there.
fn proxy_header_len(bytes: &[u8]) -> Result<Option<usize>, String> {
    const V1_MAX_LEN: usize = 107;
    if bytes.iter().zip(b"PROXY ").all(|(a, b)| a == b) {
        // `ppp` rejects some partial lines as invalid, so it is given only whole ones.
        return match bytes.iter().take(V1_MAX_LEN).position(|&b| b == b'\n') {
            None if bytes.len() < V1_MAX_LEN => Ok(None),
            None => Err("its PROXY v1 line does not end".into()),
            Some(end) => match ppp::v1::Header::try_from(&bytes[..=end]) {
                Ok(_) => Ok(Some(end + 1)),
                Err(error) => Err(format!("bad PROXY v1 header: {error}")),
            },
        };
    }
    match ppp::v2::Header::try_from(bytes) {
        Ok(header) => Ok(Some(header.len())),
        Err(error) if error.is_incomplete() => Ok(None),
        Err(ppp::v2::ParseError::Prefix) => Err("it has no PROXY header".into()),
        Err(error) => Err(format!("bad PROXY v2 header: {error}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxy_header_may_be_cut_anywhere() {
        let v1 = b"PROXY TCP4 192.0.2.1 192.0.2.2 1000 2000\r\n".as_slice();
        let v2 = b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\xc0\0\x02\x01\xc0\0\x02\x02\0\x01\0\x02";
        for header in [v1, v2] {
            for len in 1..header.len() {
                assert_eq!(proxy_header_len(&header[..len]), Ok(None));
            }
            let with_payload = [header, b"\xff\n"].concat();
            assert_eq!(proxy_header_len(&with_payload), Ok(Some(header.len())));
        }
        assert!(proxy_header_len(b"GET").is_err());
        assert!(proxy_header_len(b"PROXY nonsense\r\n").is_err());
    }
}
