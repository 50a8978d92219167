//! The maps: taking a record for a flow, and freeing it.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::time::{Duration, Instant};

use aya::maps::{HashMap, Map, MapData};
use parking_lot::Mutex;

use crate::error::{Error, Refusal};
use crate::layout::{Endpoints, Flow, IN_TRANSIT, Key, MAX_NOTE_LEN, NO_PROCESS, Note, state};
use crate::socket;
use crate::sys::MappedFlows;

/// How long a record outlives its flow. A last FIN may be sent again, and a program that has just
/// looked the record up must not find another flow in it.
const LINGER: Duration = Duration::from_secs(2);

/// The most records that one search for a free one looks at.
const MAX_SEARCH: usize = 1024;

/// The maps of one instance. The two processes of a handover share them.
pub struct Table {
    id: u32,
    pub(crate) flows: MappedFlows,
    maps: Mutex<Maps>,
    /// The number that marks this process's records. A pid would not do, as containers repeat them.
    pub(crate) process: u32,
    next_to_search: AtomicUsize,
    /// The records whose flows have ended, oldest first.
    lingering: Mutex<VecDeque<(Instant, u32)>>,
    route_changes: AtomicU32,
}

struct Maps {
    keys: HashMap<MapData, Key, u32>,
    notes: HashMap<MapData, u32, Note>,
    omissions: HashMap<MapData, u64, u32>,
}

impl Table {
    /// The kernel's number for these maps, by which two processes can tell that they share them.
    pub fn id(&self) -> u32 {
        self.id
    }

    /// The most flows that the maps hold.
    pub fn capacity(&self) -> usize {
        self.flows.len()
    }

    /// Whether any flow is offered to the programs, or is carried by them.
    pub fn has_flows(&self) -> bool {
        self.flows.iter().any(is_live)
    }

    /// Whether every record is free, also of flows that have just ended.
    pub fn is_empty(&self) -> bool {
        let is_free = |flow: &Flow| flow.process.load(SeqCst) == NO_PROCESS;
        self.flows.iter().all(is_free)
    }

    /// Lists the records that are in use, but not by this process.
    pub fn foreign_records(&self) -> impl Iterator<Item = u32> {
        let is_foreign =
            |flow: &Flow| ![NO_PROCESS, self.process].contains(&flow.process.load(SeqCst));
        let flows = (0..).zip(self.flows.iter());
        flows.filter_map(move |(index, flow)| is_foreign(flow).then_some(index))
    }

    /// Keeps new sockets off the port from which a dead process's flow reaches its backend, until the
    /// result is dropped. The programs would let no other connection use it.
    pub fn reserve_port(&self, index: u32) -> Option<OwnedFd> {
        let flow = self.flows.get(index as usize).filter(|it| is_live(it))?;
        let [_, backend] = &flow.legs;
        socket::reserve(Endpoints::of_key(&backend.key()).local, backend.protocol()).ok()
    }

    /// Frees the records that have lingered long enough. Call it about once a second.
    pub fn free_ended(&self) {
        self.free_ended_since(LINGER);
    }

    pub(crate) fn free_ended_since(&self, time: Duration) {
        let is_due = |(since, _): &mut (Instant, u32)| since.elapsed() >= time;
        let next = || self.lingering.lock().pop_front_if(is_due);
        while let Some((_, index)) = next() {
            let flow = &self.flows[index as usize];
            flow.state.store(state::FREE, SeqCst);
            let keys = &mut self.maps.lock().keys;
            for leg in &flow.legs {
                // A newer flow may have taken the key.
                let key = leg.key();
                if keys.get(&key, 0).is_ok_and(|place| place / 2 == index) {
                    let _ = keys.remove(&key);
                }
            }
            flow.process.store(NO_PROCESS, SeqCst);
        }
    }

    /// Notes that the host's devices or routes have changed.
    pub fn note_route_change(&self) {
        self.route_changes.fetch_add(1, Relaxed);
    }

    /// A number that changes with each [`note_route_change`](Self::note_route_change).
    pub fn route_changes(&self) -> u32 {
        self.route_changes.load(Relaxed)
    }

    pub(crate) fn new(flows: &MapData, [keys, notes, omissions]: [Map; 3]) -> Result<Self, Error> {
        let info = flows.info().map_err(Error::load)?;
        let flows = MappedFlows::new(flows.fd().as_fd(), info.max_entries() as usize);
        Ok(Self {
            id: info.id(),
            flows: flows.map_err(Error::load)?,
            maps: Mutex::new(Maps {
                keys: keys.try_into().map_err(Error::load)?,
                notes: notes.try_into().map_err(Error::load)?,
                omissions: omissions.try_into().map_err(Error::load)?,
            }),
            process: fastrand::u32(IN_TRANSIT + 1..),
            next_to_search: AtomicUsize::new(0),
            lingering: Mutex::default(),
            route_changes: AtomicU32::new(0),
        })
    }

    /// Has the egress program take options out of the SYN of the socket with this cookie.
    pub(crate) fn omit_options(&self, cookie: u64, kinds: u32) {
        let _ = self.maps.lock().omissions.insert(cookie, kinds, 0);
    }

    /// Takes a free record, and returns its index.
    pub(crate) fn claim(&self) -> Option<u32> {
        let len = self.flows.len();
        let next = || self.next_to_search.fetch_add(1, Relaxed) % len;
        let mut indices = std::iter::repeat_with(next).take(MAX_SEARCH.min(len));
        let index = indices.find(|&index| {
            let process = &self.flows[index].process;
            let result = process.compare_exchange(NO_PROCESS, self.process, SeqCst, SeqCst);
            result.is_ok()
        });
        index.map(|index| index as u32)
    }

    /// Stores a record's note, and lets the programs find the record by its keys.
    pub(crate) fn publish(&self, index: u32, note: &[u8]) -> Result<(), Refusal> {
        let mut padded = [0; MAX_NOTE_LEN];
        let start = padded.get_mut(..note.len()).ok_or(Refusal::Full)?;
        start.copy_from_slice(note);
        let Maps { keys, notes, .. } = &mut *self.maps.lock();
        notes.insert(index, padded, 0).or(Err(Refusal::Full))?;
        for (side, leg) in (0..).zip(&self.flows[index as usize].legs) {
            let key = leg.key();
            let holder = keys.get(&key, 0).ok();
            let holder = holder.and_then(|place| self.flows.get(place as usize / 2));
            if holder.is_some_and(is_live) {
                return Err(Refusal::Path);
            }
            let inserted = keys.insert(key, 2 * index + side, 0);
            inserted.or(Err(Refusal::Full))?;
        }
        Ok(())
    }

    pub(crate) fn note(&self, index: u32) -> Option<Vec<u8>> {
        let padded = self.maps.lock().notes.get(&index, 0).ok()?;
        let len = padded.iter().rposition(|&byte| byte != 0)? + 1;
        Some(padded[..len].to_vec())
    }

    /// Begins to free a record whose flow has ended.
    pub(crate) fn release(&self, index: u32) {
        // Without its note, no later process will adopt the flow and report its end again.
        let _ = self.maps.lock().notes.remove(&index);
        self.lingering.lock().push_back((Instant::now(), index));
    }
}

fn is_live(flow: &Flow) -> bool {
    matches!(flow.state.load(SeqCst), state::OFFERED | state::CARRIED)
}
