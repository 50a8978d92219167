//! Exporting and importing a pool's round-robin position, ejections and affinity in a handover.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;

use super::{Backend, Pool};
use crate::addr::Protocol;
use crate::record::{AffinityEntry, BalancerState, Ejection};
use crate::time::Time;

impl Pool {
    pub fn export_state(&self, now: Time) -> BalancerState {
        let mut state = BalancerState {
            turn: self.state.turn.load(Relaxed),
            active_backend: self.stays_on().map(|backend| backend.address),
            ejections: Vec::new(),
            affinity: self.export_affinity(now),
        };
        for backend in self.members.iter().map(|member| &member.backend) {
            for protocol in [Protocol::Tcp, Protocol::Udp] {
                if let Some((failures @ 1.., until)) = backend.failures(protocol).of_only_port() {
                    state.ejections.push(Ejection {
                        backend: backend.address,
                        protocol,
                        failures,
                        left_us: until.micros_since(now),
                    });
                }
            }
        }
        state
    }

    /// Lists the clients that affinity remembers, without those whose backend has left the pool.
    pub fn export_affinity(&self, now: Time) -> Vec<AffinityEntry> {
        let mut entries = Vec::new();
        if let Some(affinity) = self.state.affinity() {
            affinity.for_each(now, |client, backend, until| {
                entries.extend(self.member(backend).map(|member| AffinityEntry {
                    client,
                    backend: member.backend.address,
                    left_us: until.micros_since(now),
                }));
            });
        }
        entries
    }

    /// Restores exported state, except what concerns a backend or a feature that this pool lacks.
    pub fn import_state(&self, state: &BalancerState, now: Time) {
        let backends = self.backends_by_address();
        self.state.turn.store(state.turn, Relaxed);
        if let Some(active) = state.active_backend.and_then(|it| backends.get(&it)) {
            self.state.stay_on(active);
        }
        let ejections = state.ejections.iter();
        for ejection in ejections.filter(|_| self.settings.passive_health.is_some()) {
            if let Some(backend) = backends.get(&ejection.backend) {
                let until = now.plus_micros(ejection.left_us);
                let failures = backend.failures(ejection.protocol);
                failures.restore(ejection.failures, until);
            }
        }
        self.import_affinity(&state.affinity, now);
    }

    /// Restores exported clients, each for this pool's affinity timeout at most.
    pub fn import_affinity(&self, entries: &[AffinityEntry], now: Time) {
        let Some(timeout) = self.settings.affinity else {
            return;
        };
        let backends = self.backends_by_address();
        for entry in entries {
            if let Some(backend) = backends.get(&entry.backend) {
                let until = now.plus_micros(entry.left_us).min(now + timeout);
                let affinity = self.state.affinity.get_or_init(Box::default);
                affinity.remember(entry.client, backend.id, until);
            }
        }
    }

    /// Of several backends with one address, the map has the first.
    fn backends_by_address(&self) -> HashMap<SocketAddr, &Backend> {
        let backends = self.members.iter().rev().map(|member| &*member.backend);
        backends.map(|found| (found.address, found)).collect()
    }
}
