//! How the edge role gives VIPs to Services of type LoadBalancer, and what it serves on them.

mod allocate;
#[cfg(test)]
mod allocate_tests;
pub mod cache;
mod claim;
pub mod lease;
pub mod objects;
mod ownership;
pub mod path;
pub mod plan;
pub mod replicas;
mod request;
mod roster;
mod status;
#[cfg(test)]
mod tests;
pub mod writer;
