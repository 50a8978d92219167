//! Kubernetes as a source of desired state.
//!
//! `api`, `watch` and `events` talk to the API server from the thread of a `connection`. `catalog`
//! keeps the `objects` that they bring, `annotations` reads a Service's keys, and `node` and
//! `edge` are the roles that serve it all.

pub(crate) mod annotations;
mod api;
mod catalog;
mod connection;
pub(crate) mod edge;
mod events;
pub(crate) mod node;
mod objects;
mod sync_status;
mod tenancy;
mod translate;
mod watch;
mod wire;

pub(crate) use self::sync_status::{SyncSnapshot, SyncStatus};
use crate::config::parse::keywords;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Role {
    Node,
    Edge,
}

keywords!(Role { "node" => Role::Node, "edge" => Role::Edge });
