//! Backends, pools and the choice among them.

mod affinity;
mod backend;
mod handover;
mod jhash;
mod maglev;
mod passive;
mod permit;
mod pick;
mod pool;
mod queue;
mod removed;
mod round_robin;

pub use self::affinity::Affinity;
pub use self::backend::Backend;
pub(crate) use self::backend::BackendId;
pub use self::maglev::{MAGLEV_SEED, MAGLEV_SLOTS};
pub(crate) use self::maglev::{client_slot, flow_slot};
pub use self::passive::PassiveHealth;
pub(crate) use self::passive::Step;
pub(crate) use self::permit::{BackendPermit, Ticket};
pub(crate) use self::pick::{PickError, Request};
pub use self::pool::{
    Backups, Balance, Member, OnAllDown, OnLoss, Pool, PoolSettings, PoolState, Status,
    UdpOnRemoval,
};
pub(crate) use self::queue::Waiter;
pub use self::removed::RemovedBackends;

#[cfg(test)]
mod tests;
