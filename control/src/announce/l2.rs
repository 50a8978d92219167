//! Announces VIPs by ARP and NDP: runs an election for each, and keeps those that we win on their
//! devices.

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
    /// The value of `announce_interface`.
    configured_name: Option<String>,
    links: Vec<Link>,
    /// The host's own addresses.
    subnets: Vec<Address>,
    /// The VIPs that the old process has left on a device, until the first update adopts them.
    inherited_addresses: Vec<Address>,
    is_first_scan: bool,
    next_scan: Instant,
    sockets: BTreeMap<(u32, IpVersion), ArpNdpSocket>,
    vips: BTreeMap<IpAddr, Vip>,
}

struct Vip {
    interface: Interface,
    election: Election,
    /// Whether we have put the address on the device.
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
        if let Some(name) = &configured_name
            && !links.iter().any(|l| l.name == *name && l.mac.is_some())
        {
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

    /// Reads the other balancers' messages, and advances each election. A failure with one VIP does
    /// not hold up the others.
    pub(super) fn update(&mut self, statuses: &VipStatuses) -> Result<(), Error> {
        let mut result = self.scan();
        let now = Instant::now();
        for (&(device, _), socket) in &self.sockets {
            for Message { kind, ip, from } in socket.receive() {
                let vip = self.vips.get_mut(&ip);
                if let Some(vip) = vip.filter(|vip| vip.interface.device == device) {
                    vip.election.handle_message(kind, from, now);
                }
            }
        }

        let mut old = std::mem::take(&mut self.vips);
        let inherited = std::mem::take(&mut self.inherited_addresses);
        for (&ip, status) in statuses {
            let polled = self.interface(ip).and_then(|interface| {
                let mut vip = match old.entry(ip) {
                    Entry::Occupied(known) if known.get().interface == interface => known.remove(),
                    _ => Vip::new(ip, interface, &inherited, now),
                };
                let serve_state = if status.is_due(vip.is_held()) {
                    ServeState::Serve
                } else if status.has_clients {
                    ServeState::Finish
                } else {
                    ServeState::None
                };
                let polled = self.poll_vip(ip, &mut vip, serve_state, now);
                self.vips.insert(ip, vip);
                polled
            });
            result = result.and(polled);
        }
        for (ip, mut vip) in old {
            result = result.and(self.poll_vip(ip, &mut vip, ServeState::None, now));
        }
        result
    }

    /// Advances one election, adds or removes the address to match, and sends the message that is
    /// due.
    fn poll_vip(
        &mut self,
        ip: IpAddr,
        vip: &mut Vip,
        serve_state: ServeState,
        now: Instant,
    ) -> Result<(), Error> {
        let Interface { device, mac: from } = vip.interface;
        let version = IpVersion::of(ip);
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
        let Some(kind) = kind else {
            return Ok(());
        };
        let sent = socket.send(Message { kind, ip, from });
        sent.map_err(|error| Error::system(format!("tell the link about {ip}"), error))
    }

    /// Chooses the device for a VIP. It must have a carrier; otherwise we would hear no other
    /// balancer, and take every VIP.
    fn interface(&self, ip: IpAddr) -> Result<Interface, Error> {
        let subnets = || self.subnets.iter();
        if subnets().any(|own| own.network.addr() == ip) {
            return Err(Error::OwnAddress(ip));
        }
        let is_selected_link = |link: &&Link| match &self.configured_name {
            Some(name) => link.name == *name,
            None => subnets().any(|own| own.device == link.index && own.network.contains(&ip)),
        };
        let mut usable = self.links.iter().filter(is_selected_link);
        let interface = usable.find_map(|link| {
            let device = link.index;
            let mac = link.mac.filter(|_| link.is_running)?;
            Some(Interface { device, mac })
        });
        interface.ok_or(Error::NoLink(ip))
    }

    /// Reads the host's devices and addresses, if that is due.
    fn scan(&mut self) -> Result<(), Error> {
        if Instant::now() < self.next_scan {
            return Ok(());
        }
        self.next_scan = Instant::now() + SCAN_INTERVAL;
        let mut links = self.rtnetlink.links()?;
        let all = self.rtnetlink.addresses()?;
        let is_held = |found: &Address| found.lifetime <= LIFETIME && found.is_host_address();
        let (held, subnets): (Vec<_>, Vec<_>) = all.into_iter().partition(is_held);
        if std::mem::take(&mut self.is_first_scan) {
            self.inherited_addresses = held;
        }
        links.retain(|link| {
            self.configured_name.as_ref() == Some(&link.name)
                || subnets.iter().any(|own| own.device == link.index)
        });
        self.sockets
            .retain(|&(device, _), _| links.iter().any(|link| link.index == device));
        self.links = links;
        self.subnets = subnets;
        Ok(())
    }
}

impl Vip {
    fn new(ip: IpAddr, interface: Interface, inherited: &[Address], now: Instant) -> Self {
        let is_this_vip =
            |left: &Address| left.device == interface.device && left.network.addr() == ip;
        let is_present = inherited.iter().any(is_this_vip);
        let mut election = Election::new(ip, interface.mac, now);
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
