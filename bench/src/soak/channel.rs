//! One end of a TCP connection, with or without TLS.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use rustls::ClientConnection;

pub(super) struct Channel<'a> {
    pub(super) socket: &'a TcpStream,
    tls: Option<ClientConnection>,
}

impl<'a> Channel<'a> {
    pub(super) fn plain(socket: &'a TcpStream) -> Self {
        Self { socket, tls: None }
    }

    /// Does a client's handshake. The socket must still be blocking.
    pub(super) fn secure(mut socket: &'a TcpStream, timeout: Duration) -> io::Result<Self> {
        socket.set_read_timeout(Some(timeout))?;
        let mut tls = crate::tls::Connector::uniform().connect()?;
        while tls.is_handshaking() {
            tls.complete_io(&mut socket)?;
        }
        Ok(Self {
            socket,
            tls: Some(tls),
        })
    }

    /// Whether TLS has buffered input, for which the socket will not become readable.
    pub(super) fn has_input(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| !tls.wants_read())
    }

    /// Whether records wait for room in the socket.
    pub(super) fn has_output(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.wants_write())
    }

    /// Ends this direction, with a FIN or a close_notify.
    pub(super) fn finish(&mut self) -> io::Result<()> {
        let Some(tls) = &mut self.tls else {
            return self.socket.shutdown(Shutdown::Write);
        };
        tls.send_close_notify();
        self.flush()
    }
}

impl Read for Channel<'_> {
    /// Reads plaintext. With TLS, only a close_notify reads as the end, and a bad record is
    /// `InvalidData`.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(tls) = &mut self.tls else {
            return self.socket.read(buffer);
        };
        while tls.wants_read() && tls.read_tls(&mut self.socket)? > 0 {
            tls.process_new_packets()
                .map_err(|error| io::Error::new(ErrorKind::InvalidData, error))?;
        }
        tls.reader().read(buffer)
    }
}

impl Write for Channel<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(tls) = &mut self.tls else {
            return self.socket.write(bytes);
        };
        let len = tls.writer().write(bytes)?;
        self.flush()?;
        if len == 0 {
            return Err(ErrorKind::WouldBlock.into());
        }
        Ok(len)
    }

    /// Sends as many records as the socket has room for.
    fn flush(&mut self) -> io::Result<()> {
        crate::tls::flush(self.tls.as_mut(), &mut self.socket).map(drop)
    }
}
