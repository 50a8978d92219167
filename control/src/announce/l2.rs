//! Announces VIPs by ARP and NDP: runs an election for each, and keeps those that we win on their
//! devices.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use ringway_config::schema::Preference;
use ringway_host::{
    Address, Capability, Device, Error, HostState, IpVersion, Link, Mac, Rtnetlink,
};

use super::VipStatuses;
use super::addresses::{AddressType, SCAN_INTERVAL, Scan};
use super::arp_ndp::{ArpNdpSocket, Message};
use super::election::{Election, LIFETIME, Peer, ServeState};
use super::handoff::{Handoff, Handoffs};
use super::heartbeat::Heartbeats;

/// How often the other balancers' messages are read.
const READ_INTERVAL: Duration = Duration::from_millis(50);

pub(super) struct L2Announcer {
    rtnetlink: Rtnetlink,
    /// The value of `announce_interface`.
    configured_name: Option<String>,
    /// The hash of our instance's name.
    instance: u32,
    /// Whether this process has taken over from one that still runs.
    is_successor: bool,
    links: Vec<Link>,
    /// The host's own addresses.
    subnets: Vec<Address>,
    /// The VIPs that the old process has left on a device, until the first update adopts them.
    inherited_addresses: Vec<Address>,
    is_first_scan: bool,
    next_scan: Instant,
    sockets: BTreeMap<(u32, IpVersion), ArpNdpSocket>,
    heartbeats: Heartbeats,
    handoffs: Handoffs,
    vips: BTreeMap<IpAddr, Vip>,
}

struct Vip {
    interface: Interface,
    election: Election,
    /// Whether we have put the address on the device.
    is_present: bool,
    address_type: AddressType,
    /// Whether only the Service proxy serves it.
    in_kernel: bool,
}

#[derive(Clone, Copy, PartialEq)]
struct Interface {
    device: u32,
    mac: Mac,
}

impl L2Announcer {
    pub(super) fn open(
        configured_name: Option<String>,
        host_state: &HostState,
        is_successor: bool,
    ) -> Result<Self, Error> {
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
            instance: host_state.instance().metric(),
            handoffs: Handoffs::new(host_state.feature("handoff")),
            is_successor,
            links,
            subnets: Vec::new(),
            inherited_addresses: Vec::new(),
            is_first_scan: true,
            next_scan: Instant::now(),
            sockets: BTreeMap::new(),
            heartbeats: Heartbeats::start()
                .map_err(|error| Error::system("start a thread", error))?,
            vips: BTreeMap::new(),
        })
    }

    pub(super) fn holds(&self, ip: IpAddr) -> bool {
        self.vips.get(&ip).is_some_and(Vip::is_held)
    }

    /// Returns the time until the next update is due.
    pub(super) fn pause(&self) -> Duration {
        let now = Instant::now();
        let first = self.deadlines().filter(|&deadline| deadline > now).min();
        first.map_or(READ_INTERVAL, |first| READ_INTERVAL.min(first - now))
    }

    /// Reads the other balancers' messages, and advances each election. A failure with one VIP does
    /// not hold up the others.
    pub(super) fn update(&mut self, statuses: &VipStatuses) -> Result<(), Error> {
        let mut now = self.receive();
        let mut result = Ok(());
        // Silence may mean that our own device has lost its carrier, so look before taking over.
        if now >= self.next_scan || self.deadlines().any(|deadline| deadline <= now) {
            result = self.scan();
            now = self.receive();
        }

        let mut old = std::mem::take(&mut self.vips);
        let inherited = std::mem::take(&mut self.inherited_addresses);
        for (&ip, status) in statuses {
            let polled = self.interface(ip).and_then(|interface| {
                let mut vip = match old.entry(ip) {
                    Entry::Occupied(known) if known.get().interface == interface => known.remove(),
                    _ => Vip::new(ip, interface, &inherited, self.is_successor, now),
                };
                let serve_state = if status.is_due(vip.is_held()) {
                    ServeState::Serve(self.preference(ip, &vip, status.preference, now))
                } else if status.has_clients {
                    ServeState::Finish
                } else {
                    ServeState::None
                };
                vip.in_kernel = status.in_kernel;
                let polled = self.poll_vip(ip, &mut vip, serve_state, now);
                self.vips.insert(ip, vip);
                polled
            });
            result = result.and(polled);
        }
        for (ip, mut vip) in old {
            result = result.and(self.poll_vip(ip, &mut vip, ServeState::None, now));
        }
        let is_needed = |ip| {
            let election = self.vips.get(&ip).map(|vip| &vip.election);
            let is_high = statuses
                .get(&ip)
                .is_some_and(|it| it.preference == Preference::High);
            election.is_some_and(|it| it.is_held() || is_high && it.displaceable_holder().is_some())
        };
        self.handoffs.update(is_needed, now);
        result
    }

    /// Returns our preference in an election. It displaces no holder until the handoff is ready.
    fn preference(&mut self, ip: IpAddr, vip: &Vip, own: Preference, now: Instant) -> Preference {
        let Some(old_holder) = vip
            .election
            .displaceable_holder()
            .filter(|_| own == Preference::High)
        else {
            return own;
        };
        let link = self
            .links
            .iter()
            .find(|it| it.index == vip.interface.device);
        let is_ready = link
            .and_then(|it| Device::new(&it.name))
            .is_none_or(|device| {
                let own = vip.interface.mac;
                self.handoffs.prepare(
                    ip,
                    Handoff {
                        device,
                        own,
                        old_holder,
                    },
                    now,
                )
            });
        if is_ready { own } else { Preference::Normal }
    }

    fn deadlines(&self) -> impl Iterator<Item = Instant> {
        self.vips.values().filter_map(|vip| vip.election.deadline())
    }

    /// Gives the elections all that had arrived by the time that it returns.
    fn receive(&mut self) -> Instant {
        let now = Instant::now();
        for (&(device, _), socket) in &self.sockets {
            for Message {
                kind,
                ip,
                from,
                preference,
            } in socket.receive()
            {
                let vip = self.vips.get_mut(&ip);
                if let Some(vip) = vip.filter(|vip| vip.interface.device == device) {
                    vip.election.handle_message(kind, from, preference, now);
                }
            }
        }
        self.heartbeats.receive(now);
        for Vip {
            interface,
            election,
            ..
        } in self.vips.values_mut()
        {
            election.handle_heartbeats(|peer| self.heartbeats.last_heard(interface.device, peer));
        }
        now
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
        let Interface { device, mac } = vip.interface;
        let from = Peer {
            mac,
            instance: Some(self.instance),
        };
        let deaf = |error| Error::system(format!("listen for claims to {ip}"), error);
        self.heartbeats.open(device).map_err(deaf)?;
        let version = IpVersion::of(ip);
        let socket = match self.sockets.entry((device, version)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(free) => free.insert(ArpNdpSocket::open(device, version).map_err(deaf)?),
        };
        let kind = vip.election.poll(serve_state, now);
        if kind.is_some() && vip.election.needs_address() {
            let held = self.rtnetlink.add_address(device, ip, Some(LIFETIME));
            vip.is_present = held.is_ok();
            held?;
            vip.address_type.renew();
            self.heartbeats.send_on(device, from, now);
        } else if !vip.election.needs_address() && std::mem::take(&mut vip.is_present) {
            vip.address_type = AddressType::default();
            self.rtnetlink.remove_address(device, ip)?;
        }
        let mut result = Ok(());
        if vip.is_present {
            let (is_local, lifetime) = (!vip.in_kernel, Some(LIFETIME));
            result = vip
                .address_type
                .update(&self.rtnetlink, device, ip, is_local, lifetime);
        }
        let Some(kind) = kind else {
            return result;
        };
        let preference = match serve_state {
            ServeState::Serve(preference) => preference,
            _ => Preference::Low,
        };
        let sent = socket.send(Message {
            kind,
            ip,
            from,
            preference,
        });
        result.and(sent.map_err(|error| Error::system(format!("tell the link about {ip}"), error)))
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

    /// Reads the host's devices and addresses.
    fn scan(&mut self) -> Result<(), Error> {
        self.next_scan = Instant::now() + SCAN_INTERVAL;
        let Scan {
            mut links,
            own: subnets,
            held,
        } = Scan::read(&self.rtnetlink)?;
        if std::mem::take(&mut self.is_first_scan) {
            self.inherited_addresses = held;
        }
        links.retain(|link| {
            self.configured_name.as_ref() == Some(&link.name)
                || subnets.iter().any(|own| own.device == link.index)
        });
        let is_kept = |device| links.iter().any(|link| link.index == device);
        self.sockets.retain(|&(device, _), _| is_kept(device));
        self.heartbeats.retain_devices(is_kept);
        self.links = links;
        self.subnets = subnets;
        Ok(())
    }
}

impl Vip {
    fn new(
        ip: IpAddr,
        interface: Interface,
        inherited: &[Address],
        is_successor: bool,
        now: Instant,
    ) -> Self {
        let is_this_vip =
            |left: &Address| left.device == interface.device && left.network.addr() == ip;
        let is_present = inherited.iter().any(is_this_vip);
        let mut election = Election::new(ip, interface.mac, now);
        if is_present && is_successor {
            election.inherit(now);
        } else if is_present {
            election.resume(now);
        }
        Self {
            interface,
            election,
            is_present,
            address_type: if is_present {
                AddressType::inherited()
            } else {
                AddressType::default()
            },
            in_kernel: false,
        }
    }

    fn is_held(&self) -> bool {
        self.is_present && self.election.is_held()
    }
}
