//! Both roles with an API server that fails over, is away or sends odd objects.

mod credentials;
mod failover;
mod fake;
mod objects;
mod restart;
mod state_file;
