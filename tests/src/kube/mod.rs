//! A real Kubernetes control plane, and a node with pods made of network namespaces.

mod calls;
mod cni;
mod control_plane;
mod edge;
mod network;
mod service;

pub use calls::{Protocol, call, during, open, survey};
pub use cni::{CniPod, Plugin};
pub use control_plane::{ControlPlane, merge};
pub use edge::spawn_edge;
pub use network::{NODE, Network, Pod, Pods, TARGET_PORTS, serve_as_pod};
pub use service::{Endpoint, Fronts, KubeService};
