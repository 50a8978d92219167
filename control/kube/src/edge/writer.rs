//! Writes VIPs into the status of Services, while this replica holds the Lease.
//!
//! Each round starts from a fresh list, since a watch may lag behind what has been written.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper::{Method, StatusCode};
use ringway_lb::{Host, ListenAddress, Protocol};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use super::allocate::{Allocator, Reservations, reservation_key};
use super::lease::Lease;
use super::objects::LbService;
use crate::client::{Api, ApiError};
use crate::events::Recorder;
use crate::objects::{EDGE_CONDITION, Id, Port};
use crate::sync_status::SyncStatus;
use crate::watch::list;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// This keeps the reservations well under the size limit of the Lease's annotations.
const MAX_WRITES_PER_ROUND: usize = 200;

/// What the forwarding side of this replica tells the status writer.
#[derive(Clone, Default)]
pub struct WriterInput {
    /// The Nodes' addresses.
    pub node_addresses: HashSet<IpAddr>,
    /// The addresses that this replica has failed to bind.
    pub unbound: HashSet<ListenAddress>,
}

pub struct Writer {
    pub api: Api,
    pub lease: Lease,
    pub allocator: Allocator,
    pub recorder: Recorder,
    pub sync_status: Arc<SyncStatus>,
}

impl Writer {
    /// Runs until the sender of `inputs` is dropped. That channel also signals whenever a Service
    /// may need a new status.
    pub async fn run(mut self, mut inputs: watch::Receiver<WriterInput>) {
        // Wait for the first input, so that a replica competes for the Lease only once it has
        // listed the cluster.
        let _ = inputs.changed().await;
        let mut is_due = true;
        let mut warned = HashSet::new();
        let mut last_error = None;
        loop {
            let began = Instant::now();
            let mut result = self.lease.acquire_or_renew().await;
            if self.lease.is_held() && is_due {
                let input = inputs.borrow_and_update().clone();
                result = self
                    .round(&input, &mut warned)
                    .await
                    .map(|is_done| is_due = !is_done);
            }
            self.update_leader_status(&mut warned);
            is_due |= !self.lease.is_held();

            let error = result.err().map(|error| error.to_string());
            if let Some(cause) = &error {
                self.sync_status.note_api_error();
                if last_error != error {
                    warn!(cause, "cannot give addresses to Services; trying on");
                }
                sleep(POLL_INTERVAL).await;
            }
            last_error = error;
            // Rest as long as the round took, so that a large cluster is not listed all the time.
            sleep(began.elapsed().min(POLL_INTERVAL)).await;
            match timeout(POLL_INTERVAL, inputs.changed()).await {
                Ok(Ok(())) if self.lease.is_held() => is_due = true,
                Ok(Ok(())) => sleep(POLL_INTERVAL).await,
                Ok(Err(_)) => return,
                Err(_) => {}
            }
        }
    }

    fn update_leader_status(&self, warned: &mut HashSet<Id>) {
        let is_held = self.lease.is_held();
        let was_held = self.sync_status.lock().is_leader.replace(is_held) == Some(true);
        match (was_held, is_held) {
            (false, true) => info!("this replica now gives out addresses"),
            (true, false) => info!("this replica no longer gives out addresses"),
            _ => {}
        }
        if !is_held {
            for id in warned.drain() {
                self.recorder.forget(&id);
            }
        }
    }

    /// Lists, allocates, reserves and writes. Returns whether every status is now written.
    async fn round(
        &mut self,
        input: &WriterInput,
        warned: &mut HashSet<Id>,
    ) -> Result<bool, ApiError> {
        let lb_services: Vec<LbService> = list(&self.api).await?;
        let mut reservations = self.lease.reservations();
        let versions: HashSet<String> = lb_services.iter().map(reservation_key).collect();
        reservations.retain(|key, _| versions.contains(key));

        let mut writes = self.decide(&lb_services, &reservations, input, warned);
        let is_all = writes.len() <= MAX_WRITES_PER_ROUND;
        writes.truncate(MAX_WRITES_PER_ROUND);
        if writes.is_empty() {
            return Ok(true);
        }
        for (lb_service, addresses, _) in &writes {
            let key = reservation_key(lb_service);
            reservations.entry(key).or_default().extend(addresses);
        }
        self.lease.reserve(&reservations).await?;

        // A Service whose status is refused must not hold up the others.
        let mut result = Ok(is_all);
        for (lb_service, addresses, status) in writes {
            if !self.lease.is_held() {
                return Ok(false);
            }
            match self.write(lb_service, status).await {
                Ok(()) => info!(service = %lb_service.service.id, ?addresses, "status written"),
                // The Service has changed or is gone. The watch will report that, which starts
                // another round.
                Err(error) if error.is(StatusCode::CONFLICT) || error.is(StatusCode::NOT_FOUND) => {
                }
                Err(error @ ApiError::Refused { .. }) => result = Err(error),
                Err(error) => return Err(error),
            }
            self.lease.acquire_or_renew().await?;
        }
        result
    }

    /// Records the warnings, and returns each status that must change.
    fn decide<'a>(
        &self,
        lb_services: &'a [LbService],
        reservations: &Reservations,
        WriterInput {
            node_addresses,
            unbound,
        }: &WriterInput,
        warned: &mut HashSet<Id>,
    ) -> Vec<(&'a LbService, Vec<IpAddr>, Value)> {
        let mut writes = Vec::new();
        let mut formerly_warned = std::mem::take(warned);
        for allocation in self
            .allocator
            .allocate(lb_services, reservations, node_addresses)
        {
            let service = &allocation.lb_service.service;
            if !allocation.warnings.is_empty() {
                formerly_warned.remove(&service.id);
                warned.insert(service.id.clone());
                self.recorder.set(service, allocation.warnings);
            }
            let status = status(allocation.lb_service, &allocation.addresses, unbound);
            let current = &allocation.lb_service.fields.status;
            if status["loadBalancer"]["ingress"] != current["loadBalancer"]["ingress"]
                || status["conditions"] != current["conditions"]
            {
                writes.push((allocation.lb_service, allocation.addresses, status));
            }
        }
        for id in &formerly_warned {
            self.recorder.forget(id);
        }

        let allocator = &self.allocator;
        let has_left = |LbService { fields, .. }: &&LbService| {
            fields.claim().is_some() && !fields.is_ours(allocator.claim_classless)
        };
        for lb_service in lb_services.iter().filter(has_left) {
            let mut status = status(lb_service, &[], unbound);
            if !lb_service
                .fields
                .addresses
                .iter()
                .all(|&ip| allocator.pool.contains(ip))
            {
                // An address is not from our pool, so another load balancer has taken over the
                // Service. The empty patch leaves its addresses in place.
                status["loadBalancer"] = json!({});
            }
            writes.push((lb_service, Vec::new(), status));
        }
        writes
    }

    async fn write(&self, lb_service: &LbService, status: Value) -> Result<(), ApiError> {
        let (namespace, name) = lb_service.service.id.parts();
        let path = format!("/api/v1/namespaces/{namespace}/services/{name}/status");
        let patch =
            json!({"metadata": {"resourceVersion": lb_service.fields.version}, "status": status});
        self.api.send(Method::PATCH, &path, &patch).await.map(drop)
    }
}

/// Builds a Service's status as a merge patch, in which null removes a field.
fn status(
    LbService { service, fields }: &LbService,
    addresses: &[IpAddr],
    unbound: &HashSet<ListenAddress>,
) -> Value {
    let ingress = addresses.iter().map(|&ip| {
        // With the default `ipMode: VIP`, each node would serve the address itself, and traffic
        // from pods would bypass the edge.
        let mut ingress = json!({"ip": ip, "ipMode": "Proxy"});
        let status = |port| port_status(ip, port, unbound);
        let ports: Vec<Value> = service.ports.iter().map(status).collect();
        if ports.iter().any(|port| port.get("error").is_some()) {
            ingress["ports"] = ports.into();
        }
        ingress
    });

    let is_claimed = !addresses.is_empty();
    let is_kept =
        |found: &&Value| found["type"] != EDGE_CONDITION || is_claimed && found["status"] == "True";
    let mut conditions: Vec<Value> = fields.conditions().filter(is_kept).cloned().collect();
    let is_claim = |found: &Value| found["type"] == EDGE_CONDITION;
    if is_claimed && !conditions.iter().any(is_claim) {
        conditions.push(json!({
            "type": EDGE_CONDITION,
            "status": "True",
            "reason": "AddressAssigned",
            "message": "The edge role serves this Service and applies its annotations",
            "lastTransitionTime": format!("{:.0}", jiff::Timestamp::now()),
        }));
    }
    let or_null = |list: Vec<Value>| (!list.is_empty()).then_some(list);
    json!({"loadBalancer": {"ingress": or_null(ingress.collect())}, "conditions": or_null(conditions)})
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
