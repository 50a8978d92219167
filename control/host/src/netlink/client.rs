//! The rtnetlink client. The modules beside this one add the requests for each kind of object.

use std::io;

use netlink_packet_core::{
    NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NetlinkDeserializable, NetlinkHeader, NetlinkSerializable,
};
use netlink_packet_route::AddressFamily;
pub(super) use netlink_packet_route::RouteNetlinkMessage as Message;

use super::socket::Netlink;
use crate::{Error, IpVersion};

/// Marks an object as Ringway's: it is the `protocol` of our rules and routes, and the `group` of
/// our devices.
pub(super) const TAG: u8 = 212;
/// The flags of a request that creates an object and never replaces one.
pub(super) const NEW: u16 = NLM_F_CREATE | NLM_F_EXCL;

/// A blocking `NETLINK_ROUTE` socket.
pub struct Rtnetlink(pub(super) Netlink);

/// A rule or route that bears [`TAG`], with the request that removes it.
pub(crate) struct Tagged<T> {
    pub(crate) key: T,
    pub(super) removal: Message,
}

impl Rtnetlink {
    pub fn open() -> Result<Self, Error> {
        Netlink::open(netlink_sys::protocols::NETLINK_ROUTE)
            .map(Self)
            .map_err(|error| Error::system("open a netlink socket", error))
    }

    pub(crate) fn remove<T>(&self, found: Tagged<T>) -> Result<(), Error> {
        self.change("remove a rule or route", found.removal, 0)
    }

    /// Sends a request that changes something. Adding what exists, or deleting what does not,
    /// counts as success. `what` names the action in the error.
    pub(super) fn change(&self, what: &str, message: Message, flags: u16) -> Result<(), Error> {
        let done: &[i32] = match flags {
            0 if !matches!(message, Message::SetLink(_)) => {
                &[libc::ENOENT, libc::ESRCH, libc::ENODEV]
            }
            _ => &[libc::EEXIST],
        };
        match self.request(&message, flags) {
            Err(error) if !done.contains(&error.raw_os_error().unwrap_or(0)) => {
                Err(Error::system(what, error))
            }
            _ => Ok(()),
        }
    }

    /// Lists the objects that `query` asks for. `what` names the action in the error.
    pub(super) fn dump(&self, what: &str, query: Message) -> Result<Vec<Message>, Error> {
        let replies = self.request(&query, NLM_F_DUMP);
        replies.map_err(|error| Error::system(what, error))
    }

    /// Sends a request and parses the replies. A reply that cannot be parsed is skipped, since it
    /// describes an object that we did not create.
    pub(super) fn request(&self, message: &Message, flags: u16) -> io::Result<Vec<Message>> {
        let mut body = vec![0; NetlinkSerializable::buffer_len(message)];
        message.serialize(&mut body);
        let replies = self.0.request(message.message_type(), flags, &body)?;
        let parse = |(kind, body): (u16, Vec<u8>)| {
            let mut header = NetlinkHeader::default();
            header.message_type = kind;
            Message::deserialize(&header, &body).ok()
        };
        Ok(replies.into_iter().filter_map(parse).collect())
    }
}

pub(super) fn family(version: IpVersion) -> AddressFamily {
    version.pick(AddressFamily::Inet, AddressFamily::Inet6)
}

pub(super) fn version(family: AddressFamily) -> Option<IpVersion> {
    IpVersion::BOTH
        .into_iter()
        .find(|&version| self::family(version) == family)
}
