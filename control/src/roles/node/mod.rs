//! The node role: serves the cluster's Services on this host.
//!
//! The planner of [`ringway_kube::node`] turns each Service that changed into listeners, pools and
//! nftables set entries. `serving` hands the difference to the reconciler and to [`Capture`].

mod health_ports;
mod serving;
mod start;

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::mem::take;
use std::time::Duration;

use ringway_config::load::service_defaults::Defaults;
use ringway_config::schema::Settings;
use ringway_kube::catalog::Catalog;
use ringway_kube::node::capture::Capture;
use ringway_kube::node::host_scan::{HostChanges, HostScan};
use ringway_kube::node::info::{NodeInfo, Privileges};
use ringway_kube::objects::{Node, PROXY_NAME, Service, Slice};
use ringway_kube::sync_status::SyncStatus;
use ringway_kube::watch::Update;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{info, warn};

use self::serving::Serving;
use super::connection::Connection;
use crate::error::CommandError;
use crate::http;
use crate::reconcile::Reconciler;

/// The poll interval for changes that raise no event: bridge sysctls, and ports that failed to
/// bind.
const POLL_INTERVAL: Duration = Duration::from_secs(3);

pub(crate) struct NodeRole {
    settings: Settings,
    defaults: Defaults,
    privileges: Privileges,
    capture: Option<Capture>,
    connection: Connection<WatchEvent>,
    changes: HostChanges,
}

enum WatchEvent {
    Services(Update<Service>),
    Slices(Update<Slice>),
    Node(Update<Node>),
}

/// The node role's cache of the cluster and of the host.
#[derive(Default)]
struct ClusterCache {
    catalog: Catalog,
    /// Our own Node, or `None` until the API server has first listed it.
    node: Option<Node>,
    scan: HostScan,
    node_info_is_stale: bool,
    bridges_differ: bool,
}

/// Updates that the workers have, but that nftables may not have yet.
#[derive(Default)]
struct PendingAcks {
    updates: Cell<usize>,
    more: Notify,
}

impl NodeRole {
    /// Serves until dropped. It calls `on_first_sync` once the reconciler and the host have the
    /// cluster's first lists.
    pub(crate) async fn serve(
        self,
        reconciler: &RefCell<Reconciler>,
        http: http::Context,
        on_first_sync: impl AsyncFnOnce(),
    ) -> Result<Infallible, CommandError> {
        let pending = PendingAcks::default();
        let capture = self.capture.clone();
        let sync_status = self.connection.sync_status.clone();
        let recorder = self.connection.recorder(&self.settings.node_name);
        let serving = Serving::new(recorder, capture.clone(), http);
        tokio::select! {
            never = self.follow(serving, reconciler, &pending) => never,
            result = confirm(&pending, capture.as_ref(), &sync_status, on_first_sync) => result,
        }
    }

    /// Applies changes of the cluster and of the host, as they come.
    async fn follow(
        mut self,
        mut serving: Serving,
        reconciler: &RefCell<Reconciler>,
        pending: &PendingAcks,
    ) -> ! {
        let mut cache = ClusterCache::default();
        let mut node_info = NodeInfo::default();
        let mut next_poll = Instant::now();
        loop {
            tokio::select! {
                biased;
                () = sleep_until(next_poll) => {
                    next_poll = Instant::now() + POLL_INTERVAL;
                    cache.scan_host();
                    cache.catalog.touch(serving.unbound());
                }
                () = self.changes.next() => cache.scan_host(),
                events = self.connection.next_events() => for event in events {
                    self.apply(event, &mut cache);
                }
            }
            let Some(node) = cache.node.as_ref().filter(|_| cache.catalog.is_complete()) else {
                continue;
            };
            if take(&mut cache.node_info_is_stale) {
                let next =
                    NodeInfo::new(&self.settings, node, &cache.scan, self.privileges.clone());
                if next != node_info {
                    next.log_change_from(&node_info);
                    cache.catalog.touch_all();
                    node_info = next;
                }
            }
            serving.update(
                &mut cache.catalog,
                &node_info,
                &self.defaults,
                &mut reconciler.borrow_mut(),
            );
            if let Some(capture) = &self.capture
                && take(&mut cache.bridges_differ)
            {
                capture.set_bridges(&cache.scan.bridges);
            }
            let sync_status = &self.connection.sync_status;
            sync_status.lock().services = cache.catalog.service_count();
            if let Some(soon) = serving.next_try() {
                next_poll = next_poll.min(soon);
                // After a restart, the old process holds our ports a moment longer, so the first
                // sync waits.
                if sync_status.read().last_updated.is_none() {
                    continue;
                }
            }
            if self.connection.received > 0 {
                let received = take(&mut self.connection.received);
                pending.updates.set(pending.updates.get() + received);
                pending.more.notify_one();
            }
        }
    }

    fn apply(&self, event: WatchEvent, cache: &mut ClusterCache) {
        let is_ours = |service: &Service| {
            let is_for_us = match &service.proxy_name {
                Some(name) => name == PROXY_NAME,
                None => self.settings.replace_kube_proxy,
            };
            is_for_us && !service.cluster_ips.is_empty()
        };
        match event {
            WatchEvent::Services(update) => cache.catalog.update_services(update, is_ours),
            WatchEvent::Slices(update) => cache.catalog.update_slices(update),
            WatchEvent::Node(update) => {
                let was_leaving = cache.node.as_ref().is_some_and(|node| node.is_leaving);
                let node = self.next_node(update, cache.node.take());
                match (was_leaving, node.is_leaving) {
                    (false, true) => warn!(
                        "the node is being deleted; /healthz fails, and traffic is still served"
                    ),
                    (true, false) => info!("the node is no longer being deleted"),
                    _ => {}
                }
                self.connection.sync_status.lock().node_is_leaving = node.is_leaving;
                cache.node = Some(node);
                cache.node_info_is_stale = true;
            }
        }
    }

    /// Applies an update of our Node. A deleted Node keeps its addresses, for the clients that
    /// still come.
    fn next_node(&self, update: Update<Node>, old: Option<Node>) -> Node {
        let found = match update {
            Update::Listed(nodes) => nodes.into_iter().next(),
            Update::Changed(node) => Some(node),
            Update::Deleted(_) => None,
        };
        found.unwrap_or_else(|| match old {
            Some(old) => Node {
                is_leaving: !old.name.is_empty(),
                ..old
            },
            None => {
                let node_name = self.settings.node_name.as_str();
                warn!(node_name, "there is no such Node yet; if the kubelet has another name, give it with --node-name");
                Node::default()
            }
        })
    }
}

impl ClusterCache {
    fn scan_host(&mut self) {
        if let Some(scan) = HostScan::take().filter(|scan| *scan != self.scan) {
            self.bridges_differ |= scan.bridges != self.scan.bridges;
            self.scan = scan;
            self.node_info_is_stale = true;
        }
    }
}

/// Counts updates as applied once nftables has them too, without holding up later ones. It fails,
/// which ends the process, if the host refuses the very first ruleset.
async fn confirm(
    pending: &PendingAcks,
    capture: Option<&Capture>,
    sync_status: &SyncStatus,
    on_first_sync: impl AsyncFnOnce(),
) -> Result<Infallible, CommandError> {
    let applied = async || match capture {
        Some(capture) => capture.applied().await,
        None => Ok(()),
    };
    pending.more.notified().await;
    let updates = pending.updates.take();
    applied().await.map_err(|error| {
        CommandError::Runtime(format!("cannot capture Service addresses: {error}"))
    })?;
    on_first_sync().await;
    sync_status.note_applied(updates);
    loop {
        pending.more.notified().await;
        let updates = pending.updates.take();
        while applied().await.is_err() {
            sleep(Duration::from_secs(1)).await;
        }
        sync_status.note_applied(updates);
    }
}
