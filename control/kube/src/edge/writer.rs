//! Writes VIPs into the status of Services, while this replica holds the Lease.
//!
//! Each round starts from a fresh list, since a watch may lag behind what has been written.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper::{Method, StatusCode};
use ringway_lb::ListenAddress;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use super::allocate::{Allocator, Reservations, reservation_key};
use super::lease::Lease;
use super::objects::LbService;
use super::ownership::Owner;
use super::path::Policy;
use super::replicas::LiveReplicas;
use super::status::StatusBuilder;
use crate::client::{Api, ApiError};
use crate::events::{self, Recorder};
use crate::objects::Id;
use crate::sync_status::SyncStatus;
use crate::warning::{EventReason, Warning};
use crate::watch::list;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How long a start waits to learn of the other replicas.
const FIRST_READ_TIMEOUT: Duration = Duration::from_secs(3);
/// A replica of the first release announces a Local Service from a node without a pod, where the
/// node path would drop its clients. So a Service that such a replica has claimed stays proxied for
/// this long after our start, while the others are upgraded.
const ROLLOUT_TIME: Duration = Duration::from_mins(10);
/// How long another edge gets to serve a Service that we cannot, before we warn.
const OTHER_EDGE_TIME: Duration = Duration::from_secs(3);
/// This keeps the reservations well under the size limit of the Lease's annotations.
const MAX_WRITES_PER_ROUND: usize = 200;

/// What the forwarding side of this replica tells the status writer.
#[derive(Clone)]
pub struct WriterInput {
    pub policy: Arc<Policy>,
    /// Whether this replica would announce a Service that its node fits, if it is listed in the Lease.
    pub is_serving: bool,
    /// Whether its node's Service proxy answers.
    pub has_service_proxy: bool,
    /// The addresses of the Nodes and of this host.
    pub node_addresses: HashSet<IpAddr>,
    /// The addresses that this replica has failed to bind.
    pub unbound: HashSet<ListenAddress>,
}

pub struct Writer {
    pub api: Api,
    pub lease: Lease,
    /// Where to report the Nodes that have a replica, if the replicas list themselves.
    pub replicas: Option<watch::Sender<Option<LiveReplicas>>>,
    pub recorder: Recorder,
    pub sync_status: Arc<SyncStatus>,
}

/// What the writer keeps from one round to the next.
#[derive(Default)]
struct Memory {
    /// The Services that have warnings.
    warned: HashSet<Id>,
    /// When each Service's warnings are due, if another edge may yet serve it.
    delayed: BTreeMap<(String, Vec<Warning>), Instant>,
    /// Whether any of them was not yet due.
    has_delayed: bool,
    /// The UIDs of the Services that we have seen with our claim.
    once_claimed: HashSet<String>,
}

/// A status that must change.
struct Write<'a> {
    lb_service: &'a LbService,
    addresses: Vec<IpAddr>,
    /// Each address that the Service loses, with the cause.
    losses: Vec<String>,
    status: Value,
}

impl Write<'_> {
    /// Whether it only moves a Local Service of the first release to the node path.
    fn needs_upgraded_replicas(&self) -> bool {
        let LbService { service, fields } = self.lb_service;
        fields.has_unnamed_claim()
            && service.external_is_local
            && self.addresses == fields.addresses
            && self.status["loadBalancer"]["ingress"][0]["ipMode"] == "VIP"
    }
}

impl Writer {
    /// Reports the other replicas for the first time, without writing anything.
    pub async fn read_replicas(&mut self) {
        if let Some(replicas) = &self.replicas {
            let _ = timeout(FIRST_READ_TIMEOUT, self.lease.read()).await;
            replicas.send_replace(Some(self.lease.live_replicas()));
        }
    }

    /// Runs until the sender of `inputs` is dropped. That channel also signals whenever a Service
    /// may need a new status.
    pub async fn run(mut self, mut inputs: watch::Receiver<WriterInput>) {
        // Wait for the first input, so that a replica competes for the Lease only once it has
        // listed the cluster.
        let _ = inputs.changed().await;
        let mut is_due = true;
        let mut rollout_ends = Some(Instant::now() + ROLLOUT_TIME);
        let mut memory = Memory::default();
        let mut other_edges = Vec::new();
        let mut last_error = None;
        loop {
            let began = Instant::now();
            is_due |= rollout_ends.take_if(|ends| *ends <= began).is_some();
            is_due |= inputs.has_changed().unwrap_or(false);
            let input = inputs.borrow_and_update().clone();
            self.lease.set_pools(&input.policy.settings.address_pools);
            let mut result = self.lease.acquire_or_renew().await;
            if result.is_ok() {
                result = self.list_replica(&input).await;
            }
            is_due |= std::mem::replace(&mut other_edges, self.lease.other_edges()) != other_edges;
            if self.lease.is_held() && is_due && !self.lease.awaits_other_edges() {
                result = self
                    .round(&input, rollout_ends.is_some(), &mut memory)
                    .await
                    .map(|is_done| is_due = !is_done);
            }
            self.update_leader_status(&mut memory.warned);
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

    /// Keeps this replica's entry in the Lease, and reports those of the others.
    async fn list_replica(&mut self, input: &WriterInput) -> Result<(), ApiError> {
        let (Some(replicas), Some(node)) = (&self.replicas, &input.policy.own_node) else {
            return Ok(());
        };
        let live = Some(self.lease.live_replicas());
        replicas.send_if_modified(|known| std::mem::replace(known, live) != *known);
        self.lease
            .list_replica(node, input.is_serving, input.has_service_proxy)
            .await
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

    /// Lists, allocates, reserves and writes. Returns whether every status and warning is now written.
    async fn round(
        &mut self,
        input: &WriterInput,
        is_rolling_out: bool,
        memory: &mut Memory,
    ) -> Result<bool, ApiError> {
        let lb_services: Vec<LbService> = list(&self.api).await?;
        let mut reservations = self.lease.reservations();
        let versions: HashSet<String> = lb_services.iter().map(reservation_key).collect();
        let void =
            Reservations::from_iter(reservations.extract_if(.., |key, _| !versions.contains(key)));
        let settings = &input.policy.settings;
        let is_unnamed =
            |it: &LbService| it.fields.has_unnamed_claim() && it.fields.is_ours(settings);

        let mut writes = self.decide(&lb_services, &reservations, input, memory);
        if writes.is_empty() && !lb_services.iter().any(is_unnamed) {
            self.lease.forget_first_release();
        }
        writes.retain(|write| !(is_rolling_out && write.needs_upgraded_replicas()));
        let is_all = writes.len() <= MAX_WRITES_PER_ROUND && !memory.has_delayed;
        writes.truncate(MAX_WRITES_PER_ROUND);
        if writes.is_empty() {
            return Ok(is_all);
        }
        let reserve = |reservations: &mut Reservations| {
            reservations.retain(|key, _| !void.contains_key(key));
            for write in &writes {
                let key = reservation_key(write.lb_service);
                reservations
                    .entry(key)
                    .or_default()
                    .extend(&write.addresses);
            }
        };
        self.lease.reserve(reserve).await?;

        // A Service whose status is refused must not hold up the others.
        let mut result = Ok(is_all);
        for write in writes {
            if !self.lease.is_held() {
                return Ok(false);
            }
            match self.write(&write, &input.policy.settings.node_name).await {
                Ok(()) => {
                    let Write {
                        lb_service,
                        addresses,
                        losses,
                        ..
                    } = write;
                    let losses = (!losses.is_empty()).then(|| losses.join("; "));
                    info!(service = %lb_service.service.id, ?addresses, losses, "status written");
                }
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
        input: &WriterInput,
        memory: &mut Memory,
    ) -> Vec<Write<'a>> {
        let policy = &*input.policy;
        let edge = &format!("{}/{}", self.api.namespace, policy.settings.instance);
        let pools = &policy.settings.address_pools;
        let owner = &Owner {
            name: edge,
            pools,
            others: &self.lease.other_edges(),
            follows_first_release: self.lease.follows_first_release(),
        };
        let allocator = Allocator {
            policy,
            owner,
            node_addresses: &input.node_addresses,
        };
        let claimed = lb_services.iter().filter(|LbService { service, fields }| {
            owner.has_claimed(fields) || memory.once_claimed.contains(&service.uid)
        });
        memory.once_claimed = claimed.map(|it| it.service.uid.clone()).collect();
        let builder = StatusBuilder {
            edge,
            pools,
            once_claimed: &memory.once_claimed,
            unbound: &input.unbound,
        };
        let mut writes = Vec::new();
        let mut formerly_warned = std::mem::take(&mut memory.warned);
        let formerly_delayed = std::mem::take(&mut memory.delayed);
        memory.has_delayed = false;
        let now = Instant::now();
        for mut allocation in allocator.allocate(lb_services, reservations) {
            let lb_service @ LbService { service, fields } = allocation.lb_service;
            if allocation.may_suit_another {
                let key = (service.uid.clone(), allocation.warnings.clone());
                let due = formerly_delayed
                    .get(&key)
                    .map_or(now + OTHER_EDGE_TIME, |&due| due);
                memory.delayed.insert(key, due);
                if now < due {
                    memory.has_delayed = true;
                    allocation.warnings.clear();
                }
            }
            if !allocation.warnings.is_empty() {
                formerly_warned.remove(&service.id);
                memory.warned.insert(service.id.clone());
                self.recorder.set(service, allocation.warnings);
            }
            let Some(addresses) = allocation.addresses else {
                continue;
            };
            let is_proxied = !policy.leaves_to_nodes(service, fields);
            let status = builder.build(lb_service, &addresses, is_proxied);
            if status["loadBalancer"]["ingress"] != fields.status["loadBalancer"]["ingress"]
                || status["conditions"] != fields.status["conditions"]
            {
                let losses = allocation.losses;
                writes.push(Write {
                    lb_service,
                    addresses,
                    losses,
                    status,
                });
            }
        }
        for id in &formerly_warned {
            self.recorder.forget(id);
        }

        let has_left = |LbService { fields, .. }: &&LbService| {
            owner.has_claimed(fields) && !fields.is_ours(&policy.settings)
        };
        for lb_service in lb_services.iter().filter(has_left) {
            let mut status = builder.build(lb_service, &[], true);
            let mut lost = &lb_service.fields.addresses[..];
            if !lost
                .iter()
                .all(|&ip| policy.settings.address_pools.contains(ip))
            {
                // An address is not from our pools, so another load balancer has taken over the
                // Service. The empty patch leaves its addresses in place.
                status["loadBalancer"] = json!({});
                lost = &[];
            }
            let loss = |ip| format!("{ip} is from an edge that no longer takes its class");
            writes.push(Write {
                lb_service,
                addresses: Vec::new(),
                losses: lost.iter().map(loss).collect(),
                status,
            });
        }
        writes
    }

    /// Writes a status. The Event of a lost address comes first, so that no crash can leave it out.
    async fn write(&self, write: &Write<'_>, host: &str) -> Result<(), ApiError> {
        let LbService { service, fields } = write.lb_service;
        let record = async |reason, message| {
            let event = Warning::new(reason, message);
            let version = Some(&*fields.version);
            match events::create(&self.api, host, &service.id, &service.uid, &event, version).await
            {
                // The Event exists, or we may not create it.
                Err(ApiError::Refused {
                    code: 400..=428, ..
                }) => Ok(()),
                result => result,
            }
        };
        let addresses = Vec::from_iter(write.addresses.iter().map(IpAddr::to_string));
        let outcome = match addresses.join(" and ") {
            none if none.is_empty() => "the Service now has no address".to_owned(),
            some => format!("the Service now has {some}"),
        };
        if !write.losses.is_empty() {
            let message = format!("{}; {outcome}", write.losses.join("; "));
            record(EventReason::AddressChanged, message).await?;
        }
        let (namespace, name) = service.id.parts();
        let path = format!("/api/v1/namespaces/{namespace}/services/{name}/status");
        let patch =
            json!({"metadata": {"resourceVersion": fields.version}, "status": write.status});
        self.api.send(Method::PATCH, &path, &patch).await?;
        if write.losses.is_empty()
            && write
                .addresses
                .iter()
                .any(|ip| !fields.addresses.contains(ip))
        {
            record(EventReason::AddressAssigned, outcome).await?;
        }
        Ok(())
    }
}
