//! Follows what filters the host's traffic, on a thread of its own.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use parking_lot::Mutex;
use ringway_host::firewall::{Filters, Inspector, Traffic};
use ringway_host::{IpVersion, Marks};
use ringway_kube::catalog::Catalog;
use ringway_kube::node::path::add_to_traffic;
use ringway_lb::Networks;
use tokio::sync::watch;
use tracing::warn;

const INTERVAL: Duration = Duration::from_secs(1);
/// The pause after an inspection is at least this many times its duration, which bounds the cost on
/// a host with very many chains.
const IDLE_RATIO: u32 = 10;
/// An inspection fails if a table changes under it, as they do while a host starts.
const ATTEMPTS: usize = 3;
/// This stands for the ports that replies go to.
const EPHEMERAL_PORT: u16 = 49152;

pub(super) struct FilterWatch {
    traffic: Arc<Mutex<Traffic>>,
    /// `None` until the first inspection has ended.
    found: watch::Receiver<Option<Filters>>,
    /// The other end, until the thread has started.
    sender: Option<watch::Sender<Option<Filters>>>,
}

impl FilterWatch {
    pub(super) fn new(marks: Marks) -> Self {
        let (sender, found) = watch::channel(None);
        let traffic = Traffic {
            versions: BTreeSet::new(),
            pod_networks: Vec::new(),
            ports: BTreeSet::from([EPHEMERAL_PORT]),
            marks,
        };
        Self {
            traffic: Arc::new(Mutex::new(traffic)),
            found,
            sender: Some(sender),
        }
    }

    /// Takes note of the pod networks and of the Services that changed, and returns the filters
    /// last found. The first call starts the thread. A port stays noted when its Service goes, so
    /// that Services that come and go do not move the others from path to path.
    pub(super) fn update(
        &mut self,
        pods: &Networks,
        catalog: &Catalog,
    ) -> io::Result<Option<Filters>> {
        let mut traffic = self.traffic.lock();
        traffic.pod_networks = pods.iter().collect();
        let versions = pods.iter().map(|network| IpVersion::of(network.addr()));
        traffic.versions.extend(versions);
        for service in catalog.changed() {
            add_to_traffic(&mut traffic, service, catalog.slices_of(&service.id));
        }
        if let Some(sender) = self.sender.take() {
            let traffic = self.traffic.clone();
            let thread = thread::Builder::new().name("firewall".into());
            thread.spawn(move || follow(&traffic, &sender))?;
        }
        Ok(self.found.borrow_and_update().clone())
    }

    /// Waits until other filters are found. It is cancel safe.
    pub(super) async fn changed(&mut self) {
        if self.found.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

/// The body of the `firewall` thread.
fn follow(traffic: &Mutex<Traffic>, found: &watch::Sender<Option<Filters>>) {
    let mut inspector = Inspector::default();
    let mut last = Filters::default();
    let mut has_failed = false;
    while !found.is_closed() {
        let began = Instant::now();
        let mut traffic = traffic.lock().clone();
        if traffic.versions.is_empty() {
            traffic.versions.extend(IpVersion::BOTH);
        }
        let mut result = inspector.inspect(&traffic);
        for _ in 1..ATTEMPTS {
            result = result.or_else(|_| inspector.inspect(&traffic));
        }
        if let (Err(error), false) = (&result, std::mem::replace(&mut has_failed, result.is_err()))
        {
            warn!("cannot tell whether this host filters traffic: {error}; set `service_path`");
        }
        let now = result.unwrap_or_else(|_| last.clone());
        // A filter counts until two inspections in a row have missed it, since a firewall is empty
        // for a moment while it is reloaded.
        let filters = Some(Filters {
            policy: now.policy.clone().or(last.policy),
            firewall: now.firewall.clone().or(last.firewall),
        });
        found.send_if_modified(|old| std::mem::replace(old, filters.clone()) != filters);
        last = now;
        thread::sleep(INTERVAL.max(began.elapsed() * IDLE_RATIO));
    }
}
