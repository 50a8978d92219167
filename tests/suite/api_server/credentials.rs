//! Token files and exec plugins, and their deadlines.

use std::fs;

use ringway_tests::kube::{ControlPlane, NODE};
use ringway_tests::*;

use super::fake::Node;

fn plugin(script: &str) -> Value {
    json!({"exec": {
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": "/bin/sh",
        "args": ["-c", script],
        "env": [{"name": "FILE", "value": "credential"}],
    }})
}

/// Has the API server accept only this token from now on.
fn rotate(node: &Node<'_>, token: &'static str) {
    let mut api = node.api();
    api.token = Some(token);
    api.refuse(&[]);
}

#[apply(one_engine)]
fn a_token_file_is_read_again_and_one_that_hangs_keeps_its_token(lab: &Lab) {
    let node = Node::build(lab);
    let file = lab.write("token", "first\n");
    node.write_kubeconfig(json!({"tokenFile": file}));
    rotate(&node, "first");
    let ringway = node.ringway().start();
    lab.write("token", "second");
    rotate(&node, "second");
    node.serve(10, &["a"]);
    node.expect(10, "a");
    ringway.expect_metric("ringway_kubernetes_watches_failing", 0);

    fs::remove_file(&file).unwrap();
    lab.run("mkfifo", "token").success();
    rotate(&node, "third");
    eventually("a watch fails", || {
        ringway.metric("ringway_kubernetes_watches_failing") > 0
    });
    rotate(&node, "second");
    node.serve(10, &["b"]);
    within(3 * TIMEOUT, "it is followed", || node.call(10) == "b");
}

#[apply(one_engine)]
fn a_plugin_that_hangs_is_killed_and_asked_again(lab: &Lab) {
    let node = Node::build(lab);
    let issue = |token: &str| {
        let status = json!({"token": token, "expirationTimestamp": "2000-01-01T00:00:00Z"});
        lab.write("credential", json!({"status": status}).to_string());
    };
    node.write_kubeconfig(plugin("exit 3"));
    let refusal = node.ringway().finish();
    refusal.failure(2, &["exec plugin", "/bin/sh", "exit status: 3"]);

    let script = "if rm hang 2>/dev/null; then echo $$ >hung; exec sleep 600; fi; cat $FILE";
    node.write_kubeconfig(plugin(script));
    issue("first");
    rotate(&node, "first");
    let ringway = node.ringway().start();
    issue("second");
    lab.write("hang", "");
    rotate(&node, "second");
    eventually("the plugin hangs", || lab.read("hung").ends_with('\n'));
    node.serve(10, &["a"]);
    within(3 * TIMEOUT, "it is followed", || node.call(10) == "a");
    ringway.expect_log(&["exec plugin", "does not answer within 20s"]);
    let command = format!("/proc/{}/cmdline", lab.read("hung").trim());
    eventually("the plugin has ended", || {
        fs::read(&command).unwrap_or_default().is_empty()
    });
}

#[apply(one_engine)]
fn a_plugin_may_give_a_client_certificate(lab: &Lab) {
    let (host, link) = lab.host().add_neighbour();
    // The server's own certificate stands in for a client's, whose user is its common name.
    let api = ControlPlane::start_with(lab, &host, link.far[0], "--client-ca-file=api.crt");
    api.kubectl("create clusterrolebinding api --clusterrole=system:node-proxier --user=api");
    let status =
        json!({"clientCertificateData": lab.read("api.crt"), "clientKeyData": lab.read("sa.key")});
    lab.write("credential", json!({"status": status}).to_string());
    let mut kubeconfig: Value = serde_json::from_str(&lab.read("proxy.kubeconfig")).unwrap();
    kubeconfig["users"][0]["user"] = plugin("cat $FILE");
    lab.write("kubeconfig", kubeconfig.to_string());
    let role = format!("run --kubernetes node --kubeconfig kubeconfig --node-name {NODE}");
    assert_eq!(lab.ringway(&role).start().probe("/healthz"), 200);
}
