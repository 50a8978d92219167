//! Handing over the datagrams of incomplete QUIC hellos. They have no socket, and the successor
//! reads them anew.

use super::{PortView, key_of};
use crate::context::{Context, PortShard};
use crate::handover::{Binding, DetachedSession, HeldSlots, MAX_SOCKETS};
use crate::proxy_header::Tlvs;
use crate::record::{Kind, ProxyInfo, Record};
use crate::side::Side;
use crate::udp::Flows;
use crate::udp::flow::ReturnPath;
use crate::udp::held::Handshake;

impl Flows {
    /// Packs the next few handshakes of the ports that the worker has stopped reading.
    pub(super) fn pack_handshakes<I>(
        &mut self,
        cx: &Context<I>,
        ports: &impl PortView,
    ) -> Vec<DetachedSession> {
        let pack = |handshake: Handshake| {
            let ReturnPath { key, listener, .. } = &handshake.path;
            let datagrams = handshake.datagrams();
            let record = Record {
                listener: listener.state.name.clone(),
                backend: None,
                shard: (ports.shard(handshake.path.shard)).and_then(PortShard::record),
                peer: key.peer,
                local: key.local,
                flow_index: 0,
                proxied: key.proxied.map(|addresses| ProxyInfo {
                    addresses: Some(addresses),
                    tlvs: Tlvs::default(),
                }),
                age_us: cx.now.micros_since(handshake.began),
                idle_us: 0,
                bytes: [0; 2],
                kind: Kind::Datagrams(datagrams.iter().map(|it| it.len() as u16).collect()),
            };
            DetachedSession {
                record,
                sockets: Vec::new(),
                unsent: [Vec::new(), datagrams.concat()],
                binding: Binding::of(&listener.state, None),
                held_slots: HeldSlots::default(),
            }
        };
        let has_stopped = |handshake: &Handshake| ports.is_held(handshake.path.shard);
        let handshakes = self.held.take_where(has_stopped, MAX_SOCKETS);
        handshakes.into_iter().map(pack).collect()
    }

    pub(super) fn adopt_handshake<I>(
        &mut self,
        cx: &Context<I>,
        detached: &DetachedSession,
        lengths: &[u16],
        shard: &PortShard,
    ) {
        let path = ReturnPath::at(shard, key_of(&detached.record));
        if !path.listener.quic || !path.is_allowed_on(&shard.port) {
            return;
        }
        let began = cx.now.minus_micros(detached.record.age_us);
        let mut bytes = &detached.unsent[Side::Backend as usize][..];
        let lengths = lengths.iter().map(|&len| usize::from(len));
        for datagram in lengths.map_while(|len| bytes.split_off(..len)) {
            if let Err(cause) = self.held.add(cx.worker, path.clone(), began, datagram) {
                path.listener.traffic(cx.worker).drops[cause].add(1);
            }
        }
    }
}
