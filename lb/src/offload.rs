//! What connections and flows share in having the kernel carry them, and their recovery after a
//! crash. `tcp/connection/offload` and `udp/offload` have the rules.
//!
//! The BPF programs work on real sockets, so this goes around `io`. The simulator has no [`Table`].

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use ringway_offload::{Entry, MAX_NOTE_LEN, Orphan, Refusal, Table, socket};

use crate::addr::Protocol;
use crate::io::kernel::Kernel;
use crate::io::{Source, Syscalls};
use crate::proxy_header::Tlvs;
use crate::record::{Kind, Record};
use crate::side::Side;
use crate::snapshot::ListenerState;
use crate::stats::NotOffloaded;
use crate::time::{Time, micros};

/// How often a worker looks at each session that it has offered.
pub(crate) const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The connection that an event of the programs is for.
#[derive(Clone, Copy)]
pub(crate) struct Owner {
    pub(crate) worker: usize,
    pub(crate) slot: u32,
}

/// Counts a session as offloaded, until it is dropped.
pub(crate) struct Counted(Arc<ListenerState>);

/// Takes over a flow whose process has died, and gives it new sockets. Pass the result to
/// [`adopt`](crate::DataPlane::adopt). A flow that cannot be recovered is ended.
///
/// `reservation` keeps new connections off the flow's port until its own socket has that.
pub fn recover(
    table: &Arc<Table>,
    index: u32,
    reservation: Option<OwnedFd>,
) -> Option<(Record, Vec<OwnedFd>)> {
    let Orphan { entry, note, age } = Entry::orphan(table, index)?;
    let mut record: Record = serde_json::from_slice(&note).ok()?;
    record.backend.as_ref()?;
    record.age_us = record.age_us.saturating_add(micros(age));
    record.idle_us = Time::now().micros_since(time_of(entry.last_active()));
    let legs = Side::BOTH.map(|side| entry.endpoints(side as usize));
    let sent = Side::BOTH.map(|side| entry.peer(side as usize).bytes);
    let sockets = match &mut record.kind {
        Kind::Connection(connection) => {
            let offload = connection.offload.as_mut()?;
            let sockets = legs.into_iter().map(socket::replace_tcp);
            let sockets = sockets.collect::<Result<_, _>>().ok()?;
            record.bytes = [sent[0].saturating_sub(offload.removed.into()), sent[1]];
            offload.index = Some(entry.detach());
            sockets
        }
        Kind::Flow(flow) => {
            let from = Source {
                address: Some(legs[1].local),
                transparent: false,
                mark: 0,
                mirror: None,
            };
            // Unlike a TCP socket in repair mode, this one cannot share the port.
            drop(reservation);
            let socket = Kernel.dial(Protocol::Udp, from, legs[1].remote).ok()?;
            for side in [0, 1] {
                entry.take_counts(side);
                record.bytes[side] = record.bytes[side].saturating_add(sent[side]);
            }
            flow.offload_index = Some(entry.detach());
            vec![socket]
        }
        Kind::Requests(_) | Kind::Datagrams(_) => return None,
    };
    Some((record, sockets))
}

/// Encodes what [`recover`] needs. TLVs serve only the access log, so they go if room is short.
pub(crate) fn note_of(mut record: Record) -> Vec<u8> {
    let encode = |record: &Record| serde_json::to_vec(record).expect("a record is plain data");
    let note = encode(&record);
    match &mut record.proxied {
        Some(proxied) if note.len() > MAX_NOTE_LEN => {
            proxied.tlvs = Tlvs::default();
            encode(&record)
        }
        _ => note,
    }
}

/// Converts a time that the programs have noted.
pub(crate) fn time_of(since_boot: Duration) -> Time {
    Time::default() + since_boot
}

impl From<Owner> for u64 {
    fn from(Owner { worker, slot }: Owner) -> Self {
        (worker as u64) << 32 | u64::from(slot)
    }
}

impl From<u64> for Owner {
    fn from(bits: u64) -> Self {
        Self {
            worker: (bits >> 32) as usize,
            slot: bits as u32,
        }
    }
}

impl Counted {
    /// A session that `was_carried` before a handover is in the total already.
    pub(crate) fn new(listener: &Arc<ListenerState>, was_carried: bool) -> Self {
        listener.stats.offloaded.add(u64::from(!was_carried));
        listener.stats.offloaded_active.raise();
        Self(listener.clone())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.stats.offloaded_active.lower();
    }
}

impl From<Refusal> for NotOffloaded {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Family => Self::Family,
            Refusal::Path => Self::Path,
            Refusal::Timestamps => Self::Timestamps,
            Refusal::Sack => Self::Sack,
            Refusal::Ecn => Self::Ecn,
            Refusal::Mss => Self::Mss,
            Refusal::Distance => Self::Distance,
            Refusal::Closing => Self::Closing,
            Refusal::Full => Self::Full,
        }
    }
}
