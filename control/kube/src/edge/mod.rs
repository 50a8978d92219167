//! How the edge role gives VIPs to Services of type LoadBalancer, and what it serves on them.

mod allocate;
#[cfg(test)]
mod allocate_tests;
pub mod cache;
pub mod lease;
pub mod objects;
pub mod path;
pub mod plan;
mod replicas;
mod request;
mod status;
#[cfg(test)]
mod tests;
pub mod writer;
