//! The metrics of each pool and each backend.

use std::fmt;
use std::sync::Arc;

use prometheus_client::encoding::NoLabelSet;
use prometheus_client::metrics::MetricType;
use ringway_lb::stats::{BackendError, Direction, Histogram};
use ringway_lb::{Affinity, Backend, Time};

use super::family::{Families, pairs};
use crate::health::AgentState;
use crate::views::{BackendView, PoolView};

pub(super) fn write(out: &mut Families<'_>, pools: &[Arc<PoolView>]) -> fmt::Result {
    let mut metric = |name, help, read: fn(&PoolView) -> usize| {
        let mut family = out.family(name, help)?;
        for pool in pools {
            family.add(&[("pool", &pool.serving.state().name)], read(pool) as u64)?;
        }
        Ok(())
    };
    let help = "Backends that are up, and neither drained nor ejected";
    metric("pool_backends_available", help, PoolView::available)?;
    let help = "Connections that wait for a backend";
    metric("pool_connections_queued", help, |pool| {
        pool.serving.state().queued()
    })?;
    let help = "DNS names whose last look-up failed";
    metric("pool_names_unresolved", help, |pool| pool.unresolved.len())?;

    let help = "1 for the backend to which `first` sends new clients";
    let mut family = out.family("pool_active_backend", help)?;
    for pool in pools.iter().map(|pool| &pool.serving) {
        if let Some(backend) = pool.active_backend(Time::now()) {
            family.add(
                &[("pool", &pool.state().name), ("backend", &backend.name)],
                1,
            )?;
        }
    }
    Ok(())
}

pub(super) fn write_affinity(out: &mut Families<'_>, pools: &[Arc<PoolView>]) -> fmt::Result {
    let mut metric = |name, help, read: fn(&Affinity) -> u64| {
        let mut family = out.family(name, help)?;
        for state in pools.iter().map(|pool| pool.serving.state()) {
            if let Some(table) = state.affinity() {
                family.add(&[("pool", &state.name)], read(table))?;
            }
        }
        Ok(())
    };
    let help = "Client addresses that are remembered";
    metric("pool_affinity_clients", help, |t| t.clients() as u64)?;
    let help = "Times that a full table could not remember a client";
    metric("pool_affinity_overflows_total", help, |t| t.overflows.get())
}

pub(super) fn write_backends(out: &mut Families<'_>, pools: &[Arc<PoolView>]) -> fmt::Result {
    let each = || {
        pools.iter().flat_map(|pool| {
            pool.members().map(|(member, view)| {
                let labels = [
                    ("pool", pool.serving.state().name.as_str()),
                    ("backend", &member.backend.name),
                ];
                (labels, &*member.backend, view)
            })
        })
    };
    let mut metric = |name, help, read: fn(&Backend, &BackendView) -> u64| {
        let mut family = out.family(name, help)?;
        each().try_for_each(|(labels, backend, view)| family.add(&labels, read(backend, view)))
    };
    let help = "1 unless its active check or its agent has it down";
    metric("backend_up", help, |_, view| (view.up == Some(true)).into())?;
    let help = "1 after `ringway drain`";
    metric("backend_draining", help, |_, view| view.drained.into())?;
    let help = "Its weight, as configured or as set by `ringway weight`";
    metric("backend_weight", help, |_, view| view.weight.into())?;
    let help = "1 while passive health keeps it out";
    metric("backend_ejected", help, |b, _| {
        b.is_ejected(Time::now()).into()
    })?;
    let help = "Times that passive health took it out";
    metric("backend_ejections_total", help, |b, _| {
        b.stats.ejections.get()
    })?;
    let help = "TCP connections and UDP flows begun";
    metric("backend_connections_total", help, |b, _| {
        b.stats.connections.get()
    })?;
    let help = "TCP connections and UDP flows open";
    metric("backend_connections_active", help, |b, _| {
        b.stats.active.get().into()
    })?;

    let mut family = out.family("backend_bytes_total", "Payload bytes forwarded")?;
    for (([pool, name], backend, _), direction) in pairs(each(), Direction::ALL) {
        let count = backend.stats.traffic.sum(|t| &t.bytes[direction]);
        family.add(&[pool, name, ("direction", direction.label())], count)?;
    }
    let mut family = out.family("backend_datagrams_total", "Datagrams forwarded")?;
    for (([pool, name], backend, _), direction) in pairs(each(), Direction::ALL) {
        let count = backend.stats.traffic.sum(|t| &t.datagrams[direction]);
        family.add_nonzero(&[pool, name, ("direction", direction.label())], count)?;
    }
    let mut family = out.family("backend_errors_total", "Failures of a backend")?;
    for (([pool, name], backend, _), cause) in pairs(each(), BackendError::ALL) {
        let count = backend.stats.errors[cause].get();
        family.add_nonzero(&[pool, name, ("cause", cause.label())], count)?;
    }
    let mut family = out.family("backend_checks_total", "Active probes, by result")?;
    for ([pool, name], _, view) in each() {
        if let Some(state) = view.health.as_ref().map(|health| health.state().clone()) {
            family.add(&[pool, name, ("result", "pass")], state.passed)?;
            family.add(&[pool, name, ("result", "fail")], state.failed)?;
        }
    }
    let agents = || each().filter_map(|(labels, _, view)| Some((labels, view.agent.as_ref()?)));
    let help = "Questions to the agent, by result";
    let mut family = out.family("backend_agent_questions_total", help)?;
    for ([pool, name], agent) in agents() {
        let counts = |it: &AgentState| [("answered", it.answered), ("failed", it.failed)];
        let counts = counts(&agent.lock());
        for (result, count) in counts {
            family.add(&[pool, name, ("result", result)], count)?;
        }
    }
    let help = "The share of its weight that its agent gives it, or 0 while the agent drains it";
    let mut family = out.family("backend_agent_weight_percent", help)?;
    for (labels, agent) in agents() {
        let advice = agent.lock().advice.clone();
        let percent = if advice.drained {
            0
        } else {
            advice.weight_percent()
        };
        family.add(&labels, percent.into())?;
    }
    let help = "Time taken to connect to a backend";
    let mut family =
        out.0
            .encode_descriptor("backend_connect_seconds", help, None, MetricType::Histogram)?;
    for (labels, backend, _) in each() {
        let histogram = &backend.stats.connect_time;
        let bounds = Histogram::BOUNDS.iter().map(|bound| bound.as_secs_f64());
        let counts = histogram.buckets.iter().map(|bucket| bucket.get());
        let buckets: Vec<_> = bounds.chain([f64::INFINITY]).zip(counts).collect();
        let count = buckets.iter().map(|(_, count)| count).sum();
        let sum = histogram.sum_micros.get() as f64 / 1e6;
        if count > 0 {
            family
                .encode_family(&labels)?
                .encode_histogram::<NoLabelSet>(sum, count, &buckets, None)?;
        }
    }
    Ok(())
}
