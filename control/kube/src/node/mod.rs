//! What the node role serves for each Service, and the nftables rules that carry its traffic.

pub mod capture;
pub mod dnat;
pub mod frontends;
pub mod host_scan;
pub mod info;
pub mod path;
pub mod plan;
pub mod rules;
mod syntax;
#[cfg(test)]
mod tests;
pub mod tracking;
