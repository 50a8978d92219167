//! Kubernetes as a source of desired state. Internal: it has no stable API.
//!
//! [`client`], [`watch`] and [`events`] talk to the API server, and [`catalog`] caches the
//! [`objects`] that it sends. [`store`] has them for the state file. The planners in [`node`] and [`edge`] turn one Service into listeners
//! and pools, without I/O. They share `annotations`, `endpoints` and [`translate`].

mod annotations;
pub mod catalog;
pub mod client;
mod digest;
pub mod edge;
mod endpoints;
pub mod events;
pub mod node;
pub mod objects;
pub mod store;
pub mod sync_status;
mod tenancy;
pub mod translate;
pub mod warning;
pub mod watch;

pub use self::tenancy::NODE_HEALTH_PORT;

#[cfg(test)]
mod tests {
    pub(crate) mod fixtures;
}
