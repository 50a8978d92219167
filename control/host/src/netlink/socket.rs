//! A netlink socket that sends one request at a time, and blocks until it is answered.

use std::io;

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer,
};
use netlink_sys::{Socket, SocketAddr};

const HEADER_LEN: usize = 16;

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
        // A dump ends by itself; anything else ends with its acknowledgement.
        let ack = if flags == NLM_F_DUMP { 0 } else { NLM_F_ACK };
        let mut message = vec![0; HEADER_LEN];
        let mut header = NetlinkBuffer::new(&mut message);
        header.set_length((HEADER_LEN + body.len()) as u32);
        header.set_message_type(kind);
        header.set_flags(NLM_F_REQUEST | flags | ack);
        message.extend(body);
        self.0.send(&message, 0)?;

        let mut replies = Vec::new();
        loop {
            let datagram = match self.0.recv_from_full() {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                received => received?.0,
            };
            let mut rest = &datagram[..];
            while !rest.is_empty() {
                let reply = NetlinkBuffer::new_checked(rest).map_err(io::Error::other)?;
                if matches!(reply.message_type(), NLMSG_DONE | NLMSG_ERROR) {
                    let code = reply.payload().first_chunk().copied().unwrap_or_default();
                    return match i32::from_ne_bytes(code) {
                        0.. => Ok(replies),
                        code => Err(io::Error::from_raw_os_error(-code)),
                    };
                }
                replies.push((reply.message_type(), reply.payload().to_vec()));
                let len = (reply.length() as usize).next_multiple_of(4);
                rest = rest.get(len..).unwrap_or_default();
            }
        }
    }
}
