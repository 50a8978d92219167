//! The alerts and the dashboard, against Prometheus's own programs.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use ringway_tests::*;

use super::{read_shipped, shipped};

const EDGE_METRICS: &str = "127.0.0.1:7250";

#[apply(one_engine)]
fn each_alert_fires_on_its_fault_alone(lab: &Lab) {
    for (arguments, file) in [
        (["check", "rules"], "alerts.yaml"),
        (["test", "rules"], "alerts.test.yaml"),
    ] {
        let mut command = lab.command("promtool");
        command
            .args(arguments)
            .arg(shipped("monitoring").join(file));
        lab.spawn(&mut command).finish().success();
    }
    let cases = read_shipped("monitoring/alerts.test.yaml");
    for line in read_shipped("monitoring/alerts.yaml").lines() {
        if let Some((_, name)) = line.split_once("- alert: ") {
            assert!(cases.contains(&format!("\"{name}\"")), "{name} has no case");
        }
    }
}

#[apply(one_engine)]
fn every_metric_that_they_use_exists(lab: &Lab) {
    let _running = start_ringways(lab);
    let address = unused();
    let _prometheus = start_prometheus(lab, address);
    let has_data = |query: &str| {
        let query: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let answer = http::get(address, &format!("/api/v1/query?query={query}")).ok();
        serde_json::from_str::<Value>(&answer).unwrap()["data"]["result"][0].is_object()
    };
    within(secs(60), "Prometheus has scraped both", || {
        http::serves(address, "/-/ready") && has_data("count(ringway_build_info) == 2")
    });

    let dashboard: Value =
        serde_json::from_str(&read_shipped("monitoring/dashboard.json")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let targets = panels
        .filter_map(|panel| panel["targets"].as_array())
        .flatten();
    let queries = Vec::from_iter(targets.map(|target| target["expr"].as_str().unwrap()));
    assert!(!queries.is_empty());
    for query in queries {
        let query = (["$job", "$instance", "$listener", "$pool"].iter())
            .fold(query.replace("$__rate_interval", "1m"), |query, name| {
                query.replace(name, ".*")
            });
        eventually(&format!("{query} has data"), || has_data(&query));
    }

    let texts =
        ["alerts.yaml", "dashboard.json"].map(|name| read_shipped(&format!("monitoring/{name}")));
    let is_a_break = |letter: char| !letter.is_ascii_alphanumeric() && letter != '_';
    let words = texts.iter().flat_map(|text| text.split(is_a_break));
    for name in BTreeSet::from_iter(words.filter(|word| word.starts_with("ringway_"))) {
        assert!(has_data(name), "there is no {name}");
    }
}

/// Starts Ringways that together export every series, including those that appear only with their
/// first count.
fn start_ringways(lab: &Lab) -> impl Sized {
    lab.host();
    let backend = Server::echo();
    let datagrams = UdpServer::echo_at(backend.addr);
    tls::Ca::new(lab, "ca").issue("site", &["site.test"]);
    let services = [
        Service::tcp_and_udp([backend.addr, unused()]).listener("deny = ['127.0.0.2/32']"),
        Service::tcp([backend.addr, unused()])
            .named("secure")
            .on("203.0.113.10:443")
            .listener(&format!(
                "tls = {{ {} }}\nannounce = 'route'",
                tls::pair("site")
            ))
            .checked("kind = 'tcp'"),
    ];
    let ringway = lab.start(services.map(|service| service.to_string()).concat());
    for _ in 0..4 {
        Conn::open(FRONT).ping();
    }
    Conn::expect_turned_away(Some(addr("127.0.0.2:0")), FRONT);
    Udp::client(ip("127.0.0.2")).send(FRONT, "denied");

    // A role exports its cluster's metrics even if it cannot reach the cluster.
    let kubeconfig = json!({
        "clusters": [{"name": "test", "cluster": {"server": format!("http://{}", unused())}}],
        "contexts": [{"name": "test", "context": {"cluster": "test"}}],
        "current-context": "test",
    });
    lab.write("kubeconfig", kubeconfig.to_string());
    let edge = "run --kubernetes edge --kubeconfig kubeconfig --address-pool 192.0.2.16/28";
    (
        ringway,
        lab.ringway(edge).workers(1).spawn(),
        backend,
        datagrams,
    )
}

fn start_prometheus(lab: &Lab, address: SocketAddr) -> Process {
    let config = json!({"scrape_configs": [{
        "job_name": "ringway",
        "scrape_interval": "1s",
        "static_configs": [{"targets": [METRICS.to_string(), EDGE_METRICS]}],
    }]});
    lab.write("prometheus.yaml", config.to_string());
    let arguments = format!(
        "--config.file=prometheus.yaml --storage.tsdb.path=series --web.listen-address={address}"
    );
    lab.spawn(lab.command("prometheus").args(arguments.split(' ')))
}
