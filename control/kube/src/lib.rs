//! Kubernetes as a source of desired state. Internal: it has no stable API.
//!
//! [`client`], [`watch`] and [`events`] talk to the API server. [`catalog`] keeps the [`objects`]
//! that they bring, and [`annotations`] reads a Service's keys. [`node`] and [`edge`] plan what each
//! role serves.

pub mod annotations;
pub mod catalog;
pub mod client;
pub mod edge;
pub mod events;
pub mod json;
pub mod node;
pub mod objects;
pub mod sync_status;
pub mod tenancy;
pub mod translate;
pub mod watch;
