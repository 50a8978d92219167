//! The node role: serves the cluster's Services on this host.
//!
//! The planner of [`ringway_kube::node`] turns each Service that changed into listeners, pools and
//! nftables rules, for the path that `filters` leads it to choose. `serving` hands the difference to
//! the reconciler and to [`NodeRules`].

mod conntrack;
mod filters;
mod health_ports;
mod serving;
mod start;

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::mem::take;
use std::time::Duration;

use ringway_config::load::service_defaults::Defaults;
use ringway_config::schema::{ServicePath, Settings};
use ringway_host::Feature;
use ringway_host::firewall::Filters;
use ringway_kube::catalog::Catalog;
use ringway_kube::node::dnat::StaleFlows;
use ringway_kube::node::host_scan::{HostChanges, HostScan};
use ringway_kube::node::info::{NodeInfo, Privileges};
use ringway_kube::node::path::{Path, PathChoice};
use ringway_kube::node::rules::NodeRules;
use ringway_kube::objects::{Id, Node, PROXY_NAME, Service, Slice};
use ringway_kube::sync_status::SyncStatus;
use ringway_kube::translate::service_of;
use ringway_kube::watch::Update;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{info, warn};

use self::filters::FilterWatch;
use self::serving::Serving;
use super::connection::Connection;
use crate::error::CommandError;
use crate::http;
use crate::reconcile::Reconciler;

/// The poll interval for changes that raise no event: bridge sysctls, and ports that failed to
/// bind.
const POLL_INTERVAL: Duration = Duration::from_secs(3);

/// How long the workers keep a Service after the kernel has taken it over, so that the handshakes
/// under way can finish.
const SWITCH_GRACE: Duration = Duration::from_millis(250);

pub(crate) struct NodeRole {
    settings: Settings,
    defaults: Defaults,
    privileges: Privileges,
    rules: Option<NodeRules>,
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
}

/// Updates that the workers have, but that nftables may not have yet.
#[derive(Default)]
struct PendingAcks {
    updates: Cell<usize>,
    more: Notify,
    /// Notified after every update, since any may need a [`follow_up`].
    updated: Notify,
}

impl NodeRole {
    /// Serves until dropped. It calls `on_first_sync` once the reconciler and the host have the
    /// cluster's first lists.
    pub(crate) async fn serve(
        mut self,
        reconciler: &RefCell<Reconciler>,
        http: http::Context,
        on_first_sync: impl AsyncFnOnce(),
    ) -> Result<Infallible, CommandError> {
        let pending = PendingAcks::default();
        let host = self.rules.as_ref().map(|rules| rules.services.clone());
        let sync_status = self.connection.sync_status.clone();
        let recorder = self.connection.recorder(&self.settings.node_name);
        let serving = RefCell::new(Serving::new(recorder, self.rules.take(), http));
        let (to_plan_again, switched) = mpsc::unbounded_channel();
        tokio::select! {
            result = self.follow(&serving, reconciler, &pending, switched) => result,
            result = confirm(&pending, host.as_ref(), &sync_status, on_first_sync) => result,
            never = follow_up(&serving, &pending, host.as_ref(), to_plan_again) => never,
            never = conntrack::retire_kernel_path(&serving) => never,
        }
    }

    /// Applies changes of the cluster and of the host, as they come.
    async fn follow(
        mut self,
        serving: &RefCell<Serving>,
        reconciler: &RefCell<Reconciler>,
        pending: &PendingAcks,
        mut switched: mpsc::UnboundedReceiver<Vec<Id>>,
    ) -> Result<Infallible, CommandError> {
        let mut cache = ClusterCache::default();
        let mut node_info = NodeInfo::default();
        let mut filter_watch = FilterWatch::new(self.settings.mark_bits);
        let mut changed_pools = reconciler.borrow_mut().watch_pools();
        let mut next_poll = Instant::now();
        loop {
            let next_step = serving.borrow().next_step();
            let mut pools = Vec::new();
            tokio::select! {
                biased;
                () = sleep_until(next_poll) => {
                    next_poll = Instant::now() + POLL_INTERVAL;
                    cache.scan_host();
                    cache.catalog.touch(serving.borrow().unbound());
                }
                () = self.changes.next() => cache.scan_host(),
                () = filter_watch.changed() => {}
                Some(services) = switched.recv() => cache.catalog.touch(&services),
                events = self.connection.next_events() => for event in events {
                    self.apply(event, &mut cache);
                },
                1.. = changed_pools.recv_many(&mut pools, usize::MAX) => {
                    let services = pools.iter().filter_map(|pool| service_of(pool));
                    let serving = serving.borrow();
                    cache.catalog.touch(&Vec::from_iter(services.filter(|it| serving.is_in_kernel(it))));
                }
                () = sleep_until(next_step.unwrap_or(next_poll)) => {}
            }
            let reconciler = &mut reconciler.borrow_mut();
            let has_access_log = reconciler.reports_sessions();
            if !self.refresh(
                &mut node_info,
                &mut cache,
                &mut filter_watch,
                has_access_log,
            )? {
                continue;
            }
            let mut serving = serving.borrow_mut();
            let ClusterCache { catalog, scan, .. } = &mut cache;
            serving.update(
                catalog,
                &node_info,
                &scan.bridges,
                &self.defaults,
                reconciler,
            );
            pending.updated.notify_one();
            let sync_status = &self.connection.sync_status;
            sync_status.lock().services = cache.catalog.service_count();
            sync_status.lock().paths = Some(serving.path_counts(&node_info));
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

    /// Brings `node_info` up to date. Returns whether all that a plan needs is known.
    fn refresh(
        &self,
        node_info: &mut NodeInfo,
        cache: &mut ClusterCache,
        filter_watch: &mut FilterWatch,
        has_access_log: bool,
    ) -> Result<bool, CommandError> {
        let Some(node) = cache.node.as_ref().filter(|_| cache.catalog.is_complete()) else {
            return Ok(false);
        };
        if take(&mut cache.node_info_is_stale) {
            let (privileges, paths) = (self.privileges.clone(), node_info.paths.clone());
            let next = NodeInfo::new(&self.settings, node, &cache.scan, privileges, paths);
            if next != *node_info {
                next.log_change_from(node_info);
                cache.catalog.touch_all();
                *node_info = next;
            }
        }

        let setting = self.settings.service_path;
        let filters = if self.privileges.has_rules() && setting != ServicePath::Kernel {
            let found = filter_watch.update(&node_info.pods, &cache.catalog);
            found
                .map_err(|error| CommandError::Runtime(format!("cannot start a thread: {error}")))?
        } else {
            Some(Filters::default())
        };
        let Some(filters) = filters else {
            return Ok(false);
        };
        let paths = PathChoice {
            setting,
            has_policy_engine: filters.policy.is_some(),
            has_firewall: filters.firewall.is_some(),
            settings_needing_proxy: self.settings.needing_proxy(has_access_log).collect(),
            mark_bits: self.settings.mark_bits.bits(),
        };
        if paths != node_info.paths {
            log_paths(&paths, &filters);
            cache.catalog.touch_all();
            node_info.paths = paths;
        }
        Ok(true)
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
            self.scan = scan;
            self.node_info_is_stale = true;
        }
    }
}

fn log_paths(paths: &PathChoice, Filters { policy, firewall }: &Filters) {
    let path = match paths.usual() {
        Path::Proxy => "proxy",
        Path::Kernel => "kernel",
    };
    info!(path, policy, firewall, "carrying Services");
    if paths.setting != ServicePath::Proxy {
        return;
    }
    if policy.is_some() {
        warn!(
            "NetworkPolicy is not enforced for Services on the proxy path; use service_path = \"auto\""
        );
    }
    if firewall.is_some() {
        let advice = paths.firewall_advice();
        warn!(
            "the firewall drops the proxy's untracked packets; use service_path = \"auto\", or {advice}"
        );
    }
}

/// Waits until the host has every change so far.
async fn until_applied(host: Option<&Feature>) {
    while let Some(host) = host
        && host.applied().await.is_err()
    {
        sleep(Duration::from_secs(1)).await;
    }
}

/// Does what has to wait until the host has the rules of an update, or has its rules back. What fails
/// is left to the next update, which comes within [`POLL_INTERVAL`].
async fn follow_up(
    serving: &RefCell<Serving>,
    pending: &PendingAcks,
    host: Option<&Feature>,
    to_plan_again: mpsc::UnboundedSender<Vec<Id>>,
) -> ! {
    // Without rules, no Service takes the kernel path.
    let Some(host) = host else {
        std::future::pending().await
    };
    let mut rewrites = 0;
    let mut deletion = conntrack::Job::default();
    let mut tracking = conntrack::Job::default();
    loop {
        tokio::select! {
            () = pending.updated.notified() => {}
            () = host.until_rewritten(rewrites) => {
                rewrites = host.rewrites();
                // A flow that began while the rules were gone has an entry without DNAT.
                serving.borrow_mut().recheck_flows(StaleFlows::default());
                serving.borrow_mut().track_again();
            }
        }
        let work = serving.borrow_mut().take_follow_up();
        until_applied(Some(host)).await;
        let stale = work.stale_flows;
        if !stale.is_empty() && !conntrack::delete_stale(&mut deletion, stale.clone()).await {
            serving.borrow_mut().recheck_flows(stale);
        }
        if !work.switched.is_empty() {
            sleep(SWITCH_GRACE).await;
            for service in &work.switched {
                serving.borrow_mut().finish_switch(service);
            }
            let _ = to_plan_again.send(work.switched);
        }
        // This follows the grace, so it includes the last handshakes. A suspension ends in a rewrite.
        if work.must_track && !host.is_suspended() {
            let sockets = serving.borrow().sockets_to_track();
            if let Some(sockets) = sockets
                && !conntrack::track(&mut tracking, sockets, host.table_name()).await
            {
                serving.borrow_mut().track_again();
            }
        }
    }
}

/// Counts updates as applied once nftables has them too, without holding up later ones. It fails,
/// which ends the process, if the host refuses the very first ruleset.
async fn confirm(
    pending: &PendingAcks,
    host: Option<&Feature>,
    sync_status: &SyncStatus,
    on_first_sync: impl AsyncFnOnce(),
) -> Result<Infallible, CommandError> {
    pending.more.notified().await;
    let updates = pending.updates.take();
    if let Some(host) = host {
        host.applied().await.map_err(|error| {
            CommandError::Runtime(format!("cannot capture Service addresses: {error}"))
        })?;
    }
    on_first_sync().await;
    sync_status.note_applied(updates);
    loop {
        pending.more.notified().await;
        let updates = pending.updates.take();
        until_applied(host).await;
        sync_status.note_applied(updates);
    }
}
