//! The edge role and the ways to announce an address, with the files of deploy/ as they are.

mod cluster;
mod failover;
mod guard;
mod on_nodes;
mod pools;
mod services;
mod settings;
mod takeover;
