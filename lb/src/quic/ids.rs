//! The connection IDs that have been seen on a listener's flows, and the backend of each.
//!
//! A backend shows its first IDs in its long headers. It issues later ones under encryption, so
//! those are seen only when the client uses them.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use dashmap::DashMap;

use super::header::{ConnectionId, Destination, LongHeader, MAX_ID_LEN};
use crate::balance::{Backend, BackendPermit, PoolState};
use crate::record::{IdOrigin, QuicRecord};

/// How many IDs of each origin a flow remembers.
const MAX_IDS: usize = 8;

/// The IDs of one listener, for all workers. A datagram needs it only if no flow of its sender has
/// its ID.
pub(crate) struct IdTable {
    entries: DashMap<ConnectionId, Entry>,
    /// How many entries have each length. A short header is looked up at each length in use.
    lengths: [AtomicU32; MAX_ID_LEN + 1],
}

struct Entry {
    origin: IdOrigin,
    owner: Arc<Owner>,
    /// How many flows have the ID. A client that has moved has several.
    flows: u32,
}

/// An ID that is in the table.
pub(crate) struct Sighting {
    pub(crate) id: ConnectionId,
    pub(crate) origin: IdOrigin,
    pub(crate) owner: Arc<Owner>,
}

/// The backend of a flow, and the name that it was chosen by.
pub(crate) struct Owner {
    pub(crate) server_name: Option<Box<str>>,
    pub(crate) pool: Arc<PoolState>,
    pub(crate) backend: Arc<Backend>,
}

/// The IDs of one flow. They stay in the table until this is dropped.
pub(crate) struct FlowIds {
    table: Arc<IdTable>,
    owner: Arc<Owner>,
    /// The oldest is first.
    ids: Vec<FlowId>,
}

struct FlowId {
    id: ConnectionId,
    origin: IdOrigin,
    is_in_table: bool,
    /// How many datagrams have had it since it was learnt.
    uses: u32,
}

impl IdTable {
    /// Finds the longest ID that the packet may have.
    pub(crate) fn find(&self, destination: &Destination) -> Option<Sighting> {
        let lengths = (1..=MAX_ID_LEN).rev();
        let mut in_use = lengths.filter(|&len| self.lengths[len].load(Relaxed) > 0);
        in_use.find_map(|len| {
            let id = destination.id_of_len(len)?;
            let entry = self.entries.get(&id)?;
            // What one client has put into a short header must not decide another's handshake.
            let is_short = matches!(destination, Destination::Short(_));
            (is_short || entry.origin == IdOrigin::Backend).then(|| Sighting {
                id,
                origin: entry.origin,
                owner: entry.owner.clone(),
            })
        })
    }

    /// Returns false if another backend has the ID. It then keeps it, so that nobody can redirect a
    /// connection by repeating its ID.
    fn insert(&self, id: ConnectionId, origin: IdOrigin, owner: &Arc<Owner>) -> bool {
        let mut entry = self.entries.entry(id).or_insert_with(|| {
            self.lengths[id.len()].fetch_add(1, Relaxed);
            Entry {
                origin,
                owner: owner.clone(),
                flows: 0,
            }
        });
        let is_own = entry.owner.backend.id == owner.backend.id;
        entry.flows += u32::from(is_own);
        is_own
    }

    fn release(&self, id: &FlowId) {
        let is_last = |_: &_, entry: &mut Entry| {
            entry.flows -= 1;
            entry.flows == 0
        };
        if id.is_in_table && self.entries.remove_if_mut(&id.id, is_last).is_some() {
            self.lengths[id.id.len()].fetch_sub(1, Relaxed);
        }
    }
}

impl Default for IdTable {
    fn default() -> Self {
        Self {
            entries: DashMap::with_shard_amount(16),
            lengths: Default::default(),
        }
    }
}

impl FlowIds {
    pub(crate) fn new(table: Arc<IdTable>, name: Option<&str>, permit: &BackendPermit) -> Self {
        let owner = Arc::new(Owner {
            server_name: name.map(Box::from),
            pool: permit.pool.clone(),
            backend: permit.backend.clone(),
        });
        let ids = Vec::new();
        Self { table, owner, ids }
    }

    pub(crate) fn resumed(
        table: Arc<IdTable>,
        record: &QuicRecord,
        permit: &BackendPermit,
    ) -> Self {
        let mut resumed = Self::new(table, record.server_name.as_deref(), permit);
        for (id, origin) in &record.ids {
            if let Some(id) = ConnectionId::new(id) {
                resumed.add(id, *origin);
            }
        }
        resumed
    }

    /// Makes the IDs of a flow that replaces this one. Another backend knows none that this one has
    /// issued.
    pub(crate) fn copy_for(&self, table: Arc<IdTable>, permit: &BackendPermit) -> Self {
        let mut copy = Self::new(table, self.server_name(), permit);
        for known in &self.ids {
            if known.origin == IdOrigin::Initial || permit.backend.id == self.owner.backend.id {
                copy.add(known.id, known.origin);
            }
        }
        copy
    }

    pub(crate) fn record(&self) -> QuicRecord {
        QuicRecord {
            server_name: self.owner.server_name.clone(),
            ids: Vec::from_iter(self.ids.iter().map(|it| (it.id.to_vec(), it.origin))),
        }
    }

    pub(crate) fn server_name(&self) -> Option<&str> {
        self.owner.server_name.as_deref()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.ids.is_empty()
    }

    pub(crate) fn has(&self, destination: &Destination) -> bool {
        self.position(destination).is_some()
    }

    /// Counts a datagram's use of its ID. Returns false if the ID is not this flow's.
    pub(crate) fn count_use(&mut self, destination: &Destination) -> bool {
        let Some(index) = self.position(destination) else {
            return false;
        };
        self.ids[index].uses = self.ids[index].uses.saturating_add(1);
        true
    }

    /// Learns the backend's ID, if its datagram begins with a long header.
    pub(crate) fn read_reply(&mut self, datagram: &[u8]) {
        if let Some(header) = LongHeader::parse(datagram) {
            self.add(header.source, IdOrigin::Backend);
        }
    }

    /// Learns the ID of a client's short header, taking it to be as long as the backend's last one.
    pub(crate) fn read_request(&mut self, destination: &Destination) {
        let last = self.ids.iter().rfind(|it| it.origin != IdOrigin::Initial);
        if let Destination::Short(_) = destination
            && let Some(id) = last.and_then(|last| destination.id_of_len(last.id.len()))
        {
            self.add(id, IdOrigin::Client);
        }
    }

    pub(crate) fn add(&mut self, id: ConnectionId, origin: IdOrigin) {
        let is_same = |known: &FlowId| known.id == id && known.origin == origin;
        // An empty ID tells no connections apart.
        if id.is_empty() || self.ids.iter().any(is_same) {
            return;
        }
        // A client chooses its first ID freely, so that says nothing of other addresses.
        let is_in_table = origin != IdOrigin::Initial && self.table.insert(id, origin, &self.owner);
        if origin == IdOrigin::Client && !is_in_table {
            return;
        }
        if let Some(index) = self.next_to_forget(origin) {
            self.table.release(&self.ids.remove(index));
        }
        self.ids.push(FlowId {
            id,
            origin,
            is_in_table,
            uses: 0,
        });
    }

    fn position(&self, destination: &Destination) -> Option<usize> {
        self.ids.iter().rposition(|known| match destination {
            Destination::Short(bytes) => {
                known.origin != IdOrigin::Initial && bytes.starts_with(&known.id)
            }
            long => long.id_of_len(known.id.len()) == Some(known.id),
        })
    }

    /// Chooses the ID that makes room, if the flow has all that it may of this origin. Anyone can
    /// forge packets with new IDs. So the oldest unused ID goes first, and the busiest never.
    fn next_to_forget(&self, origin: IdOrigin) -> Option<usize> {
        let alike = || (0..self.ids.len()).filter(|&index| self.ids[index].origin == origin);
        alike().nth(MAX_IDS - 1)?;
        let uses = |&index: &usize| self.ids[index].uses;
        let busiest = alike().rev().max_by_key(uses);
        let others = alike().filter(|&index| Some(index) != busiest);
        others.min_by_key(|index| uses(index) > 0)
    }
}

impl Drop for FlowIds {
    fn drop(&mut self) {
        for id in &self.ids {
            self.table.release(id);
        }
    }
}
