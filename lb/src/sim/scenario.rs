//! One run: two workers with random settings, clients, reloads and handovers, then a check for
//! leaks.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::datagram::{DatagramLog, DatagramSocket};
use super::engine::SimIo;
use super::handover::Driver;
use super::kernel::{Kernel, Object};
use super::stream::{Link, Stream};
use crate::context::{Command, Shared};
use crate::io::Fd;
use crate::proxy_header::{self, Addresses, Tlvs, Version};
use crate::stats::{Counter, Direction, DropReason};
use crate::worker::Worker;
use crate::*;

const WORKERS: usize = 2;
const TCP_PORT: SocketAddr = SocketAddr::new(
    std::net::IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 1)),
    80,
);
/// Far more steps than any run needs.
const TIMEOUT: usize = 200_000;

pub(super) struct Scenario {
    kernel: Rc<RefCell<Kernel>>,
    rng: Rng,
    shared: Arc<Shared>,
    workers: Vec<Worker<SimIo>>,
    driver: Driver,
    ended: Arc<Ended>,
    snapshot: Snapshot,
    listener: Listener,
    ports: Vec<Key<Port>>,
    backends: Vec<Arc<Backend>>,
    backend_limit: Option<u32>,
    tcp_fd: Fd,
    udp_fd: Fd,
}

pub(super) struct Outcome {
    pub(super) seen: BTreeSet<&'static str>,
    pub(super) trace: u64,
}

#[derive(Default)]
struct Ended(Counter);

impl Scenario {
    pub(super) fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let backends: Vec<_> = (1..=3)
            .map(|n| Backend::new("", ([10, 0, 0, n], 8080).into(), WORKERS))
            .collect();
        let mut snapshot = Snapshot {
            report_sessions: true,
            ..Snapshot::default()
        };
        let pool = snapshot.pools.insert(Pool::new(
            PoolState::new(""),
            PoolSettings::default(),
            Vec::new(),
        ));
        let listener = random_listener(&mut rng, pool);
        let mut kernel = Kernel {
            rng: rng.fork(),
            now: Time(1_000_000),
            fault_odds: [5, 20, 200][rng.usize(..3)],
            objects: BTreeMap::new(),
            streams: Vec::new(),
            log: DatagramLog::default(),
            udp_headers: listener.send_proxy_udp.is_some(),
            dead_backends: backends[..rng.usize(..2)]
                .iter()
                .map(|b| b.address)
                .collect(),
            may_abort: false,
            seen: BTreeSet::new(),
            trace: 0,
        };
        let tcp = kernel.open(Object::Listener(VecDeque::new()));
        let udp = kernel.open(Object::Datagram(DatagramSocket::default()));
        let [tcp_fd, udp_fd] = [&tcp, &udp].map(Fd::of);
        let ports = [
            (Protocol::Tcp, Host::Ip(TCP_PORT.ip()), tcp),
            (Protocol::Udp, Host::Any, udp),
        ]
        .map(|(protocol, host, fd)| {
            let address = ListenAddress {
                protocol,
                host,
                port: TCP_PORT.port(),
            };
            let socket = Arc::new(ListenSocket::new(address, vec![fd.into()]));
            snapshot
                .ports
                .insert(Port::new(socket, Arc::new(listener.clone())))
        });

        let kernel = Rc::new(RefCell::new(kernel));
        let ended = Arc::new(Ended::default());
        let shared = Arc::new(Shared::new(WORKERS, ended.clone()).unwrap());
        shared.budget.set_descriptors([8, 24, 1000][rng.usize(..3)]);
        let workers =
            (0..WORKERS).map(|index| Worker::new(SimIo::new(&kernel), index, shared.clone()));
        let mut scenario = Self {
            workers: workers.collect(),
            backend_limit: (rng.u8(..3) == 0).then(|| rng.u32(1..4)),
            ports: ports.into(),
            driver: Driver::default(),
            kernel,
            rng,
            shared,
            ended,
            snapshot,
            listener,
            backends,
            tcp_fd,
            udp_fd,
        };
        scenario.reload();
        scenario
    }

    pub(super) fn run(mut self) -> Outcome {
        let hands_over = self.rng.bool();
        for _ in 0..400 {
            match self.rng.u8(..100) {
                0..=3 => self.connect_client(),
                4..=9 => self.send_datagrams(),
                10 => self.reload(),
                11..=14 if hands_over => self.driver.begin(&self.shared, &mut self.rng),
                _ => {}
            }
            self.step();
        }
        self.step_until("the hand-over has ended", |this| this.driver.is_idle());
        let cut_short = self.rng.u8(..8) == 0;
        if !cut_short {
            self.step_until("every connection has ended", Self::is_idle);
            self.check_datagram_counts();
        }
        self.kernel.borrow_mut().may_abort = true;
        self.shared.broadcast(|| Command::Stop);
        self.step_until("the workers have stopped", |this| {
            this.workers.iter().all(Worker::has_stopped)
        });
        self.check_all_is_given_back();
        let kernel = self.kernel.borrow();
        Outcome {
            seen: kernel.seen.clone(),
            trace: kernel.trace,
        }
    }

    fn step(&mut self) {
        {
            let kernel = &mut *self.kernel.borrow_mut();
            kernel.now = kernel.now + Duration::from_micros(self.rng.u64(..4000));
            for stream in kernel.streams.iter_mut().filter(|_| self.rng.u8(..3) == 0) {
                stream.step(&mut kernel.rng, kernel.now);
            }
            self.driver.step(&self.shared, kernel);
        }
        let worker = &mut self.workers[self.rng.usize(..WORKERS)];
        worker.turn();
        for (slot, fd) in Vec::from_iter(worker.client_fds()) {
            worker.cx.io.note_client(slot, fd);
        }

        worker.cx.io.check_buffers();
        self.kernel.borrow().check_memory();
        let stats = &self.listener.state.stats;
        assert!(
            stats.connections_active.get() <= self.listener.max_connections.unwrap_or(u32::MAX)
        );
        assert!(stats.flows_active.get() <= self.listener.udp_max_flows.get());
        for backend in &self.backends {
            assert!(backend.stats.active.get() <= self.backend_limit.unwrap_or(u32::MAX));
        }
    }

    fn step_until(&mut self, goal: &str, reached: impl Fn(&Self) -> bool) {
        for _ in 0..TIMEOUT {
            if reached(self) {
                return;
            }
            self.step();
        }
        panic!("stuck before {goal}");
    }

    fn is_idle(&self) -> bool {
        let kernel = &mut *self.kernel.borrow_mut();
        let streams_are_closed = kernel
            .streams
            .iter()
            .all(|stream| stream.link == Link::Closed);
        let stats = &self.listener.state.stats;
        let drops: u64 = DropReason::ALL
            .iter()
            .map(|&cause| stats.traffic.sum(|t| &t.drops[cause]))
            .sum();
        let accounted = kernel.log.requests_forwarded + drops;
        assert!(
            accounted <= kernel.log.requests_sent,
            "a request was counted twice"
        );
        streams_are_closed
            && accounted == kernel.log.requests_sent
            && self.shared.budget.flows.get() == 0
    }

    fn connect_client(&mut self) {
        let kernel = &mut *self.kernel.borrow_mut();
        let peer = SocketAddr::from(([203, 0, 113, self.rng.u8(..3)], self.rng.u16(1024..)));
        let header = |version, source| {
            let addresses = Addresses {
                source,
                destination: TCP_PORT,
            };
            proxy_header::encode(version, Protocol::Tcp, addresses, &Tlvs::default())
        };
        let mut stream = Stream::new(&mut self.rng, Link::Up);
        let mut client = peer;
        if self.listener.accept_proxy_from.contains(peer.ip()) {
            client = ([198, 51, 100, 7], self.rng.u16(..)).into();
            stream.preface = header([Version::V1, Version::V2][self.rng.usize(..2)], client);
        }
        if let Some(version) = self.listener.send_proxy {
            stream.header_for_backend = header(version, client);
        }
        let index = kernel.streams.len();
        kernel.streams.push(stream);
        if let Object::Listener(queue) = kernel.object(self.tcp_fd) {
            queue.push_back((index, peer));
        }
    }

    fn send_datagrams(&mut self) {
        let kernel = &mut *self.kernel.borrow_mut();
        if let Some(Object::Datagram(shard)) = kernel.objects.get_mut(&self.udp_fd) {
            kernel.log.send_burst(&mut self.rng, shard);
        }
    }

    /// Changes the pool's members and method, and replaces the listener with an equal one.
    fn reload(&mut self) {
        let rng = &mut self.rng;
        let mut members = Vec::new();
        for backend in &self.backends {
            let status = [
                Status::Up,
                Status::Up,
                Status::Up,
                Status::Draining,
                Status::Down,
            ][rng.usize(..5)];
            let member = Member {
                status,
                weight: rng.u32(1..4),
                backup: rng.u8(..4) == 0,
                max_connections: self.backend_limit,
                ..Member::new(backend.clone())
            };
            if rng.u8(..8) > 0 {
                members.push(member);
            }
        }
        let closes = rng.u8(..40) == 0;
        self.kernel.borrow_mut().may_abort |= closes;
        let methods = [
            Balance::RoundRobin,
            Balance::LeastConnections,
            Balance::Maglev,
            Balance::First { failback: false },
        ];
        let settings = PoolSettings {
            // Building a Maglev table is slow without optimisation.
            balance: methods[[0, 0, 0, 1, 1, 1, 3, 3, 3, 2][rng.usize(..10)]],
            connect_timeout: Duration::from_millis(300),
            queue_timeout: Duration::from_secs(2),
            on_backend_removed: if closes { OnLoss::Close } else { OnLoss::Drain },
            on_backend_down: if closes { OnLoss::Close } else { OnLoss::Drain },
            ..PoolSettings::default()
        };
        let key = self.listener.pool;
        let state = self.snapshot.pools.get(key).unwrap().state().clone();
        self.snapshot
            .pools
            .replace(key, Pool::new(state, settings, members));
        let listener = Arc::new(self.listener.clone());
        for &key in &self.ports {
            let socket = self.snapshot.ports.get(key).unwrap().socket.clone();
            self.snapshot
                .ports
                .replace(key, Port::new(socket, listener.clone()));
        }
        self.shared.publish(self.snapshot.clone());
    }

    fn check_datagram_counts(&self) {
        let traffic = &self.listener.state.stats.traffic;
        let counted = traffic.sum(|t| &t.forwarded.datagrams[Direction::ToBackend]);
        assert_eq!(counted, self.kernel.borrow().log.requests_forwarded);
    }

    fn check_all_is_given_back(&self) {
        let kernel = self.kernel.borrow();
        // Idle pipes go at the next tick.
        let is_leak = |object: &&Object| !matches!(object, Object::Pipe(bytes) if bytes.is_empty());
        assert_eq!(
            kernel.objects.values().filter(is_leak).count(),
            2,
            "a descriptor leaked"
        );
        assert!(
            self.workers.iter().all(|worker| worker.cx.io.is_quiet()),
            "an operation leaked"
        );
        let stats = &self.listener.state.stats;
        let gauges = [
            &stats.connections_active,
            &stats.flows_active,
            &self.shared.budget.connections,
            &self.shared.budget.flows,
        ];
        let mut gauges = gauges
            .into_iter()
            .chain(self.backends.iter().map(|b| &*b.stats.active));
        assert!(gauges.all(|gauge| gauge.get() == 0), "a count leaked");
        assert_eq!(
            self.snapshot
                .pools
                .get(self.listener.pool)
                .unwrap()
                .state()
                .queued(),
            0
        );
        assert_eq!(
            self.ended.0.get(),
            stats.connections.get() + stats.flows.get(),
            "a session went unreported"
        );
    }
}

impl Observer for Ended {
    fn notice(&self, _: WorkerEvent) {}

    fn session_ended(&self, _: Session, _: CloseReason) {
        self.0.add(1);
    }
}

fn random_listener(rng: &mut Rng, pool: Key<Pool>) -> Listener {
    let trusted = ["203.0.113.0/31".parse().unwrap()];
    Listener {
        send_proxy: [None, Some(Version::V1), Some(Version::V2)][rng.usize(..3)],
        send_proxy_udp: rng.bool().then_some(DatagramHeader::Every),
        accept_proxy_from: trusted.into_iter().filter(|_| rng.bool()).collect(),
        max_connections: (rng.u8(..4) == 0).then_some(3),
        max_connections_per_client: (rng.u8(..4) == 0).then_some(2),
        udp_idle_timeout: Duration::from_millis(rng.u64(20..500)),
        udp_max_flows: NonZeroU32::new([1, 4, 100][rng.usize(..3)]).unwrap(),
        udp_replies: [None, None, Some(0), Some(1)][rng.usize(..4)],
        udp_requests: NonZeroU32::new([0, 0, 1, 5][rng.usize(..4)]),
        ..Listener::new(ListenerState::new("", WORKERS), pool)
    }
}
