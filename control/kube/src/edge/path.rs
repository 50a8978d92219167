//! Chooses whether a replica proxies a Service or leaves it to its node, and when that changes. It
//! does no I/O, and is handed the time.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use ringway_config::load::service_defaults::{Defaults, Rules};
use ringway_config::schema::KubernetesRole::Edge;
use ringway_config::schema::{EdgePath, Preference, Settings};
use ringway_lb::OnAllDown;

use super::objects::LbFields;
use crate::annotations::annotate;
use crate::objects::{Port, Service};

/// The time that a node's Service proxy gets to take up a change. kube-proxy syncs once a second.
const SYNC_TIME: Duration = Duration::from_secs(2);
/// How long a terminating pod gets new clients here, so that a fitting replica can take the address
/// before any client is proxied.
const HANDOFF_TIME: Duration = Duration::from_secs(1);
/// How long after pods have changed nodes the nodes' probes may be out of date.
const PROBE_TIME: Duration = Duration::from_secs(4);

/// What a replica's allocator and planner both decide by.
#[derive(Clone)]
pub struct Policy {
    pub settings: Settings,
    pub defaults: Defaults,
    /// The Node that this replica runs on, if any.
    pub own_node: Option<String>,
}

/// How this replica carries a Service.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Path {
    /// Every replica proxies it.
    Proxy,
    /// This node's Service proxy carries it.
    Node,
    /// It is meant for the nodes, but this node does not fit it. We proxy what reaches us.
    Fallback,
    /// Like `Fallback`, and we do not announce it.
    Standby,
}

/// How a Service and this replica suit each other at one moment.
pub struct Fit {
    pub(super) wanted: Path,
    /// Whether this node's Service proxy still has a pod for it.
    pub(super) is_served_here: bool,
    /// Whether we can proxy it although the Service proxy has rules for its address.
    pub(super) can_capture: bool,
    /// With `externalTrafficPolicy: Local`, the Nodes that have ready pods.
    pub(super) ready_nodes: BTreeSet<String>,
}

/// A Service's path over time. A change waits until the new path works, or the old one does not.
pub struct PathState {
    current: Path,
    /// The path to come, and when it does.
    next: Option<(Path, Instant)>,
    ready_nodes: BTreeSet<String>,
    /// Until when the probes of the nodes may be out of date.
    probes_due: Option<Instant>,
    /// Whether there were ready pods before that time began, and so clients to keep serving.
    has_moved: bool,
}

impl Policy {
    /// Whether the Service is left to the nodes' Service proxies, which is when nothing needs ours.
    pub(super) fn leaves_to_nodes(&self, service: &Service, fields: &LbFields) -> bool {
        let settings = &self.settings;
        let needs_proxy = |(port, rules): (&Port, Rules)| {
            let Rules { listener, pool } = &rules;
            // The node role's kernel path honours these keys, but kube-proxy does not.
            listener.allow.0.is_some()
                || !listener.deny.is_empty()
                || pool.health.is_some()
                || !pool.slow_start.is_zero()
                || pool.on_all_down != OnAllDown::Reject
                || !self
                    .defaults
                    .needing_proxy(&rules, port.protocol)
                    .is_empty()
        };
        let rules = || annotate(&self.defaults, service, &[], Edge, &mut Vec::new());
        self.uses_own_node()
            && settings.announce.is_some()
            && settings
                .needing_proxy(settings.access_log.is_some())
                .count()
                == 0
            && !fields.has_annotated_ranges
            && !service.ports.iter().zip(rules()).any(needs_proxy)
    }

    /// Whether this replica runs on a Node, and may make use of that.
    pub fn uses_own_node(&self) -> bool {
        self.own_node.is_some() && self.settings.edge_path == EdgePath::Auto
    }
}

impl PathState {
    pub fn new(fit: Fit, now: Instant) -> Self {
        Self {
            current: fit.wanted,
            next: None,
            probes_due: (!fit.ready_nodes.is_empty()).then_some(now + PROBE_TIME),
            has_moved: false,
            ready_nodes: fit.ready_nodes,
        }
    }

    pub fn current(&self) -> Path {
        self.current
    }

    /// Whether we wait for this node's Service proxy to take the Service up.
    pub fn awaits_node(&self) -> bool {
        matches!(self.next, Some((Path::Node, _)))
    }

    /// Ends that wait, since the Service proxy has shown that it is ready.
    pub fn confirm_node(&mut self, now: Instant) {
        if self.awaits_node() {
            self.next = Some((Path::Node, now));
        }
    }

    /// Returns when [`advance`](Self::advance) is due even if nothing else changes.
    pub fn deadline(&self) -> Option<Instant> {
        let next = self.next.map(|(_, due)| due);
        next.into_iter().chain(self.probes_due).min()
    }

    pub fn advance(&mut self, fit: Fit, now: Instant) {
        let had_pods = !self.ready_nodes.is_empty();
        self.probes_due.take_if(|due| *due <= now);
        if fit.ready_nodes != self.ready_nodes {
            self.probes_due = (!fit.ready_nodes.is_empty()).then_some(now + PROBE_TIME);
            self.has_moved = had_pods;
            self.ready_nodes = fit.ready_nodes;
        }
        let is_unfit = matches!(fit.wanted, Path::Fallback | Path::Standby);
        if self.current == Path::Node && is_unfit && !fit.is_served_here {
            // The Service proxy drops clients by now. We take them until another replica can.
            let has_clients = had_pods && fit.can_capture;
            self.current = if has_clients {
                Path::Fallback
            } else {
                fit.wanted
            };
        }
        let delay = match (self.current, fit.wanted) {
            (current, wanted) if current == wanted => return self.next = None,
            (_, Path::Node | Path::Standby) => SYNC_TIME,
            (Path::Node, Path::Fallback) => HANDOFF_TIME,
            (_, Path::Proxy | Path::Fallback) => Duration::ZERO,
        };
        self.next.take_if(|&mut (path, _)| path != fit.wanted);
        let (_, due) = *self.next.get_or_insert((fit.wanted, now + delay));
        if now >= due {
            self.current = fit.wanted;
            self.next = None;
        }
    }

    pub(super) fn preference(&self) -> Preference {
        match (self.current, self.next) {
            (Path::Proxy, _) => Preference::Normal,
            (Path::Node, None) => Preference::High,
            (Path::Node | Path::Fallback, _) => Preference::Low,
            (Path::Standby, _) => Preference::Withheld,
        }
    }

    pub(super) fn awaits_probes(&self) -> bool {
        self.probes_due.is_some()
    }

    /// Whether the pods have just changed nodes, so that the probes must not turn clients away.
    pub(super) fn is_moving(&self) -> bool {
        self.has_moved && self.awaits_probes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fit(wanted: Path, is_served_here: bool, ready_node: &str) -> Fit {
        Fit {
            wanted,
            is_served_here,
            can_capture: true,
            ready_nodes: [ready_node.to_owned()].into(),
        }
    }

    #[test]
    fn a_node_is_used_once_its_service_proxy_is_ready() {
        let now = Instant::now();
        for is_confirmed in [false, true] {
            let mut state = PathState::new(fit(Path::Fallback, false, "other"), now);
            state.advance(fit(Path::Node, true, "here"), now);
            assert_eq!(
                (state.current, state.preference()),
                (Path::Fallback, Preference::Low)
            );
            if is_confirmed {
                state.confirm_node(now);
            }
            let due = state.deadline().unwrap();
            assert_eq!(due == now, is_confirmed);
            state.advance(fit(Path::Node, true, "here"), due);
            assert_eq!(
                (state.current, state.preference()),
                (Path::Node, Preference::High)
            );
        }
    }

    #[test]
    fn a_node_that_loses_its_pod_serves_on_until_another_can() {
        let now = Instant::now();
        let mut state = PathState::new(fit(Path::Node, true, "here"), now);
        state.advance(fit(Path::Standby, true, "other"), now);
        assert_eq!(
            (state.current, state.preference()),
            (Path::Node, Preference::Low)
        );
        state.advance(fit(Path::Standby, false, "other"), now);
        assert!(state.current == Path::Fallback && state.awaits_probes());
        state.advance(fit(Path::Standby, false, "other"), now + SYNC_TIME);
        assert_eq!(state.preference(), Preference::Withheld);
    }
}
