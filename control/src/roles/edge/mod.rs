//! The edge role: the load balancer for Services of type LoadBalancer.
//!
//! The replica that holds the `lease` is the `writer`: it puts in each status the addresses that
//! `allocate` chooses. Every replica, in `serving`, forwards for the addresses that it finds there,
//! by the `plan` of each Service. Drawing clients to them is left to [`crate::announce`].

mod serving;

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use ringway_config::load::Config;
use ringway_config::load::service_defaults::Defaults;
use ringway_config::schema::{KubernetesRole, Settings};
use ringway_kube::edge::allocate::Allocator;
use ringway_kube::edge::cache::{ClusterCache, WatchEvent};
use ringway_kube::edge::lease::Lease;
use ringway_kube::edge::plan::Planner;
use ringway_kube::edge::writer::{Writer, WriterInput};
use ringway_kube::events::Recorder;
use ringway_kube::objects::NOT_HEADLESS;
use ringway_kube::sync_status::SyncStatus;
use ringway_kube::watch::Selector;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};
use tracing::info;

use self::serving::Serving;
use super::connection::{Connection, QUEUE};
use crate::error::CommandError;
use crate::lifecycle::{Lifecycle, Phase};
use crate::reconcile::Reconciler;

/// How often a port that was taken is tried again.
const RETRY: Duration = Duration::from_secs(1);

pub(crate) struct EdgeRole {
    settings: Settings,
    defaults: Defaults,
    recorder: Recorder,
    sync_status: Arc<SyncStatus>,
    events: mpsc::Receiver<WatchEvent>,
    writer_input: watch::Sender<WriterInput>,
}

impl EdgeRole {
    /// Begins to follow the cluster, if this is the role that was asked for.
    pub(crate) async fn start(
        config: &Config,
        lifecycle: Lifecycle,
        sync_status: Arc<SyncStatus>,
    ) -> Result<Option<Self>, CommandError> {
        let settings = config.settings.clone();
        let (Some(KubernetesRole::Edge), Some(defaults)) =
            (settings.kubernetes, config.service_defaults.clone())
        else {
            return Ok(None);
        };
        let connection = Connection::open(config, sync_status).await?;
        let Connection {
            api, sync_status, ..
        } = &connection;
        info!(server = %api.server, lease_namespace = api.namespace, "following the cluster");
        let (updates, events) = mpsc::channel(QUEUE);
        let slices = Selector::Labels(NOT_HEADLESS.to_owned());
        connection.follow(Selector::All, &updates, |s| {
            WatchEvent::Services(Box::new(s))
        });
        connection.follow(slices, &updates, WatchEvent::Slices);
        connection.follow(Selector::All, &updates, WatchEvent::Nodes);

        sync_status.lock().is_leader = Some(false);
        let writer = Writer {
            api: api.clone(),
            lease: Lease::new(api.clone(), &settings.node_name),
            allocator: Allocator {
                pool: settings.address_pool.clone(),
                claim_classless: settings.claim_classless,
                defaults: defaults.clone(),
            },
            // Its own, since each recorder is told all of a Service's warnings at once.
            recorder: connection.recorder(&settings.node_name),
            sync_status: sync_status.clone(),
        };
        let (writer_input, prompt) = watch::channel(WriterInput::default());
        connection.runtime.spawn(async move {
            // A predecessor has the same name in the Lease.
            lifecycle.wait_for(Phase::accepts).await;
            writer.run(prompt).await;
        });
        Ok(Some(Self {
            recorder: connection.recorder(&settings.node_name),
            sync_status: connection.sync_status,
            settings,
            defaults,
            events,
            writer_input,
        }))
    }

    /// Serves until dropped. It calls `on_first_sync` once the reconciler has the cluster's first lists.
    pub(crate) async fn serve(
        mut self,
        reconciler: &RefCell<Reconciler>,
        on_first_sync: impl AsyncFn(),
    ) -> ! {
        let (mut cache, mut serving) = (ClusterCache::default(), Serving::new(self.recorder));
        let (mut batch, mut unapplied, mut next_retry) = (Vec::new(), 0, Instant::now());
        loop {
            tokio::select! {
                biased;
                () = sleep_until(next_retry) => {
                    next_retry = Instant::now() + RETRY;
                    cache.catalog.touch(serving.incomplete());
                }
                1.. = self.events.recv_many(&mut batch, QUEUE) => {}
            }
            unapplied += batch.len();
            for events in std::mem::take(&mut batch) {
                cache.apply(events, self.settings.claim_classless);
            }
            let Some(nodes) = cache.nodes.as_ref().filter(|_| cache.catalog.is_complete()) else {
                continue;
            };
            let planner = Planner {
                settings: &self.settings,
                defaults: &self.defaults,
                nodes,
            };
            serving.update(
                &mut cache.catalog,
                &cache.lb_fields,
                &planner,
                &mut reconciler.borrow_mut(),
            );
            let unbound = serving.unbound();
            if std::mem::take(&mut cache.needs_writer)
                || unbound != self.writer_input.borrow().unbound
            {
                let nodes = nodes.values().map(|edge_node| &edge_node.node);
                let node_addresses = nodes
                    .flat_map(|node| &node.primary_addresses)
                    .copied()
                    .collect();
                self.writer_input.send_replace(WriterInput {
                    node_addresses,
                    unbound,
                });
            }
            self.sync_status.lock().services = cache.catalog.service_count();

            if self.sync_status.read().last_updated.is_none() {
                on_first_sync().await;
            }
            if unapplied > 0 {
                self.sync_status
                    .note_applied(std::mem::take(&mut unapplied));
            }
        }
    }
}
