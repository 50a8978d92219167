//! A member's agent, and what its advice does to the member.

use ringway_config::schema::Name;
use tracing::{debug, info, warn};

use super::context::PoolContext;
use crate::health::{AgentQuestion, AgentState, SharedAgentState};
use crate::protocol::handover::Advice;
use crate::task::Task;

/// The task that asks one backend's agent, and what was last read from it.
pub(super) struct MemberAgent {
    question: AgentQuestion,
    _task: Task,
    pub(super) state: SharedAgentState,
    pub(super) advice: Advice,
    /// Whether the first question has ended, with or without an answer.
    pub(super) was_asked: bool,
    is_silent: bool,
}

impl MemberAgent {
    /// Keeps `old` if it asks the same question. Otherwise its advice, or else `inherited`, holds
    /// until the agent has answered.
    pub(super) fn start(
        question: AgentQuestion,
        old: Option<Self>,
        inherited: Option<Advice>,
        pool: &Name,
        context: &PoolContext,
    ) -> Self {
        let advice = match old {
            Some(old) if old.question == question => return old,
            Some(old) => old.advice,
            None => inherited.unwrap_or_default(),
        };
        let state = AgentState {
            advice: advice.clone(),
            ..AgentState::default()
        };
        let state = SharedAgentState::new(state.into());
        let changed = context.on_health_change(pool);
        Self {
            _task: context
                .checker
                .follow_agent(question.clone(), state.clone(), changed),
            question,
            state,
            advice,
            was_asked: false,
            is_silent: false,
        }
    }

    /// Takes over the latest advice, and logs what has changed.
    pub(super) fn read(&mut self, pool: &str, backend: &str) {
        let state = self.state.lock();
        match (&state.error, self.is_silent) {
            (Some(reason), false) => {
                warn!(
                    pool,
                    backend, reason, "agent does not answer; its last advice stands"
                );
            }
            (None, true) => info!(pool, backend, "agent answers again"),
            _ => {}
        }
        match (self.advice.drained, state.advice.drained) {
            (false, true) => info!(pool, backend, "agent drains its backend"),
            (true, false) => info!(pool, backend, "agent resumes its backend"),
            _ => {}
        }
        if let Some(percent) = state
            .advice
            .percent
            .filter(|&it| Some(it) != self.advice.percent)
        {
            debug!(pool, backend, percent, "agent sets its backend's weight");
        }
        self.is_silent = state.error.is_some();
        self.was_asked = state.was_asked();
        self.advice = state.advice.clone();
    }

    /// Applies the advised weight and limit. The weight is then in hundredths, as is that of every
    /// member of the pool, so that half of a weight of 1 is not rounded away.
    pub(super) fn adjust(&self, member: &mut ringway_lb::Member) {
        member.weight = member.weight.saturating_mul(self.advice.weight_percent());
        if let Some(limit) = self.advice.max_connections {
            member.max_connections = Some(limit).filter(|&limit| limit > 0);
        }
    }
}
