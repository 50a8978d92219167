//! The predecessor's side of a handover. It blocks, so it runs on a thread of its own.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use ringway_config::certs::tickets;
use ringway_lb::handover::{
    BalancerState, ConnectionSelection, DetachedSession, FlowSelection, HeldSlots, MAX_SOCKETS,
    Record,
};
use ringway_lb::{ListenAddress, Protocol, Time};
use rustix::event::{EventfdFlags, eventfd};
use tokio::runtime::Handle;

use super::counts::SentCounts;
use super::ledger::{self, Ledger};
use super::workers::Workers;
use super::{Handover, Transferred};
use crate::error::CommandError;
use crate::lifecycle::Phase;
use crate::protocol::framing::{FramedSocket, is_hang_up, protocol_error};
use crate::protocol::handover::{
    self, FdKind, Header, Hello, HostParams, ReceiverMsg, SenderMsg, Session,
};
use crate::reconcile::HandoverPayload;

/// How long a successor may be silent. The connections of one batch are frozen meanwhile.
const TIMEOUT: Duration = Duration::from_secs(5);
/// How long a successor may send heartbeats in place of a reply.
const WORK_TIMEOUT: Duration = Duration::from_secs(60);
/// How long connections get to finish a handshake. After that they drain here.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// How many ports move in one batch. Neither process reads them while they move.
const PORTS_PER_BATCH: usize = 128;

/// A process that has asked to take over.
pub(crate) struct TakeoverRequest {
    pub(crate) stream: UnixStream,
    pub(crate) hello: Hello,
    /// Its process id, or `None` if it is in another PID namespace.
    pub(crate) pid: Option<u32>,
}

struct Sender {
    parts: Arc<Handover>,
    workers: Workers,
    runtime: Handle,
    socket: FramedSocket,
    /// The protocol revision that the successor speaks.
    revision: u32,
    ledger: Option<Ledger>,
    /// By pool, the affinity entries that the successor has been sent.
    sent_affinity: HashMap<String, HashSet<(IpAddr, SocketAddr)>>,
    sent_counts: SentCounts,
    /// How many flows of the current batch the successor has no listener for.
    unserved: usize,
    /// The sessions that the workers have given up, and that the successor has not acknowledged.
    detached: Vec<DetachedSession>,
    /// How many sessions the message in flight carries. They are the last ones in `detached`.
    unacknowledged: usize,
    /// The slots that the moved sessions took in our connection limits. They stay taken, because
    /// this process admits new clients until the commit.
    held_slots: Vec<HeldSlots>,
    transferred: Transferred,
    is_ending: bool,
    /// Whether the successor has completed the takeover, which can then no longer be revoked.
    is_finished: bool,
}

impl TakeoverRequest {
    pub(crate) const NOT_THE_OWNER: &str =
        "permission denied: only the socket's owner may take over; run as the same user";

    pub(crate) fn refuse(self, cause: String) {
        if let Ok(socket) = FramedSocket::new(self.stream, TIMEOUT) {
            let _ = socket.send_line(&Err::<(), _>(CommandError::Runtime(cause)));
        }
    }

    /// Says why the successor cannot read this release's format, if it cannot.
    pub(crate) fn incompatibility(&self, parts: &Handover) -> Option<String> {
        let Hello {
            formats, release, ..
        } = &self.hello;
        if self.hello.revision < 2 && parts.modes.offload.table_in_use().is_some() {
            return Some(format!(
                "ringway {release:.40} cannot take offloaded flows; reload with offload = \"off\" \
                 and wait for them to end, or restart in place of taking over"
            ));
        }
        (!formats.contains(&handover::VERSION)).then(|| {
            format!(
                "ringway {} hands over in format {}, and ringway {release:.40} reads only {:?}; \
                 restart in place of taking over",
                crate::VERSION,
                handover::VERSION,
                &formats[..formats.len().min(16)],
            )
        })
    }

    /// Runs the handover. Returns what has moved, and whether the handover completed. After an
    /// error, the caller must enter `Phase::Serving`.
    pub(crate) fn run(
        self,
        parts: Arc<Handover>,
        runtime: Handle,
        payload: HandoverPayload,
    ) -> (Transferred, io::Result<()>) {
        let prepared = FramedSocket::new(self.stream, TIMEOUT)
            .and_then(|socket| Ok((socket, eventfd(0, EventfdFlags::CLOEXEC)?)));
        let (socket, revocation) = match prepared {
            Ok(prepared) => prepared,
            Err(error) => return (Transferred::default(), Err(error)),
        };
        let mut sender = Sender {
            workers: Workers::new(parts.plane.clone(), parts.lifecycle.clone()),
            parts,
            runtime,
            socket,
            revision: self.hello.revision,
            ledger: None,
            sent_affinity: HashMap::new(),
            sent_counts: SentCounts::default(),
            unserved: 0,
            detached: Vec::new(),
            unacknowledged: 0,
            held_slots: Vec::new(),
            transferred: Transferred::default(),
            is_ending: false,
            is_finished: false,
        };
        let mut ports = Vec::from_iter(payload.ports.iter().map(|(_, socket)| socket.address()));
        // A listener's addresses mostly share a port number, so sorting tends to move them
        // together.
        ports.sort_by_key(|address| (address.protocol == Protocol::Tcp, address.port));
        let mut result = sender
            .send_fds(payload, &revocation)
            .and_then(|()| sender.transfer(&ports));
        if let Err(error) = result {
            result = sender.revoke(&revocation, error);
        }
        let transferred = sender.transferred;
        if result.is_err() {
            let stream = sender.socket.into_stream();
            sender.parts.stale_successors.watch(stream);
        } else if let Some(ledger) = sender.ledger {
            ledger.maintain(sender.parts.plane.clone(), sender.held_slots);
        }
        (transferred, result)
    }
}

impl Sender {
    fn send_fds(&mut self, payload: HandoverPayload, revocation: &OwnedFd) -> io::Result<()> {
        let Handover { plane, modes, .. } = &*self.parts;
        let mut others = self.parts.control_sockets.sockets();
        if let Some(direct) = modes.direct.running() {
            let queues = direct.forwarder.descriptors().into_iter();
            others.extend(queues.map(|queue| (FdKind::DirectQueue, queue)));
        }
        if let Some(tun) = self.parts.announcer.device() {
            others.push((FdKind::AnnouncedRoutes, tun));
        }
        for stream in self.parts.stale_successors.streams() {
            others.push((FdKind::StaleSuccessor, stream));
        }
        if self.revision >= 1 {
            others.extend(self.parts.ledgers.descriptors());
            if let Ok((ledger, descriptors)) = Ledger::create().inspect_err(ledger::warn_of_failure)
            {
                self.ledger = Some(ledger);
                others.extend(descriptors);
            }
        }
        let shards = payload
            .ports
            .iter()
            .flat_map(|(kind, socket)| socket.descriptors().map(move |fd| (*kind, fd)));
        let (kinds, descriptors): (Vec<_>, Vec<_>) = shards
            .chain(others.iter().map(|(kind, fd)| (*kind, fd.as_fd())))
            .unzip();

        let header = Header {
            format: handover::VERSION,
            revision: handover::REVISION,
            release: crate::VERSION.to_owned(),
            network_namespace: ringway_host::process::network_namespace(),
            descriptors: descriptors.len() + 2 * plane.connections() + plane.flows(),
            host: modes.host_state.lock().map(|_| HostParams {
                instance: modes.host_state.instance().to_string(),
                mark_bits: modes.marks.bits(),
                route_table: modes.route_table,
            }),
            offload_table: modes.offload.table_in_use(),
        };
        self.socket.send_line(&Ok::<(), CommandError>(()))?;
        self.send(&SenderMsg::Header(header), &[revocation.as_fd()])?;
        for (kinds, descriptors) in kinds
            .chunks(MAX_SOCKETS)
            .zip(descriptors.chunks(MAX_SOCKETS))
        {
            self.send(&SenderMsg::Sockets(kinds.to_vec()), descriptors)?;
        }
        let mut control_state = payload.control_state;
        if self.revision >= 4 {
            control_state.ticket_keys = tickets::keys();
        }
        self.send(&SenderMsg::ControlState(control_state), &[])
    }

    fn transfer(&mut self, ports: &[ListenAddress]) -> io::Result<()> {
        let parts = self.parts.clone();
        let plane = &parts.plane;
        let host_state = &parts.modes.host_state;
        if !matches!(self.reply()?, ReceiverMsg::Ready) {
            return Err(protocol_error("an answer out of turn"));
        }
        parts.enter(Phase::HandingOver);
        self.runtime.block_on(host_state.caught_up());
        let failing = Vec::from_iter(host_state.failures().keys().map(|&part| part.to_owned()));
        let lock = host_state.lock();
        let lock = Vec::from_iter(lock.iter().map(AsFd::as_fd));
        // The successor replaces our nftables tables, and with them what they have counted.
        parts.state.collect_counts();
        self.exchange(&SenderMsg::Host { failing }, &lock)?;
        self.send_connections(false)?;
        self.send_balancer_state()?;
        self.send_flows(FlowSelection::Any)?;
        self.send_balancer_state()?;
        if self.revision >= 3 {
            self.send_rates()?;
        }
        if self.revision >= 1 {
            for addresses in ports.chunks(PORTS_PER_BATCH) {
                self.send_ports(addresses)?;
            }
        }

        // The rest moves at once: ports that were added meanwhile, or all ports for a successor of
        // revision 0.
        parts.enter(Phase::Committing);
        self.send_flows(FlowSelection::Any)?;
        self.workers.wait_for_all(&plane.hold(Protocol::Tcp))?;
        self.workers.wait_for_all(&plane.hold(Protocol::Udp))?;
        self.send_flows(FlowSelection::Held)?;
        if self.revision >= 1 {
            self.send_flows(FlowSelection::Forwarded)?;
        }
        self.send_balancer_state()?;
        self.send_counts()?;
        self.update_ledger()?;
        let connections = plane.connections() as u32;
        self.transferred.ports = true;
        self.exchange(&SenderMsg::Commit { connections }, &[])?;
        self.workers.end_forwarding()?;

        let mut last_message = Instant::now();
        let deadline = last_message + HANDSHAKE_TIMEOUT;
        while self.send_connections(true)? > 0 && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(10));
            // `Wait` also detects quickly that the successor, which now has the ports, has died.
            if last_message.elapsed() > Duration::from_millis(100) {
                self.send_counts()?;
                self.update_ledger()?;
                self.exchange(&SenderMsg::Wait, &[])?;
                last_message = Instant::now();
            }
        }
        self.send_counts()?;
        self.update_ledger()?;
        self.exchange(&SenderMsg::End, &[])
    }

    /// Sends each worker's connections. Returns how many are not ready to move yet.
    fn send_connections(&mut self, with_queued: bool) -> io::Result<usize> {
        let selection = ConnectionSelection {
            with_queued,
            with_tls: self.revision >= 4,
        };
        let mut unready = 0;
        let workers = self.parts.plane.workers().len();
        for worker in 0..workers {
            loop {
                let answer = self.parts.plane.release_connections(worker, selection);
                let batch = self.workers.wait_for_batch(answer)?;
                unready += batch.unready;
                self.detached = batch.detached_sessions;
                if with_queued && !self.detached.is_empty() {
                    self.update_ledger()?;
                }
                self.send_sessions()?;
                if batch.is_last {
                    break;
                }
            }
        }
        Ok(unready)
    }

    fn send_flows(&mut self, selection: FlowSelection) -> io::Result<()> {
        let parts = self.parts.clone();
        // While we still read a port, new flows can arrive faster than old ones move.
        let max_batches = match selection {
            FlowSelection::Any => 2 * parts.plane.flows() / MAX_SOCKETS + 1,
            FlowSelection::Held | FlowSelection::Forwarded => usize::MAX,
        };
        for worker in 0..parts.plane.workers().len() {
            for _ in 0..max_batches {
                let answer = parts.plane.release_flows(worker, selection);
                let batch = self.workers.wait_for_batch(answer)?;
                self.detached = batch.detached_sessions;
                if self.revision < 4 {
                    self.detached.retain(|it| !it.record.is_datagrams());
                }
                self.send_sessions()?;
                if batch.is_last {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Moves a batch of ports. We stop reading them first, and the successor starts once it has
    /// acknowledged.
    fn send_ports(&mut self, addresses: &[ListenAddress]) -> io::Result<()> {
        let has = |protocol| addresses.iter().any(|address| address.protocol == protocol);
        if has(Protocol::Udp) {
            self.send_flows(FlowSelection::Any)?;
        }
        let held = self.parts.plane.hold_ports(addresses);
        self.workers.wait_for_all(&held)?;
        if has(Protocol::Udp) {
            self.send_flows(FlowSelection::Held)?;
        }
        self.update_ledger()?;
        self.transferred.ports = true;
        let message = SenderMsg::Ports {
            addresses: addresses.iter().map(|&address| address.into()).collect(),
            connections: self.parts.plane.connections() as u32,
        };
        self.exchange(&message, &[])
    }

    /// Sends each pool's place in its rotation, its ejected backends and its client affinity. Each
    /// affinity entry is sent only once.
    fn send_balancer_state(&mut self) -> io::Result<()> {
        let mut pools = self.balancer_state();
        for (name, balancer_state) in &mut pools {
            balancer_state.omit_known(self.sent_affinity.entry(name.clone()).or_default());
        }
        self.exchange(&SenderMsg::BalancerState(pools), &[])
    }

    fn send_rates(&mut self) -> io::Result<()> {
        let listeners = self.parts.views.lock().list().0;
        for state in listeners.iter().map(|view| &view.state) {
            if let Some(rates) = state.export_rates(Time::now()) {
                let listener = state.name.clone();
                self.exchange(&SenderMsg::Rates { listener, rates }, &[])?;
            }
        }
        Ok(())
    }

    fn send_counts(&mut self) -> io::Result<()> {
        if self.revision < 4 {
            return Ok(());
        }
        let gains = self.sent_counts.gains(&self.parts.state);
        self.exchange(&SenderMsg::Counts(gains), &[])
    }

    fn update_ledger(&mut self) -> io::Result<()> {
        match &mut self.ledger {
            Some(ledger) => ledger.update(&self.parts.plane),
            None => Ok(()),
        }
    }

    /// Sends all the detached sessions, in as many messages as their sockets need.
    fn send_sessions(&mut self) -> io::Result<()> {
        while !self.detached.is_empty() {
            let mut sockets = 0;
            let fitting = self.detached.iter().rev().take_while(|session| {
                sockets += session.sockets.len();
                sockets <= MAX_SOCKETS
            });
            self.unacknowledged = fitting.count();
            let detached_sessions = &self.detached[self.detached.len() - self.unacknowledged..];
            let sessions = detached_sessions.iter().map(|session| Session {
                record: &session.record,
                unsent: session.unsent.each_ref().map(Vec::len),
            });
            let sockets = detached_sessions
                .iter()
                .flat_map(|session| &session.sockets);
            let unsent = detached_sessions.iter().flat_map(|session| &session.unsent);
            self.socket.send(
                &SenderMsg::Sessions(sessions.collect()),
                &Vec::from_iter(sockets.map(AsFd::as_fd)),
                &Vec::from_iter(unsent.map(Vec::as_slice)),
            )?;
            self.wait_ack()?;
        }
        Ok(())
    }

    fn balancer_state(&self) -> BTreeMap<String, BalancerState> {
        let pools = self.parts.views.lock().list().1;
        let now = Time::now();
        pools
            .into_iter()
            .map(move |pool| {
                (
                    pool.serving.state().name.clone(),
                    pool.serving.export_state(now),
                )
            })
            .filter(|(_, balancer_state)| *balancer_state != BalancerState::default())
            .collect()
    }

    fn send(&self, message: &SenderMsg<Record>, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        self.socket.send(message, descriptors, &[])
    }

    fn exchange(&mut self, message: &SenderMsg, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        self.send(message, descriptors)?;
        // If the acknowledgement of `End` comes after our timeout, `revoke` must still count the
        // handover as complete.
        self.is_ending = matches!(message, SenderMsg::End);
        self.wait_ack()
    }

    fn wait_ack(&mut self) -> io::Result<()> {
        if !matches!(self.reply()?, ReceiverMsg::Ack) {
            return Err(protocol_error("an answer out of turn"));
        }
        let first = self.detached.len() - std::mem::take(&mut self.unacknowledged);
        self.transferred.count(&self.detached[first..]);
        let unserved = std::mem::take(&mut self.unserved).min(self.transferred.flows);
        self.transferred.flows -= unserved;
        self.transferred.unserved_flows += unserved;
        for session in self.detached.drain(first..) {
            if session.is_forwarded() {
                self.workers.forwarded.extend(session.sockets);
            }
            self.held_slots.push(session.held_slots);
        }
        self.is_finished |= self.is_ending;
        Ok(())
    }

    fn reply(&mut self) -> io::Result<ReceiverMsg> {
        let deadline = Instant::now() + WORK_TIMEOUT;
        loop {
            let cause = match self.socket.receive()?.message {
                ReceiverMsg::Heartbeat if Instant::now() < deadline => continue,
                ReceiverMsg::Unserved { flows } if self.unserved == 0 && flows > 0 => {
                    self.unserved = flows;
                    continue;
                }
                ReceiverMsg::Heartbeat => format!("it is not ready after {WORK_TIMEOUT:?}"),
                ReceiverMsg::Refused { cause } => format!("{cause:.2000}"),
                ReceiverMsg::Finished => {
                    self.is_finished = true;
                    String::new()
                }
                reply => return Ok(reply),
            };
            return Err(io::Error::other(cause));
        }
    }

    /// Calls the handover off, and takes back the sessions that were not acknowledged. Returns `Ok`
    /// if the successor turns out to have finished.
    fn revoke(&mut self, revocation: &OwnedFd, mut error: io::Error) -> io::Result<()> {
        let _ = rustix::io::write(revocation, &1_u64.to_ne_bytes());
        self.socket.stop_reading();
        // Up to two replies may have arrived meanwhile: an acknowledgement, and then a refusal.
        // The end of the stream follows them.
        let is_garbled = |error: &io::Error| error.kind() == io::ErrorKind::InvalidData;
        let mut has_garbled = is_garbled(&error);
        let mut has_ended = false;
        for _ in 0..3 {
            let Err(late) = self.wait_ack() else { continue };
            has_garbled |= is_garbled(&late);
            has_ended |= is_hang_up(&late);
            if is_hang_up(&error) {
                error = late;
            }
        }
        if has_garbled || !has_ended {
            self.give_up_sent_tls();
        }
        self.parts.plane.adopt(std::mem::take(&mut self.detached));
        self.workers.recover();
        if self.is_finished {
            Ok(())
        } else if is_hang_up(&error) {
            Err(io::Error::other("it has ended"))
        } else {
            Err(error)
        }
    }

    /// Leaves the successor the TLS connections that it was sent, when we cannot tell whether it
    /// has acknowledged them. If both went on, two records would be encrypted under one nonce.
    fn give_up_sent_tls(&mut self) {
        let first = self.detached.len() - self.unacknowledged;
        let sent = self.detached.extract_if(first.., |it| it.record.has_tls());
        self.transferred.count(&Vec::from_iter(sent));
    }
}
