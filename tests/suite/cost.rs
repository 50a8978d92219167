//! What an idle worker, many pools and a backend without ports cost the host.

use std::fs;
use std::time::Instant;

use ringway_tests::*;

/// `procs_blocked` is the number of threads that the kernel counts as waiting for I/O.
#[apply(both_engines)]
fn idle_workers_do_not_count_as_iowait(lab: &Lab) {
    const WORKERS: usize = 16;
    let backend = Server::echo();
    let _ringway = lab
        .launch(Service::tcp([&backend]))
        .workers(WORKERS)
        .start();
    Conn::open(FRONT).ping();
    let blocked = || {
        let stat = fs::read_to_string("/proc/stat").unwrap();
        let count = stat
            .lines()
            .find_map(|line| line.strip_prefix("procs_blocked "));
        count.unwrap().parse::<usize>().unwrap()
    };
    let mut samples = Vec::new();
    throughout(secs(1), || samples.push(blocked()));
    samples.sort_unstable();
    assert!(samples[samples.len() / 2] < WORKERS / 2, "{samples:?}");
}

#[apply(one_engine)]
fn maglev_pools_take_little_more_memory_than_others(lab: &Lab) {
    const POOLS: u16 = 200;
    let backends = [(); 3].map(|()| Server::echo());
    let resident = |balance: &str| {
        let config = |retries: u32| {
            let service = |n| {
                Service::tcp(&backends)
                    .named(&format!("p{n}"))
                    .on(format!("127.0.0.1:{}", PORT + n))
                    .pool(&format!("balance = '{balance}'\nretries = {retries}"))
                    .to_string()
            };
            (0..POOLS).map(service).collect::<String>()
        };
        let ringway = lab.start(config(1));
        for n in 0..POOLS {
            Conn::open((FRONT.ip(), PORT + n).into()).ping();
        }
        ringway.reload(config(2));
        ringway.proc_number("status", "VmHWM:") * KIB
    };
    let (maglev, round_robin) = (resident("maglev"), resident("round_robin"));
    let extra = maglev.saturating_sub(round_robin) / usize::from(POOLS);
    assert!(extra < 16 * KIB, "{extra} bytes more for each pool in use");
}

/// Each `connect` that finds no port has searched the whole range, and is counted.
#[apply(both_engines)]
fn clients_that_wait_for_a_port_share_one_search(lab: &Lab) {
    lab.host()
        .sysctl("net.ipv4.ip_local_port_range", "40000 40039");
    let backend = Server::named("hello");
    let ringway = lab.start(Service::tcp([&backend]));
    let open = || Conn::try_open(Some(unused()), FRONT).unwrap();
    let served: Vec<_> = (0..40).map(|_| open()).collect();
    for client in &served {
        client.expect("hello\n");
    }

    let started = Instant::now();
    let crowd: Vec<_> = (0..100).map(|_| open()).collect();
    for conn in &crowd {
        conn.expect_reset();
    }
    let searches = ringway.metric("ringway_resource_exhausted_total{resource=ports}");
    // Each of the two workers searches ten times a second.
    let allowed = 2 * (started.elapsed().as_millis() as usize / 100 + 1);
    assert!((1..=allowed).contains(&searches), "{searches} searches");
}
