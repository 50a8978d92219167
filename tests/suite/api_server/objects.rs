//! An odd object harms no other.

use ringway_tests::kube::NODE;
use ringway_tests::*;

use super::fake::{NODES, Node, SERVICES, SLICES};

/// Adds Services from `first` on: two with nulls, one that cannot be read, and a plain one.
fn add_odd_objects(node: &Node<'_>, first: u8) {
    let nulls = json!({
        "metadata": {"annotations": null, "uid": null},
        "spec": {"type": null, "sessionAffinityConfig": null, "externalIPs": [null]},
        "status": {"loadBalancer": null},
    });
    node.put_service(first, nulls);
    node.put_slice(first, &["a"], json!({"conditions": null}));
    let nulls = json!({"metadata": {"annotations": {"a": null}}, "status": null});
    node.put_service(first + 1, nulls);
    node.put_slice(first + 1, &["b"], json!({"hints": {"forZones": [null]}}));
    node.put_service(first + 2, json!({"spec": {"loadBalancerSourceRanges": 5}}));
    node.put_slice(first + 2, &["a"], json!({}));
    for resource in [SERVICES, SLICES] {
        let bare = json!({"metadata": {"labels": null}, "spec": null, "ports": [null]});
        node.put(resource, "bare", bare);
        node.put(resource, "null", Value::Null);
        node.put(resource, "number", json!(5));
    }
    node.serve(first + 3, &["a"]);
}

#[apply(one_engine)]
fn nulls_and_unreadable_objects_fail_no_list_and_no_watch(lab: &Lab) {
    let node = Node::build(lab);
    let nulls = json!({"metadata": {"labels": null}, "spec": null, "status": {"addresses": null}});
    node.put(NODES, NODE, nulls);
    add_odd_objects(&node, 10);
    let ringway = node.ringway().start();
    for event in [
        json!({}),
        json!({"type": null, "object": {"metadata": null}}),
    ] {
        node.api().notify(SERVICES, event);
    }
    add_odd_objects(&node, 20);
    for first in [10, 20] {
        node.expect(first + 3, "a");
        node.expect(first, "a");
        node.expect(first + 1, "b");
        assert_eq!(node.call(first + 2), "nobody");
        ringway.expect_log(&["cannot be read", &format!("service-{}", first + 2)]);
    }

    // A version that cannot be read replaces the last one, and a deletion needs no more than a name.
    node.put_service(13, json!({"spec": {"ports": "many"}}));
    node.expect(13, "nobody");
    node.delete_service(20);
    node.expect(20, "nobody");
    assert_eq!(ringway.metric("ringway_kubernetes_api_errors_total"), 0);
}

#[apply(one_engine)]
fn the_edge_role_reads_them_too(lab: &Lab) {
    let node = Node::build(lab);
    node.put(
        NODES,
        "odd",
        json!({"metadata": {"labels": null}, "spec": 5}),
    );
    add_odd_objects(&node, 10);
    let balanced = json!({
        "metadata": {"annotations": null},
        "spec": {"type": "LoadBalancer", "loadBalancerClass": "ringway/edge"},
        "status": {"conditions": null, "loadBalancer": {"ingress": [null]}},
    });
    node.put_service(30, balanced);
    let edge = "run --kubernetes edge --kubeconfig kubeconfig --address-pool 192.0.2.16/28";
    let ringway = lab.ringway(edge).workers(1).start();
    ringway.expect_log(&["ready", "services=1"]);
}
