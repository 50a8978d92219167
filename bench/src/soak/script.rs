//! What each end of a TCP connection is to do, and how that ended.

use std::collections::HashMap;
use std::fmt;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;

use super::fault::Fault;
use super::flag::Flag;
use crate::payload::CHUNK;

/// The scripts that wait for a backend to run them, by connection id.
pub(super) type ScriptTable = Mutex<HashMap<u64, PendingScript>>;

pub(super) struct PendingScript {
    pub(super) script: Script,
    /// The address that the backend must see, in the modes that keep it.
    pub(super) source: Option<IpAddr>,
    /// Tells the backend that nothing more will reach it.
    pub(super) abandoned: Arc<Flag>,
    pub(super) report: mpsc::Sender<Ending>,
}

/// How one end saw the connection end.
pub(super) enum Ending {
    /// Every byte and a FIN arrived, in both directions.
    Whole,
    /// This end reset the connection, as a fault demanded.
    Reset(Fault),
    Cut(io::Error),
    Unreached,
    /// The backend stopped waiting for a client of direct return that had gone.
    Abandoned,
    /// This end made no progress for the whole timeout.
    Hung(String),
    /// This end saw an error that no fault can explain.
    Wrong(String),
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Whole => f.write_str("got every byte"),
            Self::Reset(fault) => write!(f, "reset it for {fault}"),
            Self::Cut(error) => write!(f, "was cut off: {error}"),
            Self::Unreached => f.write_str("never saw it"),
            Self::Abandoned => f.write_str("heard no more of it"),
            Self::Hung(what) | Self::Wrong(what) => f.write_str(what),
        }
    }
}

impl From<io::Error> for Ending {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::InvalidData => Self::Wrong(format!("got corrupt bytes in TLS: {error}")),
            _ => Self::Cut(error),
        }
    }
}

/// What one end sends and expects, and which faults it takes part in.
#[derive(Clone, Copy)]
pub(super) struct Script {
    pub(super) send: Flow,
    pub(super) receive: Flow,
    /// During the `resets` fault, this end resets once it has moved this many bytes.
    pub(super) resets_after: Option<usize>,
}

/// The traffic of one direction.
#[derive(Clone, Copy)]
pub(super) struct Flow {
    pub(super) key: u64,
    pub(super) len: usize,
    pub(super) piece_len: usize,
    pub(super) pause: Duration,
    /// Whether the reader stops during the `stalls` fault.
    pub(super) stalls: bool,
}

impl Script {
    /// Makes the scripts of a client and its backend. An eighth of the clients move bulk, a quarter
    /// trickle for seconds, and the rest are brief.
    pub(super) fn pair(client: u16, rng: &mut Rng) -> (Self, Self) {
        let (max_piece_len, max_pieces, max_pause_ms) = match client % 8 {
            0 => (CHUNK, 128, 100),
            1 | 2 => (2000, 100, 300),
            _ => (1 << rng.u8(4..=17), 3, 2),
        };
        let mut flow = || {
            let piece_len = rng.usize(1..=max_piece_len);
            Flow {
                key: rng.u64(..),
                len: piece_len * rng.usize(..=max_pieces),
                piece_len,
                pause: Duration::from_millis(rng.u64(max_pause_ms / 2..=max_pause_ms)),
                stalls: rng.bool(),
            }
        };
        let (up, down) = (flow(), flow());
        let mut script = |send, receive| Self {
            send,
            receive,
            resets_after: (rng.u8(..4) == 0).then(|| rng.usize(..=up.len + down.len) / 2),
        };
        (script(up, down), script(down, up))
    }
}
