//! The predecessor's requests to its own workers. A wait for one ends when the watchdog finds a
//! worker stalled, since reloads and the exit wait for the handover.

use std::mem::{self, ManuallyDrop};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;
use std::{io, thread};

use ringway_lb::DataPlane;
use ringway_lb::handover::{Batch, FlowSelection};

use crate::lifecycle::Lifecycle;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct Workers {
    plane: Arc<DataPlane>,
    lifecycle: Lifecycle,
    /// The backend sockets of the UDP flows that have moved. Our workers still forward clients'
    /// datagrams on them, until the ports move too.
    pub(super) forwarded: Vec<OwnedFd>,
    /// The batch that a stalled worker owes. It detaches those sessions if it ever runs again.
    late: Option<Receiver<Batch>>,
}

impl Workers {
    pub(super) fn new(plane: Arc<DataPlane>, lifecycle: Lifecycle) -> Self {
        Self {
            plane,
            lifecycle,
            forwarded: Vec::new(),
            late: None,
        }
    }

    /// Waits until every worker has answered.
    pub(super) fn wait_for_all(&self, answers: &Receiver<()>) -> io::Result<()> {
        while self.next(answers)?.is_some() {}
        Ok(())
    }

    /// Waits for a worker's batch. A worker that has ended has an empty one.
    pub(super) fn wait_for_batch(&mut self, answer: Receiver<Batch>) -> io::Result<Batch> {
        let batch = self
            .next(&answer)
            .inspect_err(|_| self.late = Some(answer))?;
        Ok(batch.unwrap_or(Batch {
            detached_sessions: Vec::new(),
            is_last: true,
            unready: 0,
        }))
    }

    /// Makes the workers stop sending on the sockets of flows that have left, and closes those.
    pub(super) fn end_forwarding(&mut self) -> io::Result<()> {
        let mut result = Ok(());
        for worker in 0..self.plane.workers().len() {
            result = result.and(end_forwarding(&self.plane, worker, |it| self.next(it)));
        }
        result.map(|()| self.forwarded.clear())
    }

    /// Ends forwarding after a failed handover. What needs a stalled worker is left to a thread,
    /// which also gives the workers back the late batch.
    pub(super) fn recover(&mut self) {
        if self.end_forwarding().is_ok() && self.late.is_none() {
            return;
        }
        let plane = self.plane.clone();
        let late = self.late.take();
        // If the thread cannot start, the sockets must stay open for the worker that uses them.
        let forwarded = ManuallyDrop::new(mem::take(&mut self.forwarded));
        let wait = move || {
            if let Some(batch) = late.and_then(|late| late.recv().ok()) {
                plane.adopt(batch.detached_sessions);
            }
            for worker in 0..plane.workers().len() {
                let _ = end_forwarding(&plane, worker, |answer| Ok(answer.recv().ok()));
            }
            drop(ManuallyDrop::into_inner(forwarded));
        };
        let _ = thread::Builder::new().name("late-batch".into()).spawn(wait);
    }

    /// Returns the next answer, or `None` once there are no more.
    fn next<T>(&self, answers: &Receiver<T>) -> io::Result<Option<T>> {
        loop {
            match answers.recv_timeout(POLL_INTERVAL) {
                Err(RecvTimeoutError::Timeout) if self.lifecycle.now().is_live() => {}
                Err(RecvTimeoutError::Timeout) => {
                    return Err(io::Error::other(
                        "a worker of the old one is stalled; restart it",
                    ));
                }
                answer => return Ok(answer.ok()),
            }
        }
    }
}

fn end_forwarding(
    plane: &DataPlane,
    worker: usize,
    wait: impl Fn(&Receiver<Batch>) -> io::Result<Option<Batch>>,
) -> io::Result<()> {
    let release = || plane.release_flows(worker, FlowSelection::Forwarded);
    while wait(&release())?.is_some_and(|batch| !batch.is_last) {}
    Ok(())
}
