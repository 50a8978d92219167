//! Each Service's `healthCheckNodePort`, which tells a load balancer whether this node has a pod.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use ringway_kube::node::info::NodeInfo;
use ringway_kube::objects::{Id, Service};

use crate::http::{self, ServiceHealth};
use crate::task::Task;

pub(super) struct HealthPorts {
    http: http::Context,
    open: HashMap<Id, HashMap<SocketAddr, OpenPort>>,
}

struct OpenPort {
    health: Arc<ServiceHealth>,
    _task: Task,
}

impl HealthPorts {
    pub(super) fn new(http: http::Context) -> Self {
        Self {
            http,
            open: HashMap::new(),
        }
    }

    pub(super) fn descriptors(&self) -> usize {
        self.open.values().map(HashMap::len).sum()
    }

    pub(super) fn close(&mut self, service: &Id) {
        self.open.remove(service);
    }

    /// Opens, updates or closes the Service's port. Returns the addresses that cannot be bound.
    pub(super) fn set(
        &mut self,
        service: &Service,
        local_ready_ips: &BTreeSet<IpAddr>,
        node: &NodeInfo,
    ) -> Vec<(SocketAddr, io::Error)> {
        let mut old = self.open.remove(&service.id).unwrap_or_default();
        let mut open = HashMap::new();
        let mut failures = Vec::new();
        let Some(port) = service.health_check_port else {
            return failures;
        };
        for &ip in &node.node_port_addresses {
            let same_family = |other: &IpAddr| other.is_ipv4() == ip.is_ipv4();
            if !service.cluster_ips.iter().any(same_family) {
                continue;
            }
            let address = SocketAddr::new(ip, port);
            let count = local_ready_ips.iter().copied().filter(same_family).count();
            let listen = || self.listen(&service.id, address, count);
            match old.remove(&address).map_or_else(listen, Ok) {
                Ok(port) => {
                    port.health.local_endpoints.store(count, Relaxed);
                    open.insert(address, port);
                }
                Err(error) => failures.push((address, error)),
            }
        }
        self.open.insert(service.id.clone(), open);
        failures
    }

    fn listen(&self, service: &Id, address: SocketAddr, count: usize) -> io::Result<OpenPort> {
        let (namespace, name) = service.parts();
        let health = Arc::new(ServiceHealth {
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            local_endpoints: AtomicUsize::new(count),
        });
        let server = http::serve_service_health(address, health.clone(), &self.http)?;
        let _task = Task::spawn_on(&self.http.runtime, server);
        Ok(OpenPort { health, _task })
    }
}
