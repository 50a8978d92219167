//! The tc filters of a device, and the `clsact` qdisc that holds them.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use netlink_packet_core::{NLA_F_NESTED, NLM_F_CREATE, NLM_F_DUMP};

use super::attributes::{Attributes, push_attribute};
use super::client::{NEW, Rtnetlink};
use crate::Error;

const TCMSG_LEN: usize = 20;
/// The parent and the handle of a `clsact` qdisc, and also of an `ingress` one.
const CLSACT_PARENT: u32 = 0xffff_fff1;
const CLSACT_HANDLE: u32 = 0xffff_0000;

// These are from linux/pkt_cls.h.
const TCA_BPF_FD: u16 = 6;
const TCA_BPF_NAME: u16 = 7;
const TCA_BPF_FLAGS: u16 = 8;
const TCA_BPF_ID: u16 = 11;
const TCA_BPF_FLAG_ACT_DIRECT: u32 = 1;

/// A side of the `clsact` qdisc. The value is its handle.
#[derive(Clone, Copy, Eq, PartialEq)]
#[repr(u32)]
pub(crate) enum Hook {
    Ingress = 0xffff_fff2,
    Egress = 0xffff_fff3,
}

/// What identifies a filter.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) device: u32,
    pub(crate) hook: Hook,
    pub(crate) priority: u16,
    pub(crate) handle: u32,
}

pub(crate) struct Filter {
    pub(crate) place: Place,
    /// The classifier, such as `bpf`.
    pub(crate) kind: String,
    /// The name of a `bpf` filter, and the id of its program.
    pub(crate) program: Option<(String, u32)>,
}

impl Rtnetlink {
    /// Lists the filters on a device's ingress and egress.
    pub(crate) fn filters(&self, device: u32) -> Result<Vec<Filter>, Error> {
        let mut filters = Vec::new();
        for hook in [Hook::Ingress, Hook::Egress] {
            let read = |_, reply: &[u8]| filters.extend(Filter::read(hook, reply));
            let query = tcmsg(device, 0, hook as u32, 0);
            self.0
                .for_each_reply(libc::RTM_GETTFILTER, NLM_F_DUMP, &query, read)
                .map_err(|error| Error::system("list tc filters", error))?;
        }
        Ok(filters)
    }

    /// Adds a BPF filter whose verdicts are final, or replaces its program without a gap.
    pub(crate) fn set_filter(
        &self,
        place: Place,
        name: &str,
        program: BorrowedFd<'_>,
    ) -> io::Result<()> {
        let mut options = Vec::new();
        push_attribute(&mut options, TCA_BPF_FD, &program.as_raw_fd().to_ne_bytes());
        push_attribute(&mut options, TCA_BPF_NAME, format!("{name}\0").as_bytes());
        let flags = TCA_BPF_FLAG_ACT_DIRECT.to_ne_bytes();
        push_attribute(&mut options, TCA_BPF_FLAGS, &flags);
        let mut message = place.message();
        push_attribute(&mut message, libc::TCA_OPTIONS | NLA_F_NESTED, &options);
        let replies = self.0.request(libc::RTM_NEWTFILTER, NLM_F_CREATE, &message);
        replies.map(drop)
    }

    pub(crate) fn remove_filter(&self, place: Place) -> io::Result<()> {
        let replies = self.0.request(libc::RTM_DELTFILTER, 0, &place.message());
        replies.map(drop)
    }

    /// Gives a device a `clsact` qdisc. Returns false if it has one already.
    pub(crate) fn add_clsact(&self, device: u32) -> io::Result<bool> {
        let message = clsact_message(device);
        match self.0.request(libc::RTM_NEWQDISC, NEW, &message) {
            // Given a kind, the kernel finds the qdisc only if it is of that kind.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                match self.0.request(libc::RTM_GETQDISC, 0, &message) {
                    Ok(_) => Ok(false),
                    Err(_) => Err(io::Error::other(
                        "its `ingress` qdisc has no egress hook; replace it with `clsact`",
                    )),
                }
            }
            replies => replies.map(|_| true),
        }
    }

    pub(crate) fn remove_clsact(&self, device: u32) -> io::Result<()> {
        let message = clsact_message(device);
        self.0.request(libc::RTM_DELQDISC, 0, &message).map(drop)
    }
}

impl Place {
    /// Names a BPF filter for all protocols.
    fn message(self) -> Vec<u8> {
        let info = u32::from(self.priority) << 16 | u32::from((libc::ETH_P_ALL as u16).to_be());
        let mut message = tcmsg(self.device, self.handle, self.hook as u32, info);
        push_attribute(&mut message, libc::TCA_KIND, b"bpf\0");
        message
    }
}

impl Filter {
    fn read(hook: Hook, reply: &[u8]) -> Option<Self> {
        let (header, attributes) = reply.split_at_checked(TCMSG_LEN)?;
        let field = |index: usize| u32::from_ne_bytes(header.as_chunks().0[index]);
        let attributes = Attributes(attributes);
        let kind = attributes.text(libc::TCA_KIND)?;
        let place = Place {
            device: field(1),
            hook,
            priority: (field(4) >> 16) as u16,
            handle: field(2),
        };
        let options = attributes.get(libc::TCA_OPTIONS).filter(|_| kind == "bpf");
        let program = options.and_then(|options| {
            let id = u32::from_ne_bytes(options.array(TCA_BPF_ID)?);
            Some((options.text(TCA_BPF_NAME)?, id))
        });
        // Each priority has a heading of its own, which is no filter.
        (place.handle != 0).then_some(Self {
            place,
            kind,
            program,
        })
    }
}

fn clsact_message(device: u32) -> Vec<u8> {
    let mut message = tcmsg(device, CLSACT_HANDLE, CLSACT_PARENT, 0);
    push_attribute(&mut message, libc::TCA_KIND, b"clsact\0");
    message
}

fn tcmsg(device: u32, handle: u32, parent: u32, info: u32) -> Vec<u8> {
    let fields = [0, device, handle, parent, info];
    fields.map(u32::to_ne_bytes).concat()
}
