//! Bounds on annotations, so that whoever may edit one Service controls only that Service.

use std::collections::BTreeSet;
use std::time::Duration;

use ringway_config::keys::{Data, Value};
use ringway_config::schema::Pool;
use ringway_config::text::format_duration;

use crate::objects::{Port, Service, Slice};

/// The port on which kube-proxy, or Ringway in its place, says whether a node should get traffic.
pub const NODE_HEALTH_PORT: u16 = 10256;

/// The least time between two probes, and between two ejections, each of which is logged.
const MIN_PERIOD: Duration = Duration::from_secs(1);

/// The size limit of a health check, whose bytes go to every backend at each interval.
const MAX_CHECK_KIB: usize = 16;

/// The size limit of one annotation over all its ports, each of which keeps its own copy.
const MAX_KIB_IN_ALL_PORTS: usize = 1024;

/// The backends that a Service's health checks probe.
#[derive(Clone, Copy)]
pub(crate) struct Backends<'a> {
    pub(crate) slices: &'a [Slice],
    /// Whether a port with a NodePort is served by the Nodes, as it is at the edge.
    pub(crate) uses_node_ports: bool,
}

impl Backends<'_> {
    pub(crate) fn are_nodes(self, port: &Port) -> bool {
        self.uses_node_ports && port.node_port.is_some()
    }

    /// The ports that a health check of `port` may probe, or `None` while it has no backend.
    pub(crate) fn probe_ports(self, service: &Service, port: &Port) -> Option<BTreeSet<u16>> {
        let mut allowed = BTreeSet::from([NODE_HEALTH_PORT]);
        allowed.extend(service.health_check_port);
        if self.are_nodes(port) {
            // On a Node's address, only the NodePorts belong to this Service. Another program may
            // listen on its `port` or `targetPort` there.
            allowed.extend(service.ports.iter().filter_map(|port| port.node_port));
            return Some(allowed);
        }
        let targets = self.slices.iter().flat_map(|slice| &slice.ports);
        targets.clone().next()?;
        allowed.extend(targets.chain(&service.ports).map(|port| port.number));
        Some(allowed)
    }
}

/// Refuses a value of `len` bytes that applies to `ports` ports, if it would cost too much.
pub(crate) fn check_size(key: &str, len: usize, ports: usize) -> Result<(), String> {
    if key == "health" && len > MAX_CHECK_KIB << 10 {
        return Err(format!("it is over the limit of {MAX_CHECK_KIB} KiB"));
    }
    if len * ports > MAX_KIB_IN_ALL_PORTS << 10 {
        return Err(format!(
            "its {len} bytes on each of {ports} ports are over the limit of \
             {MAX_KIB_IN_ALL_PORTS} KiB; shorten it, or name one port"
        ));
    }
    Ok(())
}

/// Raises each period in `value` to [`MIN_PERIOD`], and returns a message if it did. `pool` is the
/// result of parsing `value`.
pub(crate) fn raise_period(key: &str, pool: &Pool, value: &mut Value) -> Option<String> {
    let periods: &[_] = match (key, &pool.health, &pool.passive_health) {
        ("health", Some(check), _) => &[
            ("interval", Some(check.interval)),
            ("interval_changing", check.interval_changing.0),
            ("interval_down", check.interval_down.0),
        ],
        ("passive_health", _, Some(passive)) => &[("duration", Some(passive.duration))],
        _ => return None,
    };
    let Data::Table(table) = &mut value.data else {
        return None;
    };
    let least = format_duration(MIN_PERIOD);
    let raise = |&(field, period): &(&str, Option<Duration>)| {
        let period = format_duration(period.filter(|&period| period < MIN_PERIOD)?);
        table.set(field, Value::new(&least, table.origin.clone()));
        Some(format!("its `{field}` of {period} is raised to {least}"))
    };
    let changes = Vec::from_iter(periods.iter().filter_map(raise));
    (!changes.is_empty()).then(|| format!("{}, the least for a Service", changes.join(", and ")))
}
