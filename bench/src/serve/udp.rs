//! The backend's UDP echo.

use std::collections::HashSet;
use std::mem;
use std::ops::Range;

use mio::net::UdpSocket;

use super::ErrorLog;
use crate::sys::{Batch, Peer};

pub(super) struct Echo {
    batch: Batch,
    replies: Vec<(usize, Range<usize>)>,
    /// The flows that have sent a PROXY header, if one is required.
    proxied: Option<ProxiedFlows>,
}

impl Echo {
    pub(super) fn new(expect_proxy: bool) -> Self {
        Self {
            batch: Batch::new(),
            replies: Vec::new(),
            proxied: expect_proxy.then(ProxiedFlows::default),
        }
    }

    /// Echoes one batch. Returns whether more may be waiting.
    pub(super) fn echo(&mut self, socket: &UdpSocket, errors: &mut ErrorLog) -> bool {
        let Ok(count) = self.batch.receive(socket, Batch::CAPACITY) else {
            return false;
        };
        self.replies.clear();
        for index in 0..count {
            let (datagram, peer) = self.batch.received(index);
            let start = match &mut self.proxied {
                None => Some(0),
                Some(proxied) => proxied.payload_start(datagram, peer),
            };
            match start {
                Some(start) => self.replies.push((index, start..datagram.len())),
                None => errors.add(format_args!("dropped a datagram: no valid PROXY header")),
            }
        }
        let mut rest = self.replies.as_slice();
        while !rest.is_empty() {
            let done = self.batch.reply(socket, rest).unwrap_or_else(|error| {
                errors.add(format_args!("dropped a reply: {error}"));
                1
            });
            rest = &rest[done..];
        }
        count == Batch::CAPACITY
    }
}

/// The flows that have sent a PROXY header. They are kept in two generations, so that the set is
/// bounded and active flows stay in it.
#[derive(Default)]
struct ProxiedFlows {
    recent: HashSet<Peer>,
    older: HashSet<Peer>,
}

impl ProxiedFlows {
    const GENERATION: usize = 1 << 17;

    fn payload_start(&mut self, datagram: &[u8], peer: &Peer) -> Option<usize> {
        let known = self.recent.contains(peer);
        let start = match ppp::v2::Header::try_from(datagram) {
            Ok(header) => header.len(),
            Err(_) if datagram.starts_with(ppp::v2::PROTOCOL_PREFIX) => return None,
            Err(_) if known || self.older.contains(peer) => 0,
            Err(_) => return None,
        };
        if !known {
            if self.recent.len() == Self::GENERATION {
                self.older = mem::take(&mut self.recent);
            }
            self.recent.insert(*peer);
        }
        Some(start)
    }
}
