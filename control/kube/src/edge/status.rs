//! The status that the edge role writes for a Service.

use std::collections::HashSet;
use std::net::IpAddr;

use ringway_lb::{Host, ListenAddress, Protocol};
use serde_json::{Value, json};

use super::objects::{LbService, claim_message};
use crate::objects::{EDGE_CONDITION, Port};

pub(super) struct StatusBuilder<'a> {
    /// The name that tells this edge from another in the cluster.
    pub(super) edge: &'a str,
    /// The addresses that this replica has failed to bind.
    pub(super) unbound: &'a HashSet<ListenAddress>,
}

impl StatusBuilder<'_> {
    /// Builds a Service's status as a merge patch, in which null removes a field.
    pub(super) fn build(
        &self,
        lb_service: &LbService,
        addresses: &[IpAddr],
        is_proxied: bool,
    ) -> Value {
        let ingress = addresses.iter().map(|&ip| {
            // With `VIP`, each node's Service proxy serves the address. With `Proxy` none does, so
            // that traffic from pods passes the edge too.
            let mut ingress = json!({"ip": ip, "ipMode": if is_proxied { "Proxy" } else { "VIP" }});
            let status = |port| port_status(ip, port, self.unbound);
            let ports: Vec<Value> = lb_service.service.ports.iter().map(status).collect();
            if is_proxied && ports.iter().any(|port| port.get("error").is_some()) {
                ingress["ports"] = ports.into();
            }
            ingress
        });
        let or_null = |list: Vec<Value>| (!list.is_empty()).then_some(list);
        json!({
            "loadBalancer": {"ingress": or_null(ingress.collect())},
            "conditions": or_null(self.conditions(lb_service, addresses)),
        })
    }

    /// Lists the conditions, with our claim if there is an address. Another edge's claim stays while
    /// its addresses do, so that two edges whose pools overlap do not take turns at it.
    fn conditions(&self, LbService { fields, .. }: &LbService, addresses: &[IpAddr]) -> Vec<Value> {
        let is_claimed = !addresses.is_empty();
        let is_current = fields
            .claimant()
            .is_some_and(|edge| edge == self.edge || addresses == fields.addresses);
        let is_claim = |found: &Value| found["type"] == EDGE_CONDITION;
        let is_kept = |found: &&Value| {
            !is_claim(found) || is_claimed && is_current && found["status"] == "True"
        };
        let mut conditions: Vec<Value> = fields.conditions().filter(is_kept).cloned().collect();
        if is_claimed && !conditions.iter().any(is_claim) {
            conditions.push(json!({
                "type": EDGE_CONDITION,
                "status": "True",
                "reason": "AddressAssigned",
                "message": claim_message(self.edge),
                "lastTransitionTime": format!("{:.0}", jiff::Timestamp::now()),
            }));
        }
        conditions
    }
}

fn port_status(ip: IpAddr, port: &Port, unbound: &HashSet<ListenAddress>) -> Value {
    let Some(protocol) = port.protocol else {
        return json!({"port": port.number, "protocol": "SCTP", "error": "ringway/UnsupportedProtocol"});
    };
    let name = match protocol {
        Protocol::Tcp => "TCP",
        Protocol::Udp => "UDP",
    };
    let mut status = json!({"port": port.number, "protocol": name});
    let address = ListenAddress {
        protocol,
        host: Host::Ip(ip),
        port: port.number,
    };
    if unbound.contains(&address) {
        status["error"] = "ringway/PortUnavailable".into();
    }
    status
}
