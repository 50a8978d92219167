//! Backends, pools and the choice among them.

mod affinity;
mod backend;
mod handover;
mod jhash;
mod loop_detect;
mod maglev;
mod passive;
mod pick;
mod pool;
mod queue;
mod removed;
mod round_robin;
mod shortage;

pub use affinity::Affinity;
pub use backend::Backend;
pub(crate) use backend::BackendId;
pub(crate) use loop_detect::{LocalSocket, LoopGuard, LoopTable, MAX_HOPS};
pub use maglev::{MAGLEV_SEED, MAGLEV_SLOTS, client_slot, flow_slot};
pub use passive::PassiveHealth;
pub(crate) use passive::Step;
pub(crate) use pick::{BackendPermit, PickError, Request, Unanswered};
pub use pool::{
    Balance, Member, OnAllDown, OnLoss, Pool, PoolSettings, PoolState, Status, UdpOnRemoval,
};
pub(crate) use queue::{Ticket, Waiter};
pub use removed::RemovedBackends;
pub(crate) use shortage::PortShortages;

#[cfg(test)]
mod tests;
