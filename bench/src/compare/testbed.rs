//! Runs one workload: chooses cores and ports, and starts a fresh proxy for each run.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::meter::Meter;
use super::network::{self, Network};
use super::process::Process;
use super::proxy::{Candidate, Setup};
use super::workload::{Case, Spec};
use crate::load::{self, Plan, Thread};
use crate::netns::Host;
use crate::report::format::{Kind, Run, Traffic};
use crate::serve::Listeners;
use crate::tls::Connector;
use crate::{Usage, host};

pub(super) struct Cores {
    pub(super) proxy: usize,
    pub(super) generator: Vec<usize>,
}

impl Cores {
    pub(super) fn choose(proxy: Option<usize>, generator: &[usize]) -> Result<Self> {
        let usable = host::usable_cpus()?;
        let mut chosen = proxy.iter().chain(generator);
        if let Some(cpu) = chosen.find(|cpu| !usable.contains(cpu)) {
            bail!(Usage(format!(
                "core {cpu} is not among the usable ones, {usable:?}"
            )));
        }
        let last_free = usable.iter().rfind(|cpu| !generator.contains(cpu));
        let proxy = proxy.or(last_free.copied()).unwrap_or(usable[0]);
        let mut generator = generator.to_vec();
        if generator.is_empty() {
            generator.extend(usable.iter().filter(|&&cpu| cpu != proxy).take(3));
        }
        if generator.is_empty() {
            generator.push(proxy);
        }
        Ok(Self { proxy, generator })
    }
}

/// How the generator, the proxy and the backend are joined. Each run gets a new [`Network`], since a
/// proxy may leave rules or programs behind.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Topology {
    Loopback,
    Veth,
    /// With routes through the balancer, for a packet forwarder.
    Routed,
}

pub(super) struct Testbed<'a> {
    cores: &'a Cores,
    warmup: Duration,
    duration: Duration,
    /// The backend's port; the proxy's ports follow it. They stay the same from run to run, so that
    /// TIME_WAIT entries are reused instead of piling up to the kernel's limit.
    first_port: u16,
    topology: Topology,
}

impl<'a> Testbed<'a> {
    pub(super) fn new(
        spec: &Spec,
        cores: &'a Cores,
        warmup: Duration,
        duration: Duration,
        topology: Topology,
    ) -> Result<Self> {
        // These ports are below the usual ephemeral range, so no outgoing connection can take one.
        let first_port = (0..100)
            .map(|_| fastrand::u16(11_000..29_000))
            .find(|&first| are_free(first, 1 + spec.case.listeners))
            .context("cannot find free ports on 127.0.0.1")?;
        Ok(Self {
            cores,
            warmup,
            duration,
            first_port,
            topology,
        })
    }

    pub(super) fn run(&self, candidate: &Candidate<'_>, case: &Case) -> Result<Run> {
        on_own_thread(|| match self.topology {
            Topology::Loopback | Topology::Veth => self.run_proxy(candidate, case),
            Topology::Routed => self.run_forwarder(candidate, case),
        })
    }

    fn run_proxy(&self, candidate: &Candidate<'_>, case: &Case) -> Result<Run> {
        let steered = || Network::steered(self.cores.proxy, &self.cores.generator);
        let network = (self.topology == Topology::Veth)
            .then(steered)
            .transpose()?;
        let network = network.as_ref();
        let enter = |host: fn(&Network) -> &Host| network.map_or(Ok(()), |it| host(it).enter());
        let (front, back) = match network {
            Some(_) => (network::BALANCER, network::BACKEND),
            None => (Ipv4Addr::LOCALHOST, Ipv4Addr::LOCALHOST),
        };
        let folder = tempfile::Builder::new()
            .prefix("ringway-bench-")
            .tempdir()?;
        let ports = (self.first_port + 1..).take(case.listeners);
        let setup = Setup {
            protocol: case.traffic.kind.protocol(),
            listen: ports.map(|port| (front, port).into()).collect(),
            backend: (back, self.first_port).into(),
            connections: case.traffic.connections,
            tls: case.traffic.tls,
            folder: folder.path(),
        };
        if network.is_none() {
            self.wait_for_ports(case)?;
        }
        enter(|it| &it.backend)?;
        let backends = Listeners::bind(
            &[(setup.protocol, setup.backend)],
            self.cores.generator.len(),
        )?;
        for listeners in &backends {
            listeners.disable_pacing();
        }
        enter(|it| &it.balancer)?;
        let mut process = Process::start(candidate, &setup)?;
        enter(|it| &it.client)?;
        let pid = process.pid().as_raw_pid();
        let run = self.measure(pid, &setup, &backends, &case.traffic);
        process.check_running()?;
        run
    }

    fn run_forwarder(&self, candidate: &Candidate<'_>, case: &Case) -> Result<Run> {
        let folder = tempfile::tempdir()?;
        let front = SocketAddr::from((network::VIP, self.first_port));
        let setup = Setup {
            protocol: case.traffic.kind.protocol(),
            listen: vec![front],
            backend: (network::BACKEND, self.first_port).into(),
            connections: case.traffic.connections,
            tls: case.traffic.tls,
            folder: folder.path(),
        };
        let is_nat = candidate.proxy.is_peer();
        let network = Network::routed(is_nat)?;
        network.backend.enter()?;
        let served = if is_nat { setup.backend } else { front };
        let backends = Listeners::bind(&[(setup.protocol, served)], 1)?;
        network.balancer.enter()?;
        let mut process = Process::start_forwarder(candidate, &setup)?;
        network.client.enter()?;
        // The kernel forwards within the sender's system calls, so the balancer's CPU time cannot
        // be separated. Measure this whole process and its descendants.
        let mut run = self.measure(std::process::id() as i32, &setup, &backends, &case.traffic)?;
        process.check_running()?;
        // These would be the generator's.
        (run.usage.packets, run.usage.wake_ups) = (None, None);
        Ok(run)
    }

    /// Runs the load, and measures the CPU time of process `root` and its descendants.
    fn measure(
        &self,
        root: i32,
        setup: &Setup<'_>,
        backends: &[Listeners],
        traffic: &Traffic,
    ) -> Result<Run> {
        let plan = |traffic, warmup, duration| Plan {
            traffic,
            targets: &setup.listen,
            tls: setup.tls.then(Connector::uniform),
            warmup,
            duration,
            timeout: traffic.kind.default_timeout(),
            threads: self
                .cores
                .generator
                .iter()
                .zip(backends)
                .map(|(&cpu, backend)| Thread {
                    cpu: Some(cpu),
                    backend: Some(backend),
                })
                .collect(),
        };
        let one = Traffic {
            connections: 1,
            ..*traffic
        };
        if traffic.kind == Kind::Idle {
            // Make one connection first, so that memory allocated at start-up or for the first
            // connection is not counted as a cost per connection.
            load::run(&plan(&one, Duration::ZERO, Duration::ZERO), &mut ())?;
        }
        let mut meter = Meter::new(root, self.cores.proxy);
        if self.topology == Topology::Veth {
            meter.count_whole_cores(&self.cores.generator)?;
        }
        let outcome = load::run(&plan(traffic, self.warmup, self.duration), &mut meter)?;
        Ok(Run {
            outcome,
            usage: meter.usage,
        })
    }

    /// Waits until the ports are free. A process that used io_uring holds them briefly after its
    /// exit.
    fn wait_for_ports(&self, case: &Case) -> Result<()> {
        let deadline = Instant::now() + Duration::from_secs(5);
        while !are_free(self.first_port, 1 + case.listeners) {
            if Instant::now() > deadline {
                bail!(
                    "a port from {} up is still in use; does a proxy outlive its command?",
                    self.first_port
                );
            }
            thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }
}

/// Raises the descriptor limit. This process and the proxy each hold two sockets for a connection.
pub(super) fn reserve_descriptors(spec: &Spec) -> Result<()> {
    host::reserve_descriptors(2 * spec.case.traffic.connections + spec.case.listeners + 256)
}

fn are_free(first: u16, count: usize) -> bool {
    let is_free = |at| TcpListener::bind(at).is_ok() && UdpSocket::bind(at).is_ok();
    (first..)
        .take(count)
        .all(|port| is_free((Ipv4Addr::LOCALHOST, port)))
}

/// Runs `work` on a new thread, so that the caller stays in its network namespace.
fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let result = thread::scope(|scope| scope.spawn(work).join());
    result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
