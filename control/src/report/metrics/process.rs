//! The metrics of the process as a whole.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{SystemTime, UNIX_EPOCH};

use ringway_kube::sync_status::SyncSnapshot;
use ringway_lb::stats::{Resource, UnmatchedPacket};

use super::family::Families;
use crate::log;
use crate::state::ProcessState;

pub(super) fn write(out: &mut Families<'_>, process: &ProcessState) -> fmt::Result {
    let plane = &process.plane;
    let now = process.lifecycle.now();
    let reloads = process.reloads.lock().clone();
    out.family("build_info", "The version that is running")?
        .add(&[("version", crate::VERSION)], 1)?;
    out.family("engine_info", "The I/O engine in use")?
        .add(&[("engine", &plane.engine().to_string())], 1)?;
    let help = "When the process started, in Unix time";
    out.single("start_time_seconds", help, unix_time(process.started.1))?;
    let help = "Forwarding threads";
    out.single("workers", help, plane.workers().len() as u64)?;
    let help = "Workers that have not run for five seconds";
    out.single("workers_stalled", help, now.stalled_workers as u64)?;
    let help = "1 after SIGTERM or `ringway drain`";
    out.single("draining", help, now.is_draining().into())?;
    let help = "0 if the last reload was refused";
    out.single(
        "config_last_reload_successful",
        help,
        reloads.error.is_none().into(),
    )?;
    let help = "Log lines that stderr did not take";
    out.single("log_lines_dropped_total", help, log::lines_dropped())?;
    let help = "Access log lines that were not written";
    out.single(
        "access_log_lines_dropped_total",
        help,
        process.access_log.dropped(),
    )?;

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
    let help = "TCP connections accepted by each worker";
    let mut family = out.family("worker_connections_total", help)?;
    for (index, worker) in plane.workers().enumerate() {
        family.add(&[("worker", &index.to_string())], worker.connections.get())?;
    }
    let help = "Times that a resource of ours ran out";
    let mut family = out.family("resource_exhausted_total", help)?;
    for resource in Resource::ALL {
        let counts = plane.workers().map(|w| w.exhausted[resource].get());
        family.add(&[("resource", resource.label())], counts.sum())?;
    }
    Ok(())
}

pub(super) fn write_kubernetes(out: &mut Families<'_>, sync: &SyncSnapshot) -> fmt::Result {
    if let Some(is_leader) = sync.is_leader {
        let help = "1 while this replica gives out addresses";
        out.single("kubernetes_leader", help, is_leader.into())?;
    }
    let help = "1 once all that is served has come from the API server";
    out.single("kubernetes_synced", help, sync.is_synced().into())?;
    let help = "1 while the state file stands in for the API server";
    out.single(
        "kubernetes_from_state_file",
        help,
        sync.is_from_state_file.into(),
    )?;
    let help = "Services that are ours";
    out.single("kubernetes_services", help, sync.services as u64)?;
    if let Some(paths) = sync.paths {
        let mut family = out.family("kubernetes_services_by_path", "How they are carried")?;
        family.add(&[("path", "proxy")], paths.proxy as u64)?;
        family.add(&[("path", "kernel")], paths.kernel as u64)?;
        let help = "Services that are proxied past this host's policy engine";
        let bypassing = paths.bypassing_policy as u64;
        out.single("kubernetes_network_policy_not_enforced", help, bypassing)?;
    }
    let help = "Warnings that stand on them";
    out.single("kubernetes_warnings", help, sync.warnings as u64)?;
    let help = "When a change was last put into effect, in Unix time";
    let updated = sync.last_updated.map_or(0, unix_time);
    out.single("kubernetes_last_update_time_seconds", help, updated)?;
    let help = "Kinds of object that cannot be followed now";
    out.single(
        "kubernetes_watches_failing",
        help,
        sync.watches_failing as u64,
    )?;
    let help = "Requests to the API server that failed";
    out.single("kubernetes_api_errors_total", help, sync.api_errors)
}

pub(super) fn write_state_file(out: &mut Families<'_>, process: &ProcessState) -> fmt::Result {
    let help = "Writes of the state file that failed";
    out.single(
        "state_file_write_errors_total",
        help,
        process.state_file.write_errors(),
    )
}

pub(super) fn write_announcements(out: &mut Families<'_>, process: &ProcessState) -> fmt::Result {
    let addresses = process.announcer.addresses();
    if addresses.is_empty() {
        return Ok(());
    }
    let help = "1 while this process announces the address";
    let mut family = out.family("address_announced", help)?;
    for (ip, is_ours) in addresses {
        family.add(&[("address", &ip.to_string())], is_ours.into())?;
    }
    Ok(())
}

pub(super) fn write_direct_return(out: &mut Families<'_>, process: &ProcessState) -> fmt::Result {
    let Some(direct) = process.modes.direct.running() else {
        return Ok(());
    };
    let threads = || direct.forwarder.stats().iter();
    let through_tun = threads().map(|thread| thread.forwarded.get()).sum();
    let mut family = out.family("direct_packets_total", "Packets forwarded by direct return")?;
    family.add(&[("path", "fast")], direct.fast_packets.load(Relaxed))?;
    family.add(&[("path", "tun")], through_tun)?;
    let help = "Packets for a direct-return address that belong to no listener";
    let mut family = out.family("direct_packets_dropped_total", help)?;
    for cause in UnmatchedPacket::ALL {
        let count = threads().map(|thread| thread.unmatched[cause].get()).sum();
        family.add_nonzero(&[("cause", cause.label())], count)?;
    }
    Ok(())
}

fn unix_time(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |t| t.as_secs())
}
