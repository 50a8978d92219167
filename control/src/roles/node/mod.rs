//! The node role: serves the cluster's Services on this host.
//!
//! For each Service that changed, `plan` works out listeners, pools and addresses from its
//! `endpoints`, its `fronts` and the `site`. `serving` hands the difference to the reconciler and
//! to the host's rules in `capture`.

mod health_ports;
mod serving;
mod start;

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use ringway_config::load::service_defaults::Defaults;
use ringway_config::schema::Settings;
use ringway_kube::catalog::Catalog;
use ringway_kube::events::Recorder;
use ringway_kube::node::capture::Capture;
use ringway_kube::node::host_scan::{Changes, HostScan};
use ringway_kube::node::info::{NodeInfo, Privileges};
use ringway_kube::objects::{Node, PROXY_NAME, Service, Slice};
use ringway_kube::sync_status::SyncStatus;
use ringway_kube::watch::Update;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{info, warn};

use self::serving::Serving;
use super::connection::QUEUE;
use crate::error::CommandError;
use crate::http;
use crate::reconcile::Reconciler;

/// For what no one announces: a sysctl that has changed, a port that has come free.
const POLL: Duration = Duration::from_secs(3);

pub(crate) struct NodeRole {
    settings: Settings,
    defaults: Defaults,
    privileges: Privileges,
    capture: Option<Capture>,
    recorder: Recorder,
    sync_status: Arc<SyncStatus>,
    news: mpsc::Receiver<News>,
    changes: Changes,
}

enum News {
    Services(Update<Service>),
    Slices(Update<Slice>),
    Node(Update<Node>),
}

/// What we know of the cluster and of the host.
#[derive(Default)]
struct Knowledge {
    catalog: Catalog,
    /// `None` until its list has arrived.
    node: Option<Node>,
    survey: HostScan,
    site_may_differ: bool,
    bridges_differ: bool,
}

/// Updates that the workers have, while the host's rules may still lag.
#[derive(Default)]
struct Handed {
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
        let (handed, capture, sync_status) = (
            Handed::default(),
            self.capture.clone(),
            self.sync_status.clone(),
        );
        let serving = Serving::new(self.recorder.clone(), capture.clone(), http);
        tokio::select! {
            never = self.follow(serving, reconciler, &handed) => never,
            result = confirm(&handed, capture.as_ref(), &sync_status, on_first_sync) => result,
        }
    }

    async fn follow(
        mut self,
        mut serving: Serving,
        reconciler: &RefCell<Reconciler>,
        handed: &Handed,
    ) -> ! {
        let (mut known, mut site) = (Knowledge::default(), NodeInfo::default());
        let (mut batch, mut unhanded) = (Vec::new(), 0);
        let mut next_poll = Instant::now();
        loop {
            tokio::select! {
                biased;
                () = sleep_until(next_poll) => {
                    next_poll = Instant::now() + POLL;
                    known.survey_host();
                    known.catalog.touch(serving.unbound());
                }
                () = self.changes.next() => known.survey_host(),
                1.. = self.news.recv_many(&mut batch, QUEUE) => {}
            }
            unhanded += batch.len();
            for news in std::mem::take(&mut batch) {
                self.absorb(news, &mut known);
            }
            let Some(node) = known.node.as_ref().filter(|_| known.catalog.is_complete()) else {
                continue;
            };
            if std::mem::take(&mut known.site_may_differ) {
                let next =
                    NodeInfo::new(&self.settings, node, &known.survey, self.privileges.clone());
                if next != site {
                    next.announce_change_from(&site);
                    known.catalog.touch_all();
                    site = next;
                }
            }
            serving.update(
                &mut known.catalog,
                &site,
                &self.defaults,
                &mut reconciler.borrow_mut(),
            );
            if let Some(capture) = self
                .capture
                .as_ref()
                .filter(|_| std::mem::take(&mut known.bridges_differ))
            {
                capture.set_bridges(&known.survey.bridges);
            }
            self.sync_status.lock().services = known.catalog.service_count();
            if let Some(soon) = serving.next_try() {
                next_poll = next_poll.min(soon);
                // At a restart, our ports are the old process's for a moment more.
                if self.sync_status.read().last_updated.is_none() {
                    continue;
                }
            }
            if unhanded > 0 {
                handed
                    .updates
                    .update(|updates| updates + std::mem::take(&mut unhanded));
                handed.more.notify_one();
            }
        }
    }

    fn absorb(&self, news: News, known: &mut Knowledge) {
        let is_ours = |service: &Service| {
            let is_for_us = match &service.proxy_name {
                Some(name) => name == PROXY_NAME,
                None => self.settings.replace_kube_proxy,
            };
            is_for_us && !service.cluster_ips.is_empty()
        };
        match news {
            News::Services(update) => known.catalog.update_services(update, is_ours),
            News::Slices(update) => known.catalog.update_slices(update),
            News::Node(update) => {
                let was_leaving = known.node.as_ref().is_some_and(|node| node.is_leaving);
                let node = self.next_node(update, known.node.take());
                match (was_leaving, node.is_leaving) {
                    (false, true) => warn!(
                        "the node is being deleted; /healthz fails, and traffic is still served"
                    ),
                    (true, false) => info!("the node is no longer being deleted"),
                    _ => {}
                }
                self.sync_status.lock().node_is_leaving = node.is_leaving;
                (known.node, known.site_may_differ) = (Some(node), true);
            }
        }
    }

    /// A Node that is gone leaves its addresses to us, for the clients that still come.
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

impl Knowledge {
    fn survey_host(&mut self) {
        if let Some(survey) = HostScan::take().filter(|survey| *survey != self.survey) {
            self.bridges_differ |= survey.bridges != self.survey.bridges;
            (self.survey, self.site_may_differ) = (survey, true);
        }
    }
}

/// Counts updates as applied once the host has them too, without holding up the next ones. If the
/// host refuses the very first, that ends the process.
async fn confirm(
    handed: &Handed,
    capture: Option<&Capture>,
    sync_status: &SyncStatus,
    on_first_sync: impl AsyncFnOnce(),
) -> Result<Infallible, CommandError> {
    let applied = async || match capture {
        Some(capture) => capture.applied().await,
        None => Ok(()),
    };
    handed.more.notified().await;
    let updates = handed.updates.take();
    (applied().await).map_err(|error| {
        CommandError::Runtime(format!("cannot capture Service addresses: {error}"))
    })?;
    on_first_sync().await;
    sync_status.note_applied(updates);
    loop {
        handed.more.notified().await;
        let updates = handed.updates.take();
        while applied().await.is_err() {
            sleep(Duration::from_secs(1)).await;
        }
        sync_status.note_applied(updates);
    }
}
