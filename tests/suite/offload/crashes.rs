//! Offloaded flows outlive `kill -9`, and the next process adopts them.

use std::net::SocketAddr;
use std::{fs, thread};

use ringway_tests::*;
use rustix::thread::CapabilitySet;

use super::network::*;

#[apply(both_engines)]
fn busy_flows_go_on_and_are_adopted(lab: &Lab) {
    let network = Network::on_veth(lab);
    let config = format!(
        "access_log = 'access.log'\n{}",
        network.config("max_connections = 2")
    );
    // Pinned maps are found without this capability.
    let start = || {
        lab.launch(&config)
            .without(CapabilitySet::SYS_ADMIN)
            .start()
    };
    let mut old = start();
    let connect = |family| {
        let pair = network.connect(family);
        (pair.chat_until_offloaded(&old), pair)
    };
    let [busy, ending] = [(); 2].map(|()| FAMILIES.map(connect));
    let flows = FAMILIES.map(|family| UdpPair::offloaded(&network, &old, family));
    let sources = flows.each_ref().map(|flow| flow.ping(100));
    let transfer = |meanwhile: &mut dyn FnMut()| {
        thread::scope(|scope| {
            for (_, pair) in &busy {
                scope.spawn(|| pair.exchange(32 * MIB));
            }
            meanwhile();
        });
        assert_eq!(flows.each_ref().map(|flow| flow.ping(100)), sources);
    };
    transfer(&mut || old.kill());
    ending.into_iter().for_each(|(_, pair)| pair.part());
    let mut new = None;
    transfer(&mut || new = Some(start()));

    let new = new.unwrap();
    new.expect_metric(ACTIVE, 4);
    new.expect_metric("ringway_connections_active", 2);
    // The sockets of a flow are back too.
    assert_eq!(flows.each_ref().map(|flow| flow.ping(9000)), sources);
    let _last = network.connect(0);
    network
        .client
        .enter(|| Conn::expect_turned_away(None, network.front(0)));
    for (chatted, pair) in busy {
        pair.part();
        let fields = format!("bytes_to_backend={} ", chatted + 64 * MIB);
        eventually("it is logged", || lab.read("access.log").contains(&fields));
    }
    let ends = || {
        lab.read("access.log")
            .matches("reason=closed offloaded=true")
            .count()
    };
    eventually_eq("the count of logged ends", ends, 4);
}

#[apply(both_engines)]
fn an_adopted_connection_is_probed_and_times_out(lab: &Lab) {
    let network = Network::on_veth(lab);
    let config = network.config("keepalive = '1s'\nidle_timeout = '6s'");
    let mut old = lab.start(&config);
    let pairs = FAMILIES.map(|family| network.offloaded(&old, family));
    old.kill();
    // It is adopted even by a process that offloads nothing itself.
    let new = lab.start(config.replace("'auto'", "'off'"));
    for pair in pairs {
        pair.client.expect_reset();
        pair.server.expect_reset();
    }
    new.expect_errors("idle_timeout", 2);
}

/// Each `ip netns exec` has a mount namespace of its own, whose pins end with its process.
#[apply(one_engine)]
fn flows_are_adopted_when_the_pins_are_gone(lab: &Lab) {
    let network = Network::on_veth(lab);
    let mut old = lab.start(network.config(""));
    let pair = network.offloaded(&old, 0);
    old.kill();
    lab.run("umount", "/sys/fs/bpf").success();
    let mut second = lab.start(network.config(""));
    second.expect_metric(ACTIVE, 1);
    lab.run("umount", "/sys/fs/bpf").success();
    let third = lab.take_over(&mut second);
    pair.exchange(MIB);
    pair.part();
    third.expect_clean_ends();
}

#[apply(one_engine)]
fn maps_of_another_layout_are_replaced(lab: &Lab) {
    let network = Network::on_veth(lab);
    let mut old = lab.start(network.config(""));
    let pair = network.offloaded(&old, 0);
    old.kill();
    let folder = fs::read_dir("/sys/fs/bpf/ringway")
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    for map in ["flows", "keys", "locks", "notes"] {
        let [ours, other] = [1, 0].map(|version| folder.join(format!("v{version}-{map}")));
        fs::rename(ours, other).unwrap();
    }
    let new = lab
        .launch(network.config(""))
        .without(CapabilitySet::SYS_ADMIN)
        .start();
    new.expect_log(&["another release", "cannot be adopted"]);
    pair.client.expect_broken();
    network.offloaded(&new, 0).part();
    assert!(!folder.join("v0-flows").exists());
}

#[apply(one_engine)]
fn nine_thousand_connections_are_carried_adopted_and_handed_over(lab: &Lab) {
    const COUNT: usize = 9000;
    lab.needs_descriptors(2 * COUNT as u64 + 500);
    let network = Network::on_veth(lab);
    let mut first = lab.start(network.config(""));
    let pairs = Vec::from_iter((0..COUNT).map(|index| network.connect(index % 2)));
    let round_trip = || {
        pairs.iter().for_each(|pair| pair.client.send_stream(100));
        pairs.iter().for_each(|pair| pair.server.expect_stream(100));
        pairs.iter().for_each(|pair| pair.server.send_stream(100));
        pairs.iter().for_each(|pair| pair.client.expect_stream(100));
    };
    within(3 * TIMEOUT, "all are offloaded", || {
        round_trip();
        first.metric(ACTIVE) == COUNT
    });
    first.kill();
    round_trip();
    let mut second = lab.start(network.config(""));
    // New connections must keep off the ports of those that have yet to be adopted.
    (0..100).for_each(|index| network.connect(index % 2).part());
    assert_eq!(second.metric("ringway_backend_errors_total"), 0);
    second.expect_metric(ACTIVE, COUNT);
    let third = lab.take_over(&mut second);
    third.expect_metric(ACTIVE, COUNT);
    round_trip();
    drop(pairs);
    third.expect_clean_ends();
}

#[apply(one_engine)]
fn a_redis_client_keeps_its_connection(lab: &Lab) {
    let network = Network::on_veth(lab);
    let address = SocketAddr::new(network.back.far[0], 6379);
    let _redis = network
        .server
        .enter(|| peers::redis(lab, address, "--protected-mode no"));
    let config = network.config_with(|service| service.to([address]));
    let front = network.front(0);
    let mut command = lab.command("redis-cli");
    command.args(format!("-h {} -p {PORT} -r -1 -i 0.002 client id", front.ip()).split(' '));
    let mut old = lab.start(&config);
    let mut client = network.client.enter(|| lab.spawn(&mut command));
    let expect_progress = |client: &Process| {
        let before = client.stdout().len();
        eventually("Redis answers", || client.stdout().len() > before + 100);
    };
    old.expect_metric(ACTIVE, 1);
    old.kill();
    expect_progress(&client);
    lab.start(&config).expect_metric(ACTIVE, 1);
    expect_progress(&client);
    assert!(client.is_running());
    // A new connection would have another id.
    let ids = client.stdout();
    assert!(
        ids.lines().all(|id| Some(id) == ids.lines().next()),
        "{ids}"
    );
}

#[apply(one_engine)]
fn pgbench_keeps_its_connections(lab: &Lab) {
    let network = Network::on_veth(lab);
    let address = SocketAddr::new(network.back.far[1], 5432);
    let _postgres = network.server.enter(|| peers::postgres(lab, address));
    let config = network.config_with(|service| service.to([address]));
    let script = lab.write(
        "script.sql",
        "SELECT md5(repeat('x', 1000)), repeat('y', 20000);",
    );
    let mut command = lab.command(peers::postgres_program("pgbench"));
    let server = format!("-h {} -p {PORT} -U postgres", network.front(1).ip());
    command
        .args(format!("{server} -n -c 4 -R 200 -T 5 -f").split(' '))
        .arg(script)
        .arg("postgres");
    let mut old = lab.start(&config);
    let mut pgbench = network.client.enter(|| lab.spawn(&mut command));
    old.expect_metric(ACTIVE, 4);
    old.kill();
    let received = || network.client.counter("TcpInSegs");
    let before = received();
    eventually("queries go on", || received() > before + 40);
    let new = lab.start(&config);
    // pgbench fails if it loses a connection.
    let report = pgbench.finish().success();
    assert!(report.contains("failed transactions: 0 "), "{report}");
    new.expect_metric(OFFLOADED, 4);
    new.expect_clean_ends();
}
