//! Carries counters over to a successor, so that an upgrade does not look like a restart.
//!
//! The names are part of the handover format. A name that a process does not know is ignored.

use std::cell::Cell;
use std::collections::BTreeMap;

use super::{
    BackendError, BackendStats, Counter, Direction, DropReason, Handshake, Histogram,
    ListenerStats, LocalCounter, NotOffloaded, PerWorker, TcpError, Traffic,
};

/// The counts that are not zero, by the counter's name and label.
pub type Counts = BTreeMap<String, u64>;

/// A function that is shown each counter, with its name and its label.
pub type Visitor<'a> = dyn FnMut(&str, &str, &dyn Count) + 'a;

/// A counter that a predecessor's count can be added to. Only one thread may add at a time.
pub trait Count {
    fn get(&self) -> u64;
    fn inherit(&self, amount: u64);
}

/// Something that has counters.
pub trait Counters {
    fn visit(&self, visit: &mut Visitor<'_>);

    fn counts(&self) -> Counts {
        let mut counts = Counts::new();
        self.visit(&mut |name, label, counter| {
            let count = counter.get();
            if count > 0 {
                counts.insert(key(name, label), count);
            }
        });
        counts
    }

    fn inherit(&self, counts: &Counts) {
        self.visit(&mut |name, label, counter| {
            if let Some(&amount) = counts.get(&key(name, label)) {
                counter.inherit(amount);
            }
        });
    }
}

impl Counters for ListenerStats {
    fn visit(&self, visit: &mut Visitor<'_>) {
        // The gauges count the sessions that have moved.
        let Self {
            connections,
            connections_active: _,
            connections_delayed,
            errors,
            handshakes,
            flows,
            flows_active: _,
            flows_evicted,
            offloaded,
            offloaded_active: _,
            not_offloaded,
            quic_rebindings,
            quic_datagrams_held: _,
            traffic,
        } = self;
        visit("connections", "", connections);
        visit("flows", "", flows);
        visit("flows_evicted", "", flows_evicted);
        visit("offloaded", "", offloaded);
        visit("connections_delayed", "", connections_delayed);
        visit("quic_rebindings", "", quic_rebindings);
        for cause in TcpError::ALL {
            visit("errors", cause.label(), &errors[cause]);
        }
        for kind in Handshake::ALL {
            visit("handshakes", kind.label(), &handshakes[kind]);
        }
        for cause in NotOffloaded::ALL {
            visit("not_offloaded", cause.label(), &not_offloaded[cause]);
        }
        traffic.visit_traffic(visit, |it| &it.forwarded);
        traffic.visit(visit, "spliced_bytes", "", |it| &it.spliced_bytes);
        traffic.visit(visit, "offloaded_bytes", "", |it| &it.offloaded_bytes);
        traffic.visit(visit, "segmented", "", |it| &it.segmented_datagrams);
        for cause in DropReason::ALL {
            traffic.visit(visit, "drops", cause.label(), |it| &it.drops[cause]);
        }
    }
}

impl Counters for BackendStats {
    fn visit(&self, visit: &mut Visitor<'_>) {
        let Self {
            connections,
            active: _,
            errors,
            ejections,
            connect_time,
            traffic,
        } = self;
        visit("connections", "", connections);
        visit("ejections", "", ejections);
        for cause in BackendError::ALL {
            visit("errors", cause.label(), &errors[cause]);
        }
        let bounds = Histogram::BOUNDS
            .iter()
            .map(|it| it.as_micros().to_string());
        for (bound, bucket) in bounds.chain(["more".into()]).zip(&connect_time.buckets) {
            visit("connect_us", &bound, bucket);
        }
        visit("connect_us", "sum", &connect_time.sum_micros);
        traffic.visit_traffic(visit, |it| it);
    }
}

impl Count for Counter {
    fn get(&self) -> u64 {
        self.get()
    }

    fn inherit(&self, amount: u64) {
        self.add(amount);
    }
}

impl Count for Cell<u64> {
    fn get(&self) -> u64 {
        self.get()
    }

    fn inherit(&self, amount: u64) {
        self.set(self.get().wrapping_add(amount));
    }
}

impl<T: Default> PerWorker<T> {
    fn visit_traffic(&self, visit: &mut Visitor<'_>, traffic: fn(&T) -> &Traffic) {
        for way in Direction::ALL {
            self.visit(visit, "bytes", way.label(), |it| &traffic(it).bytes[way]);
            self.visit(visit, "datagrams", way.label(), |it| {
                &traffic(it).datagrams[way]
            });
        }
    }

    fn visit(
        &self,
        visit: &mut Visitor<'_>,
        name: &str,
        label: &str,
        counter: impl Fn(&T) -> &LocalCounter,
    ) {
        visit(name, label, &Sum(self, &counter));
    }
}

/// One counter of each worker, taken together.
struct Sum<'a, T>(&'a PerWorker<T>, &'a dyn Fn(&T) -> &LocalCounter);

impl<T: Default> Count for Sum<'_, T> {
    fn get(&self) -> u64 {
        self.0.sum(self.1)
    }

    fn inherit(&self, amount: u64) {
        self.1(self.0.inherited.get_or_init(Box::default)).add(amount);
    }
}

fn key(name: &str, label: &str) -> String {
    match label {
        "" => name.to_owned(),
        label => [name, label].join(" "),
    }
}
