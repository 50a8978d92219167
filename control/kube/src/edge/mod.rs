//! How the edge role gives VIPs to Services of type LoadBalancer, and what it serves on them.

pub mod allocate;
pub mod cache;
pub mod lease;
pub mod objects;
pub mod plan;
#[cfg(test)]
mod tests;
pub mod writer;
