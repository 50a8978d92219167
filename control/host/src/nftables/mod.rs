//! nftables. Changes go through the `nft` program. Frequent reads go over netlink, because `nft`
//! fetches every element of every set before it lists anything.

mod program;
pub(crate) mod query;
mod script;

pub use self::program::{find, run};
pub(crate) use self::query::tables;
pub use self::query::{Count, chains, counters, expiring_addresses, socket_counters};
pub(crate) use self::script::{MARKER_CHAIN, Script};
pub use self::script::{check, refill};
