//! A node whose API server is a fake, which can send what a real one never would.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, mpsc};

use ringway_tests::kube::{NODE, merge};
use ringway_tests::*;

pub(super) const SERVICES: &str = "services";
pub(super) const SLICES: &str = "endpointslices";
pub(super) const NODES: &str = "nodes";

/// The test's own host as a node, with the pods `a` and `b` and a third one that calls them.
pub(crate) struct Node<'a> {
    lab: &'a Lab,
    state: Arc<Mutex<State>>,
    caller: Host,
    pods: BTreeMap<&'static str, (IpAddr, Server, Host)>,
    pub(super) server: Server,
}

#[derive(Default)]
pub(super) struct State {
    /// The objects by resource and name.
    objects: BTreeMap<(&'static str, String), Value>,
    watches: Vec<(&'static str, mpsc::Sender<Value>)>,
    /// The resources for which every request is refused.
    unavailable: Vec<&'static str>,
    /// The only token that is accepted, if set.
    pub(super) token: Option<&'static str>,
}

impl<'a> Node<'a> {
    pub(crate) fn build(lab: &'a Lab) -> Self {
        let host = lab.host();
        host.sysctl("net.ipv4.ip_forward", "1");
        let (caller, link) = host.add_neighbour();
        host.ip(&format!("route add default via {}", link.far[0]));
        let pods = ["a", "b"].map(|name| {
            let (pod, link) = host.add_neighbour();
            let server = pod.enter(|| Server::named_at(name, SocketAddr::new(link.far[0], 80)));
            (name, (link.far[0], server, pod))
        });
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        let node = Self {
            lab,
            state,
            caller,
            pods: pods.into(),
            server: Server::serve(unused(), move |conn| answer(conn, &shared)),
        };
        node.write_kubeconfig(json!({}));
        let addresses = json!([{"type": "InternalIP", "address": link.near[0]}]);
        node.put(NODES, NODE, json!({"status": {"addresses": addresses}}));
        node
    }

    pub(super) fn write_kubeconfig(&self, user: Value) {
        let server = format!("http://{}", self.server);
        let kubeconfig = json!({
            "clusters": [{"name": "test", "cluster": {"server": server}}],
            "users": [{"name": "test", "user": user}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        });
        self.lab.write("kubeconfig", kubeconfig.to_string());
    }

    pub(crate) fn ringway(&self) -> Launch<'a> {
        let role = format!("run --kubernetes node --kubeconfig kubeconfig --node-name {NODE}");
        self.lab.ringway(&role).on_engine().workers(2)
    }

    pub(super) fn api(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Makes or replaces the Service on 10.96.0.`number`, with `patch` merged into it.
    pub(super) fn put_service(&self, number: u8, patch: Value) {
        let mut service = json!({
            "metadata": {"labels": {"service.kubernetes.io/service-proxy-name": "ringway"}},
            "spec": {"clusterIPs": [front(number).ip()], "ports": [{"port": 80}]},
        });
        merge(&mut service, patch);
        self.put(SERVICES, &name(number), service);
    }

    /// Makes or replaces that Service's slice, with `patch` merged into each endpoint.
    pub(super) fn put_slice(&self, number: u8, pods: &[&str], patch: Value) {
        let endpoint = |pod: &&str| {
            let mut endpoint = json!({"addresses": [self.pods[pod].0], "nodeName": NODE});
            merge(&mut endpoint, patch.clone());
            endpoint
        };
        let slice = json!({
            "metadata": {"labels": {"kubernetes.io/service-name": name(number)}},
            "addressType": "IPv4",
            "ports": [{"port": 80}],
            "endpoints": pods.iter().map(endpoint).collect::<Value>(),
        });
        self.put(SLICES, &name(number), slice);
    }

    /// Makes or replaces a plain Service and its slice.
    pub(super) fn serve(&self, number: u8, pods: &[&str]) {
        self.put_service(number, json!({}));
        self.put_slice(number, pods, json!({}));
    }

    pub(super) fn put(&self, resource: &'static str, name: &str, mut object: Value) {
        if object.is_object() {
            object["metadata"]["namespace"] = "default".into();
            object["metadata"]["name"] = name.into();
        }
        let mut api = self.api();
        api.notify(resource, json!({"type": "MODIFIED", "object": object}));
        api.objects.insert((resource, name.into()), object);
    }

    pub(super) fn delete_service(&self, number: u8) {
        let mut api = self.api();
        let object = api.objects.remove(&(SERVICES, name(number)));
        api.notify(SERVICES, json!({"type": "DELETED", "object": object}));
    }

    /// The pod that answers on this Service's address, or `nobody`.
    pub(super) fn call(&self, number: u8) -> String {
        let stream = || std::net::TcpStream::connect_timeout(&front(number), millis(500));
        let greeting = self.caller.enter(stream).and_then(|stream| {
            stream.set_read_timeout(Some(TIMEOUT))?;
            io::BufRead::lines(io::BufReader::new(stream))
                .next()
                .transpose()
        });
        greeting.ok().flatten().unwrap_or_else(|| "nobody".into())
    }

    #[track_caller]
    pub(super) fn expect(&self, number: u8, pod: &str) {
        eventually_eq(&name(number), || self.call(number), pod);
    }
}

impl State {
    /// Refuses the requests for just these resources from now on, and ends every watch.
    pub(super) fn refuse(&mut self, resources: &[&'static str]) {
        self.unavailable = resources.into();
        self.watches.clear();
    }

    pub(super) fn notify(&mut self, resource: &str, event: Value) {
        for (_, watch) in self.watches.iter().filter(|(it, _)| *it == resource) {
            let _ = watch.send(event.clone());
        }
    }
}

fn front(number: u8) -> SocketAddr {
    SocketAddr::from(([10, 96, 0, number], 80))
}

fn name(number: u8) -> String {
    format!("service-{number}")
}

/// Answers one request. A watch begins with every object, so that none is missed.
fn answer(conn: &Conn, state: &Mutex<State>) -> io::Result<()> {
    let mut request = String::new();
    while let line = conn.try_read_line()?
        && !line.is_empty()
    {
        request += &format!("{line}\n");
    }
    let mut out = conn.io();
    let mut begin = |status| write!(out, "HTTP/1.1 {status} -\r\nConnection: close\r\n\r\n");
    let is_asked = |resource: &&str| request.contains(&format!("/{resource}?"));
    let Some(resource) = [SERVICES, SLICES, NODES].into_iter().find(is_asked) else {
        return begin(404);
    };
    let mut api = state.lock().unwrap();
    let is_given = |token| request.contains(&format!("Bearer {token}\n"));
    if !api.token.is_none_or(is_given) {
        return begin(401);
    }
    if api.unavailable.contains(&resource) {
        return begin(503);
    }
    begin(200)?;
    let objects = api.objects.iter().filter(|((it, _), _)| *it == resource);
    let objects: Vec<_> = objects.map(|(_, object)| object.clone()).collect();
    if !request.contains("watch=true") {
        let metadata = json!({"resourceVersion": "1", "continue": null});
        let list = json!({"metadata": metadata, "items": objects});
        return out.write_all(list.to_string().as_bytes());
    }
    let (sender, events) = mpsc::channel();
    api.watches.push((resource, sender));
    drop(api);
    let added = |object| json!({"type": "ADDED", "object": object});
    let later = std::iter::from_fn(|| events.recv_timeout(secs(10)).ok());
    for event in objects.into_iter().map(added).chain(later) {
        out.write_all(format!("{event}\n").as_bytes())?;
    }
    Ok(())
}
