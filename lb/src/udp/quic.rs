//! Choosing the flow for a datagram on a listener with `quic`.
//!
//! One address and port may have connections to several backends, so it may have several flows. A
//! datagram's connection ID chooses among them.
//!
//! A known ID from a new address begins a new flow to the same backend, on whichever worker it
//! arrives, and the old flow stays as it is. So the backend sees the client's address change, and
//! its own path validation decides which flow gets the replies. A forged packet changes no flow.

use std::sync::Arc;

use super::flow::{Flow, FlowKey, ReturnPath};
use super::held::{Handshake, Progress};
use super::turn_buffer::Payload;
use super::{Flows, admit, decode_header};
use crate::context::{Context, PortShard};
use crate::io::Io;
use crate::proxy_header::Tlvs;
use crate::quic::{Destination, Sighting};
use crate::record::IdOrigin;
use crate::snapshot::Listener;
use crate::stats::DropReason;

/// The most flows of one address and port.
const MAX_FLOWS: u8 = u16::BITS as u8;

/// An ID of this length is too long to match another connection's packet by chance.
const UNIQUE_ID_LEN: usize = 8;

struct Request<'a> {
    shard: &'a PortShard,
    listener: &'a Arc<Listener>,
    key: FlowKey,
    tlvs: Tlvs,
    payload: Payload,
    /// A bit for the index of each flow that the sender has.
    flows: u16,
}

impl Flows {
    pub(super) fn handle_quic_request<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        shard: &PortShard,
        listener: &Arc<Listener>,
        key: FlowKey,
        payload: Payload,
    ) -> Result<(), DropReason> {
        let mut request = Request {
            shard,
            listener,
            key,
            tlvs: Tlvs::default(),
            payload,
            flows: 0,
        };
        let buffers = cx.io.buffers();
        if listener.accept_proxy_from.contains(key.peer.ip()) {
            let header = decode_header(self.turn_buffer.bytes(buffers, &request.payload))?;
            request.key.proxied = header.addresses;
            request.tlvs = Tlvs::copy_of(header.tlvs);
            request.payload.skip(header.len);
        }
        let destination = Destination::of(self.turn_buffer.bytes(buffers, &request.payload));
        for index in 0..MAX_FLOWS {
            let key = request.key_at(index);
            let Some(flow) = self.serving(&key) else {
                continue;
            };
            if flow
                .quic
                .as_mut()
                .is_some_and(|ids| ids.count_use(&destination))
            {
                return self.deliver(cx, &request, key);
            }
            request.flows |= 1 << index;
        }
        if !listener.permits(request.key.addresses().source.ip()) {
            return Err(DropReason::Denied);
        }
        if self.route_by_id(cx, &mut request, &destination)?
            || self.route_by_name(cx, &mut request, &destination)?
        {
            return Ok(());
        }
        self.route_by_address(cx, &mut request, &destination)
    }

    /// Drops the datagrams of hellos that have taken too long. Call it once a second.
    pub(crate) fn expire_held<I>(&mut self, cx: &Context<I>) {
        self.held.expire(cx.worker, cx.now);
    }

    /// Follows an ID that was seen at another address. Returns whether that has settled the
    /// datagram's way.
    fn route_by_id<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        request: &mut Request<'_>,
        destination: &Destination,
    ) -> Result<bool, DropReason> {
        let Some(seen) = request.listener.state.quic_ids().find(destination) else {
            return Ok(false);
        };
        // Any client can put any ID into a short header. So such an ID may add a flow to those that
        // the sender has, and may not take the datagram from them.
        let is_certain = request.flows == 0
            || seen.origin == IdOrigin::Backend && seen.id.len() >= UNIQUE_ID_LEN;
        match self.flow_to_owner(cx, request, &seen) {
            Ok(Some(key)) if is_certain => {
                let flow = self.serving(&key).expect("found or begun above");
                flow.quic_ids(None).add(seen.id, seen.origin);
                self.deliver(cx, request, key).map(|()| true)
            }
            Err(cause) if is_certain => Err(cause),
            _ => Ok(false),
        }
    }

    /// Finds or begins the sender's flow to the backend that has an ID. Returns `None` if flows may
    /// not stay on that backend.
    fn flow_to_owner<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        request: &mut Request<'_>,
        Sighting { id, owner, .. }: &Sighting,
    ) -> Result<Option<FlowKey>, DropReason> {
        let backend = &owner.backend;
        if let Some(key) = self.find_flow(request, |flow| flow.permit.backend.id == backend.id) {
            return Ok(Some(key));
        }
        let name = owner.server_name.as_deref();
        let pool = (request.listener).pool_of_flow(&cx.snapshot.pools, name, &owner.pool);
        let Some(pool) = pool.filter(|it| it.keeps_flows_on(backend.id)).cloned() else {
            return Ok(None);
        };
        let key = request.admit(cx)?;
        let permit = pool.rejoin(&owner.pool, backend);
        let permit = permit.ok_or(DropReason::NoBackend)?;
        let path = ReturnPath::at(request.shard, key);
        // The packet may be forged, so it must not evict a flow of the connection that it names.
        let is_named = |flow: &Flow| flow.has_id(&Destination::Short(*id));
        let slot = self.begin_on(cx, path, &pool, permit, is_named)?;
        self.note_begun(request, slot, name);
        request.listener.state.stats.quic_rebindings.add(1);
        Ok(Some(key))
    }

    /// Reads the hello of a new connection. Returns whether that has settled the datagram's way.
    fn route_by_name<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        request: &mut Request<'_>,
        destination: &Destination,
    ) -> Result<bool, DropReason> {
        let (Destination::Initial(id) | Destination::ZeroRtt(id)) = *destination else {
            return Ok(false);
        };
        let path = ReturnPath::at(request.shard, request.key);
        let datagram = self.turn_buffer.bytes(cx.io.buffers(), &request.payload);
        let (hello, handshake) = match self.held.add(cx.worker, path, cx.now, datagram)? {
            Progress::Complete(hello, handshake) => (hello, handshake),
            Progress::Held => return Ok(true),
            // A client's later Initial packets keep their keys, and change their ID.
            Progress::Undecryptable if request.flows != 0 => return Ok(false),
            Progress::Undecryptable => return Err(DropReason::TlsMalformed),
        };
        let name = hello.name.as_deref();
        let key = match self.flow_for_name(cx, request, name) {
            Ok(key) => key,
            Err(cause) => {
                handshake.discard(cx.worker, cause);
                return Err(cause);
            }
        };
        let flow = self.serving(&key).expect("found or begun above");
        flow.quic_ids(name).add(id, IdOrigin::Initial);
        self.send_held(cx, key, *handshake);
        self.deliver(cx, request, key).map(|()| true)
    }

    /// Finds or begins the sender's flow to a name's pool. Connections share a flow where they can,
    /// so that an ID that we have not seen leaves few to choose from.
    fn flow_for_name<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        request: &mut Request<'_>,
        name: Option<&str>,
    ) -> Result<FlowKey, DropReason> {
        let pool = request.listener.udp_pool(name);
        let pool = pool.ok_or(DropReason::TlsUnknownName)?;
        let pool = cx.snapshot.pools.get(pool).ok_or(DropReason::NoBackend)?;
        let suits = |flow: &Flow| pool.takes_clients_on(flow.permit.backend.id);
        if let Some(key) = self.find_flow(request, suits) {
            return Ok(key);
        }
        let key = request.admit(cx)?;
        let slot = self.begin(cx, ReturnPath::at(request.shard, key), name)?;
        self.note_begun(request, slot, name);
        Ok(key)
    }

    /// Passes on a datagram whose ID says nothing. Each of the sender's flows gets it, since only
    /// the right backend can decrypt it.
    fn route_by_address<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        request: &mut Request<'_>,
        destination: &Destination,
    ) -> Result<(), DropReason> {
        if request.flows == 0 {
            request.listener.udp_pool(None).ok_or(match destination {
                Destination::Unknown => DropReason::QuicUnknownVersion,
                _ => DropReason::QuicUnknownId,
            })?;
            self.flow_for_name(cx, request, None)?;
        }
        let mut outcome = Err(DropReason::Unreachable);
        for key in request.keys() {
            if request.flows.count_ones() == 1
                && let Some(ids) = self.serving(&key).and_then(|flow| flow.quic.as_mut())
            {
                ids.read_request(destination);
            }
            let delivered = self.deliver(cx, request, key);
            outcome = outcome.or(delivered);
        }
        outcome
    }

    fn deliver<I: Io>(
        &mut self,
        cx: &mut Context<I>,
        request: &Request<'_>,
        key: FlowKey,
    ) -> Result<(), DropReason> {
        let Some(mut slot) = self.table.find(&key) else {
            let is_sent = self.forward_for_successor(cx, &key, &request.payload);
            return is_sent.then_some(()).ok_or(DropReason::Unreachable);
        };
        // Only a new snapshot ends the flow here. Its client then moves within its name's pool.
        let flow = self.table.flow(slot);
        let may_end = flow.checked_version != cx.snapshot_version;
        let name = may_end.then(|| flow.server_name().map(Box::<str>::from));
        if !self.keep(cx, slot, request.shard, request.listener) {
            let name = name.flatten();
            admit(request.listener, key.addresses().source.ip(), false, cx.now)?;
            slot = self.begin(cx, ReturnPath::at(request.shard, key), name.as_deref())?;
            self.table.flow(slot).quic_ids(name.as_deref());
        }
        if self.table.flow(slot).tlvs != request.tlvs {
            slot = self.send_requests(cx, slot);
            self.table.flow(slot).set_tlvs(request.tlvs.clone());
        }
        self.queue_request(cx.now, slot, request.listener, request.payload.clone());
        Ok(())
    }

    fn send_held<I: Io>(&mut self, cx: &mut Context<I>, key: FlowKey, handshake: Handshake) {
        let mut tried = Vec::new();
        while let Some(flow) = self.serving(&key)
            && let Err(error) = flow.send_at_once(cx, handshake.datagrams())
        {
            let slot = self.table.find(&key);
            let replacement = slot.and_then(|slot| self.fail_over(cx, slot, error, &mut tried));
            let Some(replacement) = replacement else {
                return handshake.discard(cx.worker, DropReason::Unreachable);
            };
            self.touch(replacement, cx.now);
        }
    }

    fn note_begun(&mut self, request: &mut Request<'_>, slot: u32, name: Option<&str>) {
        let flow = self.table.flow(slot);
        flow.quic_ids(name);
        flow.set_tlvs(request.tlvs.clone());
        request.flows |= 1 << flow.path.key.index;
    }

    fn find_flow(
        &mut self,
        request: &Request<'_>,
        test: impl Fn(&Flow) -> bool,
    ) -> Option<FlowKey> {
        let passes = |key: &FlowKey| self.serving(key).is_some_and(|flow| test(flow));
        request.keys().find(passes)
    }

    /// Returns the flow that takes a key's requests. It may have left for a successor.
    fn serving(&mut self, key: &FlowKey) -> Option<&mut Flow> {
        match self.table.find(key) {
            Some(slot) => self.table.get(slot),
            None => self.handover.forwarded_flow(key),
        }
    }
}

impl Request<'_> {
    fn key_at(&self, index: u8) -> FlowKey {
        FlowKey { index, ..self.key }
    }

    fn keys(&self) -> impl Iterator<Item = FlowKey> {
        let taken = (0..MAX_FLOWS).filter(|index| self.flows & 1 << index != 0);
        taken.map(|index| self.key_at(index))
    }

    /// Lets the sender begin another flow, and returns its key.
    fn admit<I>(&self, cx: &Context<I>) -> Result<FlowKey, DropReason> {
        let index = self.flows.trailing_ones() as u8;
        if index == MAX_FLOWS {
            return Err(DropReason::QuicFlowLimit);
        }
        let client = self.key.addresses().source.ip();
        admit(self.listener, client, true, cx.now)?;
        Ok(self.key_at(index))
    }
}
