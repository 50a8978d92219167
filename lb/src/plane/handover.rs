//! The data plane's part in a handover. A call that returns a channel does not wait for the workers,
//! so that its caller can give up on one that has stalled.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;
use std::time::Duration;

use super::DataPlane;
use crate::addr::{ListenAddress, Protocol};
use crate::context::Command;
use crate::handover::{Batch, ConnectionSelection, DetachedSession, FlowSelection, Limit};

impl DataPlane {
    /// Stops reading all ports of this protocol, including ones added later. The channel closes once
    /// every worker has stopped. Clients and datagrams then queue in the kernel for the next reader.
    #[must_use]
    pub fn hold(&self, protocol: Protocol) -> mpsc::Receiver<()> {
        self.ask_all(|reply| Command::Hold { protocol, reply })
    }

    /// Does as [`hold`](Self::hold), for the ports with these addresses only.
    #[must_use]
    pub fn hold_ports(&self, addresses: &[ListenAddress]) -> mpsc::Receiver<()> {
        self.set_ports_held(addresses, true)
    }

    /// Resumes reading the ports with these addresses. It waits for the workers, since a worker
    /// would otherwise start several queued batches of ports in one long turn.
    pub fn resume_ports(&self, addresses: &[ListenAddress]) {
        for () in self.set_ports_held(addresses, false) {}
    }

    fn set_ports_held(&self, addresses: &[ListenAddress], is_held: bool) -> mpsc::Receiver<()> {
        let sockets = self.shared.sockets(addresses);
        self.ask_all(|reply| Command::HoldSockets {
            sockets: sockets.clone(),
            is_held,
            reply,
        })
    }

    /// Ends every [`hold`](Self::hold).
    pub fn resume(&self) {
        self.shared.broadcast(|| Command::Resume);
    }

    /// Notes that another process has copies of our sockets. If it is suspended, it may swallow a
    /// wake-up, so workers resubmit their accepts every second. They also shut sockets down before
    /// closing them, so that the peer sees the close.
    pub fn begin_fd_sharing(&self) {
        self.shared.fd_sharers.fetch_add(1, Relaxed);
    }

    pub fn end_fd_sharing(&self) {
        self.shared.fd_sharers.fetch_sub(1, Relaxed);
    }

    /// Notes whether a successor has copies of our sockets. Workers then shut sockets down before
    /// closing them, so that the peer sees the close.
    pub fn set_handing_over(&self, is_handing_over: bool) {
        self.shared.is_handing_over.store(is_handing_over, Relaxed);
    }

    /// Reserves descriptors for this many connections of the other process. The number follows
    /// those that are released and adopted, so set it to 0 when the handover has ended.
    pub fn set_connections_elsewhere(&self, count: u32) {
        let elsewhere = &self.shared.budget.connections_elsewhere;
        elsewhere.store(count as usize, Relaxed);
    }

    /// Detaches the next batch of a worker's connections. Only one thread may call this at a time.
    pub fn release_connections(
        &self,
        worker: usize,
        selection: ConnectionSelection,
    ) -> mpsc::Receiver<Batch> {
        self.release(worker, |reply| Command::ReleaseConnections {
            selection,
            reply,
        })
    }

    /// Detaches the next batch of a worker's flows. Only one thread may call this at a time.
    pub fn release_flows(&self, worker: usize, selection: FlowSelection) -> mpsc::Receiver<Batch> {
        self.release(worker, |reply| Command::ReleaseFlows { selection, reply })
    }

    /// Returns how many connections count against each limit, or `None` if a worker has not
    /// answered within `timeout`. A limit is listed once for each worker that has such connections.
    pub fn count_limits(&self, timeout: Duration) -> Option<Vec<(Limit, u32)>> {
        let replies = self.ask_all(Command::CountLimits);
        let mut counts = Vec::new();
        for _ in &self.shared.mailboxes {
            counts.extend(replies.recv_timeout(timeout).ok()?);
        }
        Some(counts)
    }

    /// Changes another process's count against a limit from `before` connections to `after`.
    pub fn recount_elsewhere(&self, limit: &Limit, before: u32, after: u32) {
        limit.recount(before, after);
        if let Limit::Backend(pool, _) = limit
            && let Some(first) = pool.queue.first().filter(|_| after < before)
        {
            self.shared.mailboxes[first.worker].post(Command::WakeWaiter(first.slot));
        }
    }

    /// Drops the flows whose datagrams no port would accept, since adopting would only close them.
    pub fn retain_served(&self, detached_sessions: &mut Vec<DetachedSession>) {
        self.shared.retain_served(detached_sessions);
    }

    /// Gives sessions to the workers. Each must have the sockets that its record [asks
    /// for](crate::handover::Record::sockets), and a backend if its record has one.
    pub fn adopt(&self, detached_sessions: Vec<DetachedSession>) {
        self.shared.distribute(detached_sessions);
    }

    /// Posts a command to every worker. The channel closes once all have answered.
    pub(super) fn ask_all<T>(
        &self,
        command: impl Fn(mpsc::Sender<T>) -> Command,
    ) -> mpsc::Receiver<T> {
        let (reply, replies) = mpsc::channel();
        self.shared.broadcast(|| command(reply.clone()));
        replies
    }

    fn release(
        &self,
        worker: usize,
        command: impl FnOnce(mpsc::Sender<Batch>) -> Command,
    ) -> mpsc::Receiver<Batch> {
        let (reply, replies) = mpsc::channel();
        self.shared.mailboxes[worker].post(command(reply));
        replies
    }
}
