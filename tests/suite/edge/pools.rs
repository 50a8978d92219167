//! Named pools, and two edges in one cluster.

use ringway_tests::kube::KubeService;
use ringway_tests::site::*;
use ringway_tests::*;

#[apply(one_engine)]
fn a_reload_changes_the_pools_and_another_edge_is_left_alone(lab: &Lab) {
    let site = &Site::build(lab);
    let api = &site.start_cluster();
    let create = |metadata: Value| {
        balanced(
            api,
            json!({"metadata": metadata, "spec": {"ipFamilyPolicy": "SingleStack"}}),
        )
    };
    let expect = |service: &KubeService<'_>, expected: &[&str]| {
        eventually_eq(&service.name, || addresses(api, service), expected);
    };
    let write = |front: &str| {
        let pools = format!(
            "address_pool = '203.0.113.1-203.0.113.9'
             [address_pools.front]
             addresses = '{front}'
             service_selector = 'tier=front'"
        );
        lab.write("edge.toml", pools);
    };
    write("203.0.113.20");
    let _edge = site.start_edge(0, "--config edge.toml");
    let plain = create(json!({}));
    let front = create(json!({"labels": {"tier": "front"}}));
    expect(&plain, &["203.0.113.1"]);
    expect(&front, &["203.0.113.20"]);
    assert!(api.kubectl("get events").contains("AddressAssigned"));

    // The administrator's kubeconfig puts this edge's Lease in another namespace.
    let arguments = "--kubernetes edge --kubeconfig admin.kubeconfig --config other.toml";
    lab.write(
        "other.toml",
        "[address_pools.other]\naddresses = '198.51.100.1'",
    );
    let _other = site.start_balancer(1, arguments);
    let theirs = create(json!({"annotations": {"metallb.io/address-pool": "other"}}));
    expect(&theirs, &["198.51.100.1"]);
    let warnings = api.warnings(&theirs.name).join("\n");
    assert!(!warnings.contains("AddressUnavailable"), "{warnings}");
    let settled = [&plain, &theirs].map(|service| stored(api, service));

    write("203.0.113.21");
    site.admin(0, "reload");
    expect(&front, &["203.0.113.21"]);
    api.expect_warning(
        &front.name,
        &["AddressChanged", "203.0.113.20", "203.0.113.21"],
    );
    throughout(secs(1), || {
        assert_eq!(
            [&plain, &theirs].map(|service| stored(api, service)),
            settled
        );
    });
    expect(&front, &["203.0.113.21"]);

    api.expect_warning(&plain.name, &["NoHealthyBackend", "has no Node"]);
    api.create_node("node-2", &site.nodes[1].ips[1..], &[]);
    api.expect_warning(&plain.name, &["NoHealthyBackend", "has an IPv4 address"]);
    let labels = json!({"node.kubernetes.io/exclude-from-external-load-balancers": ""});
    api.patch(
        "/api/v1/nodes/node-2",
        &json!({"metadata": {"labels": labels}}),
    );
    api.expect_warning(
        &plain.name,
        &["NoHealthyBackend", "every Node has the label"],
    );
    // No Service proxy answers on this Node.
    api.create_node("node-1", &site.nodes[0].ips, &[]);
    api.expect_warning(&plain.name, &["NoHealthyBackend", "80/TCP", "10256"]);
}

#[apply(one_engine)]
fn two_edges_may_share_a_namespace_and_a_name(lab: &Lab) {
    let site = &Site::build(lab);
    let api = &site.start_cluster();
    let pin = |ip: &str| json!({"spec": {"ipFamilyPolicy": "SingleStack", "loadBalancerIP": ip}});
    let expect = |service: &KubeService<'_>, expected: &str| {
        eventually_eq(&service.name, || addresses(api, service), [expected]);
    };
    let mut first = site.start_edge(0, "--address-pool 203.0.113.1-203.0.113.9");
    let _second = site.start_edge(1, "--address-pool 198.51.100.1-198.51.100.9");
    let ips = ["203.0.113.1", "198.51.100.1", "198.51.100.2"];
    let [mut stays, mut left, mut right] = ips.map(|ip| {
        let service = balanced(api, pin(ip));
        expect(&service, ip);
        service
    });

    left.patch(pin(ips[2]));
    right.patch(pin(ips[1]));
    expect(&left, ips[2]);
    expect(&right, ips[1]);
    right.patch(pin("203.0.113.2"));
    expect(&right, "203.0.113.2");

    stays.patch(json!({"spec": {"loadBalancerIP": null}}));
    first.kill();
    api.expect_warning(&stays.name, &["AddressNotServed"]);
    assert_eq!(addresses(api, &stays), [ips[0]]);
    for service in [&stays, &right] {
        let warnings = api.warnings(&service.name).join("\n");
        assert!(
            !warnings.contains("outside the address pools"),
            "{warnings}"
        );
    }
}

#[apply(one_engine)]
fn each_mistake_in_a_pool_names_its_cause(lab: &Lab) {
    let pool = |keys: &str| format!("[address_pools.a]\naddresses = '192.0.2.0/28'\n{keys}");
    for (file, words) in [
        (
            "[address_pools]\naddresses = '192.0.2.1'".to_owned(),
            "needs a name",
        ),
        (
            "[address_pools.a]\nauto_assign = false".to_owned(),
            "address_pools.a.addresses",
        ),
        (pool("autoassign = false"), "auto_assign"),
        (pool("namespaces = []"), "is empty"),
        (pool("namespaces = 'Shop'"), "is not a namespace"),
        (
            pool("service_selector = 'tier: front'"),
            "is not a requirement",
        ),
        (
            pool("[address_pools.b]\naddresses = '192.0.2.9'"),
            "overlaps the pool \"a\"",
        ),
        (
            format!("address_pool = '192.0.2.9'\n{}", pool("")),
            "overlaps the pool \"a\"",
        ),
        (
            "address_pool = '192.0.2.1'\n[address_pools.default]\naddresses = '192.0.2.2'"
                .to_owned(),
            "a second pool \"default\"",
        ),
    ] {
        let outcome = lab.check(format!("kubernetes = 'edge'\n{file}"));
        outcome.failure(2, &[words]);
    }
    let file = format!(
        "kubernetes = 'edge'\n{}",
        pool("service_selector = 'a in (b,c)'")
    );
    assert!(lab.check(file).success().contains("a in (b,c)"));
}
