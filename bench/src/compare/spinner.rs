//! Measures all the work of a core, by the time that it has to spare.
//!
//! The scheduler charges an interrupt to whichever task it hits, and on an idle core to none. So a
//! thread of the lowest priority spins on each core, and adds up the time in which it ran unbroken.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::{host, sys};

/// The longest gap between two readings of the clock that no interrupt would fit into.
const MAX_GAP: Duration = Duration::from_nanos(400);

pub(super) struct Spinner {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

/// The alignment keeps the spinners of two cores off each other's cache lines.
#[derive(Default)]
#[repr(align(128))]
struct Shared {
    spare_nanos: AtomicU64,
    should_stop: AtomicBool,
}

impl Spinner {
    pub(super) fn start(cpu: usize) -> Result<Self> {
        let shared = Arc::<Shared>::default();
        let (report, started) = mpsc::channel();
        let run = {
            let shared = shared.clone();
            move || {
                let result = host::pin_thread(cpu).and_then(|()| Ok(sys::use_sched_idle()?));
                let is_ready = result.is_ok();
                if report.send(result).is_ok() && is_ready {
                    shared.spin();
                }
            }
        };
        let thread = Some(thread::spawn(run));
        let started = started.recv()?;
        started.with_context(|| format!("cannot measure the spare time of core {cpu}"))?;
        Ok(Self { shared, thread })
    }

    pub(super) fn spare(&self) -> Duration {
        Duration::from_nanos(self.shared.spare_nanos.load(Relaxed))
    }
}

impl Drop for Spinner {
    fn drop(&mut self) {
        self.shared.should_stop.store(true, Relaxed);
        _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Shared {
    fn spin(&self) {
        let (mut last, mut spare) = (Instant::now(), Duration::ZERO);
        while !self.should_stop.load(Relaxed) {
            let now = Instant::now();
            let gap = now - std::mem::replace(&mut last, now);
            if gap < MAX_GAP {
                spare += gap;
                self.spare_nanos.store(spare.as_nanos() as u64, Relaxed);
            }
        }
    }
}
