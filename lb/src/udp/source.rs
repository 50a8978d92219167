//! Noticing that a flow's source address has left the host.
//!
//! A connected socket keeps the address that it started with. Over IPv4 its sends then fail. Over
//! IPv6 they succeed, and only the replies stay away.

use std::net::IpAddr;
use std::time::Duration;

use super::Flows;
use super::flow::Flow;
use crate::context::Context;
use crate::io::{Io, Syscalls};
use crate::stats::Direction;
use crate::time::Time;

/// How long an IPv6 flow may send without a reply before its source address is looked at.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The source address that was last confirmed to be on this host, and the time of that check. Most
/// flows share one address, so this saves checks.
#[derive(Default)]
pub(super) struct SourceCheck(Option<(IpAddr, Time)>);

impl Flow {
    pub(super) fn should_check_source(&self, now: Time) -> bool {
        now >= self.source_checked + CHECK_INTERVAL
            && self.permit.backend.address.is_ipv6()
            && !self.pending[Direction::ToBackend].is_empty()
    }
}

impl Flows {
    pub(super) fn has_lost_source<I: Io>(&mut self, cx: &mut Context<I>, slot: u32) -> bool {
        let flow = self.table.flow(slot);
        flow.source_checked = cx.now;
        let Ok(source) = cx.io.syscalls().local_address(flow.fd) else {
            return false;
        };
        // A transparent flow has the client's address, which never was this host's.
        if source.ip() == flow.path.key.addresses().source.ip() && flow.path.listener.transparent {
            return false;
        }
        let was_seen_lately = |(ip, at): (IpAddr, Time)| {
            ip.is_ipv6() && ip == source.ip() && cx.now < at + CHECK_INTERVAL
        };
        if self.sources.0.is_some_and(was_seen_lately) {
            return false;
        }
        let is_local = cx.io.syscalls().is_local(source);
        self.sources.0 = is_local.then_some((source.ip(), cx.now));
        !is_local
    }
}
