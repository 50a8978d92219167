//! A name resolves to what `getent ahosts` gives, whatever the servers and the host's files do.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use ringway_tests::peers::{Reply, dns_server, dnsmasq, own_resolver};
use ringway_tests::*;

const FIRST: &str = "127.0.0.53:53";
const SECOND: &str = "127.0.0.54:53";
const TWO_SERVERS: &str = "nameserver 127.0.0.53\nnameserver 127.0.0.54\noptions timeout:1\n";
/// Two `hosts` lines. Under the first, Ringway needs only `res_search`. The second adds a service
/// that is not installed, which makes it call `getaddrinfo`.
const NSSWITCH_LINES: [&str; 2] = ["hosts: files dns", "hosts: files absent dns"];
const A: u16 = 1;

/// Gives the test its own `resolv.conf`, `hosts`, `nsswitch.conf` and `host.conf` to write to.
fn own_files(lab: &Lab, resolv_conf: &str) {
    own_resolver(lab);
    lab.write("resolv.conf", resolv_conf);
    for (name, text) in [
        ("hosts", ""),
        ("nsswitch.conf", NSSWITCH_LINES[0]),
        ("host.conf", "multi on"),
    ] {
        lab.write(name, format!("{text}\n"));
        lab.mount(&format!("--bind {name} /etc/{name}"));
    }
}

fn set_nsswitch(lab: &Lab, line: &str) {
    lab.write("nsswitch.conf", format!("{line}\n"));
}

fn addresses(ringway: &Ringway<'_>) -> BTreeSet<IpAddr> {
    let address = |backend: &Value| addr(backend["address"].as_str().unwrap()).ip();
    ringway.backends().iter().map(address).collect()
}

fn set(addresses: &str) -> BTreeSet<IpAddr> {
    addresses.split_whitespace().map(ip).collect()
}

#[track_caller]
fn expect_addresses(ringway: &Ringway<'_>, expected: &str) {
    eventually_eq("the set of backends", || addresses(ringway), set(expected));
}

/// Asserts that `getent` and Ringway both find these addresses.
#[track_caller]
fn expect_like_getent(lab: &Lab, name: &str, variables: &[(&str, &str)], expected: &str) {
    let mut getent = lab.command("getent");
    getent.args(["ahosts", name]).envs(variables.to_vec());
    let output = lab.spawn(&mut getent).finish().stdout;
    let first_word = |line: &str| ip(line.split_whitespace().next().unwrap());
    let found: BTreeSet<_> = output.lines().map(first_word).collect();
    assert_eq!(found, set(expected), "getent ahosts {name}");

    let launch = lab.launch(Service::tcp([format!("{name}:18080")]));
    let ringway = launch.with(|run| run.envs(variables.to_vec())).start();
    if expected.is_empty() {
        ringway.expect_log(&["name does not resolve", name]);
    }
    expect_addresses(&ringway, expected);
}

#[track_caller]
fn expect_like_getent_both_ways(lab: &Lab, name: &str, variables: &[(&str, &str)], expected: &str) {
    for line in NSSWITCH_LINES {
        set_nsswitch(lab, line);
        expect_like_getent(lab, name, variables, expected);
    }
}

#[track_caller]
fn expect_srv(lab: &Lab, name: &str, expected: &str) {
    let ringway = lab.start(Service::tcp([format!("srv://{name}")]));
    expect_addresses(&ringway, expected);
}

/// Starts a DNS server that has `node.test` at 127.0.1.N, and for any name an SRV record that leads
/// there.
fn dns_server_for(at: SocketAddr, number: u8, delay_ms: u64) -> UdpServer {
    dns_server(at, move |_, record_type| {
        thread::sleep(millis(delay_ms));
        match record_type {
            A => Reply::address([127, 0, 1, number]),
            33 => Reply::service("node.test", 18080),
            _ => Reply::Code(0),
        }
    })
}

#[apply(one_engine)]
fn a_truncated_answer_is_fetched_over_tcp_with_two_servers_named(lab: &Lab) {
    own_files(lab, TWO_SERVERS);
    let all = String::from_iter((1..=40).map(|n| format!("127.0.1.{n} ")));
    let records = String::from_iter((1..=40).map(|n| {
        format!(
            "--host-record=web.test,node{n}.test,127.0.1.{n} \
             --srv-host=_web._tcp.test,node{n}.test,80 "
        )
    }));
    let _servers = [FIRST, SECOND].map(|at| dnsmasq(lab, addr(at), &records));
    expect_like_getent_both_ways(lab, "web.test", &[], &all);
    expect_srv(lab, "_web._tcp.test", &all);
}

#[apply(one_engine)]
fn the_first_server_is_believed_though_the_second_denies_the_name_sooner(lab: &Lab) {
    own_files(lab, TWO_SERVERS);
    let _first = dns_server_for(addr(FIRST), 1, 20);
    let _second = dns_server(addr(SECOND), |_, _| Reply::NXDOMAIN);
    expect_like_getent_both_ways(lab, "web.test", &[], "127.0.1.1");
    expect_srv(lab, "_web._tcp.test", "127.0.1.1");
}

#[apply(one_engine)]
fn the_second_server_is_asked_only_if_the_first_fails(lab: &Lab) {
    own_files(lab, TWO_SERVERS);
    let _second = dns_server_for(addr(SECOND), 2, 0);
    for (reply, expected) in [
        (Reply::SERVFAIL, "127.0.1.2"),
        (Reply::REFUSED, "127.0.1.2"),
        (Reply::Silence, "127.0.1.2"),
        (Reply::NXDOMAIN, ""),
    ] {
        let _first = dns_server(addr(FIRST), move |_, _| reply.clone());
        expect_like_getent_both_ways(lab, "web.test", &[], expected);
        if !expected.is_empty() {
            expect_srv(lab, "_web._tcp.test", expected);
        }
    }
}

#[apply(one_engine)]
fn the_hosts_own_domain_is_not_searched_beside_a_search_list(lab: &Lab) {
    own_files(lab, "nameserver 127.0.0.53\nsearch corp.test\n");
    let records = "--host-record=db.dmz.test,127.0.1.1 --host-record=db.corp.test,127.0.1.2";
    let _dns = dnsmasq(lab, addr(FIRST), records);
    let (ringway, script) = (
        binary("ringway"),
        "hostname lb1.dmz.test; getent ahosts db; exec \"$0\" run -c ringway.toml",
    );
    lab.write("ringway.toml", Service::tcp(["db:18080"]).to_string());
    // The host name changes only in a UTS namespace of this process's own.
    let mut command = lab.command("unshare");
    command.args(["--uts", "sh", "-ec", script]).arg(ringway);
    let process = lab.spawn(command.env("RUNTIME_DIRECTORY", lab.path("")));
    process.expect_log(&["name resolved"]);
    assert!(process.stdout().starts_with("127.0.1.2 "));
    eventually("db.corp.test is the backend", || {
        let status = lab.ringway("status").finish();
        status.stdout.contains("127.0.1.2:18080")
    });
}

#[apply(one_engine)]
fn the_search_list_ndots_and_their_variables_apply(lab: &Lab) {
    own_files(lab, "nameserver 127.0.0.53\nsearch one.test two.test\n");
    let records = "--host-record=db.one.test,127.0.1.1 --host-record=db.two.test,127.0.1.2 \
        --host-record=db.test,127.0.1.3 --host-record=db.test.two.test,127.0.1.4 \
        --host-record=six.one.test,fd00::6 --host-record=six.two.test,127.0.1.6 \
        --cname=alias.two.test,db.test \
        --srv-host=_db._tcp.two.test,db.test,80 --local=/_tcp/";
    let _dns = dnsmasq(lab, addr(FIRST), records);
    lab.host().add_address("fd00::6");
    lab.host().add_address("10.0.9.1");
    for (name, variables, expected) in [
        ("db", &[][..], "127.0.1.1"),
        ("db", &[("LOCALDOMAIN", "two.test")], "127.0.1.2"),
        ("db.test", &[], "127.0.1.3"),
        ("db.test", &[("RES_OPTIONS", "ndots:2")], "127.0.1.4"),
        ("db.test.", &[("RES_OPTIONS", "ndots:5")], "127.0.1.3"),
        ("six", &[], "fd00::6"),
        ("alias", &[], "127.0.1.3"),
    ] {
        expect_like_getent_both_ways(lab, name, variables, expected);
    }
    expect_srv(lab, "_db._tcp", "127.0.1.3");

    // A host that has only IPv4 searches on past a domain where the name has only IPv6.
    lab.host().ip("address del fd00::6 dev lo");
    expect_like_getent_both_ways(lab, "six", &[], "127.0.1.6");
}

#[apply(one_engine)]
fn nsswitch_orders_the_hosts_file_and_dns(lab: &Lab) {
    own_files(lab, TWO_SERVERS);
    let hosts = "127.0.1.1 web.test\n127.0.1.2 other WEB.test # db.test\n127.0.1.5 node.test\n";
    lab.write("hosts", hosts);
    let records = "--host-record=web.test,db.test,127.0.1.3 --srv-host=_web._tcp.test,node.test,80";
    let _dns = dnsmasq(lab, addr(FIRST), records);
    expect_srv(lab, "_web._tcp.test", "127.0.1.5");
    for (line, name, expected) in [
        ("hosts: files dns", "web.test", "127.0.1.1 127.0.1.2"),
        ("hosts: files dns", "db.test", "127.0.1.3"),
        ("hosts: dns files", "web.test", "127.0.1.3"),
        ("hosts: dns", "web.test", "127.0.1.3"),
        ("hosts: files", "db.test", ""),
        ("hosts: files [NOTFOUND=return] dns", "db.test", ""),
    ] {
        set_nsswitch(lab, line);
        expect_like_getent(lab, name, &[], expected);
    }
}

#[apply(one_engine)]
fn an_answer_from_getaddrinfo_lasts_for_its_ttl_or_until_a_file_changes(lab: &Lab) {
    own_files(lab, TWO_SERVERS);
    set_nsswitch(lab, NSSWITCH_LINES[1]);
    let dns = dnsmasq(lab, addr(FIRST), "--host-record=web.test,127.0.1.1,600");
    let ringway = lab.start(Service::tcp(["web.test:18080"]));
    expect_addresses(&ringway, "127.0.1.1");
    // One query is for the addresses, and one for the TTL. Without a TTL, more would come at 5 s.
    let queries = || dns.log().matches("query[A] web.test").count();
    eventually_eq("the number of queries", queries, 2);
    throughout(secs(6), || assert_eq!(queries(), 2));

    lab.write("hosts", "127.0.1.2 web.test\n");
    expect_addresses(&ringway, "127.0.1.2");
}

#[apply(one_engine)]
fn a_changed_resolv_conf_is_used_at_the_next_reload(lab: &Lab) {
    own_files(lab, "nameserver 127.0.0.53\n");
    let _servers = [(FIRST, 1), (SECOND, 2)].map(|(at, n)| {
        let record = format!("--host-record=web.test,127.0.1.{n},600");
        dnsmasq(lab, addr(at), &record)
    });
    let service = Service::tcp(["web.test:18080"]);
    let ringway = lab.start(&service);
    expect_addresses(&ringway, "127.0.1.1");
    lab.write("resolv.conf", "nameserver 127.0.0.54\n");
    ringway.reload(service);
    expect_addresses(&ringway, "127.0.1.2");
}

#[apply(one_engine)]
fn a_family_that_fails_keeps_its_addresses(lab: &Lab) {
    own_files(lab, "nameserver 127.0.0.53\n");
    let six = lab.host().add_address("fd00:9::1");
    for line in NSSWITCH_LINES {
        set_nsswitch(lab, line);
        let is_broken = Arc::new(AtomicBool::new(false));
        let broken = is_broken.clone();
        let _dns = dns_server(addr(FIRST), move |_, record_type| {
            match (record_type, broken.load(Relaxed)) {
                (A, false) => Reply::address([127, 0, 1, 1]),
                (A, true) => Reply::address([127, 0, 1, 2]),
                (_, false) => Reply::address(six),
                (_, true) => Reply::SERVFAIL,
            }
        });
        let ringway = lab.start(Service::tcp(["web.test:18080"]));
        expect_addresses(&ringway, "127.0.1.1 fd00:9::1");
        is_broken.store(true, Relaxed);
        expect_addresses(&ringway, "127.0.1.2 fd00:9::1");
    }
}

#[apply(one_engine)]
fn a_hung_look_up_holds_up_no_other_name_reload_or_exit(lab: &Lab) {
    own_files(lab, "nameserver 127.0.0.53\noptions timeout:30\n");
    // This server accepts and never answers, and the C library waits for it without a timeout.
    let tcp = Backend::at(addr(FIRST));
    let _dns = dns_server(addr(FIRST), |name, record_type| match (name, record_type) {
        ("hung.test", _) => Reply::Truncated,
        ("web.test", A) => Reply::address([127, 0, 1, 1]),
        ("db.test", A) => Reply::address([127, 0, 1, 2]),
        _ => Reply::Silence,
    });
    let mut ringway = lab.start(Service::tcp(["hung.test:80", "web.test:80"]));
    let _hung = tcp.accept();
    expect_addresses(&ringway, "127.0.1.1");
    ringway.reload(Service::tcp(["hung.test:80", "db.test:80"]));
    expect_addresses(&ringway, "127.0.1.2");
    ringway.signal(Signal::TERM);
    ringway.finish().success();
}

#[apply(one_engine)]
fn silent_dns_takes_a_bounded_number_of_threads_and_leaves_the_hosts_file_usable(lab: &Lab) {
    own_files(lab, "nameserver 127.0.0.53\noptions timeout:30\n");
    lab.write("hosts", "127.0.1.1 listed.test\n");
    let _silent = Udp::at(addr(FIRST));
    let names = || (0..300).map(|n| format!("n{n}.test:80"));
    let ringway = lab.start(Service::tcp(names()));
    let threads = || {
        let all = ringway.threads();
        all.iter().filter(|(_, name)| name == "lookup").count()
    };
    eventually_eq("the number of look-up threads", threads, 128);
    ringway.reload(Service::tcp(names().chain(["listed.test:80".into()])));
    expect_addresses(&ringway, "127.0.1.1");
    assert_eq!(threads(), 128);
}

#[apply(one_engine)]
fn a_servers_error_is_named(lab: &Lab) {
    own_files(lab, "nameserver 127.0.0.53\n");
    for (reply, words) in [
        (Reply::SERVFAIL, "Server Failure"),
        (Reply::REFUSED, "Refused"),
        (Reply::NXDOMAIN, "no such name"),
    ] {
        let _dns = dns_server(addr(FIRST), move |_, _| reply.clone());
        let ringway = lab.start(Service::tcp(["web.test:80"]));
        ringway.expect_log(&["WARN", "web.test", words]);
    }
}
