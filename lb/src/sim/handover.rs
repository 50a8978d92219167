//! Handovers in the midst of traffic, with the records passing through their stored form.

use std::sync::mpsc::{self, Receiver, TryRecvError};

use fastrand::Rng;

use super::kernel::Kernel;
use crate::addr::Protocol;
use crate::context::{Command, Shared};
use crate::handover::{Batch, ConnectionSelection, DetachedSession, FlowSelection};
use crate::record::Kind;

/// The control plane's side, one step at a time.
#[derive(Default)]
pub(super) enum Driver {
    #[default]
    Idle,
    Batch(Receiver<Batch>),
    Holding(Receiver<()>),
    Flows(Receiver<Batch>, Vec<DetachedSession>),
    Carrying(Vec<DetachedSession>),
}

impl Driver {
    pub(super) fn is_idle(&self) -> bool {
        matches!(self, Self::Idle)
    }

    pub(super) fn begin(&mut self, shared: &Shared, rng: &mut Rng) {
        if !self.is_idle() {
            return;
        }
        if rng.u8(..3) > 0 {
            let (reply, batches) = mpsc::channel();
            let selection = ConnectionSelection {
                with_queued: rng.bool(),
                with_tls: true,
            };
            let mailbox = &shared.mailboxes[rng.usize(..shared.mailboxes.len())];
            mailbox.post(if rng.u8(..4) == 0 {
                let selection = FlowSelection::Any;
                Command::ReleaseFlows { selection, reply }
            } else {
                Command::ReleaseConnections { selection, reply }
            });
            *self = Self::Batch(batches);
            return;
        }
        let (reply, replies) = mpsc::channel();
        for mailbox in &shared.mailboxes {
            for protocol in [Protocol::Tcp, Protocol::Udp] {
                let reply = reply.clone();
                mailbox.post(Command::Hold { protocol, reply });
            }
        }
        *self = Self::Holding(replies);
    }

    pub(super) fn step(&mut self, shared: &Shared, kernel: &mut Kernel) {
        *self = match std::mem::take(self) {
            Self::Batch(batches) => match batches.try_recv() {
                Ok(batch) => Self::Carrying(batch.detached_sessions),
                Err(_) => Self::Batch(batches),
            },
            Self::Holding(replies) if replies.try_recv() == Err(TryRecvError::Disconnected) => {
                let (reply, replies) = mpsc::channel();
                for mailbox in &shared.mailboxes {
                    mailbox.post(Command::ReleaseFlows {
                        selection: FlowSelection::Held,
                        reply: reply.clone(),
                    });
                }
                Self::Flows(replies, Vec::new())
            }
            Self::Flows(replies, mut detached_sessions) => match replies.try_recv() {
                Err(TryRecvError::Disconnected) => Self::Carrying(detached_sessions),
                more => {
                    detached_sessions
                        .extend(more.into_iter().flat_map(|batch| batch.detached_sessions));
                    Self::Flows(replies, detached_sessions)
                }
            },
            Self::Carrying(detached_sessions) if kernel.rng.u8(..4) == 0 => {
                shared.distribute(
                    detached_sessions
                        .into_iter()
                        .map(|detached| carry(detached, kernel))
                        .collect(),
                );
                shared.broadcast(|| Command::Resume);
                Self::Idle
            }
            unchanged => unchanged,
        };
    }
}

fn carry(mut detached: DetachedSession, kernel: &mut Kernel) -> DetachedSession {
    let stored = serde_json::to_string(&detached.record).unwrap();
    detached.record = serde_json::from_str(&stored).unwrap();
    assert_eq!(detached.record.sockets(), detached.sockets.len());
    kernel.seen.insert(match &detached.record.kind {
        Kind::Flow(_) | Kind::Requests(_) | Kind::Datagrams(_) => "flow handed over",
        Kind::Connection(_) if detached.binding.backend.is_none() => "queued client handed over",
        Kind::Connection(state) if state.fault.is_some() => "reset handed over",
        Kind::Connection(state) if state.first_fin.is_some() => "half-close handed over",
        Kind::Connection(_) => "connection handed over",
    });
    if detached.unsent.iter().all(|bytes| !bytes.is_empty()) {
        kernel.seen.insert("unsent bytes handed over both ways");
    }
    detached
}
