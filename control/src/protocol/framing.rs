//! Frames on the admin socket: two little-endian 32-bit lengths, then JSON of the first length and
//! raw bytes of the second. Descriptors are sent with a frame's first byte, by `SCM_RIGHTS`.
//!
//! To revoke a handover, the predecessor signals an eventfd, and then shuts down its reading side.
//! So either an acknowledgement has reached it, or the successor's write fails and the eventfd
//! tells it why.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::OnceLock;
use std::time::Duration;

use ringway_lb::handover::MAX_SOCKETS;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(MAX_SOCKETS));

pub(crate) struct FramedSocket {
    stream: UnixStream,
    /// The timeout of each read and write.
    timeout: Duration,
    /// The predecessor's eventfd, on the successor's side. Reads fail once it is readable.
    revocation: OnceLock<OwnedFd>,
}

pub(crate) struct Frame<T> {
    pub(crate) message: T,
    pub(crate) descriptors: Vec<OwnedFd>,
    pub(crate) bytes: Vec<u8>,
}

impl FramedSocket {
    pub(crate) fn new(stream: UnixStream, timeout: Duration) -> io::Result<Self> {
        stream.set_nonblocking(false)?;
        stream.set_write_timeout(Some(timeout))?;
        Ok(Self {
            stream,
            timeout,
            revocation: OnceLock::new(),
        })
    }

    pub(crate) fn set_revocation_fd(&self, revocation: OwnedFd) {
        let _ = self.revocation.set(revocation);
    }

    pub(crate) fn is_revoked(&self) -> bool {
        self.revocation.get().is_some_and(|revocation| {
            let mut signal = [PollFd::new(revocation, PollFlags::IN)];
            retry_on_intr(|| poll(&mut signal, Some(&Timespec::default()))) == Ok(1)
        })
    }

    /// Sends a line of JSON, which is what the admin socket carries before the frames begin.
    pub(crate) fn send_line(&self, message: &impl Serialize) -> io::Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        self.write(line.as_bytes(), &[])
    }

    /// Reads a line of JSON. It reads byte by byte, because reading ahead would lose descriptors.
    pub(crate) fn receive_line<T: DeserializeOwned>(&self) -> io::Result<T> {
        const MAX_BYTES: usize = 16 << 10;
        let mut line = Vec::new();
        let mut byte = [0];
        let mut reader = Reader::on(self);
        while byte != *b"\n" && line.len() < MAX_BYTES {
            reader.read_exact(&mut byte)?;
            line.extend(byte);
        }
        parse(&line)
    }

    pub(crate) fn send(
        &self,
        message: &impl Serialize,
        descriptors: &[BorrowedFd<'_>],
        bytes: &[&[u8]],
    ) -> io::Result<()> {
        let mut head = vec![0; 8];
        serde_json::to_writer(&mut head, message)?;
        let lengths = [head.len() - 8, bytes.iter().map(|part| part.len()).sum()];
        for (place, len) in head.chunks_mut(4).zip(lengths) {
            place.copy_from_slice(&u32::try_from(len).map_err(io::Error::other)?.to_le_bytes());
        }
        self.write(&head, descriptors)?;
        bytes.iter().try_for_each(|part| self.write(part, &[]))
    }

    pub(crate) fn receive<T: DeserializeOwned>(&self) -> io::Result<Frame<T>> {
        let mut reader = Reader::on(self);
        let mut lengths = [[0; 4]; 2];
        reader.read_exact(lengths.as_flattened_mut())?;
        let [json, bytes] = lengths.map(u32::from_le_bytes);
        Ok(Frame {
            message: parse(&reader.read_part(json)?)?,
            bytes: reader.read_part(bytes)?,
            descriptors: reader.descriptors,
        })
    }

    /// Grows the kernel's descriptor table to `count` entries now. Otherwise each doubling would
    /// wait for an RCU grace period while a batch of connections is paused.
    pub(crate) fn grow_descriptor_table(&self, count: usize) {
        let _ = rustix::io::fcntl_dupfd_cloexec(&self.stream, count.try_into().unwrap_or(0));
    }

    /// Makes the peer's further writes fail. What has arrived can still be read.
    pub(crate) fn stop_reading(&self) {
        let _ = self.stream.shutdown(Shutdown::Read);
    }

    pub(crate) fn hang_up(&self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }

    pub(crate) fn into_stream(self) -> OwnedFd {
        self.stream.into()
    }

    fn write(&self, mut bytes: &[u8], mut descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        while !bytes.is_empty() {
            let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
            let mut control = SendAncillaryBuffer::new(&mut space);
            if !descriptors.is_empty()
                && !control.push(SendAncillaryMessage::ScmRights(descriptors))
            {
                return Err(Errno::TOOMANYREFS.into());
            }
            let data = [IoSlice::new(bytes)];
            match net::sendmsg(&self.stream, &data, &mut control, SendFlags::NOSIGNAL) {
                Ok(sent) => {
                    bytes = &bytes[sent..];
                    descriptors = &[];
                }
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => return Err(self.timed_out()),
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    fn timed_out(&self) -> io::Error {
        let cause = format!("it has not answered for {:?}", self.timeout);
        io::Error::new(ErrorKind::TimedOut, cause)
    }
}

/// Whether the error says that the peer has closed its end.
pub(crate) fn is_hang_up(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
}

pub(crate) fn protocol_error(what: impl std::fmt::Display) -> io::Error {
    let cause = format!("it has sent what this release cannot read: {what}");
    io::Error::new(ErrorKind::InvalidData, cause)
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> io::Result<T> {
    serde_json::from_slice(json).map_err(protocol_error)
}

/// A reader that keeps the descriptors that come with the bytes.
struct Reader<'a> {
    socket: &'a FramedSocket,
    descriptors: Vec<OwnedFd>,
}

impl<'a> Reader<'a> {
    fn on(socket: &'a FramedSocket) -> Self {
        Self {
            socket,
            descriptors: Vec::new(),
        }
    }

    /// Reads `len` bytes. The buffer grows as they arrive, so a false length costs no memory.
    fn read_part(&mut self, len: u32) -> io::Result<Vec<u8>> {
        const MAX_BYTES: u32 = 1 << 30;
        if len > MAX_BYTES {
            return Err(protocol_error(format_args!("a frame of {len} bytes")));
        }
        let mut part = Vec::with_capacity(len.min(4 << 20) as usize);
        if self.take(len.into()).read_to_end(&mut part)? == len as usize {
            Ok(part)
        } else {
            Err(ErrorKind::UnexpectedEof.into())
        }
    }
}

impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let FramedSocket {
            stream, revocation, ..
        } = self.socket;
        let revocation = revocation.get().map(AsFd::as_fd);
        let mut watched: Vec<_> = (std::iter::once(stream.as_fd()).chain(revocation))
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
            .collect();
        let timeout = Timespec::try_from(self.socket.timeout).ok();
        if poll(&mut watched, timeout.as_ref())? == 0 {
            return Err(self.socket.timed_out());
        }
        if watched
            .get(1)
            .is_some_and(|signal| !signal.revents().is_empty())
        {
            return Err(ErrorKind::ConnectionAborted.into());
        }
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let data = &mut [IoSliceMut::new(buffer)];
        let received = net::recvmsg(stream, data, &mut control, RecvFlags::CMSG_CLOEXEC)?;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                self.descriptors.extend(descriptors);
            }
        }
        if received.flags.contains(ReturnFlags::CTRUNC) {
            return Err(io::Error::other(
                "no descriptor is left for its sockets; raise the limit (ulimit -n, or LimitNOFILE)",
            ));
        }
        Ok(received.bytes)
    }
}
