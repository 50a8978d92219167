//! Both roles with an API server that fails over, is away or sends odd objects.

mod credentials;
mod failover;
pub(crate) mod fake;
mod objects;
mod protocols;
mod restart;
mod state_file;
