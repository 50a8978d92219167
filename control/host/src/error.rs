//! Errors from reading or changing the host, and checks for the capabilities that changes need.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use rustix::thread::{CapabilitySet, capabilities};

use crate::{Device, Instance};

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "needs CAP_{0}; run as root, or grant it (systemd: AmbientCapabilities=CAP_{0}; \
         a container: --cap-add {0})"
    )]
    NoCapability(&'static str),
    #[error("needs the `{0}` program; install the nftables package")]
    NoProgram(&'static str),
    #[error(
        "another Ringway keeps host state as instance \"{0}\"; stop it, or give this one another \
         `instance`"
    )]
    Running(Instance),
    #[error("{program} refused: {cause}")]
    Refused {
        program: &'static str,
        cause: String,
    },
    #[error("{0} did not finish within {1:?} and was killed; see whether `{0}` works by hand")]
    TimedOut(&'static str, Duration),
    #[error("the device {0} is gone")]
    NoDevice(Device),
    #[error("a device named {0} exists and is not ours; choose another `instance`")]
    DeviceTaken(Device),
    #[error("another device has VXLAN id {0} on port {1}; change `vxlan_id` or `vxlan_port`")]
    TunnelTaken(u32, u16),
    #[error("there is no Ethernet device {0:?}; correct `announce_interface`")]
    NoEthernet(String),
    #[error(
        "no Ethernet device with a carrier is on the subnet of {0}; bring it up, or name one in \
         `announce_interface`"
    )]
    NoLink(IpAddr),
    #[error("{0} is this host's own address; announce another, or take it off the host")]
    OwnAddress(IpAddr),
    #[error("cannot {0}: {1}")]
    System(String, Arc<io::Error>),
}

impl Error {
    /// Wraps a failed system call. `action` completes "cannot ...".
    pub fn system(action: impl Into<String>, error: io::Error) -> Self {
        Self::System(action.into(), Arc::new(error))
    }
}

#[derive(Clone, Copy)]
pub enum Capability {
    NetAdmin,
    NetBindService,
    NetRaw,
}

impl Capability {
    /// Fails unless this thread has the capability in its effective set.
    pub fn require(self) -> Result<(), Error> {
        let bit = match self {
            Self::NetAdmin => CapabilitySet::NET_ADMIN,
            Self::NetBindService => CapabilitySet::NET_BIND_SERVICE,
            Self::NetRaw => CapabilitySet::NET_RAW,
        };
        match capabilities(None) {
            Ok(sets) if sets.effective.contains(bit) => Ok(()),
            _ => Err(Error::NoCapability(self.name())),
        }
    }

    /// Returns the name without its `CAP_` prefix.
    pub fn name(self) -> &'static str {
        match self {
            Self::NetAdmin => "NET_ADMIN",
            Self::NetBindService => "NET_BIND_SERVICE",
            Self::NetRaw => "NET_RAW",
        }
    }
}
