//! The edge role without a cluster.

use std::net::SocketAddr;

use crate::{Lab, Ringway, json};

/// Starts the edge role, which takes whatever is at `api` for its API server.
pub fn spawn_edge(lab: &Lab, api: SocketAddr) -> Ringway<'_> {
    let kubeconfig = json!({
        "clusters": [{"name": "test", "cluster": {"server": format!("http://{api}")}}],
        "contexts": [{"name": "test", "context": {"cluster": "test"}}],
        "current-context": "test",
    });
    lab.write("kubeconfig", kubeconfig.to_string());
    let edge = "run --kubernetes edge --kubeconfig kubeconfig --address-pool 192.0.2.16/28";
    lab.ringway(edge).workers(1).spawn()
}
