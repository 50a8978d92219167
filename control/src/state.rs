//! All that the status, the metrics and the health routes report on.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Instant, SystemTime};

use parking_lot::Mutex;
use ringway_kube::sync_status::SyncStatus;
use ringway_lb::DataPlane;
use ringway_lb::stats::Counts;

use crate::announce::Announcer;
use crate::dnat_counts::DnatCounts;
use crate::lifecycle::Lifecycle;
use crate::log::AccessLog;
use crate::modes::Modes;
use crate::state_file::StateFile;
use crate::views::SharedViews;

/// The parts of the process that the reports read. None of those parts depends on this struct.
pub(crate) struct ProcessState {
    pub(crate) plane: Arc<DataPlane>,
    pub(crate) lifecycle: Lifecycle,
    pub(crate) views: SharedViews,
    pub(crate) modes: Arc<Modes>,
    pub(crate) announcer: Arc<Announcer>,
    pub(crate) access_log: Arc<AccessLog>,
    /// `None` outside a Kubernetes role.
    pub(crate) cluster: Option<Arc<SyncStatus>>,
    pub(crate) state_file: StateFile,
    pub(crate) dnat_counts: DnatCounts,
    pub(crate) config_path: Option<PathBuf>,
    pub(crate) started: (Instant, SystemTime),
    pub(crate) healthz: ProbeCounters,
    pub(crate) livez: ProbeCounters,
    pub(crate) reloads: Mutex<Reloads>,
    /// What earlier processes have counted, in the metrics of the process as a whole.
    pub(crate) inherited_counts: Mutex<Counts>,
}

impl ProcessState {
    /// Brings the listeners' statistics up to date. Call it before a report reads them.
    pub(crate) fn collect_counts(&self) {
        let instance = self.modes.host_state.instance();
        self.dnat_counts.collect(instance, &self.views);
    }
}

/// How often a health route has answered 200, and how often 503.
#[derive(Default)]
pub(crate) struct ProbeCounters {
    pub(crate) ok: AtomicU64,
    pub(crate) unavailable: AtomicU64,
}

#[derive(Clone, Default)]
pub(crate) struct Reloads {
    pub(crate) applied: u64,
    pub(crate) refused: u64,
    /// Why the last one was refused, if it was.
    pub(crate) error: Option<String>,
    pub(crate) restart_needed: Vec<&'static str>,
}
