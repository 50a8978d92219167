//! The metrics of each listener.

use std::fmt;
use std::sync::Arc;

use ringway_config::schema::OffloadMode;
use ringway_lb::OnLimit;
use ringway_lb::Protocol::{Tcp, Udp};
use ringway_lb::stats::{Direction, DropReason, ListenerStats, NotOffloaded, TcpError};

use super::family::{Families, pairs};
use crate::views::ListenerView;

pub(super) fn write(out: &mut Families<'_>, listeners: &[Arc<ListenerView>]) -> fmt::Result {
    let each = || {
        listeners.iter().map(|view| {
            let label = ("listener", view.state.name.as_str());
            (view, label, &view.state.stats)
        })
    };
    // A zero is left out for a protocol that the listener does not serve.
    let mut metric = |name, help, protocol, read: fn(&ListenerStats) -> u64| {
        let mut family = out.family(name, help)?;
        for (view, listener, stats) in each() {
            let count = read(stats);
            if view.spec.serves(protocol) || count > 0 {
                family.add(&[listener], count)?;
            }
        }
        fmt::Result::Ok(())
    };
    let help = "TCP connections accepted, refused ones too";
    metric("connections_total", help, Tcp, |s| s.connections.get())?;
    metric("connections_active", "TCP connections open", Tcp, |s| {
        s.connections_active.get().into()
    })?;
    let help = "Bytes moved without a copy";
    metric("spliced_bytes_total", help, Tcp, |s| {
        s.traffic.sum(|t| &t.spliced_bytes)
    })?;
    metric("udp_flows_total", "UDP flows begun", Udp, |s| s.flows.get())?;
    metric("udp_flows_active", "UDP flows open", Udp, |s| {
        s.flows_active.get().into()
    })?;
    let help = "UDP flows ended to make room";
    metric("udp_flows_evicted_total", help, Udp, |s| {
        s.flows_evicted.get()
    })?;
    let help = "Datagrams sent with segmentation offload";
    metric("segmented_datagrams_total", help, Udp, |s| {
        s.traffic.sum(|t| &t.segmented_datagrams)
    })?;

    let mut family = out.family("bytes_total", "Payload bytes forwarded")?;
    for ((_, listener, stats), direction) in pairs(each(), Direction::ALL) {
        let count = stats.traffic.sum(|t| &t.forwarded.bytes[direction]);
        family.add(&[listener, ("direction", direction.label())], count)?;
    }
    let mut family = out.family("datagrams_total", "Datagrams forwarded")?;
    for ((view, listener, stats), direction) in pairs(each(), Direction::ALL) {
        let count = stats.traffic.sum(|t| &t.forwarded.datagrams[direction]);
        if view.spec.serves(Udp) || count > 0 {
            family.add(&[listener, ("direction", direction.label())], count)?;
        }
    }
    let help = "Clients that rate_limit_per_client remembers";
    let mut family = out.family("rate_limit_clients", help)?;
    for (view, listener, _) in each().filter(|(view, ..)| view.spec.rate_limit_per_client.is_some())
    {
        family.add(&[listener], view.state.rate_limited_clients() as u64)?;
    }
    let help = "TCP connections that waited in the backlog for room under a limit";
    let mut family = out.family("connections_delayed_total", help)?;
    for (_, listener, stats) in each().filter(|(view, ..)| view.spec.on_limit == OnLimit::Wait) {
        family.add(&[listener], stats.connections_delayed.get())?;
    }
    write_quic(out, listeners)?;
    write_offload(out, listeners)?;
    let help = "TCP connections that did not end in an orderly close";
    let mut family = out.family("connection_errors_total", help)?;
    for ((_, listener, stats), cause) in pairs(each(), TcpError::ALL) {
        let count = stats.errors[cause].get();
        family.add_nonzero(&[listener, ("cause", cause.label())], count)?;
    }
    let help = "Datagrams that were not forwarded";
    let mut family = out.family("datagrams_dropped_total", help)?;
    for ((_, listener, stats), cause) in pairs(each(), DropReason::ALL) {
        let count = stats.traffic.sum(|t| &t.drops[cause]);
        family.add_nonzero(&[listener, ("cause", cause.label())], count)?;
    }
    Ok(())
}

fn write_quic(out: &mut Families<'_>, listeners: &[Arc<ListenerView>]) -> fmt::Result {
    let mut metric = |name, help, read: fn(&ListenerStats) -> u64| {
        let mut family = out.family(name, help)?;
        let views = listeners.iter().filter(|view| view.spec.reads_quic());
        let mut states = views.map(|view| &view.state);
        states.try_for_each(|it| family.add(&[("listener", it.name.as_str())], read(&it.stats)))
    };
    let help = "UDP flows begun for a known QUIC connection ID at a new address";
    metric("quic_rebindings_total", help, |s| s.quic_rebindings.get())?;
    let help = "Datagrams that wait for the rest of a QUIC hello";
    metric("quic_datagrams_held", help, |s| {
        s.quic_datagrams_held.get().into()
    })
}

/// Writes the metrics of offload, for the listeners that have it or have had it.
fn write_offload(out: &mut Families<'_>, listeners: &[Arc<ListenerView>]) -> fmt::Result {
    let has_offload = |view: &&Arc<ListenerView>| {
        view.spec.offload == OffloadMode::Auto || view.state.stats.offloaded.get() > 0
    };
    let each = || {
        let views = listeners.iter().filter(has_offload);
        views.map(|view| (("listener", view.state.name.as_str()), &view.state.stats))
    };
    let mut metric = |name, help, read: fn(&ListenerStats) -> u64| {
        let mut family = out.family(name, help)?;
        each().try_for_each(|(listener, stats)| family.add(&[listener], read(stats)))
    };
    let help = "Connections and flows that the kernel has carried";
    metric("offloaded_total", help, |s| s.offloaded.get())?;
    let help = "Connections and flows that the kernel carries";
    metric("offloaded_active", help, |s| {
        s.offloaded_active.get().into()
    })?;
    let help = "Payload bytes that the kernel has forwarded";
    metric("offloaded_bytes_total", help, |s| {
        s.traffic.sum(|t| &t.offloaded_bytes)
    })?;
    let help = "Connections and flows that had earned offload, and stayed in the relay";
    let mut family = out.family("not_offloaded_total", help)?;
    for ((listener, stats), cause) in pairs(each(), NotOffloaded::ALL) {
        let count = stats.not_offloaded[cause].get();
        family.add_nonzero(&[listener, ("cause", cause.label())], count)?;
    }
    Ok(())
}
