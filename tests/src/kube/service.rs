//! Services and their EndpointSlices.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering::Relaxed};

use serde_json::{Value, json};

use super::{ControlPlane, Pod, TARGET_PORTS, merge};
use crate::ip;

const SERVICES: &str = "/api/v1/namespaces/default/services";
const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";

/// An address of each family, IPv4 first.
pub type Fronts = [SocketAddr; 2];

/// A Service in the default namespace.
pub struct KubeService<'a> {
    pub name: String,
    /// The Service as the API server last returned it.
    pub object: Value,
    api: &'a ControlPlane<'a>,
}

/// An entry of a slice, in each family.
#[derive(Clone)]
pub struct Endpoint {
    ips: [IpAddr; 2],
    fields: Value,
}

impl<'a> KubeService<'a> {
    /// Creates a dual-stack Service with the ports `tcp` and `udp`, both 80, and `patch` merged
    /// into it.
    #[track_caller]
    pub fn create(api: &'a ControlPlane<'a>, patch: Value) -> Self {
        let name = Self::fresh_name();
        let mut object = json!({
            "metadata": {"name": name},
            "spec": {"ipFamilyPolicy": "RequireDualStack", "ports": Self::ports(80)},
        });
        merge(&mut object, patch);
        let object = api.create(SERVICES, &object);
        let name = object["metadata"]["name"].as_str().unwrap().to_owned();
        Self { name, object, api }
    }

    /// Creates a LoadBalancer Service that has external IPs too, so that it can be reached in every
    /// way.
    #[track_caller]
    pub fn exposed(api: &'a ControlPlane<'a>, patch: Value) -> Self {
        let mut object = json!({"spec": {"type": "LoadBalancer", "externalIPs": fresh_ips()}});
        merge(&mut object, patch);
        let mut service = Self::create(api, object);
        service.set_ingress(fresh_ips(), "VIP");
        service
    }

    pub fn fresh_name() -> String {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        format!("service-{}", NEXT.fetch_add(1, Relaxed))
    }

    /// The ports `tcp` and `udp` with this number, for a Service or a slice.
    pub fn ports(number: u16) -> Value {
        json!([
            {"name": "tcp", "protocol": "TCP", "port": number},
            {"name": "udp", "protocol": "UDP", "port": number},
        ])
    }

    #[track_caller]
    pub fn patch(&mut self, patch: Value) {
        self.object = self.api.patch(&self.path(), &patch);
    }

    #[track_caller]
    pub fn set_status(&mut self, status: Value) {
        let path = format!("{}/status", self.path());
        self.object = self.api.patch(&path, &json!({"status": status}));
    }

    #[track_caller]
    pub fn set_ingress(&mut self, ips: [IpAddr; 2], mode: &str) {
        let ingress = ips.map(|ip| json!({"ip": ip, "ipMode": mode}));
        self.set_status(json!({"loadBalancer": {"ingress": ingress}}));
    }

    #[track_caller]
    pub fn delete(&self) {
        self.api.delete(&self.path());
    }

    /// Makes or replaces the Service's first slice of each family.
    #[track_caller]
    pub fn set_endpoints(&self, endpoints: &[Endpoint]) {
        self.set_slice("first", Self::ports(TARGET_PORTS[0]), endpoints);
    }

    #[track_caller]
    pub fn set_slice(&self, slice: &str, ports: Value, endpoints: &[Endpoint]) {
        Self::set_slice_of(self.api, &self.name, slice, ports, endpoints);
    }

    /// Makes or replaces a slice of the named Service, which need not exist.
    #[track_caller]
    pub fn set_slice_of(
        api: &ControlPlane<'_>,
        service: &str,
        slice: &str,
        ports: Value,
        endpoints: &[Endpoint],
    ) {
        for (family, kind) in ["IPv4", "IPv6"].into_iter().enumerate() {
            let name = format!("{service}-{slice}-{family}");
            let entry = |Endpoint { ips, fields }: &Endpoint| {
                let mut entry = json!({"addresses": [ips[family]]});
                merge(&mut entry, fields.clone());
                entry
            };
            let entries =
                (!endpoints.is_empty()).then(|| endpoints.iter().map(entry).collect::<Value>());
            let object = json!({
                "metadata": {"name": name, "labels": {"kubernetes.io/service-name": service}},
                "addressType": kind,
                "ports": ports,
                "endpoints": entries,
            });
            let found = api.get(&format!("{SLICES}?fieldSelector=metadata.name={name}"));
            if found["items"][0].is_null() {
                api.create(SLICES, &object)
            } else {
                api.patch(&format!("{SLICES}/{name}"), &object)
            };
        }
    }

    /// Returns the ClusterIPs. This and the next two methods use the Service's first port.
    pub fn cluster_ip(&self) -> Fronts {
        self.fronts(|family| &self.object["spec"]["clusterIPs"][family])
    }

    pub fn external_ip(&self) -> Fronts {
        self.fronts(|family| &self.object["spec"]["externalIPs"][family])
    }

    pub fn load_balancer_ip(&self) -> Fronts {
        self.fronts(|family| &self.object["status"]["loadBalancer"]["ingress"][family]["ip"])
    }

    /// Returns the NodePort on these addresses. Ports of one number get the same NodePort, whatever
    /// their protocol.
    pub fn node_port(&self, ips: [IpAddr; 2]) -> Fronts {
        at(ips, &self.object["spec"]["ports"][0]["nodePort"])
    }

    pub fn health_check_port(&self, ips: [IpAddr; 2]) -> Fronts {
        at(ips, &self.object["spec"]["healthCheckNodePort"])
    }

    fn fronts<'v>(&self, read: impl Fn(usize) -> &'v Value) -> Fronts {
        let ips = [0, 1].map(|family| ip(read(family).as_str().unwrap()));
        at(ips, &self.object["spec"]["ports"][0]["port"])
    }

    fn path(&self) -> String {
        format!("{SERVICES}/{}", self.name)
    }
}

impl Endpoint {
    /// Makes an endpoint on no node and with no conditions, which means ready.
    pub fn at(ips: [IpAddr; 2]) -> Self {
        let fields = json!({});
        Self { ips, fields }
    }

    pub fn with(mut self, fields: Value) -> Self {
        merge(&mut self.fields, fields);
        self
    }
}

impl Pod {
    pub fn ready(&self) -> Endpoint {
        Endpoint::at(self.ips).with(json!({"nodeName": self.node}))
    }

    pub fn unready(&self) -> Endpoint {
        self.ready()
            .with(json!({"conditions": {"ready": false, "serving": false}}))
    }

    /// Returns this pod as an endpoint that is terminating and still serving.
    pub fn terminating(&self) -> Endpoint {
        self.ready()
            .with(json!({"conditions": {"ready": false, "terminating": true}}))
    }
}

fn at(ips: [IpAddr; 2], port: &Value) -> Fronts {
    ips.map(|ip| SocketAddr::new(ip, port.as_u64().unwrap() as u16))
}

/// Addresses that no host of the test has.
fn fresh_ips() -> [IpAddr; 2] {
    static NEXT: AtomicU8 = AtomicU8::new(1);
    let number = NEXT.fetch_add(1, Relaxed);
    [format!("10.200.0.{number}"), format!("fd00:200::{number}")].map(|text| ip(&text))
}
