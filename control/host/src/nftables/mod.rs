//! nftables. Changes go through the `nft` program. Frequent reads go over netlink, because `nft`
//! fetches every element of every set before it lists anything.

mod program;
mod query;
mod script;

pub use self::program::{find, run};
pub use self::query::counters;
pub(crate) use self::query::{chains, tables};
pub(crate) use self::script::{MARKER_CHAIN, Script};
