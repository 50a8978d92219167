//! How long clients are turned away after `kill -9` of a balancer. `tests/bench failover` runs this.

use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use ringway_tests::site::*;
use ringway_tests::*;

const ROUNDS: usize = 10;
/// How many calls in a row must succeed. With ECMP half succeed all along, so one proves nothing.
const GOOD_CALLS: usize = 20;
const CALL_TIMEOUT: Duration = millis(50);

#[apply(one_engine)]
fn by_bgp(lab: &Lab) {
    let site = Site::build(lab);
    let fronts = routed_fronts();
    let _birds = site.start_bgp();
    let file = site.deploy("bird/ringway.toml");
    let start = |index| site.start_balancer(index, &format!("--config {file}"));
    let _survivor = start(1);
    let times = (0..ROUNDS).map(|round| {
        let victim = start(0);
        site.expect_paths(fronts, &[0, 1]);
        let time = outage(&site, fronts[round % 2], &victim);
        site.expect_paths(fronts, &[1]);
        time
    });
    report(lab, times.collect(), secs(1));
}

#[apply(one_engine)]
fn on_l2_with_kubernetes(lab: &Lab) {
    let site = Site::build(lab);
    let api = site.start_cluster();
    let mut edges = [0, 1].map(|n| site.start_edge(n, ON_THE_LINK));
    let (_, fronts) = straight_to_the_pod(&site, &api);
    let times = (0..ROUNDS).map(|round| {
        await_standby(round);
        let holder = site.expect_one_holder(fronts[round % 2]);
        let time = outage(&site, fronts[round % 2], &edges[holder]);
        for front in fronts {
            site.expect_holder(front, 1 - holder);
        }
        edges[holder] = site.start_edge(holder, ON_THE_LINK);
        time
    });
    report(lab, times.collect(), secs(1));
}

#[apply(one_engine)]
fn on_l2_with_a_file(lab: &Lab) {
    let site = Site::build(lab);
    report(lab, outages_of_pair(&site, "l2/ringway.toml"), secs(1));
}

#[apply(one_engine)]
fn by_keepalived(lab: &Lab) {
    let site = Site::build(lab);
    let _keepalived = site.start_keepalived();
    report(
        lab,
        outages_of_pair(&site, "keepalived/ringway.toml"),
        secs(10),
    );
}

/// Runs a file of deploy/ on both balancers, and kills the holder in each round.
fn outages_of_pair(site: &Site<'_>, path: &str) -> Vec<Duration> {
    let file = site.deploy(path);
    let start = |index| site.start_balancer(index, &format!("--config {file}"));
    let mut balancers = [0, 1].map(start);
    let times = (0..ROUNDS).map(|round| {
        await_standby(round);
        let holder = site.expect_one_holder(PAIR_FRONT);
        let time = outage(site, PAIR_FRONT, &balancers[holder]);
        balancers[holder] = start(holder);
        time
    });
    times.collect()
}

/// Waits until a new balancer has learnt who holds the VIP, and keepalived has seen it. The wait
/// varies by round, so that each kill falls at another point of their one-second timers.
fn await_standby(round: usize) {
    thread::sleep(secs(3) + secs(1) * round as u32 / ROUNDS as u32);
}

/// Kills `victim`, and returns the time until the first of an unbroken run of good calls ends.
fn outage(site: &Site<'_>, front: SocketAddr, victim: &Process) -> Duration {
    eventually("the client is served", || site.call(front, secs(1)).is_ok());
    let killed = Instant::now();
    let mut good = Vec::new();
    victim.signal(Signal::KILL);
    while good.len() < GOOD_CALLS {
        assert!(killed.elapsed() < TIMEOUT, "{front} is not served again");
        match site.call(front, CALL_TIMEOUT) {
            Ok(_) => good.push(killed.elapsed()),
            Err(_) => good.clear(),
        }
        thread::sleep(millis(5));
    }
    good[0]
}

fn report(lab: &Lab, mut times: Vec<Duration>, limit: Duration) {
    times.sort();
    let [least, median, most] = [0, ROUNDS / 2, ROUNDS - 1].map(|rank| times[rank]);
    lab.figure(format_args!(
        "served again after {least:.2?} to {most:.2?}, median {median:.2?}"
    ));
    assert!(most < limit, "over {limit:?}");
}

fn main() -> std::process::ExitCode {
    ringway_tests::main()
}
