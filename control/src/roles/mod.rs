//! Runs the Kubernetes roles: feeds what the cluster says to a planner, and its plan to the reconciler.

mod connection;
pub(crate) mod edge;
pub(crate) mod node;
