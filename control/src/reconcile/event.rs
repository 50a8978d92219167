//! What the reconciler reacts to between changes of the configuration.

use ringway_config::schema::Name;

use crate::dns::{Outcome, Query};

/// Only changes are sent, so events come no faster than probes, ejections and look-ups.
pub(crate) enum Event {
    /// The health of one of this pool's backends has changed.
    HealthChanged(Name),
    /// This pool's `first` stays on another backend now.
    Failover(Name),
    /// A DNS name has a new answer or a new error.
    Resolved(Query, Outcome),
    /// A timer has expired: a pool's, or with `None` one of the reconciler's own.
    Timer(Option<Name>),
}
