//! Containers, odd hosts, restarts and second instances.

use std::net::SocketAddr;
use std::num::NonZero;
use std::thread;

use ringway_tests::*;
use rustix::process::Resource;
use rustix::thread::{
    CapabilitiesSecureBits, CpuSet, sched_getcpu, sched_setaffinity, set_capabilities_secure_bits,
};

/// The errors with which Docker and the sysctl, Podman, a limit on locked memory, and an old kernel
/// refuse io_uring.
const REFUSALS: [(i32, &str); 4] = [
    (libc::EPERM, "seccomp"),
    (libc::ENOSYS, "seccomp"),
    (libc::ENOMEM, "lock"),
    (libc::EINVAL, "6.1"),
];

#[apply(one_engine)]
fn auto_prefers_io_uring(lab: &Lab) {
    lab.needs_io_uring();
    lab.start(Service::tcp([unused()]))
        .expect_metric("ringway_engine_info{engine=io_uring}", 1);
}

#[apply(one_engine)]
fn where_io_uring_is_refused_auto_uses_epoll_and_says_why(lab: &Lab) {
    let backend = Server::echo();
    for (errno, cause) in REFUSALS {
        let ringway = lab
            .launch(Service::tcp([&backend]))
            .refusing(Refusal::IoUring(errno))
            .start();
        Conn::open(FRONT).ping();
        ringway.expect_metric("ringway_engine_info{engine=epoll}", 1);
        ringway.expect_log(&["epoll", cause]);
        assert!(
            ringway.status().to_string().contains(cause),
            "{}",
            ringway.status()
        );
        assert!(ringway.admin("status").success().contains(cause));
    }
}

#[apply(one_engine)]
fn where_io_uring_is_refused_insisting_on_it_fails_with_the_cause(lab: &Lab) {
    for (errno, cause) in REFUSALS {
        let launch = lab.launch(Service::tcp([unused()])).args("--io io_uring");
        launch
            .refusing(Refusal::IoUring(errno))
            .finish()
            .failure(1, &["io_uring", cause]);
    }
}

#[apply(one_engine)]
fn workers_follow_the_cpus_and_their_affinity(lab: &Lab) {
    let workers = || {
        lab.ringway(&format!("run --listen tcp://{FRONT} --to {}", unused()))
            .start()
            .metric("ringway_workers")
    };
    assert_eq!(workers(), thread::available_parallelism().unwrap().get());

    let mut one_cpu = CpuSet::new();
    one_cpu.set(sched_getcpu());
    sched_setaffinity(None, &one_cpu).unwrap();
    assert_eq!(workers(), 1);
}

/// The quota is only written where Ringway reads it, in the layouts of both cgroup versions.
#[apply(one_engine)]
fn workers_follow_a_small_cpu_quota(lab: &Lab) {
    if thread::available_parallelism().ok() == NonZero::new(1) {
        skip("needs two CPUs");
    }
    let cgroups = std::fs::read_to_string("/proc/self/cgroup").unwrap();
    for group in cgroups.lines().filter_map(|line| line.rsplit(':').next()) {
        lab.write(&format!("cgroup{group}/cgroup.controllers"), "cpu\n");
        lab.write(&format!("cgroup{group}/cpu.max"), "50000 100000\n");
        lab.write(&format!("cgroup/cpu{group}/cpu.cfs_quota_us"), "50000\n");
        lab.write(&format!("cgroup/cpu{group}/cpu.cfs_period_us"), "100000\n");
    }
    lab.mount("--bind cgroup /sys/fs/cgroup");
    let ringway = lab
        .ringway(&format!("run --listen tcp://{FRONT} --to {}", unused()))
        .start();
    ringway.expect_metric("ringway_workers", 1);
}

#[apply(both_engines)]
fn the_descriptor_limit_is_raised_and_sizes_no_table(lab: &Lab) {
    let backend = Server::echo();
    let highest = rustix::process::getrlimit(Resource::Nofile)
        .maximum
        .unwrap();
    let [low, high] = [512, highest].map(|limit| {
        let ringway = lab
            .launch(Service::tcp([&backend]))
            .limit(Resource::Nofile, 256, limit)
            .start();
        Conn::open(FRONT).ping();
        assert_eq!(
            ringway.proc_number("limits", "Max open files") as u64,
            limit
        );
        // The kernel's descriptor table is grown at start, but only to a bound.
        assert!(ringway.proc_number("status", "FDSize:") <= 1 << 21);
        ringway.resident_bytes()
    });
    assert!(high < low + MIB, "{low} bytes resident became {high}");
}

#[apply(both_engines)]
fn without_ipv6_a_bare_port_serves_ipv4(lab: &Lab) {
    let host = lab.host();
    let backend = Server::echo();
    let _udp_backend = UdpServer::echo_at(backend.addr);
    let launch = || {
        lab.launch(Service::tcp_and_udp([&backend]).on(format!(":{PORT}")))
            .args("--healthz-bind-address :7256")
    };
    let serves = |launch: Launch| {
        let ringway = launch.start();
        Conn::open(FRONT).ping();
        Udp::client(FRONT.ip()).ping(FRONT);
        assert_eq!(ringway.probe("/healthz"), 200);
    };
    serves(launch().refusing(Refusal::Ipv6Sockets(libc::EAFNOSUPPORT)));
    host.sysctl("net.ipv6.conf.all.disable_ipv6", "1");
    serves(launch());
}

#[apply(both_engines)]
fn a_restart_right_after_sigkill_binds_its_ports(lab: &Lab) {
    let backend = Server::echo();
    let _udp_backend = UdpServer::echo_at(backend.addr);
    let mut orphans = Vec::new();
    for _ in 0..15 {
        let mut ringway = lab.start(Service::tcp_and_udp([&backend]).listener("shards = 2"));
        for _ in 0..4 {
            orphans.push(Conn::open(FRONT));
            orphans.last().unwrap().ping();
            Udp::client(FRONT.ip()).ping(FRONT);
        }
        assert_eq!(ringway.probe("/healthz"), 200);
        ringway.kill();
    }
}

#[apply(both_engines)]
fn a_second_instance_does_not_share_the_ports(lab: &Lab) {
    let first = Server::named("first");
    let second = unused();
    let _udp_first = UdpServer::named_at("first", first.addr);
    for shards in ["shards = 1", "shards = 2"] {
        let _ringway = lab.start(Service::tcp_and_udp([&first]).listener(shards));
        for service in [Service::tcp([second]), Service::udp([second])] {
            lab.launch(service.listener(shards))
                .finish()
                .failure(1, &[&PORT.to_string(), "in use"]);
        }
        assert_eq!(tally(greetings(FRONT, 8)), "first=8");
        assert_eq!(
            tally((0..8).map(|_| Udp::client(FRONT.ip()).ask(FRONT))),
            "first=8"
        );
    }
}

#[apply(both_engines)]
fn a_client_and_a_backend_on_other_hosts_are_joined(lab: &Lab) {
    let (clients, front_link) = lab.host().add_neighbour();
    let (backends, back_link) = lab.host().add_neighbour();
    for family in 0..2 {
        let backend =
            backends.enter(|| Server::echo_at(SocketAddr::new(back_link.far[family], 80)));
        let _ringway = lab.start(Service::tcp([&backend]).on(":80"));
        let client = clients.enter(|| Conn::open(SocketAddr::new(front_link.near[family], 80)));
        client.stream_to(&client, 16 * MIB);
    }
}

#[apply(both_engines)]
fn by_default_it_needs_no_privilege_and_leaves_the_host_alone(lab: &Lab) {
    let host = lab.host();
    let backend = Server::echo();
    let state = || {
        [
            host.ip("route show table all"),
            host.ip("rule"),
            host.nft("list ruleset"),
        ]
    };
    let before = state();
    let _udp_backend = UdpServer::echo_at(backend.addr);
    let _ringway = start_unprivileged(lab, lab.launch(Service::tcp_and_udp([&backend])));

    let client = Conn::open(FRONT);
    client.stream_to(&client, 16 * MIB);
    Udp::client(FRONT.ip()).ping(FRONT);
    assert_eq!(state(), before);
}

#[apply(one_engine)]
fn under_any_limit_on_locked_memory_auto_serves(lab: &Lab) {
    let backend = Server::echo();
    for limit in [0, 64 * 1024] {
        let launch = lab
            .launch(Service::tcp([&backend]))
            .limit(Resource::Memlock, limit, limit);
        let ringway = start_unprivileged(lab, launch);
        let client = Conn::open(FRONT);
        client.stream_to(&client, 4 * MIB);
        assert_eq!(
            ringway.status()["engine"] == "epoll",
            ringway.status()["engine_fallback_reason"].is_string()
        );
    }
}

fn start_unprivileged<'lab>(lab: &Lab, launch: Launch<'lab>) -> Ringway<'lab> {
    lab.host();
    // With this bit set, being root gives a child no capability.
    set_capabilities_secure_bits(CapabilitiesSecureBits::NO_ROOT).unwrap();
    let ringway = launch.start();
    set_capabilities_secure_bits(CapabilitiesSecureBits::empty()).unwrap();
    assert_eq!(ringway.proc_number("status", "CapEff:"), 0);
    ringway
}
