//! Metrics, their labels and their causes.

use std::collections::{BTreeMap, BTreeSet};

use ringway_lb::stats::{
    BackendError, DropReason, Handshake, NotOffloaded, Resource, TcpError, UnmatchedPacket,
};
use ringway_tests::*;

use super::assert_same;
use super::page::{Page, Row};
use crate::api_server::fake::Node;

/// Labels by the name of their metric.
type Families = BTreeMap<String, BTreeSet<String>>;

#[apply(one_engine)]
fn the_page_has_just_the_metrics_and_labels_that_are_served(lab: &Lab) {
    let documented = documented();
    let scrape = scrape_of_a_file(lab) + &scrape_of_an_edge(lab) + &scrape_of_a_node(lab);
    let types = scrape
        .lines()
        .filter_map(|it| it.strip_prefix("# TYPE ringway_"));
    let mut served = BTreeSet::new();
    for (name, kind) in types.filter_map(|line| line.split_once(' ')) {
        assert_eq!(name.ends_with("_total"), kind == "counter", "{name}");
        served.insert(name.to_owned());
    }
    assert_same("metrics", documented.keys().cloned().collect(), served);

    for line in scrape.lines().filter_map(|it| it.strip_prefix("ringway_")) {
        let (series, _) = line.rsplit_once(' ').unwrap();
        let (name, pairs) = series.split_once('{').unwrap_or((series, ""));
        if !name.ends_with("_bucket") {
            let name = name.trim_end_matches("_sum").trim_end_matches("_count");
            let labels = pairs.split(',').filter_map(|pair| pair.split_once('='));
            let labels = labels.map(|(label, _)| label.to_owned()).collect();
            assert_same(name, documented[name].clone(), labels);
        }
    }
}

#[apply(plain)]
fn the_page_has_just_the_values_that_labels_take() {
    let sections = Page::read("docs/metrics.md").sections;
    let rows = || sections.iter().flat_map(|section| &section.rows);
    let causes_of = |protocol| {
        let rows = rows().filter(|row| ["both", protocol].contains(&&*row[1].text));
        rows.flat_map(|row| row[0].code.clone()).collect()
    };
    let values_of = |name| {
        let row = rows().find(|row| row[0].text == name).unwrap();
        row[2].code.iter().cloned().collect()
    };
    let compare = |what, documented, values: &[&str]| {
        assert_same(
            what,
            documented,
            values.iter().map(|&it| it.into()).collect(),
        );
    };
    compare("TCP", causes_of("TCP"), &TcpError::ALL.map(TcpError::label));
    compare(
        "UDP",
        causes_of("UDP"),
        &DropReason::ALL.map(DropReason::label),
    );
    for (name, values) in [
        (
            "backend_errors_total",
            &BackendError::ALL.map(BackendError::label)[..],
        ),
        (
            "direct_packets_dropped_total",
            &UnmatchedPacket::ALL.map(UnmatchedPacket::label),
        ),
        (
            "not_offloaded_total",
            &NotOffloaded::ALL.map(NotOffloaded::label),
        ),
        (
            "resource_exhausted_total",
            &Resource::ALL.map(Resource::label),
        ),
        (
            "tls_handshakes_total",
            &Handshake::ALL.map(Handshake::label),
        ),
    ] {
        compare(name, values_of(name), values);
    }
}

fn documented() -> Families {
    let mut families = Families::new();
    for section in Page::read("docs/metrics.md").sections {
        let common: &[&str] = match &*section.heading {
            "Listeners" => &["listener"],
            "Pools" => &["pool"],
            "Backends" => &["pool", "backend"],
            _ => &[],
        };
        let is_metric = |row: &&Row| row[0].text != "Cause";
        for row in section.rows.iter().skip(1).take_while(is_metric) {
            let own = row[1].code.iter().cloned();
            let labels = own.chain(common.iter().map(|&label| label.into()));
            families.insert(row[0].text.clone(), labels.collect());
        }
    }
    families
}

/// Scrapes a Ringway that uses every feature with metrics of its own, after some of each kind of
/// traffic.
fn scrape_of_a_file(lab: &Lab) -> String {
    lab.host().sysctl("net.ipv4.conf.all.forwarding", "1");
    lab.needs_tun();
    let backend = Server::echo();
    let _datagrams = UdpServer::echo_at(backend.addr);
    tls::Ca::new(lab, "ca").issue("site", &["site.test"]);
    let secure = format!("tls = {{ {} }}\nannounce = 'route'", tls::pair("site"));
    let services = [
        Service::tcp_and_udp([&backend]).listener("deny = '127.0.0.2'\noffload = 'auto'"),
        Service::tcp([&backend])
            .named("secure")
            .on("192.0.2.1:443")
            .listener(&secure)
            .pool("agent = 9")
            .checked("kind = 'tcp'"),
        Service::udp([&backend])
            .named("quic")
            .on("127.0.0.4:18000")
            .listener("sni = { 'site.test' = 'quic' }\nquic = true"),
        Service::tcp([unused()]).named("dead").on("127.0.0.3:18000"),
        Service::tcp(["192.0.2.3"])
            .named("direct")
            .on("192.0.2.2:80")
            .listener("mode = 'direct_return'"),
    ];
    // The flows stay in the relay, since this folder is on no BPF file system.
    let services = services.map(|service| service.to_string()).concat();
    let ringway = lab.start(format!("offload_pins = 'pins'\n{services}"));
    let conn = Conn::open(FRONT);
    conn.stream_to(&conn, MIB);
    Udp::client(FRONT.ip()).ping(FRONT);
    Conn::expect_turned_away(None, addr("127.0.0.3:18000"));
    Udp::client(ip("127.0.0.2")).send(FRONT, "denied");
    ringway.expect_drops("denied", 1);
    ringway.expect_metric("ringway_address_announced", 1);
    http::get(METRICS, "/metrics").ok()
}

fn scrape_of_a_node(lab: &Lab) -> String {
    let node = Node::build(lab);
    let _ringway = node.ringway().start();
    http::get(addr("127.0.0.1:7249"), "/metrics").ok()
}

fn scrape_of_an_edge(lab: &Lab) -> String {
    let _edge = kube::spawn_edge(lab, unused());
    let mut scrape = String::new();
    eventually("the role reports", || {
        let response = http::request(addr("127.0.0.1:7250"), "GET", "/metrics");
        scrape = response.map(|response| response.body).unwrap_or_default();
        scrape.contains("ringway_kubernetes_leader")
    });
    scrape
}
