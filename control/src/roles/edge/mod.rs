//! The edge role: the load balancer for Services of type LoadBalancer.
//!
//! The replica that holds the Lease runs the [`Writer`], which allocates VIPs and writes them into
//! each Service's status. Every replica, in `serving`, proxies the VIPs that it finds there or
//! leaves them to its `own_node`. Advertising them is left to [`crate::announce`].

mod own_node;
mod serving;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::mem::take;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ringway_config::load::Config;
use ringway_config::schema::{AnnounceMethod, EdgePath, KubernetesRole, Settings};
use ringway_kube::edge::cache::{ClusterCache, WatchEvent};
use ringway_kube::edge::lease::Lease;
use ringway_kube::edge::path::Policy;
use ringway_kube::edge::plan::{HealthPort, Planner};
use ringway_kube::edge::replicas::LiveReplicas;
use ringway_kube::edge::writer::{Writer, WriterInput};
use ringway_kube::objects::NOT_HEADLESS;
use ringway_kube::sync_status::SyncStatus;
use ringway_kube::translate::service_of;
use ringway_kube::watch::Selector;
use ringway_lb::Protocol;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};
use tracing::{info, warn};

use self::serving::Serving;
use super::connection::Connection;
use crate::error::CommandError;
use crate::lifecycle::Phase;
use crate::reconcile::Reconciler;
use crate::state::ProcessState;
use crate::task::Task;

/// How often a port that was taken is tried again, and a reload or a drain is looked for.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct EdgeRole {
    policy: Arc<Policy>,
    state: Arc<ProcessState>,
    connection: Connection<WatchEvent>,
    /// The protocols that TPROXY can bring to us.
    capturable: Vec<Protocol>,
    writer_input: watch::Sender<WriterInput>,
    /// The Nodes that have a replica; `None` until the writer has looked.
    replicas: watch::Receiver<Option<LiveReplicas>>,
    /// The addresses in our pools that this host has for itself.
    host_addresses: BTreeSet<IpAddr>,
    /// What the health port of this node's Service proxy shows.
    health_port: watch::Sender<HealthPort>,
    /// The task that finds that out, and the node's address that it tries.
    health_port_watch: Option<(IpAddr, Task)>,
}

impl EdgeRole {
    /// Starts the watches and the writer, if the edge role is configured.
    pub(crate) async fn start(
        config: &Config,
        reconciler: &RefCell<Reconciler>,
        state: &Arc<ProcessState>,
        sync_status: Arc<SyncStatus>,
    ) -> Result<Option<Self>, CommandError> {
        let settings = &config.settings;
        let (Some(KubernetesRole::Edge), Some(defaults)) =
            (settings.kubernetes, config.service_defaults.clone())
        else {
            return Ok(None);
        };
        let connection = Connection::open(config, sync_status, &state.state_file).await?;
        let api = &connection.api;
        info!(server = %api.server, lease_namespace = api.namespace, "following the cluster");
        connection.follow(Selector::All, |update| {
            WatchEvent::Services(Box::new(update))
        });
        connection.follow(
            Selector::Labels(NOT_HEADLESS.to_owned()),
            WatchEvent::Slices,
        );
        connection.follow(Selector::All, WatchEvent::Nodes);

        let policy = Arc::new(Policy {
            settings: settings.clone(),
            defaults,
            own_node: None,
        });
        let lists_replicas = settings.announce == Some(AnnounceMethod::Route)
            && settings.edge_path == EdgePath::Auto;
        let (found_replicas, replicas) = watch::channel((!lists_replicas).then(LiveReplicas::new));
        connection.sync_status.lock().is_leader = Some(false);
        let mut writer = Writer {
            api: api.clone(),
            lease: Lease::new(api.clone(), &settings.node_name, &settings.address_pools),
            replicas: lists_replicas.then_some(found_replicas),
            // The writer needs its own recorder, since `set` replaces all of a Service's warnings.
            recorder: connection.recorder(&settings.node_name),
            sync_status: connection.sync_status.clone(),
        };
        let (writer_input, inputs) = watch::channel(WriterInput {
            policy: policy.clone(),
            is_serving: false,
            has_service_proxy: true,
            node_addresses: Default::default(),
            unbound: Default::default(),
        });
        let lifecycle = state.lifecycle.clone();
        connection.runtime.spawn(async move {
            writer.read_replicas().await;
            // During a handover the old process holds the Lease under our identity, so the writer
            // waits until we serve.
            lifecycle.wait_for(Phase::accepts).await;
            writer.run(inputs).await;
        });
        Ok(Some(Self {
            capturable: open_capture(&policy, reconciler, state).await,
            policy,
            state: state.clone(),
            connection,
            writer_input,
            replicas,
            host_addresses: BTreeSet::new(),
            health_port: watch::Sender::default(),
            health_port_watch: None,
        }))
    }

    /// Serves until dropped. It calls `on_first_sync` once the reconciler has the cluster's first
    /// lists. `loaded` has the settings of the last reload.
    pub(crate) async fn serve(
        mut self,
        reconciler: &RefCell<Reconciler>,
        loaded: &RefCell<Settings>,
        on_first_sync: impl AsyncFn(),
    ) -> ! {
        let mut cache = ClusterCache::default();
        let (confirm, mut confirmations) = mpsc::unbounded_channel();
        let recorder = self.connection.recorder(&self.policy.settings.node_name);
        let mut serving = Serving::new(recorder, confirm);
        let mut changed_pools = reconciler.borrow_mut().watch_pools();
        let mut health_port = self.health_port.subscribe();
        let mut next_check = Instant::now();
        loop {
            let deadline = serving
                .next_deadline()
                .map_or(next_check, Instant::from_std);
            let mut pools = Vec::new();
            tokio::select! {
                biased;
                () = sleep_until(next_check) => {
                    next_check = Instant::now() + CHECK_INTERVAL;
                    cache.catalog.touch(&serving.incomplete);
                    self.update_host_addresses(&mut cache);
                    serving.check_announced(&self.state.announcer.addresses(), &mut cache.catalog);
                }
                () = sleep_until(deadline) => serving.touch_due(&mut cache.catalog),
                Some(id) = confirmations.recv() => serving.confirm(&id, &mut cache.catalog),
                Ok(()) = self.replicas.changed() => cache.catalog.touch_all(),
                Ok(()) = health_port.changed() => cache.catalog.touch_all(),
                1.. = changed_pools.recv_many(&mut pools, usize::MAX) => {
                    cache.catalog.touch(&Vec::from_iter(pools.iter().filter_map(|it| service_of(it))));
                }
                events = self.connection.next_events() => for event in events {
                    cache.apply(event, &self.policy.settings);
                }
            }
            if cache.nodes.is_none()
                || !cache.catalog.is_complete()
                || self.replicas.borrow().is_none()
            {
                continue;
            }
            self.update_policy(&mut cache, &loaded.borrow());
            self.update_serving(&mut serving, &mut cache, &mut reconciler.borrow_mut());
            self.update_writer(&serving, &mut cache);

            let sync_status = &self.connection.sync_status;
            sync_status.lock().services = cache.catalog.service_count();
            if sync_status.read().last_updated.is_none() {
                on_first_sync().await;
            }
            if self.connection.received > 0 {
                sync_status.note_applied(take(&mut self.connection.received));
            }
        }
    }

    /// Takes up what a reload has changed, and which Node is ours.
    fn update_policy(&mut self, cache: &mut ClusterCache, loaded: &Settings) {
        let Policy {
            settings, own_node, ..
        } = &*self.policy;
        let found = match &cache.nodes {
            Some(nodes) if take(&mut cache.has_new_nodes) => {
                own_node::find(nodes, &settings.node_name)
            }
            _ => own_node.clone(),
        };
        if found == *own_node
            && loaded.address_pools == settings.address_pools
            && loaded.access_log == settings.access_log
        {
            return;
        }
        if let Some(node) = found.as_deref().filter(|_| found != *own_node) {
            info!(node, "this replica runs on a node of the cluster");
        }
        let policy = Arc::make_mut(&mut self.policy);
        policy.own_node = found;
        policy.settings.address_pools = loaded.address_pools.clone();
        policy.settings.access_log = loaded.access_log.clone();
        cache.catalog.touch_all();
        cache.needs_writer = true;
    }

    fn update_host_addresses(&mut self, cache: &mut ClusterCache) {
        let mut found = self.state.announcer.own_addresses();
        found.retain(|&ip| self.policy.settings.address_pools.contains(ip));
        if found != self.host_addresses {
            self.host_addresses = found;
            cache.catalog.touch_all();
            cache.needs_writer = true;
        }
    }

    fn update_serving(
        &mut self,
        serving: &mut Serving,
        cache: &mut ClusterCache,
        reconciler: &mut Reconciler,
    ) {
        let replicas = self.replicas.borrow().clone();
        let (Some(nodes), Some(replicas)) = (&cache.nodes, &replicas) else {
            return;
        };
        let planner = Planner {
            policy: &self.policy,
            nodes,
            replicas,
            capturable: &self.capturable,
            host_addresses: &self.host_addresses,
            health_port: *self.health_port.borrow(),
        };
        while serving.update(&mut cache.catalog, &cache.lb_fields, &planner, reconciler) {
            self.state.announcer.wake();
        }
        let node_ip = planner
            .own_address()
            .filter(|_| self.policy.uses_own_node());
        if node_ip != self.health_port_watch.as_ref().map(|&(ip, _)| ip) {
            let result = self.health_port.clone();
            let watch = |ip| (ip, Task::spawn(own_node::watch_health_port(ip, result)));
            self.health_port_watch = node_ip.map(watch);
        }
    }

    fn update_writer(&self, serving: &Serving, cache: &mut ClusterCache) {
        let stage = self.state.lifecycle.now();
        let is_serving = stage.is_live() && !stage.is_draining();
        let unbound = serving.unbound();
        let has_service_proxy = !self.health_port.borrow().is_silent;
        let is_known = |it: &WriterInput| {
            it.unbound == unbound
                && (it.is_serving, it.has_service_proxy) == (is_serving, has_service_proxy)
        };
        if take(&mut cache.needs_writer) || !is_known(&self.writer_input.borrow()) {
            let nodes = cache.nodes.iter().flatten();
            let addresses = nodes.flat_map(|(_, it)| &it.node.primary_addresses);
            self.writer_input.send_replace(WriterInput {
                policy: self.policy.clone(),
                is_serving,
                has_service_proxy,
                node_addresses: addresses.chain(&self.host_addresses).copied().collect(),
                unbound,
            });
        }
    }
}

/// Opens the TPROXY sockets, and has the guard deliver to them. Returns the protocols that it can.
async fn open_capture(
    policy: &Policy,
    reconciler: &RefCell<Reconciler>,
    state: &ProcessState,
) -> Vec<Protocol> {
    if policy.settings.announce.is_none() || !policy.settings.guards_addresses() {
        return Vec::new();
    }
    let loss =
        "cannot serve a port that another program has, or a Service that this node does not fit";
    let mut protocols = Vec::new();
    let mut sockets = Vec::new();
    for protocol in [Protocol::Tcp, Protocol::Udp] {
        match reconciler
            .borrow_mut()
            .open_tproxy(protocol, policy.defaults.listener())
        {
            Ok(opened) => {
                protocols.push(protocol);
                sockets.extend(opened);
            }
            Err(cause) => {
                warn!(%protocol, %cause, "{loss}; it takes CAP_NET_ADMIN and CAP_NET_RAW")
            }
        }
    }
    if let Err(cause) = state.announcer.capture_to(sockets).await {
        warn!(%cause, "{loss}");
        protocols.clear();
    }
    protocols
}
