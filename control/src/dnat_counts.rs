//! Adds what nftables has counted on the kernel path to the listeners' statistics.

use std::collections::HashMap;

use parking_lot::Mutex;
use ringway_config::schema::{Listen, Listener};
use ringway_host::nftables::Count;
use ringway_host::{Instance, Transport};
use ringway_kube::node::frontends::Frontend;
use ringway_kube::node::{dnat, rules};
use ringway_lb::stats::{Direction, ListenerStats};

use crate::views::SharedViews;

/// The counters as last read. They are read only for a report, so an idle node does no work.
#[derive(Default)]
pub(crate) struct DnatCounts(Mutex<HashMap<Frontend, [Count; 3]>>);

impl DnatCounts {
    pub(crate) fn collect(&self, instance: &Instance, views: &SharedViews) {
        let mut seen = self.0.lock();
        let mut listeners = views.lock().list().0;
        listeners.retain(|view| view.spec.in_kernel);
        let before = std::mem::take(&mut *seen);
        if listeners.is_empty() {
            return;
        }
        let counts = dnat::read_counters(&instance.table(rules::FEATURE));
        for view in listeners {
            for frontend in frontends(&view.spec) {
                let before = before.get(&frontend).copied().unwrap_or_default();
                let read = counts.get(&frontend).copied().unwrap_or_default();
                // A missing counter keeps its last value, or the next read would add its total again.
                let now = [0, 1, 2].map(|index| read[index].unwrap_or(before[index]));
                let new = [0, 1, 2].map(|index| now[index].since(before[index]));
                add(&view.state.stats, frontend.protocol, new);
                seen.insert(frontend, now);
            }
        }
        // A counter can outlast its listener for a moment, and pass to another.
        for (frontend, read) in counts {
            let read = read.map(Option::unwrap_or_default);
            seen.entry(frontend).or_insert(read);
        }
        seen.retain(|_, counts| *counts != [Count::default(); 3]);
    }
}

fn frontends(listener: &Listener) -> impl Iterator<Item = Frontend> {
    let listen = listener.listen.iter().flat_map(Listen::addresses);
    let listen = listen.map(|it| (Transport::from(it.protocol), it.local()));
    let sctp = listener.sctp.iter().map(|&it| (Transport::Sctp, it));
    let all = listen.chain(sctp);
    all.map(|(protocol, address)| Frontend { protocol, address })
}

fn add(stats: &ListenerStats, protocol: Transport, [opened, to_backend, to_client]: [Count; 3]) {
    let is_udp = protocol == Transport::Udp;
    let begun = if is_udp {
        &stats.flows
    } else {
        &stats.connections
    };
    begun.add(opened.packets);
    for (direction, count) in [
        (Direction::ToBackend, to_backend),
        (Direction::ToClient, to_client),
    ] {
        let datagrams = if is_udp { count.packets } else { 0 };
        stats.add_from_kernel(direction, datagrams, count.bytes);
    }
}
