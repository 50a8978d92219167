//! The addresses on this host: which are its own, and how netfilter sees those that we add.

use std::net::IpAddr;
use std::time::Duration;

use ringway_host::{Address, Error, Instance, Link, Rtnetlink};

use super::election::LIFETIME;

/// How often the host's devices and addresses are read.
pub(super) const SCAN_INTERVAL: Duration = Duration::from_secs(1);
/// The device on which kube-proxy's IPVS mode keeps the address of every Service.
const IPVS_DEVICE: &str = "kube-ipvs0";

pub(super) struct Scan {
    pub(super) links: Vec<Link>,
    /// The addresses that the host has for itself.
    pub(super) own: Vec<Address>,
    /// The VIPs that a Ringway holds on L2.
    pub(super) held: Vec<Address>,
}

/// Keeps a VIP that only the Service proxy serves from having the type `local`.
///
/// A hostPort's DNAT matches every local address. It may come before the Service proxy's, since the
/// two have one priority, and would then take the Service's port.
#[derive(Default)]
pub(super) struct AddressType {
    /// Whether the VIP is local, or `None` while its route is as the kernel made it.
    is_local: Option<bool>,
    is_due: bool,
}

impl Scan {
    pub(super) fn read(rtnetlink: &Rtnetlink) -> Result<Self, Error> {
        let links = rtnetlink.links()?;
        let has_vips =
            |link: &&Link| link.name == IPVS_DEVICE || Instance::of_device(&link.name).is_some();
        let ignored = Vec::from_iter(links.iter().filter(has_vips).map(|link| link.index));
        let mut all = rtnetlink.addresses()?;
        all.retain(|found| !ignored.contains(&found.device));
        let is_held = |found: &Address| found.lifetime <= LIFETIME && found.is_host_address();
        let (held, own) = all.into_iter().partition(is_held);
        Ok(Self { links, own, held })
    }
}

impl AddressType {
    /// Returns the state of a VIP whose route another process may have changed.
    pub(super) fn inherited() -> Self {
        Self {
            is_local: Some(false),
            is_due: true,
        }
    }

    /// Has the next update set the route again.
    pub(super) fn renew(&mut self) {
        self.is_due = true;
    }

    /// Sets the route of a VIP that is on the device, if that is due.
    pub(super) fn update(
        &mut self,
        rtnetlink: &Rtnetlink,
        device: u32,
        ip: IpAddr,
        is_local: bool,
        lifetime: Option<Duration>,
    ) -> Result<(), Error> {
        if self
            .is_local
            .map_or(is_local, |known| known == is_local && !self.is_due)
        {
            return Ok(());
        }
        // The kernel adds an IPv6 address's route a moment late, so the first change is repeated.
        self.is_due = self.is_local.replace(is_local).is_none();
        rtnetlink.set_address_type(device, ip, is_local, lifetime)
    }
}
