//! One backend of a pool, with its health check and what an operator has set for it.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ringway_config::schema::{self, Name};
use ringway_lb::{Backend, Status, Time};
use tracing::{debug, info, warn};

use super::agent::MemberAgent;
use super::context::PoolContext;
use super::resolve::ResolvedBackend;
use crate::choices::PoolChoices;
use crate::health::{Health, Subscription};
use crate::protocol::handover::{Advice, SavedBackend};
use crate::views::BackendView;

pub(super) struct Member {
    /// What the workers were last given.
    pub(super) serving: ringway_lb::Member,
    /// The label of the entry in `backends` that this member comes from.
    pub(super) entry_label: String,
    /// The health that was last read. `None` until the first probe has ended.
    pub(super) up: Option<bool>,
    pub(super) drained: bool,
    /// The weight that `ringway weight` has set.
    weight_override: Option<u16>,
    configured_weight: u32,
    check: Option<ActiveCheck>,
    /// The last failure that the old process saw, until `configure` passes it to the check.
    inherited_failure: Option<(SystemTime, String)>,
    agent: Option<MemberAgent>,
    /// What the agent told the old process, until `configure` passes it on.
    inherited_advice: Option<Advice>,
    down_since: Option<Time>,
}

struct ActiveCheck {
    health: Arc<Health>,
    watch: Subscription,
}

impl Member {
    /// Makes a member that is down until [`Self::configure`] and a probe say otherwise.
    pub(super) fn new(backend: Arc<Backend>, entry_label: String) -> Self {
        let mut serving = ringway_lb::Member::new(backend);
        serving.status = Status::Down;
        Self {
            serving,
            entry_label,
            up: None,
            drained: false,
            weight_override: None,
            configured_weight: 0,
            check: None,
            inherited_failure: None,
            agent: None,
            inherited_advice: None,
            down_since: None,
        }
    }

    /// Continues from the old process's health, slow start and drain.
    pub(super) fn restore(&mut self, saved: &SavedBackend) {
        if saved.up == Some(true) {
            self.serving.status = Status::Up;
        }
        let ramp = saved.ramp_us.map(Duration::from_micros);
        self.serving.up_since = ramp.map(|ramp| Time::now().before(ramp));
        self.up = saved.up;
        self.down_since = saved
            .down_us
            .map(|us| Time::now().before(Duration::from_micros(us)));
        self.inherited_advice = saved.agent.clone();
        self.drained = saved.drained;
        self.inherited_failure = saved.last_failure.clone().and_then(|(age, reason)| {
            let at = SystemTime::now().checked_sub(Duration::from_micros(age))?;
            Some((at, reason))
        });
    }

    /// Applies the pool's settings. A check whose probe has not changed keeps running.
    pub(super) fn configure(
        &mut self,
        resolved: &ResolvedBackend<'_>,
        pool: &Name,
        spec: &schema::Pool,
        context: &mut PoolContext,
    ) {
        self.configured_weight = resolved.weight;
        self.update_weight();
        self.serving.backup = resolved.backup;
        self.serving.host = resolved.host.clone();
        self.serving.max_connections = resolved.entry.max_connections;
        self.serving.mark = context.modes.backend_mark(spec, resolved.address.ip());
        let last_failure = self.inherited_failure.take();
        self.check = match (resolved.probe(spec, self.serving.mark), self.check.take()) {
            (None, _) => None,
            (Some(probe), Some(running)) if running.watch.is_of(&probe) => Some(running),
            (Some(probe), old) => {
                let fresh = || {
                    let health = Health::starting_at(self.up);
                    health.state().last_failure = last_failure;
                    Arc::new(health)
                };
                let health = old.map_or_else(fresh, |old| old.health);
                let changed = context.on_health_change(pool);
                let watch = context.checker.watch(probe, health.clone(), changed);
                Some(ActiveCheck { health, watch })
            }
        };
        let (old, inherited) = (self.agent.take(), self.inherited_advice.take());
        let question = resolved.agent_question(spec, self.serving.mark);
        self.agent = question.map(|it| MemberAgent::start(it, old, inherited, pool, context));
    }

    /// Whether an operator or the agent has drained the member.
    pub(super) fn is_drained(&self) -> bool {
        self.drained || self.agent.as_ref().is_some_and(|it| it.advice.drained)
    }

    /// Returns the member as the workers should have it.
    pub(super) fn for_workers(&self) -> ringway_lb::Member {
        let mut member = self.serving.clone();
        if let Some(agent) = &self.agent {
            agent.adjust(&mut member);
        }
        // Weight 0 keeps even `on_all_down = "try"` away from a drained backend.
        if self.is_drained() && member.status == Status::Down {
            member.weight = 0;
        }
        member
    }

    /// Takes its drain and its weight from the pool's choices.
    pub(super) fn follow(&mut self, choices: &PoolChoices) {
        let address = self.serving.backend.address;
        self.drained = choices.drained.get(&self.entry_label, address);
        self.weight_override = choices.weights.get(&self.entry_label, address);
        self.update_weight();
    }

    /// Puts its drain and its weight into the pool's choices, which lack them after a renaming.
    pub(super) fn record(&self, choices: &mut PoolChoices) {
        let (entry, address) = (&self.entry_label, self.serving.backend.address);
        choices.drained.set_address(entry, address, self.drained);
        choices
            .weights
            .set_address(entry, address, self.weight_override);
    }

    fn update_weight(&mut self) {
        self.serving.weight = self
            .weight_override
            .map_or(self.configured_weight, u32::from);
    }

    pub(super) fn renamed(mut self, resolved: &ResolvedBackend<'_>, workers: usize) -> Self {
        self.serving.backend = self.serving.backend.renamed(&resolved.label, workers);
        self.entry_label = resolved.entry.label();
        self
    }

    /// Updates `up` from the check and the agent, and logs a change. A member with neither is up.
    pub(super) fn read_health(&mut self, pool: &str) {
        let backend = self.serving.backend.name.as_str();
        let state = self.check.as_ref().map(|check| check.health.state());
        let mut up = state.as_ref().map_or(Some(true), |state| state.up);
        let mut reason = state
            .as_ref()
            .and_then(|it| Some(&it.last_failure.as_ref()?.1));
        if let Some(agent) = &mut self.agent {
            agent.read(pool, backend);
            if agent.advice.down.is_some() {
                (up, reason) = (Some(false), agent.advice.down.as_ref());
            } else if self.up.is_none() && !agent.was_asked {
                up = None;
            }
        }
        match (self.up, up) {
            (old, new) if old == new => {}
            (_, Some(false)) => warn!(pool, backend, reason, "backend is down"),
            (Some(false), _) => info!(pool, backend, "backend is up"),
            _ if state.is_some() => debug!(pool, backend, "backend passed its first check"),
            _ => {}
        }
        self.up = up;
        self.down_since = (up == Some(false)).then(|| self.down_since.unwrap_or_else(Time::now));
    }

    pub(super) fn save(&self) -> SavedBackend {
        let micros = |span: Duration| span.as_micros() as u64;
        let check = self.check.as_ref();
        let failure = check.and_then(|check| check.health.state().last_failure.clone());
        let up_since = self.serving.up_since;
        SavedBackend {
            name: self.serving.backend.name.clone(),
            up: self.up,
            drained: self.drained,
            ramp_us: up_since.map(|since| micros(Time::now().since(since))),
            last_failure: failure.map(|(at, reason)| (at.elapsed().map_or(0, micros), reason)),
            down_us: self
                .down_since
                .map(|since| micros(Time::now().since(since))),
            agent: self.agent.as_ref().map(|agent| agent.advice.clone()),
        }
    }

    pub(super) fn view(&self) -> BackendView {
        let health = self.check.as_ref().map(|check| check.health.clone());
        BackendView {
            health,
            agent: self.agent.as_ref().map(|agent| agent.state.clone()),
            down_since: self.down_since,
            up: self.up,
            weight: self.serving.weight,
            configured_weight: self.configured_weight,
            entry_label: self.entry_label.clone(),
            drained: self.drained,
        }
    }
}
