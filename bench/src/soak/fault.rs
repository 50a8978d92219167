//! The kinds of fault, and the losses that they may cause.

use std::fmt;

use clap::ValueEnum;

#[derive(Clone, Copy, Debug, Eq, PartialEq, ValueEnum)]
pub(super) enum Fault {
    /// Another configuration, or a broken one
    Reload,
    /// `ringway upgrade`
    Upgrade,
    /// A backend resets its connections and closes its ports, then returns
    BackendDeath,
    /// Clients and backends reset connections in mid-stream
    Resets,
    /// Clients and backends stop reading while their peers send all that they can
    Stalls,
    /// Ringway's descriptor limit falls to what it has open, or below
    Descriptors,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = self.to_possible_value().expect("none is skipped");
        f.write_str(value.get_name())
    }
}

/// A kind of loss that a fault may cause to any client. A connection that Ringway has relayed is
/// never among these: only a reset by one of its own ends explains its loss.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Loss {
    /// A connection that has not reached a backend yet.
    NewConnection,
    Datagram,
    /// A connection or datagram of direct return, whose backend has died or may have changed.
    DirectFlow,
}
