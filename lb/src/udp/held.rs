//! The datagrams of QUIC clients whose hello is not complete yet.

use foldhash::fast::RandomState;
use lru::LruCache;

use super::flow::{FlowKey, ReturnPath};
use crate::quic::{ConnectionId, Destination, InitialReader};
use crate::stats::{DropReason, Gauge};
use crate::time::Time;
use crate::tls::{Hello, Invalid};

/// The most bytes that one worker holds. The handshake that has been quiet for longest makes room.
const MAX_TOTAL: usize = 4 << 20;
const MAX_PER_HANDSHAKE: usize = 64 << 10;
/// A 0-RTT datagram is held only up to this, which leaves room for the longest hello.
const MAX_WITH_ZERO_RTT: usize = 20 << 10;
/// A smaller datagram counts as this many bytes, so that the bounds also limit their number.
const MIN_SIZE: usize = 1200;

pub(super) struct Held {
    /// The key has the ID that the client chose, since one port may open several connections.
    handshakes: LruCache<(FlowKey, ConnectionId), Handshake, RandomState>,
    size: usize,
}

pub(super) struct Handshake {
    pub(super) path: ReturnPath,
    pub(super) began: Time,
    datagrams: Vec<Box<[u8]>>,
    size: usize,
    reader: InitialReader,
}

pub(super) enum Progress {
    Held,
    /// The datagram completes the hello. The handshake has those that came before it.
    Complete(Hello, Box<Handshake>),
    /// The datagram is not of a connection's first flight, or is damaged.
    Undecryptable,
}

impl Held {
    /// Reads a datagram, and holds it if the hello needs more. The caller counts the datagram if it
    /// is dropped.
    pub(super) fn add(
        &mut self,
        worker: usize,
        path: ReturnPath,
        began: Time,
        datagram: &[u8],
    ) -> Result<Progress, DropReason> {
        let (id, is_zero_rtt) = match Destination::of(datagram) {
            Destination::Initial(id) => (id, false),
            Destination::ZeroRtt(id) => (id, true),
            _ => return Ok(Progress::Undecryptable),
        };
        let key = (path.key, id);
        let size = datagram.len().max(MIN_SIZE);
        let earlier = self.handshakes.peek(&key).map_or(0, |it| it.size);
        if is_zero_rtt && earlier + size > MAX_WITH_ZERO_RTT {
            return Err(DropReason::QuicHoldLimit);
        }
        let mut handshake = self.remove(&key).unwrap_or_else(|| Handshake {
            path,
            began,
            datagrams: Vec::new(),
            size: 0,
            reader: InitialReader::default(),
        });
        let cause = match handshake.reader.read(datagram) {
            Ok(Some(hello)) => return Ok(Progress::Complete(hello, Box::new(handshake))),
            Ok(None) if earlier + size <= MAX_PER_HANDSHAKE => {
                handshake.gauge().raise();
                handshake.datagrams.push(datagram.into());
                handshake.size += size;
                self.insert(worker, key, handshake);
                return Ok(Progress::Held);
            }
            Err(Invalid::NotTls) => {
                if earlier > 0 {
                    self.insert(worker, key, handshake);
                }
                return Ok(Progress::Undecryptable);
            }
            Err(Invalid::Malformed) => DropReason::TlsMalformed,
            Ok(None) | Err(Invalid::TooLong) => DropReason::TlsTooLong,
        };
        handshake.discard(worker, cause);
        Err(cause)
    }

    /// Drops the handshakes that have taken longer than `handshake_timeout`.
    pub(super) fn expire(&mut self, worker: usize, now: Time) {
        let is_late = |it: &Handshake| now >= it.began + it.path.listener.handshake_timeout;
        for handshake in self.take_where(is_late, usize::MAX) {
            handshake.discard(worker, DropReason::TlsTimeout);
        }
    }

    pub(super) fn take_where(
        &mut self,
        test: impl Fn(&Handshake) -> bool,
        limit: usize,
    ) -> Vec<Handshake> {
        let chosen = self.handshakes.iter().filter(|(_, it)| test(it));
        let keys = Vec::from_iter(chosen.map(|(&key, _)| key).take(limit));
        keys.iter().filter_map(|key| self.remove(key)).collect()
    }

    fn insert(&mut self, worker: usize, key: (FlowKey, ConnectionId), handshake: Handshake) {
        self.size += handshake.size;
        self.handshakes.put(key, handshake);
        while self.size > MAX_TOTAL
            && let Some((_, oldest)) = self.handshakes.pop_lru()
        {
            self.size -= oldest.size;
            oldest.discard(worker, DropReason::QuicHoldLimit);
        }
    }

    fn remove(&mut self, key: &(FlowKey, ConnectionId)) -> Option<Handshake> {
        let handshake = self.handshakes.pop(key)?;
        self.size -= handshake.size;
        Some(handshake)
    }
}

impl Default for Held {
    fn default() -> Self {
        Self {
            handshakes: LruCache::unbounded_with_hasher(RandomState::default()),
            size: 0,
        }
    }
}

impl Handshake {
    pub(super) fn datagrams(&self) -> &[Box<[u8]>] {
        &self.datagrams
    }

    pub(super) fn discard(self, worker: usize, cause: DropReason) {
        self.path.listener.traffic(worker).drops[cause].add(self.datagrams.len() as u64);
    }

    fn gauge(&self) -> &Gauge {
        &self.path.listener.state.stats.quic_datagrams_held
    }
}

impl Drop for Handshake {
    fn drop(&mut self) {
        for _ in &self.datagrams {
            self.gauge().lower();
        }
    }
}
