//! Ringway's data plane. Internal: it has no stable API.
//!
//! The control plane binds [`ListenSocket`]s, describes what to do with them in a [`Snapshot`],
//! and publishes that to the [`DataPlane`], whose worker threads forward the traffic. It reads the
//! results from the counters in [`stats`] and hears of events through an [`Observer`].
//!
//! Objects that must outlive a change ([`ListenSocket`], [`ListenerState`], [`PoolState`] and
//! [`Backend`]) are shared between snapshots: reuse the same `Arc`, and counters, limits, rotation
//! and passive health carry over.
//!
//! # Layers
//!
//! A module imports only from those before it in this list.
//!
//! 1. `time`, `addr`, `stats`, `side`, `cow_table`: plain types.
//! 2. `io`, `proxy_header`, `loop_detect`, `tls_client`: the engines, and small building blocks.
//! 3. `listen`, `record`: listening sockets, and the handover's wire format.
//! 4. `balance`, `tls`, `quic`, `snapshot`: what the control plane configures.
//! 5. `report`, `usage`, `handover`, `offload`: what the workers give back, and give to the kernel.
//! 6. `context`: what a worker hands to its sessions, and what the workers share.
//! 7. `tcp`, `udp`, `direct`: forwarding.
//! 8. `worker`, `plane`: the event loop, and the threads that run it.

mod addr;
mod balance;
mod context;
mod cow_table;
pub mod direct;
#[cfg(fuzzing)]
#[path = "../../fuzz/lb.rs"]
pub mod fuzz;
pub mod handover;
mod io;
mod listen;
mod loop_detect;
pub mod offload;
pub mod opening;
mod plane;
pub mod proxy_header;
mod quic;
mod record;
mod report;
mod side;
#[cfg(test)]
mod sim;
mod snapshot;
pub mod stats;
mod tcp;
mod time;
pub mod tls;
mod tls_client;
mod udp;
mod usage;
mod worker;

pub use addr::{Host, ListenAddress, Protocol};
pub use balance::{
    Affinity, Backend, Backups, Balance, MAGLEV_SEED, MAGLEV_SLOTS, Member, OnAllDown, OnLoss,
    PassiveHealth, Pool, PoolSettings, PoolState, RemovedBackends, Status, UdpOnRemoval,
};
pub use cow_table::{Key, Table};
pub use io::process::trim_heap;
pub use io::uring::UringUnavailable;
pub use listen::{BindError, ListenSocket, SmallBuffers};
pub use plane::{DataPlane, Engine, EngineChoice, StartError};
pub use report::{CloseReason, Killed, Observer, Phase, Session, WorkerEvent};
pub use side::Side;
pub use snapshot::{
    DatagramHeader, Destinations, Listener, ListenerState, Networks, OnLimit, Port, Rate,
    RateLimits, ReplyPorts, Snapshot, SourceOverride,
};
pub use time::Time;
pub use usage::{Activity, Usage};
