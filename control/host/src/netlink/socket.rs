//! A netlink socket that sends one request at a time, and blocks until it is answered.

use std::io;

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer,
};
use netlink_sys::{Socket, SocketAddr};

const HEADER_LEN: usize = 16;
/// The kernel makes a dump's datagrams as large as our buffer, up to this size. It walks a set from
/// the start for each, so small ones make a large dump slow.
const DATAGRAM_BYTES: usize = 32 << 10;

pub(crate) struct Netlink(Socket);

/// A message's type, and what follows its header.
pub(crate) type Reply = (u16, Vec<u8>);

impl Netlink {
    pub(crate) fn open(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        socket.connect(&SocketAddr::new(0, 0))?;
        // With `NETLINK_GET_STRICT_CHK` the kernel filters a dump, which matters on a host with a
        // full BGP table.
        let _ = socket.set_netlink_get_strict_chk(true);
        Ok(Self(socket))
    }

    /// Sends a message of type `kind`, and returns the replies.
    pub(crate) fn request(&self, kind: u16, flags: u16, body: &[u8]) -> io::Result<Vec<Reply>> {
        let mut replies = Vec::new();
        self.for_each_reply(kind, flags, body, |kind, body| {
            replies.push((kind, body.to_vec()));
        })?;
        Ok(replies)
    }

    /// Like [`request`](Self::request), for a dump that may be too large to keep.
    pub(crate) fn for_each_reply(
        &self,
        kind: u16,
        flags: u16,
        body: &[u8],
        mut each: impl FnMut(u16, &[u8]),
    ) -> io::Result<()> {
        // A dump ends by itself; anything else ends with its acknowledgement.
        let ack = if flags == NLM_F_DUMP { 0 } else { NLM_F_ACK };
        let mut message = vec![0; HEADER_LEN];
        let mut header = NetlinkBuffer::new(&mut message);
        header.set_length((HEADER_LEN + body.len()) as u32);
        header.set_message_type(kind);
        header.set_flags(NLM_F_REQUEST | flags | ack);
        message.extend(body);
        self.0.send(&message, 0)?;

        let mut datagram = Vec::with_capacity(DATAGRAM_BYTES);
        loop {
            datagram.clear();
            // The first call only learns the datagram's length.
            let received = self.0.recv(&mut datagram, libc::MSG_PEEK | libc::MSG_TRUNC);
            match received {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                len => {
                    datagram.clear();
                    datagram.reserve(len?);
                    self.0.recv(&mut datagram, 0)?;
                }
            }
            let mut rest = &datagram[..];
            while !rest.is_empty() {
                let reply = NetlinkBuffer::new_checked(rest).map_err(io::Error::other)?;
                if matches!(reply.message_type(), NLMSG_DONE | NLMSG_ERROR) {
                    let code = reply.payload().first_chunk().copied().unwrap_or_default();
                    return match i32::from_ne_bytes(code) {
                        0.. => Ok(()),
                        code => Err(io::Error::from_raw_os_error(-code)),
                    };
                }
                each(reply.message_type(), reply.payload());
                let len = (reply.length() as usize).next_multiple_of(4);
                rest = rest.get(len..).unwrap_or_default();
            }
        }
    }
}
