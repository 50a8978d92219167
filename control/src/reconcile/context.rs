//! What all pools share to find and check their backends.

use std::collections::BTreeMap;
use std::sync::Arc;

use ringway_config::schema::Name;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::dns_watches::DnsWatches;
use super::event::Event;
use crate::choices::PoolChoices;
use crate::health::Checker;
use crate::modes::Modes;
use crate::protocol::handover::SavedPool;

pub(super) struct PoolContext {
    pub(super) workers: usize,
    pub(super) modes: Arc<Modes>,
    pub(super) checker: Checker,
    pub(super) dns: DnsWatches,
    /// The old process's health and drains, kept until the takeover is complete.
    pub(super) inherited_pools: BTreeMap<String, SavedPool>,
    /// The choices that the state file had, each until its pool is made.
    pub(super) stored_choices: BTreeMap<String, PoolChoices>,
    pub(super) events: mpsc::UnboundedSender<Event>,
}

impl PoolContext {
    /// Returns a function that sends [`Event::HealthChanged`] for `pool`.
    pub(super) fn on_health_change(&self, pool: &Name) -> impl Fn() + Send + Sync + use<> {
        let (events, pool) = (self.events.clone(), pool.clone());
        move || drop(events.send(Event::HealthChanged(pool.clone())))
    }

    /// Sends [`Event::Timer`] at `time`.
    pub(super) fn wake_at(&self, time: Instant, pool: Option<Name>) {
        let events = self.events.clone();
        tokio::spawn(async move {
            sleep_until(time).await;
            let _ = events.send(Event::Timer(pool));
        });
    }
}
