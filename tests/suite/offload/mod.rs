//! Flows that the kernel carries.

mod crashes;
mod datagrams;
mod endings;
mod forgeries;
mod host;
mod network;
mod refusals;
mod streams;
mod upgrades;
