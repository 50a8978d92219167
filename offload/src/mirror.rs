//! Dialling a backend with no more than its client's TCP options, so that the two can be joined.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::net::sockopt;
use socket2::SockRef;

use crate::socket::{TCPI_OPT_SACK, TCPI_OPT_TIMESTAMPS, options_len};
use crate::sys;
use crate::table::Table;

// These are the options' kinds.
const SACK_PERMITTED: u32 = 4;
const TIMESTAMPS: u32 = 8;

/// A smaller MSS would let a client make the backend's leg costly. This one is TCP's default.
const MIN_MSS: u32 = 536;
/// Beyond jumbo frames there is only loopback, where `tcpi_snd_mss` follows the window.
const MAX_MSS: u32 = 9216;

/// What a client's TCP lacks.
pub struct Mirror {
    mss: Option<u32>,
    /// The options that the egress program must take out of the SYN, with a bit for each kind.
    omitted: Option<(Arc<Table>, u32)>,
}

impl Mirror {
    /// Returns `None` if the client is too far away to be offloaded.
    pub fn of(table: &Arc<Table>, client: BorrowedFd<'_>, max_rtt: Duration) -> Option<Self> {
        let info = sys::tcp_info(client).ok()?;
        if Duration::from_micros(info.tcpi_min_rtt.into()) >= max_rtt {
            return None;
        }
        let bit = |option, kind| u32::from(info.tcpi_options & option == 0) << kind;
        let kinds = bit(TCPI_OPT_SACK, SACK_PERMITTED) | bit(TCPI_OPT_TIMESTAMPS, TIMESTAMPS);
        let mss = info.tcpi_snd_mss + options_len(&info);
        Some(Self {
            mss: (MIN_MSS..=MAX_MSS).contains(&mss).then_some(mss),
            omitted: (kinds != 0).then(|| (table.clone(), kinds)),
        })
    }

    /// Prepares a socket that has yet to connect. A failure only keeps the connection in the relay.
    pub fn apply(&self, socket: BorrowedFd<'_>) {
        if let Some(mss) = self.mss {
            let _ = SockRef::from(&socket).set_tcp_mss(mss);
        }
        if let Some((table, kinds)) = &self.omitted
            && let Ok(cookie) = sockopt::socket_cookie(socket)
        {
            table.omit_options(cookie, *kinds);
        }
    }
}
