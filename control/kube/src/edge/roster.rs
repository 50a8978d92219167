//! The edges that share a Lease, and the replica that writes statuses for each. It does no I/O.
//!
//! Replicas whose pools overlap are one edge, and have one writer. Replicas whose pools do not are
//! different edges, even under one name. An edge's entry stays when it stops, so that the others go
//! on leaving its Services alone.
//!
//! An edge that starts with wholly new pools looks like a new edge. So a newcomer marks the entries
//! that it may be replacing. A running edge clears that mark when it next renews its entry, and an
//! entry that expires with the mark is removed.

use std::net::IpAddr;
use std::time::Duration;

use ringway_config::schema::AddressPools;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

/// How long an entry counts as live after its renewal.
pub(super) const DURATION: Duration = Duration::from_secs(6);
/// Beyond this many entries, those of stopped edges are removed, oldest first.
const MAX_ENTRIES: usize = 16;

/// The first and the last address of each range in an edge's pools.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(super) struct Ranges(Vec<(IpAddr, IpAddr)>);

#[derive(Clone, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Entry {
    pub(super) ranges: Ranges,
    pub(super) writer: String,
    /// A text that changes at each renewal.
    renewed: String,
    may_be_replaced: bool,
}

/// An edge with other pools than ours.
#[derive(PartialEq)]
pub(super) struct OtherEdge {
    pub(super) ranges: Ranges,
    pub(super) is_running: bool,
}

/// The entries as one replica has seen them.
pub(super) struct Roster {
    pub(super) identity: String,
    pub(super) ranges: Ranges,
    /// Each entry, with the time when we first saw its renewal.
    seen: Vec<(Entry, Instant)>,
    /// Our entry's last renewal by this process.
    written: Option<String>,
}

impl Ranges {
    pub(super) fn of(pools: &AddressPools) -> Self {
        Self(pools.ranges().map(|it| (*it.start(), *it.end())).collect())
    }

    pub(super) fn contains(&self, ip: IpAddr) -> bool {
        self.reaches_into((ip, ip))
    }

    fn overlaps(&self, other: &Self) -> bool {
        other.0.iter().any(|&range| self.reaches_into(range))
    }

    fn reaches_into(&self, (start, end): (IpAddr, IpAddr)) -> bool {
        self.0
            .iter()
            .any(|&(first, last)| first <= end && start <= last)
    }
}

impl Roster {
    pub(super) fn new(identity: String) -> Self {
        Self {
            identity,
            ranges: Ranges::default(),
            seen: Vec::new(),
            written: None,
        }
    }

    pub(super) fn note(&mut self, entries: Vec<Entry>, now: Instant) {
        let timed = |entry: Entry| {
            let known = self
                .seen
                .iter()
                .find(|(known, _)| known.renewed == entry.renewed);
            (entry, known.map_or(now, |&(_, since)| since))
        };
        self.seen = entries.into_iter().map(timed).collect();
    }

    /// Returns the renewals of our own edge's entries. They change whenever it has a writer.
    pub(super) fn own_renewals(&self) -> Vec<String> {
        self.own().map(|(entry, _)| entry.renewed.clone()).collect()
    }

    /// Whether our edge has no live writer, other than this replica.
    pub(super) fn is_vacant(&self, now: Instant) -> bool {
        self.own()
            .all(|(entry, since)| entry.writer == self.identity || now >= *since + DURATION)
    }

    /// Whether an edge on another host has yet to show that it still runs.
    pub(super) fn awaits_others(&self) -> bool {
        let mut entries = self.seen.iter().map(|(entry, _)| entry);
        entries.any(|entry| entry.may_be_replaced && entry.writer != self.identity)
    }

    pub(super) fn others(&self, now: Instant) -> Vec<OtherEdge> {
        let others = self.seen.iter().filter(|(entry, _)| !self.is_own(entry));
        let describe = |(entry, since): &(Entry, Instant)| OtherEdge {
            ranges: entry.ranges.clone(),
            is_running: now < *since + DURATION,
        };
        others.map(describe).collect()
    }

    /// Returns the entries with this replica as its edge's writer. `time` must be new at each call.
    pub(super) fn renewal(&self, time: &str, now: Instant) -> Vec<Entry> {
        let is_newcomer = self.own().next().is_none() && self.written.is_none();
        let mut excess = (self.seen.len() + 1).saturating_sub(MAX_ENTRIES);
        let mut entries = Vec::new();
        for (entry, since) in &self.seen {
            let has_expired = now >= *since + DURATION;
            // An entry of this process with other pools is from before a reload.
            let is_ours = self.is_own(entry) || Some(&entry.renewed) == self.written.as_ref();
            if is_ours || has_expired && (entry.may_be_replaced || excess > 0) {
                excess = excess.saturating_sub(1);
            } else {
                entries.push(Entry {
                    may_be_replaced: entry.may_be_replaced || is_newcomer || self.has_left(entry),
                    ..entry.clone()
                });
            }
        }
        entries.push(Entry {
            ranges: self.ranges.clone(),
            writer: self.identity.clone(),
            renewed: time.to_owned(),
            may_be_replaced: false,
        });
        entries
    }

    pub(super) fn note_renewal(&mut self, time: String) {
        self.written = Some(time);
    }

    /// Returns the entries with a mark on the one that this replica wrote under other pools, if it
    /// lacks that. This is for a replica that has joined an edge which has a writer.
    pub(super) fn departure(&self) -> Option<Vec<Entry>> {
        let mut entries = Vec::from_iter(self.seen.iter().map(|(entry, _)| entry.clone()));
        let left = entries
            .iter_mut()
            .find(|it| self.has_left(it) && !it.may_be_replaced)?;
        left.may_be_replaced = true;
        Some(entries)
    }

    /// Whether this replica wrote the entry under other pools. Two edges on one host share an
    /// identity, so that is ruled out if it has an entry with our pools too.
    fn has_left(&self, entry: &Entry) -> bool {
        let is_by_us = |entry: &Entry| entry.writer == self.identity;
        is_by_us(entry) && !self.own().any(|(own, _)| is_by_us(own))
    }

    fn own(&self) -> impl Iterator<Item = &(Entry, Instant)> {
        self.seen.iter().filter(|(entry, _)| self.is_own(entry))
    }

    fn is_own(&self, entry: &Entry) -> bool {
        entry.ranges.overlaps(&self.ranges)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The Lease, and the time.
    struct Cluster(Vec<Entry>, Instant);

    impl Cluster {
        fn new() -> Self {
            Self(Vec::new(), Instant::now())
        }

        /// Runs the replicas for some seconds. Returns for each whether it is a writer, and how
        /// many other edges it knows.
        fn run<const N: usize>(
            &mut self,
            seconds: u8,
            mut replicas: [&mut Roster; N],
        ) -> [(bool, usize); N] {
            let Self(entries, now) = self;
            let mut outcome = [(false, 0); N];
            for _ in 0..seconds {
                for (replica, outcome) in replicas.iter_mut().zip(&mut outcome) {
                    *now += Duration::from_secs(1) / N as u32;
                    replica.note(entries.clone(), *now);
                    let is_writer = replica.is_vacant(*now);
                    if is_writer {
                        *entries = replica.renewal(&format!("{now:?}"), *now);
                        replica.note_renewal(format!("{now:?}"));
                    } else if let Some(marked) = replica.departure() {
                        *entries = marked;
                    }
                    replica.note(entries.clone(), *now);
                    *outcome = (is_writer, replica.others(*now).len());
                }
            }
            outcome
        }
    }

    fn replica(identity: &str, first: u8, last: u8) -> Roster {
        Roster {
            ranges: Ranges(vec![([192, 0, 2, first].into(), [192, 0, 2, last].into())]),
            ..Roster::new(identity.to_owned())
        }
    }

    #[test]
    fn another_edge_is_remembered_while_it_is_stopped() {
        for host in ["a", "b"] {
            let mut cluster = Cluster::new();
            let (a, b) = (&mut replica("a", 1, 9), &mut replica(host, 10, 19));
            assert_eq!(cluster.run(10, [a, b]), [(true, 1); 2]);
            assert_eq!(cluster.run(10, [b]), [(true, 1)]);
            assert_eq!(cluster.run(10, [&mut replica(host, 10, 19)]), [(true, 1)]);
        }
    }

    #[test]
    fn replicas_whose_pools_overlap_have_one_writer() {
        let mut cluster = Cluster::new();
        let (a, b) = (&mut replica("a", 1, 9), &mut replica("b", 9, 19));
        assert_eq!(cluster.run(10, [a, b]), [(true, 0), (false, 0)]);
        assert_eq!(cluster.run(10, [b]), [(true, 0)]);
    }

    #[test]
    fn old_pools_are_forgotten_after_a_reload_a_restart_or_a_rollout() {
        let mut cluster = Cluster::new();
        let a = &mut replica("a", 1, 1);
        cluster.run(1, [a]);
        a.ranges = replica("a", 2, 2).ranges;
        assert_eq!(cluster.run(1, [a]), [(true, 0)]);
        assert_eq!(cluster.run(10, [&mut replica("b", 3, 3)]), [(true, 0)]);

        for is_writer_first in [true, false] {
            let mut cluster = Cluster::new();
            let (a, b) = (&mut replica("a", 1, 1), &mut replica("b", 1, 1));
            cluster.run(10, [a, b]);
            let (first, second) = if is_writer_first { (a, b) } else { (b, a) };
            *first = replica(&first.identity, 2, 2);
            assert_eq!(cluster.run(20, [first, second]), [(true, 1); 2]);
            *second = replica(&second.identity, 2, 2);
            assert_eq!(cluster.run(10, [first, second]), [(true, 0), (false, 0)]);
        }
    }
}
