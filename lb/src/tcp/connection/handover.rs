//! Packing a connection for another process, and unpacking it.

use std::sync::Arc;
use std::time::Duration;

use super::{Connection, Stage};
use crate::addr::Protocol;
use crate::balance::BackendPermit;
use crate::context::{Context, PortShard, TimerHandle, TimerKey};
use crate::cow_table::Key;
use crate::handover::{Binding, CANCEL_INTERVAL, DetachedSession, HeldSlots, Limit};
use crate::io::Io;
use crate::record::{
    ConnectionRecord, EndRecord, Kind, OffloadRecord, Record, ShardRecord, TlsRecord,
};
use crate::side::Side;
use crate::snapshot::{Listener, ListenerState};
use crate::stats::TcpError;
use crate::tcp::client_tls::ClientTls;
use crate::tcp::dialer::{Dialer, resolve_local};
use crate::tcp::keepalive::Keepalive;
use crate::tcp::relay::Relay;
use crate::time::{Time, micros};
use crate::tls::{Negotiated, TlsInfo};

#[derive(Clone, Copy, Eq, PartialEq)]
pub(in crate::tcp) enum Readiness {
    Now,
    /// The connection waits in a queue, so only a process that accepts clients can take it.
    Queued,
    /// The connection must first finish a handshake, a connect or a TLS handshake message.
    Later,
    Never,
}

impl Connection {
    pub(in crate::tcp) fn readiness<I>(&self, cx: &Context<I>) -> Readiness {
        let waits =
            |dialer: &Dialer| dialer.is_queued() && dialer.port_address(&cx.snapshot).is_some();
        match self.stage {
            Stage::Closing(_) => Readiness::Never,
            _ if self.relay.is_in_tls_message() => Readiness::Later,
            Stage::Relaying => Readiness::Now,
            Stage::Dialing if self.dialer.as_deref().is_some_and(waits) => Readiness::Queued,
            Stage::ProxyHeader | Stage::ClientTls | Stage::Dialing => Readiness::Later,
        }
    }

    /// Whether we speak TLS on either leg, or are about to with the client.
    pub(in crate::tcp) fn has_tls(&self) -> bool {
        let client_tls = self.client_tls.as_ref();
        let skips_tls = client_tls.is_some_and(|tls| tls.info.opening.skips_tls());
        self.listener.tls.is_some() && !skips_tls || self.relay.has_tls()
    }

    /// Returns the limits that the connection counts against.
    pub(in crate::tcp) fn limits(&self) -> impl Iterator<Item = Limit> {
        let listener = || self.listener.state.clone();
        let admission = &self.admission;
        let permit = self.current_permit().filter(|permit| permit.is_counted());
        let limits = [
            admission.is_counted.then(|| Limit::Listener(listener())),
            admission.client.map(|ip| Limit::Client(listener(), ip)),
            permit.map(|permit| Limit::Backend(permit.pool.clone(), permit.backend.clone())),
        ];
        limits.into_iter().flatten()
    }

    pub(in crate::tcp) fn unsent_len(&self) -> usize {
        self.relay.unsent_len()
    }

    /// Cancels I/O in place of `advance`. Returns true once the connection can be
    /// [packed](Self::pack).
    pub(in crate::tcp) fn freeze<I: Io>(&mut self, cx: &mut Context<I>, slot: u32) -> bool {
        let is_quiet = self.relay.freeze(cx);
        let owner = TimerKey::Connection(slot);
        if is_quiet {
            cx.timers.clear(owner, &mut self.timer)
        } else {
            cx.timers
                .arm(owner, &mut self.timer, cx.now + CANCEL_INTERVAL)
        }
        is_quiet
    }

    pub(in crate::tcp) fn pack<I: Io>(mut self, cx: &mut Context<I>) -> DetachedSession {
        let shard = self.dialer.as_mut().and_then(|dialer| {
            dialer.cancel_io(cx);
            dialer.port_address(&cx.snapshot)
        });
        // Resolve a wildcard local address, since the successor may listen on specific addresses.
        if shard.is_some() {
            self.local = resolve_local(&mut cx.io, self.local, self.relay.fd(Side::Client));
        }
        let tls = self.pack_tls(cx);
        let [(client, to_client), (backend, to_backend)] =
            Side::BOTH.map(|side| self.relay.pack(cx, side, self.keepalive.is_enabled(side)));
        let sockets = Side::BOTH.map(|side| self.relay.take_socket(side));
        cx.uncount(&self.admission);
        let offload = self.offload.take().map(|offload| offload.pack());
        let mut record = Record {
            shard: shard.map(|address| ShardRecord {
                address: address.into(),
                index: 0,
            }),
            ..self.record(cx.now, [client, backend], offload)
        };
        if let Kind::Connection(connection) = &mut record.kind {
            connection.tls = tls;
        }
        DetachedSession {
            record,
            sockets: sockets.into_iter().flatten().collect(),
            unsent: [to_client, to_backend],
            binding: Binding::of(&self.listener.state, self.permit.as_ref()),
            held_slots: HeldSlots {
                _admission: Some(self.admission),
                _permit: self.permit,
                is_forwarded: false,
            },
        }
    }

    fn pack_tls<I: Io>(&mut self, cx: &mut Context<I>) -> Option<Box<TlsRecord>> {
        let info = self.client_tls.as_ref().map(|tls| &tls.info);
        Some(Box::new(TlsRecord {
            negotiated: info.and_then(|info| Some(info.negotiated.as_ref()?.pack())),
            client_rules: client_rules_of(&self.listener),
            ..self.relay.pack_tls(cx)?
        }))
    }

    /// Describes a connection that has its backend.
    pub(super) fn record(
        &self,
        now: Time,
        [client, backend]: [EndRecord; 2],
        offload: Option<OffloadRecord>,
    ) -> Record {
        let rules = &self.listener;
        let client_tls = self.client_tls.as_ref();
        let connection = ConnectionRecord {
            client,
            backend,
            first_fin: self.relay.first_fin,
            fault: self.relay.fault.map(|fault| fault.label().to_owned()),
            discarded_bytes: self.relay.discarded_bytes,
            hello_read: client_tls.is_some(),
            opening: client_tls
                .map(|tls| tls.info.opening.clone())
                .unwrap_or_default(),
            server_name: client_tls.and_then(|tls| tls.info.server_name.clone()),
            counts_for_client: self.admission.client.is_some(),
            idle_timeout_us: rules.idle_timeout.map(micros),
            keepalive_us: rules.keepalive.map(micros),
            half_close_timeout_us: micros(rules.half_close_timeout),
            offload,
            tls: None,
        };
        Record {
            listener: rules.state.name.clone(),
            backend: Binding::of(&rules.state, self.permit.as_ref()).backend_record(),
            shard: None,
            peer: self.peer,
            local: self.local,
            flow_index: 0,
            proxied: self.proxied.as_deref().cloned(),
            age_us: now.micros_since(self.opened),
            idle_us: now.micros_since(self.relay.last_active),
            bytes: self.relay.bytes,
            kind: Kind::Connection(connection),
        }
    }

    /// Rebuilds a packed connection. `shard` is used only if it has no backend yet. `share` may
    /// swap its rules for equal ones, so that many connections use one copy.
    pub(in crate::tcp) fn unpack<I: Io>(
        cx: &mut Context<I>,
        slot: u32,
        detached: DetachedSession,
        shard: Option<&PortShard>,
        share: impl FnOnce(Listener) -> Arc<Listener>,
    ) -> Self {
        drop(detached.held_slots);
        let DetachedSession {
            record, binding, ..
        } = detached;
        let proxied = record.proxied_addresses();
        let client = proxied.map_or(record.peer, |it| it.source);
        let Kind::Connection(state) = record.kind else {
            unreachable!("sessions are sorted by kind");
        };
        let shard = shard.filter(|_| binding.backend.is_none());
        let peer = record.peer;
        let listener = match shard {
            Some(shard) => shard.port.listener_for(peer.ip(), record.local).clone(),
            None => share(rules_of(&state, binding.listener)),
        };

        let traffic = listener.traffic(cx.worker).clone();
        let last_active = cx.now.minus_micros(record.idle_us);
        let mut sockets = detached.sockets.into_iter();
        let socket = sockets.next().expect("a connection has a client socket");
        let mut relay = Relay::new(slot, socket, traffic, last_active);
        let [to_client, to_backend] = detached.unsent;
        relay.unpack(Side::Client, &state.client, to_client);
        relay.unpack(Side::Backend, &state.backend, to_backend);
        relay.bytes = record.bytes;
        relay.first_fin = state.first_fin;
        relay.discarded_bytes = state.discarded_bytes;
        relay.fault = state.fault.map(|label| {
            let known = TcpError::ALL.into_iter().find(|it| it.label() == label);
            known.unwrap_or(TcpError::ClientReset)
        });
        let backend = binding.backend.zip(sockets.next());
        let permit = backend.map(|((pool, backend), socket)| {
            relay.resume_backend(socket, backend.stats.traffic.of(cx.worker).clone());
            BackendPermit::resumed(pool, backend, Protocol::Tcp)
        });

        let mut info = TlsInfo {
            opening: state.opening,
            server_name: state.server_name,
            ..TlsInfo::default()
        };
        let mut client_rules = None;
        if let Some(mut tls) = state.tls {
            info.negotiated = tls.negotiated.take().map(Negotiated::unpack);
            client_rules = tls.client_rules;
            relay.unpack_tls(cx, *tls);
        }
        let skips_tls = info.opening.skips_tls();
        let client_tls = state.hello_read.then(|| Box::new(ClientTls::done(info)));
        // A queued client must not reach a pool whose listener would have verified it otherwise.
        let shard = shard.filter(|_| skips_tls || client_rules == client_rules_of(&listener));
        let dialer = shard.and_then(|shard| {
            let key = listener.pool_for(client_tls.as_ref().map(|client_tls| &client_tls.info))?;
            let pool = shard.pool(&cx.snapshot, key)?.clone();
            Some(Box::new(Dialer::new(slot, shard, key, pool)))
        });

        let enabled = [state.client.has_keepalive, state.backend.has_keepalive];
        let mut connection = Self {
            relay,
            stage: permit.as_ref().map_or(Stage::Dialing, |_| Stage::Relaying),
            touched: false,
            is_detaching: false,
            timer: TimerHandle::default(),
            keepalive: Keepalive::resumed(cx.now, enabled),
            removed_backend: None,
            opened: cx.now.minus_micros(record.age_us),
            admission: cx.readmit(&listener, state.counts_for_client.then_some(client.ip())),
            listener,
            dialer,
            permit,
            unanswered: None,
            peer,
            local: record.local,
            proxied: record.proxied.map(Box::new),
            client_tls,
            offload: None,
        };
        if let Some(offload) = state.offload {
            connection.resume_offload(cx, slot, offload);
        }
        connection
    }

    #[cfg(test)]
    pub(in crate::tcp) fn client_fd(&self) -> Option<crate::io::Fd> {
        self.relay.fd(Side::Client)
    }
}

fn client_rules_of(listener: &Listener) -> Option<u64> {
    listener.tls.as_ref().map(|tls| tls.client_rules)
}

/// Makes the rules of an adopted connection. It keeps its timeouts, as it does over a reload.
fn rules_of(record: &ConnectionRecord, state: Arc<ListenerState>) -> Listener {
    Listener {
        idle_timeout: record.idle_timeout_us.map(Duration::from_micros),
        keepalive: record.keepalive_us.map(Duration::from_micros),
        half_close_timeout: Duration::from_micros(record.half_close_timeout_us),
        ..Listener::new(state, Key::NONE)
    }
}
