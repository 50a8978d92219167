//! Packing a connection for another process, and unpacking it.

use std::sync::Arc;
use std::time::Duration;

use super::{Claim, Connection, Stage, resolve_local};
use crate::balance::Lease;
use crate::handover::{
    Binding, CANCEL_INTERVAL, ClaimRecord, ConnectionRecord, DetachedSession, FrontRecord,
    HeldSlots, Kind, Limit, Record,
};
use crate::io::{Fd, Io};
use crate::stats::TcpError;
use crate::tcp::dialer::Dialer;
use crate::tcp::greeting::Greeting;
use crate::tcp::keepalive::Keepalive;
use crate::tcp::relay::Relay;
use crate::time::micros;
use crate::worker::{Alarm, Context, Front, Owner};
use crate::{Key, Listener, ListenerState, Protocol, Side};

#[derive(Clone, Copy, Eq, PartialEq)]
pub(in crate::tcp) enum Readiness {
    Now,
    /// It waits in a queue, which only a process that takes clients can serve.
    Queued,
    /// It has a handshake to finish first.
    Later,
    Never,
}

impl Connection {
    pub(in crate::tcp) fn readiness<I>(&self, cx: &Context<I>) -> Readiness {
        let waits = |dialer: &Dialer| dialer.is_queued() && dialer.front(&cx.snapshot).is_some();
        match self.stage {
            _ if self.listener.tls.is_some() || !self.relay.can_leave() => Readiness::Never,
            Stage::Closing(_) => Readiness::Never,
            Stage::Relaying => Readiness::Now,
            Stage::Dialing if self.dialer.as_deref().is_some_and(waits) => Readiness::Queued,
            Stage::Handshake | Stage::Greeting | Stage::Dialing => Readiness::Later,
        }
    }

    /// The limits that it counts against.
    pub(in crate::tcp) fn limits(&self) -> impl Iterator<Item = Limit> {
        let listener = || self.listener.state.clone();
        let admission = self.admission.as_ref();
        let client = self.claimed().map_or(self.peer, |claimed| claimed.source);
        let lease = (self.lease.as_ref()).or_else(|| self.dialer.as_ref()?.lease());
        let limits = [
            admission.map(|_| Limit::Listener(listener())),
            (admission.filter(|admission| admission.counts_for_client()))
                .map(|_| Limit::Client(listener(), client.ip())),
            (lease.filter(|lease| lease.is_counted()))
                .map(|lease| Limit::Backend(lease.pool.clone(), lease.backend.clone())),
        ];
        limits.into_iter().flatten()
    }

    pub(in crate::tcp) fn unsent_len(&self) -> usize {
        self.relay.unsent_len()
    }

    /// In place of `advance`. Returns true once it can be [packed](Self::pack).
    pub(in crate::tcp) fn freeze<I: Io>(&mut self, cx: &mut Context<I>, slot: u32) -> bool {
        let is_quiet = self.relay.freeze(cx);
        let owner = Owner::Connection(slot);
        match is_quiet {
            true => cx.timers.clear(owner, &mut self.alarm),
            false => (cx.timers).call_by(owner, &mut self.alarm, cx.now + CANCEL_INTERVAL),
        }
        is_quiet
    }

    pub(in crate::tcp) fn pack<I: Io>(mut self, cx: &mut Context<I>) -> DetachedSession<Fd> {
        let front = self.dialer.as_mut().and_then(|dialer| {
            dialer.wind_down(cx);
            dialer.front(&cx.snapshot)
        });
        // A successor that listens on one address needs to know which the client asked for.
        if front.is_some() {
            self.local = resolve_local(&mut cx.io, self.local, self.relay.fd(Side::Client));
        }
        let [
            (client, client_fd, to_client),
            (backend, backend_fd, to_backend),
        ] = Side::BOTH.map(|side| self.relay.pack(cx, side, self.keepalive.is_enabled(side)));
        let (rules, admission) = (&self.listener, self.admission.as_ref());
        let connection = ConnectionRecord {
            client,
            backend,
            first_fin: self.relay.first_fin,
            fault: self.relay.fault.map(|fault| fault.label().to_owned()),
            spoke_in_vain: self.relay.spoke_in_vain,
            was_greeted: self.greeting.is_some(),
            server_name: (self.greeting).and_then(|greeting| greeting.facts.server_name),
            counts_for_client: admission.is_some_and(|place| place.counts_for_client()),
            idle_timeout_us: rules.idle_timeout.map(micros),
            keepalive_us: rules.keepalive.map(micros),
            half_close_timeout_us: micros(rules.half_close_timeout),
        };
        let home = Binding::of(&rules.state, self.lease.as_ref());
        let record = Record {
            listener: rules.state.name.clone(),
            backend: home.backend_record(),
            front: front.map(|address| FrontRecord {
                address: address.into(),
                shard: 0,
            }),
            peer: self.peer,
            local: self.local,
            claim: self.claim.map(|claim| ClaimRecord {
                addresses: claim.addresses,
                tlvs: claim.tlvs,
            }),
            age_us: cx.now.micros_since(self.opened),
            idle_us: cx.now.micros_since(self.relay.last_active),
            bytes: self.relay.bytes,
            kind: Kind::Connection(connection),
        };
        DetachedSession {
            record,
            sockets: client_fd.into_iter().chain(backend_fd).collect(),
            unsent: [to_client, to_backend],
            home,
            places: HeldSlots {
                _admission: self.admission,
                _lease: self.lease,
                is_forwarded: false,
            },
        }
    }

    /// `front` is for one that has no backend yet. `share` may swap rules for equal ones that it
    /// has seen before.
    pub(in crate::tcp) fn unpack<I: Io>(
        cx: &mut Context<I>,
        slot: u32,
        (parcel, front): (DetachedSession<Fd>, Option<&Front>),
        share: impl FnOnce(Listener) -> Arc<Listener>,
    ) -> Self {
        let DetachedSession {
            record,
            sockets,
            unsent: [to_client, to_backend],
            home,
            places,
        } = parcel;
        drop(places);
        let Kind::Connection(state) = record.kind else {
            unreachable!("parcels are sorted by kind");
        };
        let front = front.filter(|_| home.backend.is_none());
        let listener = match front {
            Some(front) => (front.port.listener_for(record.peer.ip(), record.local)).clone(),
            None => share(rules_of(&state, home.listener)),
        };

        let traffic = listener.traffic(cx.worker).clone();
        let last_active = cx.now.minus_micros(record.idle_us);
        let mut relay = Relay::new(slot, sockets[0], traffic, last_active);
        relay.unpack(Side::Client, &state.client, Some(sockets[0]), to_client);
        let backend_fd = sockets.get(1).copied();
        relay.unpack(Side::Backend, &state.backend, backend_fd, to_backend);
        (relay.bytes, relay.first_fin) = (record.bytes, state.first_fin);
        relay.spoke_in_vain = state.spoke_in_vain;
        relay.fault = state.fault.map(|label| {
            let known = TcpError::ALL
                .into_iter()
                .find(|fault| fault.label() == label);
            known.unwrap_or(TcpError::ClientReset)
        });
        let lease = home.backend.map(|(pool, backend)| {
            relay.count_for(backend.stats.traffic.of(cx.worker).clone());
            Lease::resumed(pool, backend, Protocol::Tcp)
        });

        let greeting = (state.was_greeted).then(|| Box::new(Greeting::done(state.server_name)));
        let dialer = front.and_then(|front| {
            let key = listener.pool_for(greeting.as_ref().map(|greeting| &greeting.facts))?;
            let pool = front.pool(&cx.snapshot, key)?.clone();
            Some(Box::new(Dialer::new(slot, front, key, pool)))
        });
        let claimed = record.claim.as_ref().and_then(|claim| claim.addresses);
        let client = claimed.map_or(record.peer, |claimed| claimed.source).ip();
        let enabled = [state.client.has_keepalive, state.backend.has_keepalive];
        Self {
            relay,
            stage: match lease {
                Some(_) => Stage::Relaying,
                None => Stage::Dialing,
            },
            touched: false,
            is_leaving: false,
            alarm: Alarm::default(),
            keepalive: Keepalive::resumed(cx.now, enabled),
            opened: cx.now.minus_micros(record.age_us),
            admission: Some(listener.readmit(state.counts_for_client.then_some(client))),
            listener,
            dialer,
            lease,
            peer: record.peer,
            local: record.local,
            claim: (record.claim)
                .map(|ClaimRecord { addresses, tlvs }| Box::new(Claim { addresses, tlvs })),
            greeting,
        }
    }

    #[cfg(test)]
    pub(in crate::tcp) fn client_fd(&self) -> Option<Fd> {
        self.relay.fd(Side::Client)
    }
}

/// As over a reload, an established connection keeps its timeouts.
fn rules_of(record: &ConnectionRecord, state: Arc<ListenerState>) -> Listener {
    Listener {
        idle_timeout: record.idle_timeout_us.map(Duration::from_micros),
        keepalive: record.keepalive_us.map(Duration::from_micros),
        half_close_timeout: Duration::from_micros(record.half_close_timeout_us),
        ..Listener::new(state, Key::NONE)
    }
}
