//! Announces VIPs as routes for a BGP daemon to export, in a table that the host itself does not
//! use.
//!
//! The routes lead to a TUN device that carries no traffic. The kernel removes it with its routes
//! and addresses when the process ends, however that happens. While the process is stopped, the
//! `watchdog` removes the routes.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use ringway_host::HostState;
use ringway_host::{Capability, Device, Error, Feature, Instance, Route, Rtnetlink};
use ringway_lb::direct::open_queue;

use super::VipStatuses;
use super::addresses::AddressType;
use super::watchdog::Watchdog;

/// How long to wait for the device of a killed process to go.
const DEVICE_TIMEOUT: Duration = Duration::from_secs(2);
/// How soon the device and its addresses are put back if someone has removed them.
const REPAIR_INTERVAL: Duration = Duration::from_secs(2);
const SPAWN_INTERVAL: Duration = Duration::from_secs(10);
const MTU: u32 = 1500;

pub(super) struct RouteAnnouncer {
    rtnetlink: Rtnetlink,
    feature: Feature,
    instance: Instance,
    table: u32,
    device: Device,
    index: u32,
    tun: Arc<OwnedFd>,
    /// The VIPs on the device. One stays after its route is withdrawn, because clients still arrive
    /// until the routers have converged.
    addresses: BTreeMap<IpAddr, AddressType>,
    published: BTreeSet<IpAddr>,
    next_repair: Instant,
    /// It starts with the first route, so that a successor which hangs withdraws nothing.
    watchdog: Option<Watchdog>,
    next_spawn: Instant,
}

impl RouteAnnouncer {
    /// Creates the TUN device, or adopts the `inherited` one and publishes what the old process
    /// `announced`.
    pub(super) async fn open(
        host_state: &HostState,
        table: u32,
        inherited: Option<OwnedFd>,
        announced: BTreeSet<IpAddr>,
    ) -> Result<Self, Error> {
        Capability::NetAdmin.require()?;
        let instance = host_state.instance();
        let rtnetlink = Rtnetlink::open()?;
        let device = instance.device('a');
        let deadline = Instant::now() + DEVICE_TIMEOUT;
        let inherited = inherited.zip(rtnetlink.link(&device)?);
        let is_inherited = inherited.is_some();
        let (tun, index) = loop {
            if let Some((tun, link)) = inherited {
                break (Arc::new(tun), link.index);
            }
            match create_tun(&rtnetlink, &device) {
                Err(Error::DeviceTaken(_)) if Instant::now() < deadline => {
                    tokio::time::sleep(Duration::from_millis(20)).await;
                }
                Err(Error::DeviceTaken(_)) => return Err(Error::Running(instance.clone())),
                made => break made?,
            }
        };
        let mut routes = Self {
            rtnetlink,
            feature: host_state.feature("announce"),
            instance: instance.clone(),
            watchdog: None,
            next_spawn: Instant::now(),
            table,
            device,
            index,
            tun,
            addresses: BTreeMap::new(),
            published: BTreeSet::new(),
            next_repair: Instant::now() + REPAIR_INTERVAL,
        };
        if is_inherited {
            let present = routes.present_addresses()?.into_iter();
            routes.addresses = present.map(|ip| (ip, AddressType::inherited())).collect();
            routes.publish(announced);
        }
        Ok(routes)
    }

    pub(super) fn device(&self) -> Weak<OwnedFd> {
        Arc::downgrade(&self.tun)
    }

    pub(super) fn publishes(&self, ip: IpAddr) -> bool {
        self.published.contains(&ip)
    }

    /// Publishes a route for each VIP that should be announced. A local VIP's address is added
    /// before its route.
    pub(super) fn update(&mut self, statuses: &VipStatuses) -> Result<(), Error> {
        let mut result = self.repair();
        for (&ip, status) in statuses
            .iter()
            .filter(|(_, it)| it.is_local && it.is_guarded)
        {
            if !self.addresses.contains_key(&ip) {
                let added = self.rtnetlink.add_address(self.index, ip, None);
                if added.is_ok() {
                    self.addresses.insert(ip, AddressType::default());
                }
                result = result.and(added);
            }
            if let Some(address_type) = self.addresses.get_mut(&ip) {
                let is_local = !status.in_kernel;
                result = result.and(address_type.update(
                    &self.rtnetlink,
                    self.index,
                    ip,
                    is_local,
                    None,
                ));
            }
        }

        let ready = statuses.iter().filter(|(ip, status)| {
            status.is_due(self.publishes(**ip))
                && (!status.is_local || self.addresses.contains_key(ip))
        });
        let ready: BTreeSet<IpAddr> = ready.map(|(&ip, _)| ip).collect();
        if ready != self.published {
            self.publish(ready);
        }

        let is_unwanted =
            |ip: &IpAddr, _: &mut _| !statuses.get(ip).is_some_and(|status| status.is_local);
        for (ip, _) in self.addresses.extract_if(.., is_unwanted) {
            result = result.and(self.rtnetlink.remove_address(self.index, ip));
        }
        result.and(self.feed_watchdog())
    }

    /// Shows the watchdog that we run, and replaces one that has ended.
    fn feed_watchdog(&mut self) -> Result<(), Error> {
        self.watchdog.take_if(|watchdog| !watchdog.feed());
        let is_needed = self.watchdog.is_none() && !self.published.is_empty();
        if is_needed && Instant::now() >= self.next_spawn {
            self.next_spawn = Instant::now() + SPAWN_INTERVAL;
            self.watchdog = Some(Watchdog::spawn(&self.instance, self.table)?);
        }
        Ok(())
    }

    fn publish(&mut self, addresses: BTreeSet<IpAddr>) {
        let route = |&ip: &IpAddr| Route {
            table: self.table,
            destination: ip.into(),
            device: Some(self.device.clone()),
        };
        let routes = addresses.iter().map(route).collect();
        self.feature.edit(|state| state.routes = routes);
        self.published = addresses;
    }

    /// Lists the VIPs on the device, without the kernel's own link-local address.
    fn present_addresses(&self) -> Result<BTreeSet<IpAddr>, Error> {
        let all = self.rtnetlink.addresses()?.into_iter();
        let ours = all.filter(|found| found.device == self.index && found.is_host_address());
        Ok(ours.map(|found| found.network.addr()).collect())
    }

    /// Once per [`REPAIR_INTERVAL`], restores the device, and forgets the addresses that it has
    /// lost so that `update` adds them again.
    fn repair(&mut self) -> Result<(), Error> {
        if Instant::now() < self.next_repair {
            return Ok(());
        }
        match self.rtnetlink.link(&self.device)? {
            None => (self.tun, self.index) = create_tun(&self.rtnetlink, &self.device)?,
            Some(link) if !link.is_up => self.rtnetlink.set_link_up(&self.device, MTU)?,
            Some(_) => {}
        }
        let present = self.present_addresses()?;
        self.addresses.retain(|ip, _| present.contains(ip));
        self.addresses.values_mut().for_each(AddressType::renew);
        self.next_repair = Instant::now() + REPAIR_INTERVAL;
        Ok(())
    }
}

/// Creates the TUN device and brings it up. Returns its descriptor and its index.
fn create_tun(rtnetlink: &Rtnetlink, device: &Device) -> Result<(Arc<OwnedFd>, u32), Error> {
    let tun = open_queue(device.as_str(), true).map_err(|error| match error.kind() {
        ErrorKind::ResourceBusy => Error::DeviceTaken(device.clone()),
        _ => Error::system(format!("make {device} through /dev/net/tun"), error),
    })?;
    rtnetlink.set_link_up(device, MTU)?;
    Ok((Arc::new(tun), rtnetlink.link_index(device)?))
}
