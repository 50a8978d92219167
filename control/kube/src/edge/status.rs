//! The status that the edge role writes for a Service.

use std::collections::HashSet;
use std::net::IpAddr;

use ringway_config::schema::AddressPools;
use ringway_lb::{Host, ListenAddress, Protocol};
use serde_json::{Value, json};

use super::claim::Claim;
use super::objects::LbService;
use crate::objects::{EDGE_CONDITION, Port};

pub(super) struct StatusBuilder<'a> {
    /// The name that tells this edge from another in the cluster.
    pub(super) edge: &'a str,
    pub(super) pools: &'a AddressPools,
    /// The UIDs of the Services that this process has seen with our claim.
    pub(super) once_claimed: &'a HashSet<String>,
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

    /// Lists the conditions, with our claim if there is an address. We replace another edge's claim,
    /// since that edge may be gone. We do not take ours back, so that two edges whose pools overlap
    /// do not take turns at it.
    fn conditions(
        &self,
        LbService { service, fields }: &LbService,
        addresses: &[IpAddr],
    ) -> Vec<Value> {
        let is_claimed = !addresses.is_empty();
        let message = Claim::message(self.edge, addresses, self.pools);
        let has_yielded = self.once_claimed.contains(&service.uid)
            && fields
                .named_claim()
                .is_some_and(|it| it.edge != self.edge && it.covers(addresses));
        let is_current = has_yielded || fields.claim().is_some_and(|it| it["message"] == message);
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
                "message": message,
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
