//! Real handovers with as many fields as can be had. `tests/released --record` stores them as samples.
//!
//! On this build they show that no field of a sample has gone, since an older release needs them all.

use std::collections::BTreeSet;
use std::path::Path;

use ringway_tests::handover::Tap;
use ringway_tests::kube::{self, ControlPlane, KubeService, NODE, Network, Protocol};

use super::*;

/// Settings that add host state and its descriptors. A replay cannot provide those, so it leaves
/// them out.
const WITH_HOST_STATE: &str = "
[listener.transparent]
listen = 'tcp://127.0.0.1:18004'
mode = 'transparent'
to = '127.0.0.1:17991'
[listener.direct]
listen = 'tcp://192.0.2.1:80'
mode = 'direct_return'
announce = 'route'
to = '10.0.1.2'
";

#[apply(one_engine)]
fn a_standalone_process_writes_every_field_of_its_sample(lab: &Lab) {
    lab.needs_tun();
    let _direct_backend = lab.host().add_neighbour();
    lab.host().sysctl("net.ipv4.conf.all.forwarding", "1");
    let records = "--host-record=app.test,127.0.0.1 --srv-host=_app._tcp.test,app.test,17991,10,5";
    let _dns = peers::dnsmasq(lab, peers::own_resolver(lab), records);
    let backend = Backend::at(addr(BACKEND));
    let udp_backend = Udp::at(addr(BACKEND));
    let old = lab
        .launch(format!("{CONFIG}{WITH_HOST_STATE}"))
        .workers(1)
        .start();
    old.expect_down(CHECKED);
    old.expect_metric("ringway_address_announced", 1);
    for command in [
        "drain main app.test",
        "resume main app.test",
        "drain main 127.0.0.1:17992",
        "drain main 127.0.0.1:17993",
        "drain found 127.0.0.1:17991",
    ] {
        old.admin(command).success();
    }
    let open = |from: &str, to| Conn::try_open(Some(addr(from)), to).unwrap();

    let claimed = open(CLAIMED, FRONT);
    let claim = header::v2(addr("198.51.100.7:50312"), addr("203.0.113.10:443"));
    claimed.send(header::with_tlv(&claim, 0xe0, b"hi"));
    let claimed_server = backend.accept();
    claimed.fill();
    claimed_server.fill();

    let half_closed = open(HALF_CLOSED, FRONT);
    let half_closed_server = backend.accept();
    half_closed.finish();
    half_closed_server.expect_eof();

    let _reset_client = open(RESET, FRONT);
    let reset_server = backend.accept();
    reset_server.fill();
    reset_server.reset();

    // The first backend of this pool refuses, and the second has room for one client.
    let named = open(NAMED, addr("127.0.0.1:18002"));
    named.send(tls::hello("app.test"));
    let _named_server = backend.accept();
    let _queued = open(QUEUED, addr("127.0.0.1:18003"));
    let late = open(LATE, FRONT);
    old.expect_metric("ringway_connections_active", 6);
    Udp::at(addr(UDP_CLIENT)).reach(FRONT, &udp_backend);

    // A failed successor that keeps its stream open is passed on, with the role `rival`.
    let rival = Wire::to_ringway(lab);
    rival.send_line(&json!({"takeover": {"formats": [1], "release": "0.1.0"}}));
    let refusal = Frame {
        message: json!({"refused": {"cause": "a test"}}),
        descriptors: Vec::new(),
        bytes: Vec::new(),
    };
    assert_eq!(rival.receive_line(), json!({"Ok": null}));
    rival.send(&refusal).unwrap();
    old.expect_log(&["the old one serves on"]);

    let (mut tap, _new) = Tap::start(lab, lab.successor());
    let wait = tap.hold_at("wait");
    late.send(header::v1(
        addr("198.51.100.8:50313"),
        addr("203.0.113.10:443"),
    ));
    tap.pass(wait);
    finish(tap, "handover-v1.jsonl", VERSION_1);
}

/// Only Kubernetes has TPROXY addresses and session affinity.
#[apply(one_engine)]
fn a_node_writes_every_field_of_its_sample(lab: &Lab) {
    let net = Network::build(lab);
    let api = ControlPlane::start(lab, &net.control, net.control_ip);
    api.create_node(NODE, &net.node_ips, &Network::POD_NETWORKS);
    let service = KubeService::create(&api, json!({"spec": {"sessionAffinity": "ClientIP"}}));
    service.set_endpoints(&[net.routed.a.ready()]);
    let role = format!(
        "run --kubernetes node --kubeconfig proxy.kubeconfig --node-name {NODE} --replace-kube-proxy"
    );
    let old = lab.ringway(&role).workers(1).start();
    let call = || {
        kube::call(
            &net.routed.caller.host,
            Protocol::Tcp,
            service.cluster_ip()[0],
        )
    };
    eventually_eq("the answer", call, "a:caller");
    let active = || old.admin_json("status")["totals"]["connections_active"].clone();
    eventually_eq("the number of connections", active, 0);

    let (tap, _new) = Tap::start(lab, lab.ringway(&role).args("--takeover"));
    finish(tap, "handover-v1-node.jsonl", VERSION_1_OF_A_NODE);
}

/// Lets the handover end. Then it stores the offers if it was asked to, or else compares their
/// fields with the sample's.
fn finish(mut tap: Tap, file: &str, sample: &str) {
    tap.finish();
    if let Some(folder) = std::env::var_os("LAB_RECORDINGS") {
        let lines: String = tap
            .passed
            .iter()
            .map(|offer| format!("{offer}\n"))
            .collect();
        return std::fs::write(Path::new(&folder).join(file), lines).unwrap();
    }
    let (written, stored) = (fields(&tap.passed), fields(&offers(sample)));
    assert_eq!(
        Vec::from_iter(stored.difference(&written)),
        [""; 0],
        "fields have gone"
    );
}

/// The path of every key at any depth, with `*` for the name of a pool or the address of a backend.
fn fields(offers: &[Value]) -> BTreeSet<String> {
    fn collect(value: &Value, path: &str, paths: &mut BTreeSet<String>) {
        let is_map = [".pools", ".backends", ".habits"]
            .iter()
            .any(|end| path.ends_with(end));
        for (key, child) in value.as_object().into_iter().flatten() {
            let path = format!("{path}.{}", if is_map { "*" } else { key });
            collect(child, &path, paths);
            paths.insert(path);
        }
        for item in value.as_array().into_iter().flatten() {
            collect(item, path, paths);
        }
    }
    let mut paths = BTreeSet::new();
    for offer in offers {
        collect(offer, "", &mut paths);
    }
    paths
}
