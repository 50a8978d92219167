//! Leader election. The Lease's [`Roster`] names the only replica of each edge that writes VIPs to
//! Services, and the Lease records the VIPs that they are about to assign. Its spec keeps the first
//! release, which knows no roster, from writing meanwhile.
//!
//! A leader that has lost the Lease without knowing, as after a pause, may still write a status. So
//! each new address is first reserved in the Lease. That update fails if the Lease's
//! `resourceVersion` has changed, and every later leader honours the reservations. This does not
//! depend on any clock.
//!
//! The Lease also carries the list of [`Replicas`], which any replica may write.

use std::time::Duration;

use hyper::{Method, StatusCode};
use ringway_config::schema::AddressPools;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::allocate::Reservations;
use super::replicas::{LiveReplicas, Replicas};
use super::roster::{DURATION, Entry, OtherEdge, Ranges, Roster};
use crate::client::{Api, ApiError};
use crate::digest::digest;

const NAME: &str = "ringway-edge";
const RESERVATIONS_ANNOTATION: &str = "ringway/promised-addresses";
const REPLICAS_ANNOTATION: &str = "ringway/replicas";
const EDGES_ANNOTATION: &str = "ringway/edges";
/// How often the holder writes before it gives way, while other replicas renew their entries.
const MAX_ATTEMPTS: usize = 4;
/// A gap of this length between two answers is an outage of the API server.
const OUTAGE: Duration = Duration::from_secs(4);
const RENEW_INTERVAL: Duration = Duration::from_secs(2);

pub struct Lease {
    api: Api,
    roster: Roster,
    /// The Lease as last read or written.
    object: Value,
    /// When we first saw its spec.
    since: Instant,
    last_answer: Instant,
    /// When we last took or renewed it.
    renewed: Instant,
    replicas: Replicas,
    is_held: bool,
    /// Whether we have yet to mark the entry that we wrote under other pools, if there is one. That
    /// is done once, since it may be the entry of another edge on this host.
    has_new_pools: bool,
}

/// The value of [`EDGES_ANNOTATION`].
#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Edges {
    entries: Vec<Entry>,
    /// The spec's `renewTime` as this release last wrote it.
    renew_time: String,
    /// Whether the first release has held the Lease, and Services may still have its claims.
    follows_first_release: bool,
}

impl Lease {
    /// Creates a candidate. Its identity outlasts a restart, so that the new process need not wait
    /// for its own Lease to expire.
    pub fn new(api: Api, host: &str, pools: &AddressPools) -> Self {
        let network = ringway_host::process::network_namespace().unwrap_or(0);
        let mut roster = Roster::new(format!("{host}_{network}"));
        roster.ranges = Ranges::of(pools);
        Self {
            api,
            roster,
            renewed: Instant::now(),
            object: Value::Null,
            since: Instant::now(),
            last_answer: Instant::now(),
            replicas: Replicas::default(),
            is_held: false,
            has_new_pools: true,
        }
    }

    pub(super) fn is_held(&self) -> bool {
        self.is_held
    }

    /// Notes our pools. If they have changed, we may be part of another edge than before.
    pub(super) fn set_pools(&mut self, pools: &AddressPools) {
        let old = std::mem::replace(&mut self.roster.ranges, Ranges::of(pools));
        if old != self.roster.ranges {
            self.is_held = false;
            self.has_new_pools = true;
        }
    }

    pub(super) fn other_edges(&self) -> Vec<OtherEdge> {
        self.roster.others(self.last_answer)
    }

    pub(super) fn awaits_other_edges(&self) -> bool {
        self.roster.awaits_others()
    }

    pub(super) fn follows_first_release(&self) -> bool {
        self.edges().follows_first_release
    }

    /// Notes, with the next write, that no Service has a claim of the first release.
    pub(super) fn forget_first_release(&mut self) {
        let edges = Edges {
            follows_first_release: false,
            ..self.edges()
        };
        annotate(&mut self.object, EDGES_ANNOTATION, &edges);
    }

    /// Takes the Lease if it is free, and renews it if that is due.
    pub(super) async fn acquire_or_renew(&mut self) -> Result<(), ApiError> {
        if self.is_held {
            if self.renewed.elapsed() >= RENEW_INTERVAL {
                self.hold(|_| {}).await?;
            }
            return Ok(());
        }
        self.read().await?;
        let duration = self.object["spec"]["leaseDurationSeconds"]
            .as_u64()
            .map_or(DURATION, Duration::from_secs);
        let is_free = self.first_release_holder().is_none_or(|holder| {
            holder == self.roster.identity || self.since.elapsed() >= duration
        });
        if is_free && self.roster.is_vacant(Instant::now()) {
            self.hold(|_| {}).await?;
        } else if let Some(entries) = self.roster.departure().filter(|_| self.has_new_pools) {
            let mut object = self.object.clone();
            annotate(
                &mut object,
                EDGES_ANNOTATION,
                &Edges {
                    entries,
                    ..self.edges()
                },
            );
            self.has_new_pools = !self.write(object).await?;
        } else {
            self.has_new_pools = false;
        }
        Ok(())
    }

    pub(super) async fn read(&mut self) -> Result<(), ApiError> {
        match self.api.get(&format!("{}/{NAME}", self.collection())).await {
            Ok(answer) => self.note(serde_json::from_slice(&answer)?),
            Err(error) if error.is(StatusCode::NOT_FOUND) => {
                self.object = Value::Null;
                self.roster.note(Vec::new(), Instant::now());
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    pub(super) fn reservations(&self) -> Reservations {
        self.annotation(RESERVATIONS_ANNOTATION)
    }

    /// Edits the reservations, which other edges write too. They count only if the Lease
    /// [`is_held`](Self::is_held) afterwards.
    pub(super) async fn reserve(
        &mut self,
        edit: impl Fn(&mut Reservations),
    ) -> Result<(), ApiError> {
        self.hold(edit).await
    }

    /// Returns the Nodes that had a replica at the API server's last answer.
    pub(super) fn live_replicas(&self) -> LiveReplicas {
        self.replicas.live(&self.replica_suffix(), self.last_answer)
    }

    /// Adds, renews or removes this replica's entry, if that is due.
    pub(super) async fn list_replica(
        &mut self,
        node: &str,
        is_serving: bool,
        has_service_proxy: bool,
    ) -> Result<(), ApiError> {
        let key = format!("{node}{}", self.replica_suffix());
        for _ in 0..MAX_ATTEMPTS {
            let entries =
                self.replicas
                    .renewal(&key, is_serving, has_service_proxy, Instant::now());
            let Some(entries) = entries.filter(|_| !self.object.is_null()) else {
                break;
            };
            let mut object = self.object.clone();
            annotate(&mut object, REPLICAS_ANNOTATION, &entries);
            if self.write(object).await? {
                break;
            }
        }
        Ok(())
    }

    /// Returns what follows a Node's name in the list of replicas, to keep other edges' apart.
    fn replica_suffix(&self) -> String {
        format!("/{:x}", digest([&json!(self.roster.ranges).to_string()]))
    }

    /// Takes or renews the Lease, unless a rival has done so since we last saw it.
    async fn hold(&mut self, edit: impl Fn(&mut Reservations)) -> Result<(), ApiError> {
        self.is_held = false;
        let known = self.rivals();
        for _ in 0..MAX_ATTEMPTS {
            let mut object = self.object.clone();
            let mut reservations = self.reservations();
            edit(&mut reservations);
            annotate(&mut object, RESERVATIONS_ANNOTATION, &reservations);
            let now = format!("{:.6}", jiff::Timestamp::now());
            let edges = Edges {
                entries: self.roster.renewal(&now, Instant::now()),
                renew_time: now.clone(),
                follows_first_release: self.follows_first_release()
                    || self.first_release_holder().is_some(),
            };
            annotate(&mut object, EDGES_ANNOTATION, &edges);
            object["metadata"]["name"] = NAME.into();
            let spec = &mut object["spec"];
            // With several edges, the spec names the writer of one.
            if !edges
                .entries
                .iter()
                .any(|it| spec["holderIdentity"] == *it.writer)
            {
                let transitions = spec["leaseTransitions"]
                    .as_u64()
                    .map_or(0, |count| count.saturating_add(1));
                *spec = json!({"holderIdentity": self.roster.identity, "acquireTime": now, "leaseTransitions": transitions});
            }
            spec["renewTime"] = json!(now);
            spec["leaseDurationSeconds"] = DURATION.as_secs().into();
            self.is_held = self.write(object).await?;
            if self.is_held {
                self.renewed = Instant::now();
                self.roster.note_renewal(now);
            }
            if self.is_held || self.rivals() != known {
                break;
            }
        }
        Ok(())
    }

    /// Returns a value that changes whenever a writer of our edge takes or renews the Lease.
    fn rivals(&self) -> (Vec<String>, Option<Value>) {
        let spec = self
            .first_release_holder()
            .map(|_| self.object["spec"].clone());
        (self.roster.own_renewals(), spec)
    }

    /// Returns the holder, if it has renewed the Lease without the roster.
    fn first_release_holder(&self) -> Option<&str> {
        let spec = &self.object["spec"];
        let holder = spec["holderIdentity"].as_str().filter(|it| !it.is_empty());
        holder.filter(|_| spec["renewTime"] != *self.edges().renew_time)
    }

    fn edges(&self) -> Edges {
        self.annotation(EDGES_ANNOTATION)
    }

    /// Returns whether it was written. If another has written first, this reads that version.
    async fn write(&mut self, object: Value) -> Result<bool, ApiError> {
        let (method, path) = if self.object.is_null() {
            (Method::POST, self.collection())
        } else {
            (Method::PUT, format!("{}/{NAME}", self.collection()))
        };
        match self.api.send(method, &path, &object).await {
            Ok(answer) => self.note(serde_json::from_slice(&answer)?),
            Err(error) if error.is(StatusCode::CONFLICT) => {
                let known = self.rivals();
                self.read().await?;
                self.is_held &= self.rivals() == known;
                return Ok(false);
            }
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    fn annotation<T: Default + DeserializeOwned>(&self, name: &str) -> T {
        let text = self.object["metadata"]["annotations"][name].as_str();
        serde_json::from_str(text.unwrap_or_default()).unwrap_or_default()
    }

    fn note(&mut self, object: serde_json::Map<String, Value>) {
        let mut object = Value::Object(object);
        // Setting a field of anything but a map or null would panic.
        for path in ["/metadata", "/metadata/annotations", "/spec"] {
            if let Some(odd) = object.pointer_mut(path).filter(|it| !it.is_object()) {
                odd.take();
            }
        }
        let now = Instant::now();
        if object["spec"] != self.object["spec"] {
            self.since = now;
        }
        self.object = object;
        self.roster.note(self.edges().entries, now);
        let last_answer = std::mem::replace(&mut self.last_answer, now);
        if now >= last_answer + OUTAGE {
            self.replicas.excuse(last_answer, now);
        }
        self.replicas
            .note(self.annotation(REPLICAS_ANNOTATION), now);
    }

    fn collection(&self) -> String {
        let namespace = &self.api.namespace;
        format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases")
    }
}

fn annotate(object: &mut Value, name: &str, value: &impl Serialize) {
    object["metadata"]["annotations"][name] = json!(value).to_string().into();
}
