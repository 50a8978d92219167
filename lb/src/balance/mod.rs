//! Backends, pools and the choice among them.

mod affinity;
mod backend;
mod habits;
mod jhash;
mod maglev;
mod passive;
mod pick;
mod pool;
mod queue;
mod removed;
mod rotation;
mod shortage;
mod trail;

pub use affinity::Affinity;
pub use backend::Backend;
pub(crate) use backend::BackendId;
pub use maglev::{MAGLEV_SEED, MAGLEV_SLOTS, client_slot, flow_slot};
pub use passive::PassiveHealth;
pub(crate) use passive::Step;
pub(crate) use pick::{Lease, Refusal, Request, Unanswered};
pub use pool::{
    Balance, Member, OnAllDown, OnLoss, Pool, PoolSettings, PoolState, Status, UdpOnRemoval,
};
pub(crate) use queue::{Ticket, Waiter};
pub use removed::RemovedBackends;
pub(crate) use shortage::PortShortages;
pub(crate) use trail::{Hop, MAX_HOPS, Trail, Trails};

#[cfg(test)]
mod tests;
