//! How long `ringway upgrade` holds up traffic, with many connections, flows or ports.
//! `tests/bench upgrade` runs this.

use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use ringway_tests::*;
use rustix::event::epoll;
use rustix::process::Resource;

const UPGRADES: usize = 20;
/// How many timestamps are sent each millisecond. They go over sessions far apart, so that any
/// frozen batch gets some.
const STAMPS: usize = 10;
const STRIDE: usize = 7_919;
/// The first listener's port, below the ephemeral range.
const FIRST_PORT: u16 = 22_100;
const FIRST_CLIENT_PORT: u16 = 2_000;
const MAX_HOLD: Duration = Duration::from_millis(50);

/// What the process serves. Flows and new connections are spread over the ports.
struct Size {
    connections: usize,
    flows: usize,
    tcp_ports: usize,
    udp_ports: usize,
}

const SMALL: Size = Size {
    connections: 100,
    flows: 100,
    tcp_ports: 1,
    udp_ports: 1,
};

/// The longest delay since it was last read.
#[derive(Default)]
struct Worst(AtomicU64);

impl Worst {
    fn note(&self, delay: Duration) {
        self.0.fetch_max(delay.as_micros() as u64, Relaxed);
    }

    fn time(&self, action: impl FnOnce()) {
        let began = Instant::now();
        action();
        self.note(began.elapsed());
    }

    fn take(&self) -> Duration {
        Duration::from_micros(self.0.swap(0, Relaxed))
    }
}

/// Stops the other threads, after a panic too.
struct SetOnDrop<'a>([&'a AtomicBool; 2]);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        for flag in &self.0 {
            flag.store(true, Relaxed);
        }
    }
}

#[apply(both_engines)]
fn connections(lab: &Lab) {
    measure(
        lab,
        Size {
            connections: 9_000,
            ..SMALL
        },
    );
}

#[apply(both_engines)]
fn flows(lab: &Lab) {
    measure(
        lab,
        Size {
            flows: 14_000,
            ..SMALL
        },
    );
}

#[apply(both_engines)]
fn tcp_ports(lab: &Lab) {
    measure(
        lab,
        Size {
            tcp_ports: 10_000,
            ..SMALL
        },
    );
}

#[apply(both_engines)]
fn udp_ports(lab: &Lab) {
    measure(
        lab,
        Size {
            flows: 5_000,
            udp_ports: 10_000,
            ..SMALL
        },
    );
}

/// Measures how long 200 clients of one port take while accepts are throttled. No upgrade is
/// involved.
#[apply(both_engines)]
fn rationing(lab: &Lab) {
    lab.needs_descriptors(8_192);
    let backend = Backend::new();
    let service = Service::tcp([&backend]).on(range(1_000));
    let ringway = lab
        .launch(service)
        .limit(Resource::Nofile, 8_192, 8_192)
        .start();
    let front = port(0, 1);
    let mut held = Vec::new();
    for descriptors in [5_026, 6_426] {
        let missing = (descriptors - ringway.descriptors()) / 2;
        held.extend((0..missing).map(|_| backend.connect(front)));
        let began = Instant::now();
        let crowd = Vec::from_iter((0..200).map(|_| Conn::open(front)));
        held.extend(crowd.into_iter().map(|client| (client, backend.accept())));
        let took = began.elapsed();
        lab.figure(format_args!(
            "with {descriptors} descriptors in use: {took:.1?}"
        ));
        assert!(took < millis(500));
    }
}

fn range(ports: usize) -> String {
    let last = FIRST_PORT + ports as u16 - 1;
    match ports {
        1 => format!("127.0.0.1:{FIRST_PORT}"),
        _ => format!("127.0.0.1:{FIRST_PORT}-{last}"),
    }
}

/// Returns the port for this turn. Successive turns get ports far apart.
fn port(turn: usize, ports: usize) -> SocketAddr {
    SocketAddr::new(FRONT.ip(), FIRST_PORT + (turn * STRIDE % ports) as u16)
}

fn open_flow(index: usize, ports: usize) -> UdpSocket {
    let client = UdpSocket::bind(("127.0.0.2", FIRST_CLIENT_PORT + index as u16)).unwrap();
    client.connect(port(index, ports)).unwrap();
    client.set_read_timeout(Some(TIMEOUT)).unwrap();
    client.send(&[0]).unwrap();
    client.recv(&mut [0]).unwrap();
    client
}

fn measure(lab: &Lab, size: Size) {
    let descriptors = 2 * size.connections + size.flows + size.tcp_ports + size.udp_ports;
    lab.needs_descriptors(descriptors as u64 + 1_000);
    let (backend, echo, udp) = (Backend::new(), Server::echo(), UdpServer::echo());
    let ringway = lab.start(format!(
        "{}{}{}",
        Service::tcp([&backend]),
        Service::tcp([&echo])
            .named("short")
            .on(range(size.tcp_ports)),
        Service::udp([&udp])
            .named("udp")
            .on(range(size.udp_ports))
            .listener("udp_idle_timeout = '1h'")
    ));
    let pairs = (0..size.connections).map(|_| backend.connect(FRONT));
    let ends = Vec::from_iter(pairs.flat_map(<[Conn; 2]>::from));
    let flows = Vec::from_iter((0..size.flows).map(|index| open_flow(index, size.udp_ports)));
    let stop = AtomicBool::new(false);
    let epoch = Instant::now();
    let [open, new, datagram]: [Worst; 3] = Default::default();
    let [sent, echoed]: [AtomicU64; 2] = Default::default();
    let repeat = |step: &mut dyn FnMut()| {
        while !stop.load(Relaxed) {
            step();
            thread::sleep(millis(1));
        }
    };
    let stamp = || (epoch.elapsed().as_micros() as u64).to_le_bytes();
    let age = |stamp| epoch.elapsed() - Duration::from_micros(u64::from_le_bytes(stamp));
    let mut senders = (0..).map(|turn: usize| &ends[turn * STRIDE % ends.len()]);
    let mut clients = (0..).map(|turn: usize| &flows[turn * STRIDE % flows.len()]);
    let mut fronts = (0..).map(|turn| port(turn, size.tcp_ports));
    let mut send_stamps = || {
        for (end, client) in senders.by_ref().zip(&mut clients).take(STAMPS) {
            end.send(stamp());
            client.send(&stamp()).unwrap();
            sent.fetch_add(1, Relaxed);
        }
    };
    let arrivals = watch(ends.iter().map(Conn::io));
    let replies = watch(&flows);
    let has_ended = AtomicBool::new(false);

    let (mut quiet, mut upgrading) = (Vec::new(), Vec::new());
    thread::scope(|scope| {
        let _ended = SetOnDrop([&stop, &has_ended]);
        scope.spawn(|| repeat(&mut send_stamps));
        scope.spawn(|| repeat(&mut || new.time(|| Conn::open(fronts.next().unwrap()).ping())));
        scope.spawn(|| {
            receive(&arrivals, &has_ended, |index| {
                open.note(age(ends[index].read(8).try_into().unwrap()));
            })
        });
        scope.spawn(|| {
            receive(&replies, &has_ended, |index| {
                let mut stamp = [0; 8];
                flows[index].recv(&mut stamp).unwrap();
                datagram.note(age(stamp));
                echoed.fetch_add(1, Relaxed);
            })
        });
        for _ in 0..UPGRADES {
            thread::sleep(millis(500));
            quiet.push([open.take(), new.take(), datagram.take()]);
            let old = ringway.status()["pid"].clone();
            let began = Instant::now();
            ringway.admin("upgrade").success();
            let upgraded = began.elapsed();
            eventually("the old process has ended", || handover::has_ended(&old));
            let ended = began.elapsed();
            thread::sleep(millis(200));
            upgrading.push([open.take(), new.take(), datagram.take(), upgraded, ended]);
        }
        stop.store(true, Relaxed);
        thread::sleep(millis(500));
    });
    ringway.expect_metric(
        "ringway_connections_active{listener=main}",
        size.connections,
    );
    ringway.expect_metric("ringway_udp_flows_active", size.flows);
    let sent = sent.into_inner();
    let lost = sent - echoed.into_inner();
    lab.figure(format_args!("{lost} of {sent} datagrams were lost"));

    let subjects = [
        "an open connection's longest delay",
        "a new connection's",
        "a UDP round trip's",
        "the command takes",
        "the old process is gone after",
    ];
    let spread = |mut times: Vec<Duration>| {
        times.sort();
        (times[UPGRADES / 2], times[UPGRADES - 1])
    };
    let [open, new, datagram, _, ended] = std::array::from_fn::<_, 5, _>(|column| {
        let (median, most) = spread(upgrading.iter().map(|row| row[column]).collect());
        let between = (column < 3).then(|| spread(quiet.iter().map(|row| row[column]).collect()));
        let between = between.map_or(String::new(), |(median, most)| {
            format!(" (between upgrades {median:.1?} and {most:.1?})")
        });
        let subject = subjects[column];
        lab.figure(format_args!(
            "{subject}: median {median:.1?}, most {most:.1?}{between}"
        ));
        most
    });
    assert_eq!(lost, 0);
    assert!(open.max(new).max(datagram) < MAX_HOLD && ended < secs(3));
}

fn watch(sockets: impl IntoIterator<Item: AsFd>) -> OwnedFd {
    let watcher = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
    for (index, socket) in (0..).zip(sockets) {
        let data = epoll::EventData::new_u64(index);
        epoll::add(&watcher, socket, data, epoll::EventFlags::IN).unwrap();
    }
    watcher
}

/// Calls `read` with the index of each socket that is readable, until `stop`.
fn receive(watcher: &OwnedFd, stop: &AtomicBool, read: impl Fn(usize)) {
    let mut events = Vec::with_capacity(1_024);
    while !stop.load(Relaxed) {
        let timeout = millis(100).try_into().unwrap();
        let room = rustix::buffer::spare_capacity(&mut events);
        let _ = epoll::wait(watcher, room, Some(&timeout));
        for event in events.drain(..) {
            read(event.data.u64() as usize);
        }
    }
}

fn main() -> std::process::ExitCode {
    ringway_tests::main()
}
