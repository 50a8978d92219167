//! Backends by DNS name and SRV, from a real dnsmasq.

use std::collections::BTreeSet;

use ringway_tests::peers::{dnsmasq, own_resolver};
use ringway_tests::*;

const WEB: &str = "web.test:18080";

/// A backend on port 18080 of 127.0.1.N, which greets with N.
fn host(number: u8) -> Server {
    Server::named_at(
        &number.to_string(),
        addr(&format!("127.0.1.{number}:18080")),
    )
}

fn records(numbers: impl IntoIterator<Item = u8>) -> String {
    numbers
        .into_iter()
        .map(|number| format!("--host-record=web.test,127.0.1.{number} "))
        .collect()
}

/// Waits until these backends, and no others, get clients.
#[track_caller]
fn expect_serving(expected: &str) {
    let serving = || {
        let greeting = |_| Conn::try_open(None, FRONT).and_then(|client| client.try_read_line());
        let names: BTreeSet<_> = (0..12)
            .map(greeting)
            .map(|name| name.unwrap_or("reset".into()))
            .collect();
        Vec::from_iter(names).join(" ")
    };
    eventually_eq("the set of backends that serve", serving, expected);
}

#[apply(both_engines)]
fn a_name_stands_for_all_its_addresses_and_is_followed_as_its_ttl_ends(lab: &Lab) {
    lab.host().add_address("fd00:9::1");
    let resolver = own_resolver(lab);
    let _backends = [
        host(1),
        host(2),
        host(3),
        Server::named_at("six", addr("[fd00:9::1]:18080")),
    ];
    let dns = dnsmasq(lab, resolver, &records([1, 2]));
    let _ringway = lab.start(Service::tcp([WEB]));
    // The very first client finds the name resolved, or waits for that.
    let held = [(); 4].map(|()| greeted(FRONT));
    expect_serving("1 2");

    drop(dns);
    let _dns = dnsmasq(
        lab,
        resolver,
        &(records([2, 3]) + "--host-record=web.test,fd00:9::1"),
    );
    expect_serving("2 3 six");
    for (_, client) in &held {
        client.ping();
    }
}

#[apply(one_engine)]
fn a_name_is_not_asked_for_again_before_its_ttl_ends(lab: &Lab) {
    let _backend = host(1);
    let dns = dnsmasq(
        lab,
        own_resolver(lab),
        "--host-record=web.test,127.0.1.1,600",
    );
    let _ringway = lab.start(Service::tcp([WEB]));
    throughout(secs(3), || assert_eq!(greeted(FRONT).0, "1"));
    assert_eq!(dns.log().matches("query[A] web.test").count(), 1);
}

#[apply(both_engines)]
fn srv_records_give_ports_weights_and_priorities(lab: &Lab) {
    let [heavy, light, spare] = ["heavy", "light", "spare"].map(Server::named);
    let srv = |backend: &Server, priority, weight| {
        format!(
            "--srv-host=_web._tcp.test,node.test,{},{priority},{weight} ",
            backend.addr.port()
        )
    };
    let options = [srv(&heavy, 10, 3), srv(&light, 10, 1), srv(&spare, 20, 0)].concat();
    let _dns = dnsmasq(
        lab,
        own_resolver(lab),
        &(options + "--host-record=node.test,127.0.0.1"),
    );
    let _ringway = lab
        .launch(Service::tcp(["srv://_web._tcp.test"]))
        .workers(1)
        .start();
    assert_eq!(tally(greetings(FRONT, 40)), "heavy=30 light=10");

    drop((heavy, light));
    assert_eq!(tally(greetings(FRONT, 10)), "spare=10");
}

#[apply(both_engines)]
fn a_udp_flow_follows_its_name(lab: &Lab) {
    let resolver = own_resolver(lab);
    let _backends =
        ["1", "2"].map(|name| UdpServer::named_at(name, addr(&format!("127.0.1.{name}:18080"))));
    let dns = dnsmasq(lab, resolver, &records([1]));
    let _ringway = lab.start(Service::udp([WEB]));
    let client = Udp::client(FRONT.ip());
    assert_eq!(client.ask(FRONT), "1");

    drop(dns);
    let _dns = dnsmasq(lab, resolver, &records([2]));
    eventually_eq("the flow's backend", || client.ask(FRONT), "2");
}

#[apply(both_engines)]
fn a_truncated_answer_is_asked_for_over_tcp_and_never_shrinks_the_pool(lab: &Lab) {
    let dns = dnsmasq(
        lab,
        own_resolver(lab),
        &(records(1..=200) + "--edns-packet-max=512"),
    );
    let ringway = lab.start(Service::tcp([WEB]));
    let size = || ringway.metric("ringway_backend_up");
    eventually_eq("the pool's size", size, 200);

    lab.host().drop_packets("tcp dport 53");
    let queries = || dns.log().matches("query[A] web.test").count();
    let before = queries();
    eventually("it has had two more truncated answers", || {
        assert_eq!(size(), 200);
        queries() >= before + 2
    });
}

#[apply(both_engines)]
fn a_name_that_does_not_resolve_harms_nothing_and_joins_unaided(lab: &Lab) {
    let resolver = own_resolver(lab);
    let fixed = Server::named("fixed");
    let _backend = host(1);
    let dns = dnsmasq(lab, resolver, "");
    let ringway = lab.start(Service::tcp([
        WEB,
        "srv://_absent._tcp.test",
        &fixed.to_string(),
    ]));
    assert_eq!(tally(greetings(FRONT, 6)), "fixed=6");
    ringway.expect_log(&["WARN", "web.test"]);

    drop(dns);
    let _dns = dnsmasq(lab, resolver, &records([1]));
    expect_serving("1 fixed");
}

#[apply(both_engines)]
fn a_silent_dns_server_at_start_holds_up_no_other_listener(lab: &Lab) {
    let resolver = own_resolver(lab);
    let fixed = Server::echo();
    let _backend = host(1);
    let silent = Udp::at(resolver);
    let other = unused();
    let _ringway = lab.start(format!(
        "{}{}",
        Service::tcp([WEB]),
        Service::tcp([&fixed]).named("fixed").on(other)
    ));
    Conn::open(other).ping();

    drop(silent);
    let _dns = dnsmasq(lab, resolver, &records([1]));
    expect_serving("1");
}

#[apply(both_engines)]
fn when_dns_goes_away_the_last_good_answer_stands_even_through_a_reload(lab: &Lab) {
    let resolver = own_resolver(lab);
    let _backends = [host(1), host(2)];
    let dns = dnsmasq(lab, resolver, &records([1]));
    let ringway = lab.start(Service::tcp([WEB]));
    expect_serving("1");

    drop(dns);
    throughout(secs(3), || assert_eq!(greeted(FRONT).0, "1"));
    ringway.reload(Service::tcp([WEB]).pool("retries = 1"));
    let forgetful = dnsmasq(lab, resolver, "");
    eventually("the name is denied", || {
        forgetful.log().contains("NXDOMAIN")
    });
    throughout(secs(1), || assert_eq!(greeted(FRONT).0, "1"));

    drop(forgetful);
    let _dns = dnsmasq(lab, resolver, &records([2]));
    expect_serving("2");
}

#[apply(one_engine)]
fn localhost_needs_no_dns_server(lab: &Lab) {
    own_resolver(lab);
    let backend = Server::echo();
    let _ringway = lab.start(Service::tcp([format!("localhost:{}", backend.addr.port())]));
    for _ in 0..4 {
        Conn::open(FRONT).ping();
    }
}

#[apply(both_engines)]
fn a_name_that_leads_back_to_the_listener_makes_no_loop(lab: &Lab) {
    let _dns = dnsmasq(
        lab,
        own_resolver(lab),
        "--host-record=web.test,127.0.0.1,::1",
    );
    let ringway = lab.start(Service::tcp([format!("web.test:{PORT}")]));
    for front in [FRONT, FRONT6] {
        Conn::expect_turned_away(None, front);
    }
    assert!(ringway.metric("ringway_connections_total") < 20);
}

#[apply(both_engines)]
fn an_address_stays_drained_while_its_record_comes_and_goes(lab: &Lab) {
    let resolver = own_resolver(lab);
    let _backends = [host(1), host(2)];
    let dns = dnsmasq(lab, resolver, &records([1, 2]));
    let ringway = lab.start(Service::tcp([WEB]));
    expect_serving("1 2");
    ringway.admin("drain main 127.0.1.2").success();

    drop(dns);
    let dns = dnsmasq(lab, resolver, &records([1]));
    eventually_eq("the number of backends", || ringway.backends().len(), 1);
    drop(dns);
    let _dns = dnsmasq(lab, resolver, &records([1, 2]));
    eventually_eq("the number of backends", || ringway.backends().len(), 2);
    assert_eq!(tally(greetings(FRONT, 4)), "1=4");

    ringway.admin("resume main web.test").success();
    expect_serving("1 2");
}

#[apply(both_engines)]
fn a_hosts_file_that_is_not_utf8_is_still_read(lab: &Lab) {
    let hosts = lab.write("hosts", b"# caf\xe9\n127.0.1.1 web.test\n");
    lab.mount(&format!("--bind {} /etc/hosts", hosts.display()));
    let _backend = host(1);
    let _ringway = lab.start(Service::tcp([WEB]));
    expect_serving("1");
}

#[apply(one_engine)]
fn without_a_nameserver_this_hosts_own_is_asked_and_the_lack_is_named(lab: &Lab) {
    let _backend = host(1);
    own_resolver(lab);
    lab.write(
        "resolv.conf",
        "# nameserver 127.0.0.53\noptions timeout:1 attempts:1",
    );
    let ringway = lab.start(Service::tcp([WEB]));
    ringway.expect_log(&["WARN", "names no nameserver"]);

    let _dns = dnsmasq(lab, addr("127.0.0.1:53"), &records([1]));
    expect_serving("1");
}
