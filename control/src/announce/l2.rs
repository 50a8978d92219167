//! Holds addresses on the links that they belong to, as far as their seats allow.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use ringway_host::{Address, Capability, Error, IpVersion, Link, Mac, Rtnetlink};

use super::VipStatuses;
use super::arp_ndp::{ArpNdpSocket, Message};
use super::election::{Election, LIFETIME, ServeState};

const SCAN_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct L2Announcer {
    rtnetlink: Rtnetlink,
    /// `announce_interface`.
    configured_name: Option<String>,
    links: Vec<Link>,
    /// The host's own addresses.
    subnets: Vec<Address>,
    /// Those that a predecessor has left on a device, until the first round has taken them on.
    inherited_addresses: Vec<Address>,
    is_first_scan: bool,
    next_scan: Instant,
    sockets: BTreeMap<(u32, IpVersion), ArpNdpSocket>,
    vips: BTreeMap<IpAddr, Vip>,
}

struct Vip {
    interface: Interface,
    election: Election,
    /// We have put the address on the device.
    is_present: bool,
}

#[derive(Clone, Copy, PartialEq)]
struct Interface {
    device: u32,
    mac: Mac,
}

impl L2Announcer {
    pub(super) fn open(configured_name: Option<String>) -> Result<Self, Error> {
        Capability::NetAdmin.require()?;
        Capability::NetRaw.require()?;
        let rtnetlink = Rtnetlink::open()?;
        let links = rtnetlink.links()?;
        let is_absent =
            |name: &&String| !(links.iter()).any(|l| l.name == **name && l.mac.is_some());
        if let Some(name) = configured_name.as_ref().filter(is_absent) {
            return Err(Error::NoEthernet(name.clone()));
        }
        Ok(Self {
            rtnetlink,
            configured_name,
            links,
            subnets: Vec::new(),
            inherited_addresses: Vec::new(),
            is_first_scan: true,
            next_scan: Instant::now(),
            sockets: BTreeMap::new(),
            vips: BTreeMap::new(),
        })
    }

    pub(super) fn holds(&self, ip: IpAddr) -> bool {
        self.vips.get(&ip).is_some_and(Vip::is_held)
    }

    /// Trouble with one address does not hold up the others.
    pub(super) fn update(&mut self, statuses: &VipStatuses) -> Result<(), Error> {
        let mut result = self.scan();
        let now = Instant::now();
        for (&(device, _), socket) in &self.sockets {
            for Message { kind, ip, from } in socket.receive() {
                if let Some(vip) = self
                    .vips
                    .get_mut(&ip)
                    .filter(|p| p.interface.device == device)
                {
                    vip.election.handle_message(kind, from, now);
                }
            }
        }

        let (mut old, inherited_addresses) = (
            std::mem::take(&mut self.vips),
            std::mem::take(&mut self.inherited_addresses),
        );
        for (&ip, status) in statuses {
            let vip = self.interface(ip).map(|interface| match old.entry(ip) {
                Entry::Occupied(known) if known.get().interface == interface => known.remove(),
                _ => Vip::new(ip, interface, &inherited_addresses, now),
            });
            result = result.and(vip.and_then(|mut vip| {
                let serve_state = match status.is_due(vip.is_held()) {
                    true => ServeState::Serve,
                    false if status.has_clients => ServeState::Finish,
                    false => ServeState::None,
                };
                let done = self.poll_vip(ip, &mut vip, serve_state, now);
                self.vips.insert(ip, vip);
                done
            }));
        }
        for (ip, mut vip) in old {
            result = result.and(self.poll_vip(ip, &mut vip, ServeState::None, now));
        }
        result
    }

    fn poll_vip(
        &mut self,
        ip: IpAddr,
        vip: &mut Vip,
        serve_state: ServeState,
        now: Instant,
    ) -> Result<(), Error> {
        let (Interface { device, mac }, version) = (vip.interface, IpVersion::of(ip));
        let socket = match self.sockets.entry((device, version)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(free) => free.insert(
                ArpNdpSocket::open(device, version)
                    .map_err(|error| Error::system(format!("listen for claims to {ip}"), error))?,
            ),
        };
        let kind = vip.election.poll(serve_state, now);
        if kind.is_some() && vip.election.needs_address() {
            let held = self.rtnetlink.add_address(device, ip, Some(LIFETIME));
            vip.is_present = held.is_ok();
            held?;
        } else if !vip.election.needs_address() && std::mem::take(&mut vip.is_present) {
            self.rtnetlink.remove_address(device, ip)?;
        }
        kind.map_or(Ok(()), |kind| {
            socket.send(Message {
                kind,
                ip,
                from: mac,
            })
        })
        .map_err(|error| Error::system(format!("tell the link about {ip}"), error))
    }

    /// Without a carrier we would hear no one, and take every address.
    fn interface(&self, ip: IpAddr) -> Result<Interface, Error> {
        if self.subnets.iter().any(|own| own.network.addr() == ip) {
            return Err(Error::OwnAddress(ip));
        }
        let is_meant = |link: &&Link| match &self.configured_name {
            Some(name) => link.name == *name,
            None => (self.subnets.iter())
                .any(|own| own.device == link.index && own.network.contains(&ip)),
        };
        let mut usable = self.links.iter().filter(is_meant);
        let interface = usable.find_map(|link| {
            let (device, mac) = (link.index, link.mac.filter(|_| link.is_running)?);
            Some(Interface { device, mac })
        });
        interface.ok_or(Error::NoLink(ip))
    }

    fn scan(&mut self) -> Result<(), Error> {
        if Instant::now() < self.next_scan {
            return Ok(());
        }
        self.next_scan = Instant::now() + SCAN_INTERVAL;
        let (mut links, all) = (self.rtnetlink.links()?, self.rtnetlink.addresses()?);
        let is_held = |found: &Address| {
            found.lifetime <= LIFETIME && found.network == found.network.addr().into()
        };
        let (held, subnets): (Vec<_>, Vec<_>) = all.into_iter().partition(is_held);
        if std::mem::take(&mut self.is_first_scan) {
            self.inherited_addresses = held;
        }
        links.retain(|link| {
            self.configured_name.as_ref() == Some(&link.name)
                || subnets.iter().any(|own| own.device == link.index)
        });
        (self.sockets).retain(|&(device, _), _| links.iter().any(|link| link.index == device));
        (self.links, self.subnets) = (links, subnets);
        Ok(())
    }
}

impl Vip {
    fn new(
        ip: IpAddr,
        interface: Interface,
        inherited_addresses: &[Address],
        now: Instant,
    ) -> Self {
        let is_it = |left: &Address| left.device == interface.device && left.network.addr() == ip;
        let (mut election, is_present) = (
            Election::new(ip, interface.mac, now),
            inherited_addresses.iter().any(is_it),
        );
        if is_present {
            election.inherit(now);
        }
        Self {
            interface,
            election,
            is_present,
        }
    }

    fn is_held(&self) -> bool {
        self.is_present && self.election.is_held()
    }
}
