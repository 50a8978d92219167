//! The life cycle of the process: which process serves, and whether this one should get traffic.
//!
//! ```text
//! start ──────────────────> Serving <─────────────────────────────────┐ the successor fails
//!                            ^   │                                    │
//! --takeover ─> TakingOver ──┘   └─> AwaitingSuccessor ─> HandingOver ─> Committing ─> Retired
//! ```
//!
//! If the successor fails, any of the three phases of a handover returns to `Serving`. A successor
//! whose takeover fails goes straight to `Retired`. A drain is not a phase, because it can overlap
//! a handover. `handover::Handover::enter` applies each phase to the workers and the host.

use tokio::sync::watch;

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(crate) enum Phase {
    /// The predecessor still takes the clients, while this process gets ready.
    TakingOver,
    #[default]
    Serving,
    /// A successor has asked to take over, and is getting ready. This process serves as usual.
    AwaitingSuccessor,
    /// The successor keeps the host state, and connections and ports are moving to it.
    HandingOver,
    /// This process takes no new client, but it will again if the successor fails.
    Committing,
    /// Another process serves for good. Only connections that could not move are left.
    Retired,
}

/// The life cycle at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Stage {
    pub(crate) phase: Phase,
    /// The process has logged that it is ready, and has told systemd.
    pub(crate) is_ready: bool,
    /// `ringway drain` has taken the process out of service.
    pub(crate) is_drained: bool,
    /// A signal has asked the process to stop.
    pub(crate) is_stopping: bool,
    pub(crate) stalled_workers: usize,
}

/// A handle on the life cycle, which any thread may read and wait on.
#[derive(Clone, Default)]
pub(crate) struct Lifecycle(watch::Sender<Stage>);

impl Phase {
    /// Whether this process accepts on the HTTP and admin sockets, which both processes have open
    /// during a handover.
    pub(crate) fn accepts(self) -> bool {
        matches!(
            self,
            Self::Serving | Self::AwaitingSuccessor | Self::HandingOver
        )
    }

    /// Whether a successor may have some of this process's connections.
    pub(crate) fn is_handing_over(self) -> bool {
        matches!(self, Self::HandingOver | Self::Committing)
    }

    fn leads_to(self, next: Self) -> bool {
        match next {
            Self::TakingOver | Self::AwaitingSuccessor => self == Self::Serving,
            Self::HandingOver => self == Self::AwaitingSuccessor,
            Self::Committing => self == Self::HandingOver,
            Self::Serving => self != Self::Retired,
            Self::Retired => true,
        }
    }
}

impl Stage {
    pub(crate) fn is_live(self) -> bool {
        self.stalled_workers == 0
    }

    pub(crate) fn is_draining(self) -> bool {
        self.is_drained || self.is_stopping
    }
}

impl Lifecycle {
    pub(crate) fn now(&self) -> Stage {
        *self.0.borrow()
    }

    /// Moves to the next phase. A move that `Phase::leads_to` does not allow is a bug.
    pub(crate) fn enter(&self, next: Phase) {
        self.0.send_modify(|stage| {
            debug_assert!(stage.phase.leads_to(next), "{:?} to {next:?}", stage.phase);
            stage.phase = next;
        });
    }

    pub(crate) fn set_ready(&self) {
        self.0.send_modify(|stage| stage.is_ready = true);
    }

    pub(crate) fn set_drained(&self, is_drained: bool) {
        self.0.send_modify(|stage| stage.is_drained = is_drained);
    }

    pub(crate) fn set_stopping(&self) {
        self.0.send_modify(|stage| stage.is_stopping = true);
    }

    pub(crate) fn set_stalled_workers(&self, count: usize) {
        self.0.send_if_modified(|stage| {
            std::mem::replace(&mut stage.stalled_workers, count) != count
        });
    }

    /// Waits for a phase that passes `is_wanted`, and returns it.
    pub(crate) async fn wait_for(&self, is_wanted: impl Fn(Phase) -> bool) -> Phase {
        let mut stages = self.0.subscribe();
        let found = stages.wait_for(|stage| is_wanted(stage.phase)).await;
        found.expect("this handle is a sender").phase
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::Phase::*;
    use super::*;

    fn after(phases: &[Phase]) -> Lifecycle {
        let lifecycle = Lifecycle::default();
        for &phase in phases {
            lifecycle.enter(phase);
        }
        lifecycle
    }

    #[test]
    fn exactly_one_process_of_a_handover_accepts_until_the_commit() {
        for old in [Serving, AwaitingSuccessor, HandingOver] {
            assert!(old.accepts() && !TakingOver.accepts());
        }
        assert!(!Committing.accepts() && !Retired.accepts());
    }

    #[test]
    fn a_handover_that_fails_at_any_step_leaves_the_process_serving_and_drained() {
        let steps = [AwaitingSuccessor, HandingOver, Committing];
        for count in 1..=steps.len() {
            let lifecycle = after(&steps[..count]);
            lifecycle.set_drained(true);
            lifecycle.enter(Serving);
            let now = lifecycle.now();
            assert!(now.phase.accepts() && !now.phase.is_handing_over() && now.is_draining());
        }
    }

    #[test]
    fn a_retired_process_never_serves_again_and_no_step_is_skipped() {
        for next in [
            TakingOver,
            Serving,
            AwaitingSuccessor,
            HandingOver,
            Committing,
        ] {
            assert!(!Retired.leads_to(next));
        }
        assert!(!Serving.leads_to(Committing) && !AwaitingSuccessor.leads_to(Committing));
        assert!(!TakingOver.leads_to(AwaitingSuccessor) && TakingOver.leads_to(Retired));
    }

    #[test]
    fn a_wait_ends_with_its_phase_and_with_no_other_change() {
        let lifecycle = after(&[AwaitingSuccessor]);
        let mut serving = Box::pin(lifecycle.wait_for(|phase| phase == Serving));
        lifecycle.set_stopping();
        lifecycle.enter(HandingOver);
        assert_eq!((&mut serving).now_or_never(), None);
        lifecycle.enter(Serving);
        assert_eq!(serving.now_or_never(), Some(Serving));
    }

    #[test]
    fn a_resume_does_not_undo_a_stop() {
        let lifecycle = Lifecycle::default();
        lifecycle.set_stopping();
        lifecycle.set_drained(false);
        assert!(lifecycle.now().is_draining());
    }
}
