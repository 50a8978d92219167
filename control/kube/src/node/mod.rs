//! What the node role serves for each Service, and the rules that bring it the traffic.

pub mod capture;
pub mod endpoints;
pub mod frontends;
pub mod host_scan;
pub mod info;
pub mod plan;
