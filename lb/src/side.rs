//! The two sides of a proxied connection.

use serde::{Deserialize, Serialize};

use crate::stats::{Direction, TcpError};

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Side {
    Client,
    Backend,
}

impl Side {
    pub(crate) const BOTH: [Self; 2] = [Self::Client, Self::Backend];

    pub(crate) fn other(self) -> Self {
        match self {
            Self::Client => Self::Backend,
            Self::Backend => Self::Client,
        }
    }

    /// The direction in which this side's bytes travel.
    pub(crate) fn outward(self) -> Direction {
        match self {
            Self::Client => Direction::ToBackend,
            Self::Backend => Direction::ToClient,
        }
    }
}

impl TcpError {
    /// The peer that ended the connection, or `None` if we did.
    pub fn side(self) -> Option<Side> {
        match self {
            Self::ClientReset
            | Self::ClientVanished
            | Self::ClientTlsError
            | Self::ClientTruncated => Some(Side::Client),
            Self::BackendReset
            | Self::BackendVanished
            | Self::BackendTlsError
            | Self::BackendTruncated => Some(Side::Backend),
            _ => None,
        }
    }
}
