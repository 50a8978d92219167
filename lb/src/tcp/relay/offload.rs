//! A relay's part in offload.

use super::Relay;
use crate::io::Fd;
use crate::side::Side;
use crate::stats::Direction;

impl Relay {
    pub(in crate::tcp) fn sockets(&self) -> [Fd; 2] {
        Side::BOTH.map(|side| self.fd(side).expect("the connection is established"))
    }

    pub(in crate::tcp) fn is_closing(&self) -> bool {
        self.first_fin.is_some() || self.fault.is_some()
    }

    /// Raises a direction's count to `total` bytes.
    pub(in crate::tcp) fn count_offloaded(&mut self, direction: Direction, total: u64) {
        let more = total.saturating_sub(self.bytes[direction]);
        self.bytes[direction] += more;
        self.listener_traffic.forwarded.bytes[direction].add(more);
        self.listener_traffic.offloaded_bytes.add(more);
        if let Some(backend_traffic) = &self.backend_traffic {
            backend_traffic.bytes[direction].add(more);
        }
    }
}
