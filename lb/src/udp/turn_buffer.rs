//! The datagrams received in this turn, listed by flow until the turn ends.

use std::ops::Range;

use crate::io::{Buffer, Buffers, Datagrams, RecvMeta};

#[derive(Default)]
pub(super) struct TurnBuffer {
    held: Vec<Buffer>,
    entries: Vec<Entry>,
}

/// Where one datagram's payload is.
#[derive(Clone)]
pub(super) struct Payload {
    held: u32,
    range: Range<u32>,
}

/// One flow's datagrams for one direction: a linked list within the [`TurnBuffer`].
#[derive(Clone, Copy, Default)]
pub(super) struct DatagramList {
    ends: Option<(u32, u32)>,
}

struct Entry {
    payload: Payload,
    next: Option<u32>,
}

impl TurnBuffer {
    /// Keeps the buffer until [`clear`](Self::clear), and cuts it into its datagrams.
    pub(super) fn hold(
        &mut self,
        datagrams: Datagrams,
    ) -> (RecvMeta, impl Iterator<Item = Payload> + use<>) {
        let Datagrams { buffer, meta } = datagrams;
        let held = self.held.len() as u32;
        let len = buffer.len() as u32;
        self.held.push(buffer);
        // An empty datagram is still a datagram.
        let step = meta.segment_len.map_or(len.max(1), u32::from);
        let starts = (0..len.max(1)).step_by(step as usize);
        let payloads = starts.map(move |start| Payload {
            held,
            range: start..len.min(start + step),
        });
        (meta, payloads)
    }

    pub(super) fn push(&mut self, list: &mut DatagramList, payload: Payload) {
        let index = self.entries.len() as u32;
        self.entries.push(Entry {
            payload,
            next: None,
        });
        match &mut list.ends {
            Some((_, last)) => {
                self.entries[std::mem::replace(last, index) as usize].next = Some(index)
            }
            None => list.ends = Some((index, index)),
        }
    }

    pub(super) fn iter(&self, list: DatagramList) -> impl Iterator<Item = &Payload> {
        let first = list.ends.map(|(first, _)| &self.entries[first as usize]);
        let entries = std::iter::successors(first, |entry| {
            entry.next.map(|next| &self.entries[next as usize])
        });
        entries.map(|entry| &entry.payload)
    }

    pub(super) fn pop(&self, list: &mut DatagramList, count: usize) {
        let rest = |(first, last): (u32, u32)| Some((self.entries[first as usize].next?, last));
        for _ in 0..count {
            list.ends = list.ends.and_then(rest);
        }
    }

    pub(super) fn bytes<'a>(&self, buffers: &'a Buffers, payload: &Payload) -> &'a [u8] {
        let (buffer, range) = self.locate(payload);
        &buffers.bytes(buffer)[range]
    }

    pub(super) fn locate(&self, payload: &Payload) -> (&Buffer, Range<usize>) {
        let Range { start, end } = payload.range;
        (
            &self.held[payload.held as usize],
            start as usize..end as usize,
        )
    }

    /// Returns a list's datagram, if it has exactly one.
    pub(super) fn only(&self, list: DatagramList) -> Option<&Payload> {
        let (first, _) = list.ends.filter(|(first, last)| first == last)?;
        Some(&self.entries[first as usize].payload)
    }

    /// Releases this turn's buffers. Every list must be empty by now.
    pub(super) fn clear(&mut self, buffers: &mut Buffers) {
        self.entries.clear();
        for buffer in self.held.drain(..) {
            buffers.release(buffer);
        }
    }
}

impl Payload {
    pub(super) fn len(&self) -> usize {
        self.range.len()
    }

    pub(super) fn skip(&mut self, count: usize) {
        self.range.start += count as u32;
    }
}

impl DatagramList {
    pub(super) fn is_empty(self) -> bool {
        self.ends.is_none()
    }
}
