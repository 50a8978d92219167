//! Upgrades of a process with many flows or ports.
