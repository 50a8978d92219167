//! Which addresses the edge role gives to Services of type LoadBalancer, and what it serves on them.

pub mod allocate;
pub mod cache;
pub mod lease;
pub mod objects;
pub mod plan;
pub mod writer;
