//! A rolling update, with the slices made by the real controller.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use ringway_tests::kube::*;
use ringway_tests::*;
use serde_json::json;

use super::fixture::{Fixture, scenarios};

const PODS: &str = "/api/v1/namespaces/default/pods";

scenarios![a_rolling_update_fails_no_connection];

/// A Pod and its process. The test acts as its kubelet.
struct Replica {
    path: String,
    server: Server,
}

fn a_rolling_update_fails_no_connection(s: &Fixture<'_>) {
    let app = &KubeService::fresh_name();
    let spec = json!({
        "type": "NodePort",
        "ipFamilyPolicy": "SingleStack",
        "selector": {"app": app},
        "ports": [{"port": 80, "targetPort": "web"}],
    });
    let service = KubeService::create(s.api, json!({"metadata": {"name": app}, "spec": spec}));
    let cluster_ip = SocketAddr::new(
        ip(service.object["spec"]["clusterIP"].as_str().unwrap()),
        80,
    );
    let ways = [(s.pod, cluster_ip), (s.client, s.node_port(&service)[0])];

    // Each generation has a port of its own, so that it can use the addresses of the last.
    let pods = [s.a, s.b];
    let port = unused().port();
    let mut replicas = pods.map(|pod| Replica::start(s, app, pod, port));
    within(secs(60), "the controller has made a slice", || {
        call(s.pod, Protocol::Tcp, cluster_ip).starts_with("replica")
    });

    let is_done = AtomicBool::new(false);
    let mut stopped = Vec::new();
    let served: usize = thread::scope(|scope| {
        let load = |(from, front): (&Host, SocketAddr)| {
            let deadline = std::time::Instant::now() + secs(90);
            let more = |_: &usize| !is_done.load(Relaxed) && std::time::Instant::now() < deadline;
            let connect = |_: &usize| assert_eq!(Conn::open(front).read_line(), "replica here");
            from.enter(|| (0..).take_while(more).inspect(connect).count())
        };
        let clients = ways.map(|way| scope.spawn(move || load(way)));
        for port in [unused().port(), unused().port()] {
            for (old, pod) in replicas.iter_mut().zip(pods) {
                let new = Replica::start(s, app, pod, port);
                eventually("the new pod has clients", || new.server.accepted() > 0);
                stopped.push(std::mem::replace(old, new).stop(s, pod));
            }
        }
        is_done.store(true, Relaxed);
        clients.map(|client| client.join().unwrap()).iter().sum()
    });
    let servers = stopped
        .iter()
        .chain(replicas.iter().map(|replica| &replica.server));
    assert!(served > 0 && servers.map(Server::accepted).sum::<usize>() >= served);
}

impl Replica {
    fn start(s: &Fixture<'_>, app: &str, pod: &Pod, port: u16) -> Self {
        let address = SocketAddr::new(pod.ips[0], port);
        let server = pod.host.enter(|| Server::named_at("replica here", address));
        let name = format!("{app}-{}-{port}", pod.name);
        let container = json!({"name": "web", "image": "web", "ports": [{"name": "web", "containerPort": port}]});
        let object = json!({
            "metadata": {"name": name, "labels": {"app": app}},
            "spec": {"nodeName": pod.node, "containers": [container]},
        });
        s.api.create(PODS, &object);
        let path = format!("{PODS}/{name}");
        let status = json!({"status": {
            "phase": "Running",
            "podIP": address.ip(),
            "podIPs": [{"ip": address.ip()}],
            "conditions": [{"type": "Ready", "status": "True"}],
        }});
        s.api.patch(&format!("{path}/status"), &status);
        Self { path, server }
    }

    /// Stops the pod as if it had no `preStop` pause: new connections are refused before any proxy
    /// knows. The port itself closes later, since that would reset the clients in its queue.
    fn stop(self, s: &Fixture<'_>, pod: &Pod) -> Server {
        pod.host.nft(&format!(
            "table inet stopped {{ chain input {{ type filter hook input priority 0; \
             tcp dport {} tcp flags syn / syn,ack reject with tcp reset; }}; }}",
            self.server.addr.port()
        ));
        s.api.delete(&self.path);
        s.api.delete(&format!("{}?gracePeriodSeconds=0", self.path));
        self.server
    }
}
