//! What can be read of QUIC without a connection's keys: the hello in a client's Initial packets,
//! and the connection IDs. Nothing here does I/O.

mod header;
mod ids;
mod initial;
#[cfg(any(test, fuzzing))]
pub(crate) mod sample;
#[cfg(test)]
mod tests;

pub(crate) use self::header::{ConnectionId, Destination, is_version_negotiation};
pub(crate) use self::ids::{FlowIds, IdTable, Sighting};
pub(crate) use self::initial::InitialReader;
