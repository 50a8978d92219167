//! The Prometheus metrics, read from the counters at each scrape, so that a series goes when its
//! listener or backend does.

mod family;
mod tls;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::UNIX_EPOCH;
use std::{fmt, io};

use prometheus_client::collector::Collector;
pub(crate) use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;
use ringway_kube::sync_status::SyncSnapshot;
use ringway_lb::stats::{
    BackendError, Direction, DropReason, Histogram, Resource, TcpError, UnmatchedPacket,
};
use ringway_lb::{Backend, Protocol, Time};

use self::family::{Families, IoAdapter};
use crate::state::ProcessState;
use crate::views::{BackendView, ListenerView, PoolView};

pub(crate) fn write(process: Arc<ProcessState>, out: &mut dyn io::Write) -> io::Result<()> {
    let mut registry = Registry::default();
    registry
        .sub_registry_with_prefix("ringway")
        .register_collector(Box::new(Scrape(process)));
    prometheus_text::encode(&mut IoAdapter(out), &registry).map_err(io::Error::other)
}

struct Scrape(Arc<ProcessState>);

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let mut out = Families(encoder);
        let (mut listeners, pools) = self.0.views.lock().list();
        listeners.extend(self.0.views.lock().tproxy.clone());
        process(&mut out, &self.0)?;
        if let Some(sync_status) = self.0.cluster.as_ref() {
            of_cluster(&mut out, &sync_status.read(), &pools)?;
        }
        of_announcements(&mut out, &self.0)?;
        of_listeners(&mut out, &listeners)?;
        tls::write(&mut out, &listeners, &pools)?;
        of_direct_return(&mut out, &self.0)?;
        of_pools(&mut out, &pools)?;
        of_backends(&mut out, &pools)
    }
}

fn process(out: &mut Families<'_>, process: &ProcessState) -> fmt::Result {
    let plane = &process.plane;
    let reloads = process.reloads.lock().clone();
    let engine = plane.engine().to_string();
    let started = process
        .started
        .1
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default()
        .as_secs();
    out.family("build_info", "The version that is running")?
        .add(&[("version", crate::VERSION)], 1)?;
    out.family("engine_info", "The I/O engine in use")?
        .add(&[("engine", &engine)], 1)?;
    for (name, help, value) in [
        (
            "start_time_seconds",
            "When the process started, in Unix time",
            started,
        ),
        (
            "workers",
            "Forwarding threads",
            plane.workers().len() as u64,
        ),
        (
            "workers_stalled",
            "Workers that have not run for five seconds",
            process.lifecycle.now().stalled_workers as u64,
        ),
        (
            "draining",
            "1 after SIGTERM or `ringway drain`",
            process.lifecycle.now().is_draining().into(),
        ),
        (
            "config_last_reload_successful",
            "0 if the last reload was refused",
            reloads.error.is_none().into(),
        ),
        (
            "log_lines_dropped_total",
            "Log lines that stderr did not take",
            crate::log::lines_dropped(),
        ),
        (
            "access_log_lines_dropped_total",
            "Access log lines that were not written",
            process.access_log.dropped(),
        ),
    ] {
        out.family(name, help)?.add(&[], value)?;
    }
    let mut family = out.family("config_reloads_total", "Reloads, by result")?;
    family.add(&[("result", "applied")], reloads.applied)?;
    family.add(&[("result", "refused")], reloads.refused)?;
    for (name, counters) in [
        ("healthz_total", &process.healthz),
        ("livez_total", &process.livez),
    ] {
        let mut family = out.family(name, "Answers of this route, by HTTP status")?;
        family.add(&[("code", "200")], counters.ok.load(Relaxed))?;
        family.add(&[("code", "503")], counters.unavailable.load(Relaxed))?;
    }
    let mut family = out.family(
        "worker_connections_total",
        "TCP connections accepted by each worker",
    )?;
    for (index, worker) in plane.workers().enumerate() {
        family.add(&[("worker", &index.to_string())], worker.connections.get())?;
    }
    let mut family = out.family(
        "resource_exhausted_total",
        "Times that a resource of ours ran out",
    )?;
    Resource::ALL.into_iter().try_for_each(|resource| {
        let count = plane
            .workers()
            .map(|worker| worker.exhausted[resource].get())
            .sum();
        family.add(&[("resource", resource.label())], count)
    })
}

fn of_announcements(out: &mut Families<'_>, process: &ProcessState) -> fmt::Result {
    let addresses = process.announcer.addresses();
    if addresses.is_empty() {
        return Ok(());
    }
    let mut family = out.family(
        "address_announced",
        "1 while this process announces the address",
    )?;
    (addresses.into_iter())
        .try_for_each(|(ip, is_ours)| family.add(&[("address", &ip.to_string())], is_ours.into()))
}

fn of_cluster(out: &mut Families<'_>, sync: &SyncSnapshot, pools: &[Arc<PoolView>]) -> fmt::Result {
    if let Some(is_leader) = sync.is_leader {
        out.family(
            "kubernetes_leader",
            "1 while this replica gives out addresses",
        )?
        .add(&[], is_leader.into())?;
    }
    let updated = (sync.last_updated).and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    for (name, help, value) in [
        (
            "kubernetes_services",
            "Services that are ours",
            sync.services as u64,
        ),
        (
            "kubernetes_warnings",
            "Warnings that stand on them",
            sync.warnings as u64,
        ),
        (
            "kubernetes_last_update_time_seconds",
            "When a change was last put into effect, in Unix time",
            updated.unwrap_or_default().as_secs(),
        ),
        (
            "kubernetes_watches_failing",
            "Kinds of object that cannot be followed now",
            sync.watches_failing as u64,
        ),
        (
            "kubernetes_api_errors_total",
            "Requests to the API server that failed",
            sync.api_errors,
        ),
    ] {
        out.family(name, help)?.add(&[], value)?;
    }
    type Metric = (&'static str, &'static str, fn(&ringway_lb::Affinity) -> u64);
    const METRICS: [Metric; 2] = [
        (
            "pool_affinity_clients",
            "Client addresses that are remembered",
            |table| table.clients() as u64,
        ),
        (
            "pool_affinity_overflows_total",
            "Times that a full table could not remember a client",
            |table| table.overflows.get(),
        ),
    ];
    for (name, help, read) in METRICS {
        let mut family = out.family(name, help)?;
        for state in pools.iter().map(|pool| pool.serving.state()) {
            if let Some(table) = state.affinity() {
                family.add(&[("pool", &state.name)], read(table))?;
            }
        }
    }
    Ok(())
}

fn of_listeners(out: &mut Families<'_>, listeners: &[Arc<ListenerView>]) -> fmt::Result {
    use ringway_lb::stats::ListenerStats as Stats;
    type Metric = (&'static str, &'static str, Protocol, fn(&Stats) -> u64);
    const METRICS: [Metric; 7] = [
        (
            "connections_total",
            "TCP connections accepted, refused ones too",
            Protocol::Tcp,
            |s| s.connections.get(),
        ),
        (
            "connections_active",
            "TCP connections open",
            Protocol::Tcp,
            |s| s.connections_active.get().into(),
        ),
        (
            "spliced_bytes_total",
            "Bytes moved without a copy",
            Protocol::Tcp,
            |s| s.traffic.sum(|t| &t.spliced_bytes),
        ),
        ("udp_flows_total", "UDP flows begun", Protocol::Udp, |s| {
            s.flows.get()
        }),
        ("udp_flows_active", "UDP flows open", Protocol::Udp, |s| {
            s.flows_active.get().into()
        }),
        (
            "udp_flows_evicted_total",
            "UDP flows ended to make room",
            Protocol::Udp,
            |s| s.flows_evicted.get(),
        ),
        (
            "segmented_datagrams_total",
            "Datagrams sent with segmentation offload",
            Protocol::Udp,
            |s| s.traffic.sum(|t| &t.segmented_datagrams),
        ),
    ];
    let each = || {
        listeners.iter().map(|view| {
            (
                view,
                ("listener", view.state.name.as_str()),
                &view.state.stats,
            )
        })
    };
    for (name, help, protocol, read) in METRICS {
        let mut family = out.family(name, help)?;
        for (view, listener, stats) in each() {
            family.add_if(view.spec.serves(protocol), &[listener], read(stats))?;
        }
    }
    let mut family = out.family("bytes_total", "Payload bytes forwarded")?;
    for ((_, listener, stats), direction) in pairs(each(), Direction::ALL) {
        family.add(
            &[listener, ("direction", direction.label())],
            stats.traffic.sum(|t| &t.forwarded.bytes[direction]),
        )?;
    }
    let mut family = out.family("datagrams_total", "Datagrams forwarded")?;
    for ((view, listener, stats), direction) in pairs(each(), Direction::ALL) {
        let count = stats.traffic.sum(|t| &t.forwarded.datagrams[direction]);
        family.add_if(
            view.spec.serves(Protocol::Udp),
            &[listener, ("direction", direction.label())],
            count,
        )?;
    }
    let mut family = out.family(
        "connection_errors_total",
        "TCP connections that did not end in an orderly close",
    )?;
    for ((_, listener, stats), cause) in pairs(each(), TcpError::ALL) {
        family.add_if(
            false,
            &[listener, ("cause", cause.label())],
            stats.errors[cause].get(),
        )?;
    }
    let mut family = out.family(
        "datagrams_dropped_total",
        "Datagrams that were not forwarded",
    )?;
    for ((_, listener, stats), cause) in pairs(each(), DropReason::ALL) {
        family.add_if(
            false,
            &[listener, ("cause", cause.label())],
            stats.traffic.sum(|t| &t.drops[cause]),
        )?;
    }
    Ok(())
}

fn of_direct_return(out: &mut Families<'_>, process: &ProcessState) -> fmt::Result {
    let Some(direct) = process.modes.direct.running() else {
        return Ok(());
    };
    let queues = || direct.forwarder.queues().iter();
    let mut family = out.family("direct_packets_total", "Packets forwarded by direct return")?;
    family.add(&[("path", "fast")], direct.fast_packets.load(Relaxed))?;
    family.add(
        &[("path", "tun")],
        queues().map(|queue| queue.forwarded.get()).sum(),
    )?;
    let help = "Packets for a direct-return address that belong to no listener";
    let mut family = out.family("direct_packets_dropped_total", help)?;
    UnmatchedPacket::ALL.into_iter().try_for_each(|cause| {
        let count = queues().map(|queue| queue.unmatched[cause].get()).sum();
        family.add_if(false, &[("cause", cause.label())], count)
    })
}

fn of_pools(out: &mut Families<'_>, pools: &[Arc<PoolView>]) -> fmt::Result {
    type Metric = (&'static str, &'static str, fn(&PoolView) -> usize);
    const METRICS: [Metric; 3] = [
        (
            "pool_backends_available",
            "Backends that are up, and neither drained nor ejected",
            PoolView::available,
        ),
        (
            "pool_connections_queued",
            "Connections that wait for a backend",
            |pool| pool.serving.state().queued(),
        ),
        (
            "pool_names_unresolved",
            "DNS names whose last look-up failed",
            |pool| pool.unresolved.len(),
        ),
    ];
    for (name, help, read) in METRICS {
        let mut family = out.family(name, help)?;
        for pool in pools {
            family.add(&[("pool", &pool.serving.state().name)], read(pool) as u64)?;
        }
    }
    Ok(())
}

fn of_backends(out: &mut Families<'_>, pools: &[Arc<PoolView>]) -> fmt::Result {
    type Metric = (
        &'static str,
        &'static str,
        fn(&Backend, &BackendView) -> u64,
    );
    const METRICS: [Metric; 6] = [
        (
            "backend_up",
            "1 if it passes its active check, or has none",
            |_, view| (view.up == Some(true)).into(),
        ),
        ("backend_draining", "1 after `ringway drain`", |_, view| {
            view.drained.into()
        }),
        (
            "backend_ejected",
            "1 while passive health keeps it out",
            |b, _| b.is_ejected(Time::now()).into(),
        ),
        (
            "backend_ejections_total",
            "Times that passive health took it out",
            |b, _| b.stats.ejections.get(),
        ),
        (
            "backend_connections_total",
            "TCP connections and UDP flows begun",
            |b, _| b.stats.connections.get(),
        ),
        (
            "backend_connections_active",
            "TCP connections and UDP flows open",
            |b, _| b.stats.active.get().into(),
        ),
    ];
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
    for (name, help, read) in METRICS {
        let mut family = out.family(name, help)?;
        for (labels, backend, view) in each() {
            family.add(&labels, read(backend, view))?;
        }
    }
    let mut family = out.family("backend_bytes_total", "Payload bytes forwarded")?;
    for (([pool, name], backend, _), direction) in pairs(each(), Direction::ALL) {
        family.add(
            &[pool, name, ("direction", direction.label())],
            backend.stats.traffic.sum(|t| &t.bytes[direction]),
        )?;
    }
    let mut family = out.family("backend_datagrams_total", "Datagrams forwarded")?;
    for (([pool, name], backend, _), direction) in pairs(each(), Direction::ALL) {
        let count = backend.stats.traffic.sum(|t| &t.datagrams[direction]);
        family.add_if(
            false,
            &[pool, name, ("direction", direction.label())],
            count,
        )?;
    }
    let mut family = out.family("backend_errors_total", "Failures of a backend")?;
    for (([pool, name], backend, _), cause) in pairs(each(), BackendError::ALL) {
        family.add_if(
            false,
            &[pool, name, ("cause", cause.label())],
            backend.stats.errors[cause].get(),
        )?;
    }
    let mut family = out.family("backend_checks_total", "Active probes, by result")?;
    for ([pool, name], _, view) in each() {
        let Some(state) = view.health.as_ref().map(|health| health.state().clone()) else {
            continue;
        };
        family.add(&[pool, name, ("result", "pass")], state.passed)?;
        family.add(&[pool, name, ("result", "fail")], state.failed)?;
    }
    let help = "Time taken to connect to a backend";
    let mut family =
        out.0
            .encode_descriptor("backend_connect_seconds", help, None, MetricType::Histogram)?;
    for (labels, backend, _) in each() {
        let Histogram {
            buckets,
            sum_micros,
        } = &backend.stats.connect_time;
        let bounds = Histogram::BOUNDS
            .iter()
            .map(|bound| bound.as_secs_f64())
            .chain([f64::INFINITY]);
        let buckets: Vec<(f64, u64)> = bounds
            .zip(buckets.iter().map(|bucket| bucket.get()))
            .collect();
        let (sum, count) = (
            sum_micros.get() as f64 / 1e6,
            buckets.iter().map(|(_, count)| count).sum(),
        );
        if count > 0 {
            family
                .encode_family(&labels)?
                .encode_histogram::<NoLabelSet>(sum, count, &buckets, None)?;
        }
    }
    Ok(())
}

fn pairs<T: Copy, L: Copy, const N: usize>(
    items: impl Iterator<Item = T>,
    labels: [L; N],
) -> impl Iterator<Item = (T, L)> {
    items.flat_map(move |item| labels.map(|label| (item, label)))
}

impl fmt::Debug for Scrape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Scrape")
    }
}
