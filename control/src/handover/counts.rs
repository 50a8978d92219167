//! Carries the counters over to a successor, so that no metric falls in an upgrade.

use std::cell::Cell;
use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use ringway_lb::Affinity;
use ringway_lb::stats::{Counters, Counts, Visitor};

use crate::health::{Health, SharedAgentState};
use crate::report::metrics;
use crate::state::ProcessState;

/// Counts by their owner, such as `listener web`.
type ByOwner = BTreeMap<String, Counts>;

const PROCESS: &str = "process";

/// The counts that a successor has been sent.
#[derive(Default)]
pub(super) struct SentCounts(ByOwner);

impl SentCounts {
    /// Returns what each counter has gained since the last call.
    pub(super) fn gains(&mut self, process: &Arc<ProcessState>) -> ByOwner {
        let mut gains = ByOwner::new();
        let mut note = |owner: String, mut counts: Counts| {
            if counts.is_empty() {
                return;
            }
            let sent = self.0.insert(owner.clone(), counts.clone());
            let sent = sent.unwrap_or_default();
            counts.retain(|name, count| {
                *count = count.saturating_sub(sent.get(name).copied().unwrap_or(0));
                *count > 0
            });
            if !counts.is_empty() {
                gains.insert(owner, counts);
            }
        };
        note(PROCESS.to_owned(), metrics::process_counts(process.clone()));
        for_each_owner(process, |owner, counters| note(owner, counters.counts()));
        gains
    }
}

/// Adds a predecessor's counts to ours. Those of listeners and backends that we lack are dropped.
pub(super) fn inherit(process: &ProcessState, gains: &ByOwner) {
    for (series, &gain) in gains.get(PROCESS).into_iter().flatten() {
        let mut inherited = process.inherited_counts.lock();
        let count = inherited.entry(series.clone()).or_default();
        *count = count.saturating_add(gain);
    }
    // Backends with the same check share its counts, which must be added only once.
    let mut done = HashSet::new();
    for_each_owner(process, |owner, counters| {
        if let Some(counts) = gains.get(&owner)
            && counters.shared_as().is_none_or(|id| done.insert(id))
        {
            counters.inherit(counts);
        }
    });
}

fn for_each_owner(process: &ProcessState, mut visit: impl FnMut(String, Owner<'_>)) {
    let (listeners, pools) = process.views.lock().list_with_tproxy();
    for state in listeners.iter().map(|view| &view.state) {
        let owner = format!("listener {}", state.name);
        visit(owner, Owner::Stats(&state.stats));
    }
    for pool in &pools {
        let state = pool.serving.state();
        if let Some(table) = state.affinity() {
            visit(format!("affinity {}", state.name), Owner::Affinity(table));
        }
        for (member, view) in pool.members() {
            let name = |kind| format!("{kind} {} {}", state.name, member.backend.name);
            visit(name("backend"), Owner::Stats(&member.backend.stats));
            if let Some(health) = &view.health {
                visit(name("check"), Owner::Check(health));
            }
            if let Some(agent) = &view.agent {
                visit(name("agent"), Owner::Agent(agent));
            }
        }
    }
}

enum Owner<'a> {
    Stats(&'a dyn Counters),
    Affinity(&'a Affinity),
    Check(&'a Arc<Health>),
    Agent(&'a SharedAgentState),
}

impl Owner<'_> {
    /// Identifies counters that several backends may share.
    fn shared_as(&self) -> Option<usize> {
        match self {
            Self::Stats(_) | Self::Affinity(_) => None,
            Self::Check(health) => Some(Arc::as_ptr(health).addr()),
            Self::Agent(agent) => Some(Arc::as_ptr(agent).addr()),
        }
    }
}

impl Counters for Owner<'_> {
    fn visit(&self, visit: &mut Visitor<'_>) {
        match self {
            Self::Stats(stats) => stats.visit(visit),
            Self::Affinity(table) => visit("overflows", "", &table.overflows),
            Self::Check(health) => {
                let mut state = health.state();
                visit("passed", "", Cell::from_mut(&mut state.passed));
                visit("failed", "", Cell::from_mut(&mut state.failed));
            }
            Self::Agent(agent) => {
                let mut state = agent.lock();
                visit("answered", "", Cell::from_mut(&mut state.answered));
                visit("failed", "", Cell::from_mut(&mut state.failed));
            }
        }
    }
}
