//! The network that the files of deploy/ describe.
//!
//! ```text
//!   client ── router ── one link, 192.0.2.0/24 and 2001:db8::/64:
//!             .1        control plane .5, balancers .11 and .12, nodes .21 and .22, pod .31
//! ```

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use crate::kube::{ControlPlane, Endpoint, Fronts, KubeService, TARGET_PORTS, merge};
use crate::*;

/// The arguments of an edge that announces on the balancers' link.
pub const ON_THE_LINK: &str = "--announce l2 --address-pool 192.0.2.128/28,2001:db8::100/124";
/// The arguments of an edge that announces by routes, with a pool that the router of deploy/bird
/// accepts.
pub const BY_ROUTE: &str = "--announce route --address-pool 203.0.113.0/24,2001:db8:1::/64";

/// How long a VIP stays on the link if it is not renewed, with the kernel's rounding.
pub const ADDRESS_LIFETIME: Duration = secs(4);

/// The VIP of deploy/l2 and of deploy/keepalived.
pub const PAIR_FRONT: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 100)), 80);

/// Returns the VIPs of deploy/bird.
pub fn routed_fronts() -> Fronts {
    [addr("203.0.113.10:80"), addr("[2001:db8:1::10]:80")]
}

pub struct Site<'a> {
    pub lab: &'a Lab,
    pub router: &'a Host,
    pub client: Host,
    pub client_ips: [IpAddr; 2],
    pub balancers: [Machine; 2],
    pub nodes: [Machine; 2],
    pub pod: Machine,
    control: Machine,
}

/// A host with a server on the first of `TARGET_PORTS`, which greets with its name and its caller's
/// address, then echoes.
pub struct Machine {
    pub name: &'static str,
    pub host: Host,
    pub ips: [IpAddr; 2],
    pub servers: Vec<Server>,
}

impl<'a> Site<'a> {
    pub fn build(lab: &'a Lab) -> Self {
        let router = lab.host();
        for key in [
            "ipv4.ip_forward",
            "ipv6.conf.all.forwarding",
            "ipv4.fib_multipath_hash_policy",
            "ipv6.fib_multipath_hash_policy",
        ] {
            router.sysctl(&format!("net.{key}"), "1");
        }
        router.ip("link add lan address 02:00:00:00:00:01 up type bridge mcast_snooping 0");
        router.ip("address add 192.0.2.1/24 dev lan");
        router.ip("address add 2001:db8::1/64 dev lan nodad");
        let (client, link) = router.add_neighbour();
        let machine = |name, number| Machine::new(router, name, number);
        Self {
            lab,
            router,
            client,
            client_ips: link.far,
            balancers: [machine("a", 11), machine("b", 12)],
            nodes: [machine("node-1", 21), machine("node-2", 22)],
            pod: machine("pod", 31),
            control: machine("control", 5),
        }
    }

    /// Copies a file of deploy/ into the test's folder, and returns its name there.
    pub fn deploy(&self, path: &str) -> String {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../deploy");
        let name = path.replace('/', "-");
        self.lab.write(&name, fs::read(source.join(path)).unwrap());
        name
    }

    /// Starts the control plane, and writes `edge.kubeconfig` as docs/edge.md describes.
    pub fn start_cluster(&self) -> ControlPlane<'_> {
        let api = ControlPlane::start(self.lab, &self.control.host, self.control.ips[0]);
        api.kubectl(&format!(
            "create --validate=false -f {}",
            self.deploy("edge/rbac.yaml")
        ));
        let token = api.kubectl("-n ringway create token ringway-edge --duration 8760h");
        for step in [
            "set-cluster main --server https://192.0.2.5:6443 --certificate-authority api.crt --embed-certs",
            &format!("set-credentials edge --token {}", token.trim()),
            "set-context edge --cluster main --user edge --namespace ringway",
            "use-context edge",
        ] {
            let arguments = format!("--kubeconfig=edge.kubeconfig config {step}");
            self.lab.run("kubectl", &arguments).success();
        }
        api
    }

    pub fn start_balancer(&self, index: usize, arguments: &str) -> Ringway<'a> {
        self.balancers[index]
            .host
            .enter(|| self.launch(index, arguments).start())
    }

    pub fn start_edge(&self, index: usize, arguments: &str) -> Ringway<'a> {
        self.balancers[index]
            .host
            .enter(|| self.launch_edge(index, arguments).start())
    }

    /// Prepares an edge, which must be started on that balancer's host.
    pub fn launch_edge(&self, index: usize, arguments: &str) -> Launch<'a> {
        self.launch(index, "--kubernetes edge --kubeconfig edge.kubeconfig")
            .args(arguments)
    }

    /// Runs a command that finds the balancer's admin socket by itself.
    pub fn admin(&self, index: usize, command: &str) {
        let folder = self.folder(self.balancers[index].name);
        self.lab
            .ringway(command)
            .env("RUNTIME_DIRECTORY", folder)
            .finish()
            .success();
    }

    /// Whether each balancer says that it announces the address.
    pub fn announcers(&self, ip: IpAddr) -> [bool; 2] {
        let selector = format!("ringway_address_announced{{address={ip}}}");
        [0, 1].map(|index| self.edge_metric(index, &selector) == 1)
    }

    pub fn edge_metric(&self, index: usize, selector: &str) -> usize {
        let read = || http::get(addr("127.0.0.1:7250"), "/metrics").ok();
        Metrics::parse(&self.balancers[index].host.enter(read)).sum(selector)
    }

    /// Starts BIRD on the router and on both balancers.
    pub fn start_bgp(&self) -> [Process; 3] {
        let (router, balancer) = (
            self.deploy("bird/router.conf"),
            self.deploy("bird/balancer.conf"),
        );
        let [a, b] = self
            .balancers
            .each_ref()
            .map(|machine| (machine.name, &machine.host, &balancer));
        [("router", self.router, &router), a, b].map(|(name, host, file)| {
            let arguments = ["-f", "-c", file, "-s", &format!("{name}.bird")];
            host.enter(|| self.lab.spawn(self.lab.command("bird").args(arguments)))
        })
    }

    /// Starts keepalived on both balancers.
    pub fn start_keepalived(&self) -> [Process; 2] {
        let lab = self.lab;
        let rules = self.deploy("keepalived/keepalived.conf");
        self.balancers.each_ref().map(|Machine { name, host, .. }| {
            let mut command = lab.command("keepalived");
            command.args(["--dont-fork", "--log-console", "--no-syslog", "--vrrp"]);
            for (flag, file) in [
                ("--use-file", &rules),
                ("--pid", &format!("{name}.pid")),
                ("--vrrp_pid", &format!("{name}-vrrp.pid")),
            ] {
                command.arg(flag).arg(lab.path(file));
            }
            host.enter(|| lab.spawn(&mut command))
        })
    }

    /// Waits until the router sends each address to exactly these balancers.
    #[track_caller]
    pub fn expect_paths(&self, fronts: Fronts, expected: &[usize]) {
        for (family, front) in fronts.into_iter().enumerate() {
            let command = format!("{} route show {}", ["-4", "-6"][family], front.ip());
            let read = || {
                let routes = self.router.ip(&command);
                let is_used = |&n: &usize| {
                    routes.contains(&format!("via {} ", self.balancers[n].ips[family]))
                };
                (0..2).filter(is_used).collect::<Vec<_>>()
            };
            eventually_eq(&format!("the paths to {front}"), read, expected);
        }
    }

    /// The balancers that have the address.
    pub fn holders(&self, ip: IpAddr) -> Vec<usize> {
        let has_it = |&n: &usize| {
            !self.balancers[n]
                .host
                .ip(&format!("address show to {ip}"))
                .is_empty()
        };
        (0..2).filter(has_it).collect()
    }

    /// Waits until one balancer has the address and serves the client, and returns which.
    #[track_caller]
    pub fn expect_one_holder(&self, front: SocketAddr) -> usize {
        let mut holders = Vec::new();
        eventually(&format!("one balancer serves {front}"), || {
            holders = self.holders(front.ip());
            holders.len() == 1 && self.is_served_by(front, holders[0])
        });
        holders[0]
    }

    #[track_caller]
    pub fn expect_holder(&self, front: SocketAddr, index: usize) {
        eventually_eq(
            &format!("the holders of {front}"),
            || self.holders(front.ip()),
            [index],
        );
        eventually("the client follows", || self.is_served_by(front, index));
    }

    /// Waits until a round of calls is greeted with exactly these lines.
    #[track_caller]
    pub fn expect_greetings(&self, front: SocketAddr, expected: impl IntoIterator<Item = String>) {
        let round = || {
            (0..12)
                .map(|_| self.call(front, secs(1)).ok())
                .collect::<Option<BTreeSet<_>>>()
        };
        eventually_eq(
            &format!("the greetings of {front}"),
            round,
            Some(BTreeSet::from_iter(expected)),
        );
    }

    /// Connects from the client, and reads the greeting.
    #[track_caller]
    pub fn open(&self, front: SocketAddr) -> Conn {
        let conn = self.client.enter(|| Conn::open(front));
        conn.read_line();
        conn
    }

    /// The greeting that a new connection of the client gets.
    pub fn call(&self, front: SocketAddr, timeout: Duration) -> io::Result<String> {
        let stream = self
            .client
            .enter(|| TcpStream::connect_timeout(&front, timeout))?;
        stream.set_read_timeout(Some(timeout))?;
        let line = BufReader::new(stream).lines().next();
        line.unwrap_or(Err(io::ErrorKind::UnexpectedEof.into()))
    }

    /// Prepares Ringway for a balancer. The second runs on epoll, so that both engines take part.
    fn launch(&self, index: usize, arguments: &str) -> Launch<'a> {
        let launch = self.lab.ringway("run").args(arguments).workers(1);
        launch
            .env("RINGWAY_IO", ["auto", "epoll"][index])
            .env("RUNTIME_DIRECTORY", self.folder(self.balancers[index].name))
    }

    fn is_served_by(&self, front: SocketAddr, index: usize) -> bool {
        let ips = self.balancers[index].ips;
        self.call(front, millis(700))
            .is_ok_and(|line| ips.iter().any(|ip| line.ends_with(&format!(" {ip}"))))
    }

    fn folder(&self, name: &str) -> std::path::PathBuf {
        let folder = self.lab.path(name);
        fs::create_dir_all(&folder).unwrap();
        folder
    }
}

impl Machine {
    fn new(router: &Host, name: &'static str, number: u8) -> Self {
        let host = Host::alone();
        let ips =
            [format!("192.0.2.{number}"), format!("2001:db8::{number}")].map(|text| ip(&text));
        let device = router.cable_to(&host);
        router.ip(&format!("link set {device} master lan"));
        for command in [
            format!("link set {device} down"),
            format!("link set {device} name eth0 up"),
            format!("address add {}/24 dev eth0", ips[0]),
            format!("address add {}/64 dev eth0 nodad", ips[1]),
            "route add default via 192.0.2.1".to_owned(),
            "route add default via 2001:db8::1".to_owned(),
        ] {
            host.ip(&command);
        }
        eventually("eth0 is up", || {
            host.ip("link show eth0").contains("state UP")
        });
        // An IPv6 address cannot be bound until a moment after it was added.
        host.sysctl("net.ipv6.ip_nonlocal_bind", "1");
        let servers = host.enter(|| {
            ips.map(|ip| greet(name, SocketAddr::new(ip, TARGET_PORTS[0])))
                .into()
        });
        host.sysctl("net.ipv6.ip_nonlocal_bind", "0");
        Self {
            name,
            host,
            ips,
            servers,
        }
    }

    pub fn endpoint(&self) -> Endpoint {
        Endpoint::at(self.ips)
    }

    pub fn greeting_to(&self, caller: &Self, family: usize) -> String {
        format!("{} {}", self.name, caller.ips[family])
    }
}

/// Creates a LoadBalancer Service of our class, with `patch` merged into it.
#[track_caller]
pub fn balanced<'a>(api: &'a ControlPlane<'a>, patch: Value) -> KubeService<'a> {
    let mut object = json!({"spec": {"type": "LoadBalancer", "loadBalancerClass": "ringway/edge"}});
    merge(&mut object, patch);
    KubeService::create(api, object)
}

/// Creates such a Service without NodePorts, and returns it with its addresses.
#[track_caller]
pub fn straight_to_the_pod<'a>(
    site: &Site<'_>,
    api: &'a ControlPlane<'a>,
) -> (KubeService<'a>, Fronts) {
    let service = balanced(
        api,
        json!({"spec": {"allocateLoadBalancerNodePorts": false}}),
    );
    service.set_endpoints(&[site.pod.endpoint()]);
    let fronts = expect_fronts(api, &service);
    (service, fronts)
}

/// Fetches the Service from the API server.
pub fn stored(api: &ControlPlane<'_>, service: &KubeService<'_>) -> Value {
    let name = &service.name;
    api.get(&format!("/api/v1/namespaces/default/services/{name}"))
}

pub fn status(api: &ControlPlane<'_>, service: &KubeService<'_>) -> Value {
    stored(api, service)["status"].take()
}

pub fn addresses(api: &ControlPlane<'_>, service: &KubeService<'_>) -> Vec<String> {
    let status = status(api, service);
    let ingress = status["loadBalancer"]["ingress"]
        .as_array()
        .into_iter()
        .flatten();
    ingress
        .map(|entry| entry["ip"].as_str().unwrap().to_owned())
        .collect()
}

#[track_caller]
pub fn expect_fronts(api: &ControlPlane<'_>, service: &KubeService<'_>) -> Fronts {
    eventually_eq(
        "the number of addresses",
        || addresses(api, service).len(),
        2,
    );
    let port = service.object["spec"]["ports"][0]["port"].as_u64().unwrap() as u16;
    let found = addresses(api, service);
    [0, 1].map(|family| SocketAddr::new(ip(&found[family]), port))
}

/// Starts a server that greets over TCP, and only echoes over UDP.
fn greet(name: &'static str, address: SocketAddr) -> Server {
    let socket = UdpSocket::bind(address).unwrap();
    thread::spawn(move || {
        let mut buffer = [0; 2048];
        while let Ok((len, peer)) = socket.recv_from(&mut buffer) {
            let _ = socket.send_to(&buffer[..len], peer);
        }
    });
    Server::serve(address, move |conn| {
        let line = format!("{name} {}\n", conn.io().peer_addr()?.ip());
        conn.io().write_all(line.as_bytes())?;
        io::copy(&mut conn.io(), &mut conn.io()).map(drop)
    })
}
