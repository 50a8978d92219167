//! Flows whose clients now reach another listening socket, as when `:53` becomes `192.0.2.1:53`.
//!
//! The kernel hashes clients over the new socket's shards anew, so only a client's next datagram
//! shows which worker must have its flow. Until then [`Shared::unplaced`](crate::context::Shared)
//! says which worker has it. The worker that gets the datagram keeps it, and claims the flow.

use std::collections::VecDeque;
use std::time::Duration;

use foldhash::{HashMap, HashSet};

use crate::addr::{ListenAddress, Protocol};
use crate::context::{Command, Context, Endpoints, PortShard};
use crate::handover::Incoming;
use crate::io::{Datagrams, Fd, Io};
use crate::time::Time;
use crate::udp::Flows;
use crate::udp::flow::FlowKey;

/// How long a claim waits for an answer. The client then gets a new flow.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(1);
/// How many unplaced flows are checked each second for having ended.
const CHECKS_PER_TICK: usize = 4096;

#[derive(Default)]
pub(super) struct Rehashing {
    /// This worker's unplaced flows. PROXY headers can give one peer several.
    unplaced: HashMap<Endpoints, Vec<FlowKey>>,
    next_checks: VecDeque<Endpoints>,
    claims: HashMap<Endpoints, Claim>,
    transfers: Vec<Transfer>,
}

/// Datagrams that wait for their flows to come from another worker.
struct Claim {
    shard: Fd,
    datagrams: Vec<Datagrams>,
    deadline: Time,
}

/// Flows that wait for their receives to end, to go to the worker that has claimed them.
struct Transfer {
    endpoints: Endpoints,
    keys: Vec<FlowKey>,
    worker: usize,
    shard: Fd,
}

impl Flows {
    /// Lets any worker claim the flows whose clients may reach one of the `added` sockets.
    pub(crate) fn expect_rehash<I: Io>(&mut self, cx: &Context<I>, added: &HashSet<ListenAddress>) {
        for slot in self.live_slots() {
            let flow = self.table.flow(slot);
            let key = flow.path.key;
            let mut receivers = endpoints(&key).receivers(Protocol::Udp);
            if flow.current && receivers.any(|address| added.contains(&address)) {
                cx.shared.unplaced.insert(endpoints(&key), cx.worker);
                self.handover.rehashing.add(key);
            }
        }
    }

    /// Claims the sender's flow if another worker has it, and keeps the datagrams until the flow
    /// arrives. Otherwise returns the datagrams.
    pub(crate) fn claim_flow<I: Io>(
        &mut self,
        cx: &Context<I>,
        shard: &PortShard,
        datagrams: Datagrams,
    ) -> Option<Datagrams> {
        let claims = &mut self.handover.rehashing.claims;
        if claims.is_empty() && cx.shared.unplaced.is_empty() {
            return Some(datagrams);
        }
        let local = datagrams.meta.local(shard.port.socket.address().local());
        let peer = datagrams.meta.from;
        let endpoints = Endpoints::new(peer, local);
        if let Some(claim) = claims.get_mut(&endpoints) {
            claim.datagrams.push(datagrams);
            return None;
        }
        let plain = FlowKey {
            peer,
            local,
            proxied: None,
            index: 0,
        };
        if self.table.find(&plain).is_some() {
            return Some(datagrams);
        }
        let Some(owner) = cx.shared.unplaced.take_from_other(endpoints, cx.worker) else {
            return Some(datagrams);
        };
        cx.shared.mailboxes[owner].post(Command::ClaimFlows {
            endpoints,
            worker: cx.worker,
            shard: shard.fd,
        });
        let claim = Claim {
            shard: shard.fd,
            datagrams: vec![datagrams],
            deadline: cx.now + CLAIM_TIMEOUT,
        };
        claims.insert(endpoints, claim);
        None
    }

    /// Begins to give flows to the worker that has claimed them for its socket `shard`.
    pub(crate) fn transfer(&mut self, endpoints: Endpoints, worker: usize, shard: Fd) {
        let rehashing = &mut self.handover.rehashing;
        let keys = rehashing.unplaced.remove(&endpoints).unwrap_or_default();
        rehashing.transfers.push(Transfer {
            endpoints,
            keys,
            worker,
            shard,
        });
        self.handover.next_cancel = Time::default();
    }

    /// Returns the datagrams that waited for a claim, and the socket that they came from.
    pub(crate) fn end_claim(&mut self, endpoints: Endpoints) -> Option<(Fd, Vec<Datagrams>)> {
        let claim = self.handover.rehashing.claims.remove(&endpoints)?;
        Some((claim.shard, claim.datagrams))
    }

    pub(crate) fn has_claims(&self) -> bool {
        !self.handover.rehashing.claims.is_empty()
    }

    pub(crate) fn overdue_claims(&self, now: Time) -> Vec<Endpoints> {
        let claims = self.handover.rehashing.claims.iter();
        let overdue = claims.filter(|(_, claim)| claim.deadline <= now);
        overdue.map(|(&endpoints, _)| endpoints).collect()
    }

    pub(crate) fn has_unplaced(&self) -> bool {
        !self.handover.rehashing.unplaced.is_empty()
    }

    /// Forgets some of the unplaced flows that have ended. Call it once a second.
    pub(crate) fn prune_unplaced<I: Io>(&mut self, cx: &Context<I>) {
        let rehashing = &mut self.handover.rehashing;
        for _ in 0..rehashing.next_checks.len().min(CHECKS_PER_TICK) {
            let endpoints = rehashing.next_checks.pop_front().expect("counted above");
            let Some(keys) = rehashing.unplaced.get_mut(&endpoints) else {
                continue;
            };
            keys.retain(|key| self.table.find(key).is_some());
            if keys.is_empty() {
                rehashing.unplaced.remove(&endpoints);
                cx.shared.unplaced.remove(endpoints, cx.worker);
            } else {
                rehashing.next_checks.push_back(endpoints);
            }
        }
        if rehashing.next_checks.is_empty() {
            rehashing.next_checks.shrink_to_fit();
            rehashing.unplaced.shrink_to_fit();
        }
    }

    pub(super) fn advance_transfers<I: Io>(&mut self, cx: &mut Context<I>, must_cancel: bool) {
        let mut transfers = std::mem::take(&mut self.handover.rehashing.transfers);
        transfers.retain_mut(|transfer| {
            let mut arrivals = Vec::new();
            transfer.keys.retain(|key| {
                let Some(slot) = self.table.find(key) else {
                    return false;
                };
                if !self.stop_receiving(cx, slot, must_cancel) {
                    return true;
                }
                arrivals.push(Incoming {
                    detached: self.pack(cx, slot, None, false),
                    shard: Some(transfer.shard),
                    is_unplaced: false,
                });
                false
            });
            let mailbox = &cx.shared.mailboxes[transfer.worker];
            if !arrivals.is_empty() {
                mailbox.post(Command::Adopt(arrivals));
            }
            if transfer.keys.is_empty() {
                mailbox.post(Command::EndClaim(transfer.endpoints));
            }
            !transfer.keys.is_empty()
        });
        self.handover.rehashing.transfers = transfers;
    }
}

impl Rehashing {
    pub(super) fn add(&mut self, key: FlowKey) {
        let keys = self.unplaced.entry(endpoints(&key)).or_insert_with(|| {
            self.next_checks.push_back(endpoints(&key));
            Vec::new()
        });
        // Check only the last key: a duplicate does no harm, and searching a long list would be
        // slow.
        if keys.last() != Some(&key) {
            keys.push(key);
        }
    }

    pub(super) fn is_unplaced(&self, key: &FlowKey) -> bool {
        self.unplaced.contains_key(&endpoints(key))
    }

    pub(super) fn has_transfers(&self) -> bool {
        !self.transfers.is_empty()
    }
}

fn endpoints(key: &FlowKey) -> Endpoints {
    Endpoints::new(key.peer, key.local)
}
