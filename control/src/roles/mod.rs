//! Runs the Kubernetes roles: feeds watch events to a planner, and its plans to the reconciler.

mod connection;
pub(crate) mod edge;
pub(crate) mod node;
