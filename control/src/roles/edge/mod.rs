//! The edge role: the load balancer for Services of type LoadBalancer.
//!
//! The replica that holds the Lease runs the [`Writer`], which allocates VIPs and writes them into
//! each Service's status. Every replica, in `serving`, forwards traffic for the VIPs that it finds
//! there. Advertising them is left to [`crate::announce`].

mod serving;

use std::cell::RefCell;
use std::mem::take;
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
use ringway_kube::objects::NOT_HEADLESS;
use ringway_kube::sync_status::SyncStatus;
use ringway_kube::watch::Selector;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};
use tracing::info;

use self::serving::Serving;
use super::connection::Connection;
use crate::error::CommandError;
use crate::lifecycle::{Lifecycle, Phase};
use crate::reconcile::Reconciler;
use crate::state_file::StateFile;

/// How often a port that was taken is tried again.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct EdgeRole {
    settings: Settings,
    defaults: Defaults,
    connection: Connection<WatchEvent>,
    serving: Serving,
    writer_input: watch::Sender<WriterInput>,
}

impl EdgeRole {
    /// Starts the watches and the writer, if the edge role is configured.
    pub(crate) async fn start(
        config: &Config,
        lifecycle: Lifecycle,
        sync_status: Arc<SyncStatus>,
        state_file: &StateFile,
    ) -> Result<Option<Self>, CommandError> {
        let settings = config.settings.clone();
        let (Some(KubernetesRole::Edge), Some(defaults)) =
            (settings.kubernetes, config.service_defaults.clone())
        else {
            return Ok(None);
        };
        let connection = Connection::open(config, sync_status, state_file).await?;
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

        connection.sync_status.lock().is_leader = Some(false);
        let writer = Writer {
            api: api.clone(),
            lease: Lease::new(api.clone(), &settings.node_name),
            allocator: Allocator {
                pool: settings.address_pool.clone(),
                claim_classless: settings.claim_classless,
                defaults: defaults.clone(),
            },
            // The writer needs its own recorder, since `set` replaces all of a Service's warnings.
            recorder: connection.recorder(&settings.node_name),
            sync_status: connection.sync_status.clone(),
        };
        let (writer_input, inputs) = watch::channel(WriterInput::default());
        connection.runtime.spawn(async move {
            // During a handover the old process holds the Lease under our identity, so the writer
            // waits until we serve.
            lifecycle.wait_for(Phase::accepts).await;
            writer.run(inputs).await;
        });
        Ok(Some(Self {
            serving: Serving::new(connection.recorder(&settings.node_name)),
            connection,
            settings,
            defaults,
            writer_input,
        }))
    }

    /// Serves until dropped. It calls `on_first_sync` once the reconciler has the cluster's first
    /// lists.
    pub(crate) async fn serve(
        mut self,
        reconciler: &RefCell<Reconciler>,
        on_first_sync: impl AsyncFn(),
    ) -> ! {
        let mut cache = ClusterCache::default();
        let mut next_retry = Instant::now();
        loop {
            tokio::select! {
                biased;
                () = sleep_until(next_retry) => {
                    next_retry = Instant::now() + RETRY_INTERVAL;
                    cache.catalog.touch(&self.serving.incomplete);
                }
                events = self.connection.next_events() => for event in events {
                    cache.apply(event, self.settings.claim_classless);
                }
            }
            let (Some(nodes), true) = (&cache.nodes, cache.catalog.is_complete()) else {
                continue;
            };
            let planner = Planner {
                settings: &self.settings,
                defaults: &self.defaults,
                nodes,
            };
            self.serving.update(
                &mut cache.catalog,
                &cache.lb_fields,
                &planner,
                &mut reconciler.borrow_mut(),
            );
            let unbound = self.serving.unbound();
            if take(&mut cache.needs_writer) || unbound != self.writer_input.borrow().unbound {
                let addresses = nodes.values().flat_map(|it| &it.node.primary_addresses);
                let node_addresses = addresses.copied().collect();
                self.writer_input.send_replace(WriterInput {
                    node_addresses,
                    unbound,
                });
            }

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
}
