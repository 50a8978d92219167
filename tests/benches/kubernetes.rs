//! The node role beside kube-proxy, in a large cluster. `tests/bench kubernetes` runs this.

use std::net::{IpAddr, SocketAddr, TcpStream};
use std::ops::Range;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use ringway_tests::kube::*;
use ringway_tests::*;

const SERVICES: &str = "/api/v1/namespaces/default/services";
const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
/// Flags that select the old ClusterIP allocator. The newer one counts all addresses for each that
/// it gives out, and takes minutes for 10,000.
const BITMAP_ALLOCATOR: &str =
    "--emulated-version=1.33 --feature-gates=MultiCIDRServiceAllocator=false";
const ENDPOINTS: usize = 5;
/// The number of Services at which kube-proxy is compared and traffic is measured.
const COMPARED_SIZE: usize = 2000;
/// Where `ringway-bench serve` listens in a pod. Each way has its own, or it would meet another's
/// TIME_WAIT entries.
const LOAD_PORTS: [u16; 3] = [9000, 9001, 9002];
const LOAD_ROUNDS: usize = 21;
/// Each workload of `ringway-bench load`, what it counts, and the unit and scale of its cost.
const WORKLOADS: [(&str, &str, &str, f64); 3] = [
    ("bulk", "bytes", "s per GB", 1e9),
    ("round-trip", "operations", "µs per round trip", 1e6),
    ("connect", "operations", "µs per connection", 1e6),
];
const OUR_TABLES: [&str; 1] = ["inet ringway-node-services"];
const KUBE_PROXY_TABLES: [&str; 2] = ["ip kube-proxy", "ip6 kube-proxy"];

#[apply(one_engine)]
fn beside_kube_proxy(lab: &Lab) {
    let sizes = env::var("LAB_SERVICES").unwrap_or_else(|_| "1000,2000,10000".into());
    let sizes: Vec<usize> = sizes.split(',').map(|size| size.parse().unwrap()).collect();
    let net = &Network::build(lab);
    let api = &ControlPlane::start_with(lab, &net.control, net.control_ip, BITMAP_ALLOCATOR);
    api.create_node(NODE, &net.node_ips, &Network::POD_NETWORKS);
    let mut bench = Bench {
        lab,
        net,
        api,
        probes: 0,
    };
    let loads = LOAD_PORTS.map(|port| {
        let serve = ["serve", "--listen", &format!("tcp://0.0.0.0:{port}")];
        let backend = || lab.spawn(lab.command(binary("ringway-bench")).args(serve));
        (bench.add_probe(port).1, net.routed.a.host.enter(backend))
    });
    // BBR would pace each sender with timers, and a proxy is one more sender.
    for host in [net.node, &net.routed.a.host, &net.routed.caller.host] {
        host.sysctl("net.ipv4.tcp_congestion_control", "reno");
    }

    let mut count = 0;
    for size in sizes {
        bench.populate(std::mem::replace(&mut count, size)..size);
        let start = |path: &str| {
            let role = format!(
                "run --kubernetes node --replace-kube-proxy --kubeconfig proxy.kubeconfig \
                 --node-name {NODE} --service-path {path} --state-file {path}-{size}.json"
            );
            lab.ringway(&role).spawn()
        };
        let [proxied, translated, theirs] = loads.each_ref().map(|&(front, _)| front);
        let mut ringway = start("proxy");
        bench.measure(&format!("Proxy path, {size} Services"), &ringway);
        if size == COMPARED_SIZE {
            for (workload, counted, unit, scale) in WORKLOADS {
                let costs =
                    (0..LOAD_ROUNDS).map(|_| scale * bench.cost(proxied, workload, counted));
                let [_, median, _] = quartiles(costs.collect());
                lab.figure(format!("Proxy path: {median:.2} {unit}"));
            }
        }
        ringway.signal(Signal::TERM);
        ringway.finish().success();

        let mut ringway = start("kernel");
        bench.measure(&format!("Kernel path, {size} Services"), &ringway);
        ringway.kill();
        if size == COMPARED_SIZE {
            bench.set_dormant(&OUR_TABLES, true);
            let kube_proxy = api.start_kube_proxy(NODE, "--iptables-min-sync-period=0");
            bench.measure(&format!("kube-proxy, {size} Services"), &kube_proxy);
            drop(kube_proxy);
            bench.compare_dnat(translated, theirs);
            for table in KUBE_PROXY_TABLES {
                net.node.nft(&format!("delete table {table}"));
            }
        }
        net.node.nft(&format!("delete table {}", OUR_TABLES[0]));
    }
}

struct Bench<'a> {
    lab: &'a Lab,
    net: &'a Network<'a>,
    api: &'a ControlPlane<'a>,
    probes: u8,
}

impl Bench<'_> {
    /// Creates Services whose endpoints do not answer. Every fifth has a NodePort too.
    fn populate(&self, numbers: Range<usize>) {
        const THREADS: usize = 8;
        let create = |number: usize| {
            let name = format!("filler-{number}");
            let kind = if number.is_multiple_of(5) {
                "NodePort"
            } else {
                "ClusterIP"
            };
            let ips = (number * ENDPOINTS..).take(ENDPOINTS);
            let ips = ips.map(|n| IpAddr::from([10, 245, (n >> 8) as u8, n as u8]));
            self.api
                .create(SERVICES, &service(&name, json!({"type": kind})));
            self.api
                .create(SLICES, &slice(&name, ips, "node-2", TARGET_PORTS[0]));
        };
        thread::scope(|scope| {
            for first in 0..THREADS {
                let share = numbers.clone().skip(first).step_by(THREADS);
                scope.spawn(move || share.for_each(create));
            }
        });
    }

    fn measure(&mut self, title: &str, proxy: &Process) {
        let began = Instant::now();
        let pods = &self.net.routed;
        let (name, front) = self.add_probe(TARGET_PORTS[0]);
        self.await_pod(front, "a");
        let first_sync = began.elapsed();

        let changes = [&pods.b, &pods.a].into_iter().cycle().take(16).map(|pod| {
            let patch = slice(&name, [pod.ips[0]], NODE, TARGET_PORTS[0]);
            let change = || drop(self.api.patch(&format!("{SLICES}/{name}"), &patch));
            self.time(change, front, pod.name)
        });
        let changes = spread(changes.collect());
        let additions = (0..7).map(|_| {
            let (name, front) = self.add_slice(TARGET_PORTS[0]);
            let object = service(&name, json!({"clusterIP": front.ip()}));
            self.time(|| drop(self.api.create(SERVICES, &object)), front, "a")
        });
        let additions = spread(additions.collect());
        self.lab.figure(format!(
            "{title}: first sync {first_sync:.1?}; endpoint change {changes}; new Service {additions}; \
             memory {} MiB, at most {} MiB; {} descriptors",
            proxy.resident_bytes() / MIB,
            proxy.proc_number("status", "VmHWM:") / KIB,
            proxy.descriptors(),
        ));
    }

    /// Compares the cost of our rules and of kube-proxy's. Both forward without their process, so
    /// they can take turns in each round, which cancels the machine's drift.
    fn compare_dnat(&self, ours: SocketAddr, theirs: SocketAddr) {
        for (workload, counted, unit, scale) in WORKLOADS {
            let cost = |is_ours: bool| {
                self.set_dormant(&OUR_TABLES, !is_ours);
                self.set_dormant(&KUBE_PROXY_TABLES, is_ours);
                scale * self.cost(if is_ours { ours } else { theirs }, workload, counted)
            };
            let rounds = Vec::from_iter((0..LOAD_ROUNDS).map(|round| {
                let we_begin = round % 2 == 0;
                let (first, second) = (cost(we_begin), cost(!we_begin));
                if we_begin {
                    (first, second)
                } else {
                    (second, first)
                }
            }));
            let of = |read: fn(&(f64, f64)) -> f64| quartiles(rounds.iter().map(read).collect());
            let [low, ratio, high] = of(|round| round.0 / round.1);
            self.lab.figure(format!(
                "Kernel path: {:.2} {unit}; kube-proxy {:.2}; ratio {ratio:.2} ({low:.2} to {high:.2})",
                of(|round| round.0)[1],
                of(|round| round.1)[1],
            ));
        }
    }

    /// Takes tables off their hooks, or puts them back.
    fn set_dormant(&self, tables: &[&str], is_dormant: bool) {
        let flags = if is_dormant { "{ flags dormant; }" } else { "" };
        for table in tables {
            self.net.node.nft(&format!("add table {table} {flags}"));
        }
    }

    /// Returns the time from the start of `change` until a new connection reaches `pod`.
    fn time(&self, change: impl FnOnce() + Send, front: SocketAddr, pod: &str) -> Duration {
        thread::sleep(millis(150));
        thread::scope(|scope| {
            let began = Instant::now();
            scope.spawn(change);
            self.await_pod(front, pod);
            began.elapsed()
        })
    }

    /// Waits until `front` leads to `pod`. It polls less often as time passes, to take little CPU
    /// from the proxy.
    fn await_pod(&self, front: SocketAddr, pod: &str) {
        let began = Instant::now();
        let answers = || {
            let stream = TcpStream::connect_timeout(&front, millis(2)).ok()?;
            let mut first = [0];
            stream.set_read_timeout(Some(secs(1))).ok()?;
            (stream.peek(&mut first).ok()? == 1 && first == pod.as_bytes()).then_some(())
        };
        self.net.routed.caller.host.enter(|| {
            while answers().is_none() {
                assert!(began.elapsed() < secs(100), "{pod} was never reached");
                thread::sleep((began.elapsed() / 50).max(Duration::from_micros(500)));
            }
        });
    }

    /// The whole machine's seconds of CPU for each of `counted` that two pods exchange through a
    /// ClusterIP.
    fn cost(&self, front: SocketAddr, workload: &str, counted: &str) -> f64 {
        let arguments =
            format!("load {workload} --target {front} --duration 400ms --warmup 0s --json");
        let before = busy_seconds();
        let load = || self.lab.run(binary("ringway-bench"), &arguments);
        let report = self.net.routed.caller.host.enter(load).success();
        let report: Value = serde_json::from_str(&report).unwrap();
        (busy_seconds() - before) / report["outcome"][counted].as_f64().unwrap()
    }

    /// A Service with the one endpoint `a`.
    fn add_probe(&mut self, port: u16) -> (String, SocketAddr) {
        let (name, front) = self.add_slice(port);
        self.api
            .create(SERVICES, &service(&name, json!({"clusterIP": front.ip()})));
        (name, front)
    }

    /// Creates the slice of a future Service, whose address is from the range that the API server
    /// allocates last.
    fn add_slice(&mut self, port: u16) -> (String, SocketAddr) {
        self.probes += 1;
        let name = format!("probe-{}", self.probes);
        self.api.create(
            SLICES,
            &slice(&name, [self.net.routed.a.ips[0]], NODE, port),
        );
        (name, ([10, 96, 0, 1 + self.probes], 80).into())
    }
}

fn service(name: &str, mut spec: Value) -> Value {
    spec["ports"] = json!([{"port": 80}]);
    json!({"metadata": {"name": name}, "spec": spec})
}

fn slice(service: &str, ips: impl IntoIterator<Item = IpAddr>, node: &str, port: u16) -> Value {
    let endpoint = |ip| json!({"addresses": [ip], "nodeName": node, "conditions": {"ready": true}});
    json!({
        "metadata": {"name": service, "labels": {"kubernetes.io/service-name": service}},
        "addressType": "IPv4",
        "ports": [{"name": "", "port": port}],
        "endpoints": ips.into_iter().map(endpoint).collect::<Value>(),
    })
}

fn quartiles(mut values: Vec<f64>) -> [f64; 3] {
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| values[values.len() * quarter / 4])
}

fn spread(mut times: Vec<Duration>) -> String {
    times.sort();
    let (least, median, most) = (times[0], times[times.len() / 2], times[times.len() - 1]);
    format!("{median:.1?} ({least:.1?} to {most:.1?})")
}

/// User, nice, system, interrupt and soft-interrupt time of all cores.
fn busy_seconds() -> f64 {
    let stat = fs::read_to_string("/proc/stat").unwrap();
    let fields: Vec<&str> = stat.split_whitespace().collect();
    let ticks: f64 = [1, 2, 3, 6, 7]
        .iter()
        .map(|&index| fields[index].parse::<f64>().unwrap())
        .sum();
    ticks / rustix::param::clock_ticks_per_second() as f64
}

fn main() -> std::process::ExitCode {
    ringway_tests::main()
}
