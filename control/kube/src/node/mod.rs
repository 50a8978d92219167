//! What the node role serves for each Service, and the nftables rules that capture its traffic.

pub mod capture;
pub mod frontends;
pub mod host_scan;
pub mod info;
pub mod plan;
#[cfg(test)]
mod tests;
