//! A non-blocking TCP stream, with or without TLS.

use std::io::{self, BufReader, ErrorKind, IoSlice, Read, Write};

use mio::net::TcpStream;
use rustls::ClientConnection;

pub(super) struct Stream {
    /// The socket, buffered because rustls reads only a few KiB at a time. Plain reads bypass the
    /// buffer.
    socket: BufReader<TcpStream>,
    tls: Option<Box<ClientConnection>>,
}

impl Stream {
    pub(super) fn plain(socket: TcpStream) -> Self {
        Self {
            socket: BufReader::with_capacity(0, socket),
            tls: None,
        }
    }

    pub(super) fn secure(socket: TcpStream, tls: ClientConnection, read_size: usize) -> Self {
        Self {
            socket: BufReader::with_capacity(read_size, socket),
            tls: Some(Box::new(tls)),
        }
    }

    pub(super) fn socket(&mut self) -> &mut TcpStream {
        self.socket.get_mut()
    }

    pub(super) fn write(&mut self, first: &[u8], second: &[u8]) -> io::Result<usize> {
        let parts = [first, second].map(IoSlice::new);
        match &mut self.tls {
            None if first.is_empty() => self.socket.get_mut().write(second),
            None => self.socket.get_mut().write_vectored(&parts),
            Some(tls) => match tls.writer().write_vectored(&parts)? {
                0 => Err(ErrorKind::WouldBlock.into()),
                len => Ok(len),
            },
        }
    }

    /// Writes the pending TLS records. Returns whether all were written.
    pub(super) fn flush(&mut self) -> io::Result<bool> {
        crate::tls::flush(self.tls.as_deref_mut(), self.socket.get_mut())
    }

    /// Reads plaintext. A FIN without close_notify is a normal end, as the caller checks the
    /// length.
    pub(super) fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        loop {
            let Some(tls) = &mut self.tls else {
                return self.socket.get_mut().read(room);
            };
            if !tls.wants_read() {
                return tls.reader().read(room);
            }
            if tls.read_tls(&mut self.socket)? == 0 {
                return Ok(0);
            }
            tls.process_new_packets().map_err(io::Error::other)?;
            self.flush()?;
        }
    }

    pub(super) fn close(mut self) {
        if let Some(tls) = &mut self.tls {
            tls.send_close_notify();
            _ = self.flush();
        }
    }
}
