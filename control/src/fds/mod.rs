//! The descriptors that pass from one process to the next in a handover.

mod control_sockets;
mod inherited;
mod sys;

pub(crate) use self::control_sockets::{ControlSockets, GatedListener, RequestGuard};
pub(crate) use self::inherited::InheritedFds;
