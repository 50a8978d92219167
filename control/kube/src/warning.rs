//! Problems with a Service, which the planners report and `events` records.

use std::fmt;

const MAX_MESSAGE_BYTES: usize = 1000;

#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Warning {
    pub(crate) reason: EventReason,
    pub(crate) message: String,
}

/// The `reason` of an Event. Users filter by a variant's name, and the Event's own name is a digest
/// of it, so a variant must not be renamed.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) enum EventReason {
    AddressAssigned,
    AddressChanged,
    AddressNotServed,
    AddressOfHost,
    AddressPoolExhausted,
    AddressUnavailable,
    AffinityLimited,
    AnnotationLimited,
    BlockedByFirewall,
    ClientAddressHidden,
    DoubtfulAnnotation,
    EndpointLoop,
    InvalidAnnotation,
    InvalidSourceRange,
    NetworkPolicyNotEnforced,
    NoHealthyBackend,
    PortUnavailable,
    ProxyProtocolSkipped,
    ProxyProtocolUnusable,
    ProxyRequired,
    ServiceProxySilent,
    SourceRangeLimited,
    UnsupportedProtocol,
}

impl Warning {
    pub(crate) fn new(reason: EventReason, mut message: String) -> Self {
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        Self { reason, message }
    }

    /// Reports a port that could not be bound on the host called `node`.
    pub fn bind_failed(node: &str, cause: impl fmt::Display) -> Self {
        Self::new(EventReason::PortUnavailable, format!("on {node}, {cause}"))
    }
}
