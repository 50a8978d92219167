//! Mistakes in the settings of the edge role and of announcing.

use ringway_tests::*;
use rustix::thread::CapabilitySet;

#[apply(one_engine)]
fn each_mistake_names_its_cause(lab: &Lab) {
    let check = |arguments: &str, words: &[&str]| {
        lab.ringway(&format!("check {arguments}"))
            .finish()
            .failure(2, words);
    };
    for (pool, cause) in [
        ("192.0.2.0/33", "is not a CIDR"),
        ("192.0.2.9-192.0.2.1", "ends before it starts"),
        ("192.0.2.1-2001:db8::1", "mixes IPv4 and IPv6"),
        ("192.0.2.0/24,192.0.2.7", "overlaps"),
        ("0.0.0.0/0", "no client can reach"),
    ] {
        check(
            &format!("--kubernetes edge --address-pool {pool}"),
            &["address-pool", cause],
        );
    }
    check(
        "--kubernetes edge --address-pool 127.0.1.0/28 --announce l2",
        &["loopback"],
    );
    check("--kubernetes edge", &["--address-pool"]);
    check("--kubernetes node --announce route", &["--kubernetes edge"]);
    check(
        "--listen 192.0.2.1:80 --to 192.0.2.2 --announce l2 --mode direct_return",
        &["direct_return", "route"],
    );
    check(
        "--listen :80 --to 192.0.2.2 --announce l2",
        &["no address to publish"],
    );
    check(
        "--listen :80 --to 192.0.2.2 --announce route",
        &["no address to publish"],
    );
}

#[apply(one_engine)]
fn the_edge_role_leaves_the_usual_ports_to_the_node_role(lab: &Lab) {
    let check = lab.ringway("check --kubernetes edge --address-pool 192.0.2.16/28");
    let report = check.finish().success();
    for default in ["127.0.0.1:7257", "127.0.0.1:7250", "edge.sock"] {
        assert!(report.contains(default), "{default}: {report}");
    }
}

#[apply(one_engine)]
fn a_reload_begins_and_ends_an_announcement(lab: &Lab) {
    let host = lab.host();
    let file = |announce| {
        format!(
            "announce_table = 77\n[listener.web]\nlisten = '203.0.113.10:80'\nto = '{}'\nannounce = '{announce}'",
            unused()
        )
    };
    let unable = lab.launch(file("route")).without(CapabilitySet::NET_ADMIN);
    unable.finish().failure(1, &["announce", "CAP_NET_ADMIN"]);

    let ringway = lab.start(file("off"));
    let is_published = || {
        host.ip("route show table all")
            .contains("203.0.113.10 dev rwa-default table 77")
    };
    ringway.reload(file("route"));
    eventually("the route is there", is_published);
    ringway
        .try_reload(file("l2"))
        .failure(2, &["needs a restart"]);
    ringway.reload(file("off"));
    eventually("the route is gone", || !is_published());
}

#[apply(one_engine)]
fn direct_return_is_announced_without_taking_the_address(lab: &Lab) {
    let host = lab.host();
    let (_backend, link) = host.add_neighbour();
    host.sysctl("net.ipv4.ip_forward", "1");
    let to = link.far[0];
    let listener = format!("--listen 203.0.113.10:80 --to {to} --mode direct_return");
    let ringway = lab
        .ringway(&format!("run {listener} --announce route"))
        .start();
    let is_published = || {
        host.ip("route show table all")
            .contains("rwa-default table 213")
    };
    eventually("the route is there", is_published);
    assert_eq!(host.ip("address show to 203.0.113.10"), "");
    ringway.admin(&format!("drain default {to}")).success();
    eventually("the route is gone", || !is_published());
}

#[apply(one_engine)]
fn l2_names_what_it_lacks(lab: &Lab) {
    lab.host();
    let kubeconfig = json!({
        "clusters": [{"name": "test", "cluster": {"server": format!("http://{}", unused())}}],
        "contexts": [{"name": "test", "context": {"cluster": "test"}}],
        "current-context": "test",
    });
    lab.write("edge.kubeconfig", kubeconfig.to_string());
    let edge = || {
        lab.ringway("run --kubernetes edge --kubeconfig edge.kubeconfig")
            .args(site::ON_THE_LINK)
    };
    let unable = edge().without(CapabilitySet::NET_RAW);
    unable.finish().failure(1, &["announce", "CAP_NET_RAW"]);
    let misconfigured = edge().args("--announce-interface eth7");
    misconfigured
        .finish()
        .failure(1, &["eth7", "announce_interface"]);
}
