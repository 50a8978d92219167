//! What MetalLB's resources become.

use ringway_tests::*;

use super::{expect_keys, import, without_comments};

fn resource(kind: &str, name: &str, spec: &str) -> String {
    format!(
        "{{ apiVersion: metallb.io/v1beta1, kind: {kind}, metadata: {{ name: {name} }}, spec: {{ {spec} }} }}"
    )
}

#[apply(one_engine)]
fn the_old_config_map_and_a_list_from_kubectl_are_read(lab: &Lab) {
    let keys = [
        "announce = \"l2\"",
        "[address_pools.a]\naddresses = [\"192.0.2.1-192.0.2.9\"]",
    ];
    let config_map = "kind: ConfigMap\ndata:\n  config: |\n    address-pools:\n    - name: a\n      \
        protocol: layer2\n      addresses: [192.0.2.1 - 192.0.2.9]\n";
    expect_keys(&import(lab, "metallb", config_map), 0, &keys);
    let novel = import(lab, "metallb", format!("{config_map}      novelty: 1\n"));
    novel.failure(1, &["original:8: left out: novelty"]);

    let pool = resource("IPAddressPool", "a", "addresses: [192.0.2.1-192.0.2.9]");
    let l2 = resource("L2Advertisement", "b", "interfaces: [eth1]");
    let list = import(lab, "metallb", format!("kind: List\nitems: [{pool}, {l2}]"));
    expect_keys(&list, 0, &keys);
    expect_keys(&list, 0, &["announce_interface = \"eth1\""]);
}

#[apply(one_engine)]
fn a_pool_is_commented_out_rather_than_opened_wider(lab: &Lab) {
    let by_label = "serviceAllocation: { namespaceSelectors: [{ matchLabels: { a: b } }] }";
    for (restriction, advertised) in [(by_label, "a, b"), ("", "a")] {
        let documents = [
            resource("IPAddressPool", "a", "addresses: [192.0.2.1/32]"),
            resource(
                "IPAddressPool",
                "b",
                &format!("addresses: [192.0.2.2/32], {restriction}"),
            ),
            resource(
                "L2Advertisement",
                "c",
                &format!("ipAddressPools: [{advertised}]"),
            ),
        ];
        let outcome = import(lab, "metallb", documents.join("\n---\n"));
        expect_keys(&outcome, 1, &["[address_pools.a]"]);
        assert!(!without_comments(&outcome.stdout).contains("192.0.2.2"));
        outcome.failure(1, &["original:3: left out", "commented out"]);
    }
}

#[apply(one_engine)]
fn a_peers_password_is_not_printed(lab: &Lab) {
    let peer = "myASN: 1, peerASN: 2, peerAddress: 192.0.2.1, password: hunter2";
    let documents = [
        resource("IPAddressPool", "a", "addresses: [192.0.2.2/32]"),
        resource("BGPAdvertisement", "b", "communities: ['1:2']"),
        resource("BGPPeer", "c", peer),
    ];
    let outcome = import(lab, "metallb", documents.join("\n---\n"));
    assert!(!outcome.stdout.contains("hunter2"));
    outcome.failure(1, &["3: left out: communities", "5: left out: password"]);
}
