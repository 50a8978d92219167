//! etcd and kube-apiserver, and the other programs of Kubernetes that tests run.

use std::io::{self, Read, Write};
use std::net::IpAddr;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use serde_json::{Value, json};

use crate::{Host, Lab, Process, eventually_eq, http, secs, within};

/// How long an API server may take to start. Several start at once on a busy machine.
const START_TIMEOUT: Duration = secs(120);

/// A running etcd and kube-apiserver. The test's folder gets `admin.kubeconfig`, and
/// `proxy.kubeconfig` with only the rights of `system:node-proxier`. Programs must be started from
/// the test's own thread.
pub struct ControlPlane<'a> {
    pub address: IpAddr,
    lab: &'a Lab,
    host: &'a Host,
    flags: &'a str,
    server: Mutex<Option<Process>>,
    /// The socket of `kubectl proxy`, through which the test needs no TLS.
    socket: PathBuf,
    _helpers: [Process; 2],
}

impl<'a> ControlPlane<'a> {
    /// Serves on `address`, which `host` has. Services get addresses of both families.
    pub fn start(lab: &'a Lab, host: &'a Host, address: IpAddr) -> Self {
        Self::start_with(lab, host, address, "")
    }

    /// Like [`start`](Self::start), with `flags` added to those of kube-apiserver.
    pub fn start_with(lab: &'a Lab, host: &'a Host, address: IpAddr, flags: &'a str) -> Self {
        lab.run(
            "openssl",
            "ecparam -name prime256v1 -genkey -noout -out sa.key",
        )
        .success();
        let certificate = format!(
            "req -x509 -key sa.key -out api.crt -subj /CN=api -addext subjectAltName=IP:{address} \
             -addext basicConstraints=critical,CA:FALSE"
        );
        lab.run("openssl", &certificate).success();
        lab.write(
            "tokens.csv",
            "admin,admin,1,system:masters\nproxy,system:kube-proxy,2\n",
        );
        for token in ["admin", "proxy"] {
            write_kubeconfig(lab, token, address, token);
        }
        let helpers = host.enter(|| {
            [
                spawn(lab, "etcd", "--data-dir=etcd --unsafe-no-fsync"),
                spawn(
                    lab,
                    "kubectl",
                    "--kubeconfig=admin.kubeconfig proxy --unix-socket=api.sock",
                ),
            ]
        });
        let plane = Self {
            address,
            lab,
            host,
            flags,
            server: Mutex::default(),
            socket: lab.path("api.sock"),
            _helpers: helpers,
        };
        plane.start_server();
        plane
    }

    /// Starts kube-apiserver again after [`kill_server`](Self::kill_server), with the same data.
    pub fn start_server(&self) {
        let arguments = format!(
            "--etcd-servers=http://127.0.0.1:2379 --bind-address={0} --advertise-address={0} \
             --tls-cert-file=api.crt --tls-private-key-file=sa.key --token-auth-file=tokens.csv \
             --authorization-mode=RBAC --service-cluster-ip-range=10.96.0.0/16,fd00:96::/112 \
             --service-account-issuer=https://test --service-account-key-file=sa.key \
             --service-account-signing-key-file=sa.key --disable-admission-plugins=ServiceAccount \
             --enable-priority-and-fairness=false {1}",
            self.address, self.flags
        );
        let mut server = self
            .host
            .enter(|| spawn(self.lab, "kube-apiserver", &arguments));
        within(START_TIMEOUT, "the API server is ready", || {
            assert!(server.is_running(), "kube-apiserver ended at start");
            std::thread::sleep(Duration::from_millis(100));
            let answers = |path: &&str| self.send("GET", path, "").is_ok_and(|r| r.status == 200);
            ["/readyz", "/api/v1/namespaces/default/services/kubernetes"]
                .iter()
                .all(answers)
        });
        *self.server.lock().unwrap() = Some(server);
    }

    pub fn kill_server(&self) {
        self.server.lock().unwrap().take();
    }

    /// Writes `NAME.kubeconfig` with this token.
    pub fn write_kubeconfig(&self, name: &str, token: &str) {
        write_kubeconfig(self.lab, name, self.address, token);
    }

    /// Starts the real controller that makes EndpointSlices from Pods.
    pub fn start_slice_controller(&self) -> Process {
        let arguments = "--kubeconfig=admin.kubeconfig --leader-elect=false --secure-port=0 \
                         --controllers=endpointslice";
        self.host
            .enter(|| spawn(self.lab, "kube-controller-manager", arguments))
    }

    /// Starts the real kube-proxy in nftables mode, on the calling thread's host. It leaves alone
    /// the conntrack settings that the whole machine shares.
    pub fn start_kube_proxy(&self, node: &str, arguments: &str) -> Process {
        let arguments = format!(
            "--kubeconfig=proxy.kubeconfig --hostname-override={node} --proxy-mode=nftables \
             --detect-local-mode=NodeCIDR --conntrack-max-per-core=0 --oom-score-adj=0 \
             --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0 {arguments}"
        );
        spawn(self.lab, "kube-proxy", &arguments)
    }

    /// Runs kubectl as the administrator, and returns its output.
    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        let arguments = format!("--kubeconfig=admin.kubeconfig {arguments}");
        self.host
            .enter(|| self.lab.run("kubectl", &arguments))
            .success()
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.request("GET", path, &Value::Null)
    }

    /// Creates an object, and returns it as stored.
    #[track_caller]
    pub fn create(&self, collection: &str, object: &Value) -> Value {
        self.request("POST", collection, object)
    }

    /// Applies a JSON merge patch, in which null removes a field.
    #[track_caller]
    pub fn patch(&self, path: &str, patch: &Value) -> Value {
        self.request("PATCH", path, patch)
    }

    #[track_caller]
    pub fn delete(&self, path: &str) {
        self.request("DELETE", path, &Value::Null);
    }

    /// Creates a Node with these InternalIPs and pod networks.
    pub fn create_node(&self, name: &str, addresses: &[IpAddr], pod_networks: &[&str]) {
        let addresses = addresses
            .iter()
            .map(|ip| json!({"type": "InternalIP", "address": ip}));
        let node = json!({
            "metadata": {"name": name},
            "spec": {"podCIDRs": pod_networks, "podCIDR": pod_networks.first()},
            "status": {"addresses": addresses.collect::<Value>()},
        });
        self.create("/api/v1/nodes", &node);
    }

    /// Ringway's Warning Events on a Service in the default namespace, each as `Reason: message`.
    /// Other sources are left out, since a busy API server warns of some new Services by itself.
    pub fn warnings(&self, service: &str) -> Vec<String> {
        let selector = format!("type=Warning,source=ringway,involvedObject.name={service}");
        let events = self.get(&format!(
            "/api/v1/namespaces/default/events?fieldSelector={selector}"
        ));
        let text = |event: &Value, field| event[field].as_str().unwrap().to_owned();
        let events = events["items"].as_array().unwrap().iter();
        events
            .map(|event| format!("{}: {}", text(event, "reason"), text(event, "message")))
            .collect()
    }

    /// Waits until exactly one of the Service's Warning Events has all of `words`.
    #[track_caller]
    pub fn expect_warning(&self, service: &str, words: &[&str]) {
        let read = || {
            let all = self.warnings(service);
            let matching = all
                .iter()
                .filter(|line| words.iter().all(|word| line.contains(word)));
            if matching.count() == 1 {
                Ok(())
            } else {
                Err(all)
            }
        };
        eventually_eq(&format!("an Event with {words:?}"), read, Ok(()));
    }

    #[track_caller]
    fn request(&self, method: &str, path: &str, object: &Value) -> Value {
        let body = if object.is_null() {
            String::new()
        } else {
            object.to_string()
        };
        let response = self.send(method, path, &body).unwrap();
        assert!(response.status < 300, "{method} {path}: {}", response.body);
        serde_json::from_str(&response.body).unwrap()
    }

    fn send(&self, method: &str, path: &str, body: &str) -> io::Result<http::Response> {
        let kind = if method == "PATCH" {
            "merge-patch+json"
        } else {
            "json"
        };
        let request = format!(
            "{method} {path} HTTP/1.0\r\nHost: localhost\r\nContent-Type: application/{kind}\r\n\
             Content-Length: {}\r\n\r\n{body}",
            body.len()
        );
        let mut stream = UnixStream::connect(&self.socket)?;
        let mut text = String::new();
        stream.set_read_timeout(Some(START_TIMEOUT))?;
        stream.write_all(request.as_bytes())?;
        stream.read_to_string(&mut text)?;
        http::parse(&text).ok_or_else(|| io::Error::other(text))
    }
}

/// Lays `patch` over `object`, as a JSON merge patch does.
pub fn merge(object: &mut Value, patch: Value) {
    match patch {
        Value::Object(fields) if object.is_object() => {
            for (name, value) in fields {
                merge(&mut object[name], value);
            }
        }
        patch => *object = patch,
    }
}

fn spawn(lab: &Lab, program: &str, arguments: &str) -> Process {
    lab.spawn(lab.command(program).args(arguments.split_whitespace()))
}

fn write_kubeconfig(lab: &Lab, name: &str, address: IpAddr, token: &str) {
    let server = format!("https://{}", std::net::SocketAddr::new(address, 6443));
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": {"server": server, "certificate-authority": "api.crt"}}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    });
    lab.write(&format!("{name}.kubeconfig"), config.to_string());
}
