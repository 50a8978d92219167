//! The cluster and the pods that the scenarios run on.

use std::net::SocketAddr;
use std::sync::Mutex;
use std::thread;

use ringway_tests::kube::*;
use ringway_tests::*;
use serde_json::Value;

/// How many scenarios run at once.
const THREADS: usize = 6;

pub(super) type Scenario = (&'static str, fn(&Fixture<'_>));

/// Declares a list of a module's scenarios. Without a name before a colon, it is called `ALL`.
macro_rules! scenarios {
    ($list:ident: $($name:ident),+ $(,)?) => {
        pub(super) const $list: &[super::fixture::Scenario] = &[$((stringify!($name), $name)),+];
    };
    ($($name:ident),+ $(,)?) => {
        scenarios![ALL: $($name),+];
    };
}
pub(super) use scenarios;

#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(clippy::enum_variant_names, reason = "that is kube-proxy's name")]
pub(super) enum Proxy {
    /// Ringway on the proxy path.
    Ringway,
    /// Ringway on the kernel path.
    RingwayKernel,
    KubeProxy,
}

impl Proxy {
    /// Returns the arguments with which Ringway serves every Service on this path.
    pub(super) fn arguments(self) -> &'static str {
        match self {
            Self::Ringway => "--replace-kube-proxy",
            Self::RingwayKernel => "--replace-kube-proxy --service-path kernel",
            Self::KubeProxy => unreachable!("kube-proxy is not Ringway"),
        }
    }
}

/// How pods are attached to the node.
#[derive(Clone, Copy)]
pub(super) enum Layout {
    Routed,
    Bridged,
}

/// A scenario with the layout of pods that it runs on.
pub(super) struct Placed {
    pub(super) name: String,
    body: fn(&Fixture<'_>),
    layout: Layout,
}

impl Placed {
    pub(super) fn new((name, body): Scenario, layout: Layout) -> Self {
        let name = match layout {
            Layout::Routed => format!("{name}::routed"),
            Layout::Bridged => format!("{name}::bridged"),
        };
        Self { name, body, layout }
    }
}

/// A control plane and a node that is registered with it.
#[derive(Clone, Copy)]
pub(super) struct Cluster<'a> {
    pub(super) lab: &'a Lab,
    pub(super) net: &'a Network<'a>,
    pub(super) api: &'a ControlPlane<'a>,
}

/// A cluster with its proxy running, and the pods of one layout.
pub(super) struct Fixture<'a> {
    pub(super) net: &'a Network<'a>,
    pub(super) api: &'a ControlPlane<'a>,
    pub(super) proxy: Proxy,
    pub(super) a: &'a Pod,
    pub(super) b: &'a Pod,
    pub(super) r: &'a Pod,
    /// The three hosts that call Services: a pod, the node itself, and an outside client.
    pub(super) pod: &'a Host,
    pub(super) node: &'a Host,
    pub(super) client: &'a Host,
}

pub(super) fn local_policy() -> Value {
    json!({"spec": {"externalTrafficPolicy": "Local"}})
}

impl<'a> Cluster<'a> {
    pub(super) fn with(lab: &Lab, test: impl FnOnce(Cluster<'_>)) {
        let net = &Network::build(lab);
        let api = &ControlPlane::start(lab, &net.control, net.control_ip);
        api.create_node(NODE, &net.node_ips, &Network::POD_NETWORKS);
        test(Cluster { lab, net, api });
    }

    pub(super) fn ringway(&self, arguments: &str) -> Launch<'a> {
        let role =
            format!("run --kubernetes node --kubeconfig proxy.kubeconfig --node-name {NODE}");
        self.lab
            .ringway(&role)
            .args(arguments)
            .on_engine()
            .workers(2)
    }

    /// Returns a fixture with the routed pods.
    pub(super) fn fixture(&self, proxy: Proxy) -> Fixture<'a> {
        self.fixture_with(proxy, &self.net.routed)
    }

    pub(super) fn fixture_with(&self, proxy: Proxy, pods: &'a Pods) -> Fixture<'a> {
        let Self { net, api, .. } = *self;
        Fixture {
            net,
            api,
            proxy,
            a: &pods.a,
            b: &pods.b,
            r: &net.remote,
            pod: &pods.caller.host,
            node: net.node,
            client: &net.client,
        }
    }

    /// Runs the selected ones of `scenarios`, several at a time. A failure stops no other.
    pub(super) fn run_concurrently(&self, proxy: Proxy, scenarios: &[Placed]) {
        let queue = Mutex::new(scenarios.iter());
        let next = || queue.lock().unwrap().next();
        let work = || {
            while let Some(Placed { name, body, layout }) = next() {
                let pods = match layout {
                    Layout::Routed => &self.net.routed,
                    Layout::Bridged => &self.net.bridged,
                };
                let run = || {
                    self.lab
                        .scenario(name, || body(&self.fixture_with(proxy, pods)))
                };
                // The thread's name labels a panic, which `Lab::scenario` has recorded.
                thread::scope(|scope| {
                    let named = thread::Builder::new().name(name.clone());
                    _ = named.spawn_scoped(scope, run).unwrap().join();
                });
            }
        };
        thread::scope(|scope| {
            for _ in 0..THREADS {
                scope.spawn(work);
            }
        });
    }

    /// Runs the selected ones of `scenarios` one after another, with the routed pods.
    pub(super) fn run_in_turn(&self, proxy: Proxy, scenarios: &[Scenario]) {
        for (name, body) in scenarios {
            self.lab.scenario(name, || body(&self.fixture(proxy)));
        }
    }
}

impl<'a> Fixture<'a> {
    /// Returns the expected value where proxying differs from DNAT, ours or kube-proxy's.
    pub(super) fn by_path<T>(&self, proxied: T, translated: T) -> T {
        match self.proxy {
            Proxy::Ringway => proxied,
            Proxy::RingwayKernel | Proxy::KubeProxy => translated,
        }
    }

    /// Returns the expected value where Ringway differs from kube-proxy on both paths.
    pub(super) fn either<T>(&self, ringway: T, kube_proxy: T) -> T {
        match self.proxy {
            Proxy::Ringway | Proxy::RingwayKernel => ringway,
            Proxy::KubeProxy => kube_proxy,
        }
    }

    /// Creates a ClusterIP Service with these endpoints. See [`KubeService::create`].
    #[track_caller]
    pub(super) fn service(&self, patch: Value, endpoints: &[Endpoint]) -> KubeService<'a> {
        let service = KubeService::create(self.api, patch);
        service.set_endpoints(endpoints);
        service
    }

    /// Creates a LoadBalancer Service with these endpoints. See [`KubeService::exposed`].
    #[track_caller]
    pub(super) fn exposed(&self, patch: Value, endpoints: &[Endpoint]) -> KubeService<'a> {
        let service = KubeService::exposed(self.api, patch);
        service.set_endpoints(endpoints);
        service
    }

    pub(super) fn node_port(&self, service: &KubeService<'_>) -> Fronts {
        service.node_port(self.net.node_ips)
    }

    /// The NodePort, the external IP and the load balancer's IP.
    pub(super) fn outer_fronts(&self, service: &KubeService<'_>) -> [Fronts; 3] {
        [
            self.node_port(service),
            service.external_ip(),
            service.load_balancer_ip(),
        ]
    }

    /// Waits for this result of a [`survey`], over both protocols and in both families.
    #[track_caller]
    pub(super) fn expect(&self, from: &Host, fronts: Fronts, result: &str) {
        for protocol in Protocol::BOTH {
            self.expect_over(protocol, from, &fronts, result);
        }
    }

    #[track_caller]
    pub(super) fn expect_over(
        &self,
        protocol: Protocol,
        from: &Host,
        fronts: &[SocketAddr],
        result: &str,
    ) {
        for &front in fronts {
            eventually_eq(
                &format!("{protocol:?} to {front}"),
                || survey(from, protocol, front),
                result,
            );
        }
    }

    /// Waits until callers are turned away by a rule. The proxy can only tell who a caller is once
    /// it has accepted the connection.
    #[track_caller]
    pub(super) fn expect_denied(&self, from: &Host, fronts: &[SocketAddr]) {
        self.expect_over(Protocol::Tcp, from, fronts, self.by_path("reset", "silent"));
        self.expect_over(Protocol::Udp, from, fronts, "silent");
    }

    /// Returns once the proxy has acted on all Services and slices so far.
    #[track_caller]
    pub(super) fn catch_up(&self) {
        let marker = self.service(serde_json::json!({}), &[self.a.ready()]);
        self.expect_over(Protocol::Tcp, self.pod, &marker.cluster_ip(), "a:caller");
    }
}
