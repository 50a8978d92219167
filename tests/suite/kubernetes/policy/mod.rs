//! The node role under NetworkPolicy engines and firewalls.
//!
//! The CNI plug-ins, ufw and kube-proxy are the real programs. The policy engines are not: `engines`
//! writes rules in the shape of each one's.

mod choice;
mod engines;
mod filter;
mod firewalld;
mod iptables;
mod node;
mod proxy_only;
mod queue;
mod switching;
mod tracking;
mod ufw;
mod verdicts;
