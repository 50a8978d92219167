//! What a backend has on its host: VXLAN devices that hold the VIPs, the programs, and sysctls.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::os::fd::OwnedFd;

use ringway_config::schema::{BackendSettings, Encapsulation};
use ringway_host::sysctl::{self, BACKEND_KEYS, Originals, ipv4_key};
use ringway_host::{Error, IpVersion, Link, Path, Rtnetlink, lock, tc_programs};
use ringway_offload::backend::Programs;
use tracing::{info, warn};

use crate::error::CommandError;

/// The bytes that VXLAN over IPv6 adds to a packet.
const TUNNEL_OVERHEAD: u32 = 70;
const ETHERNET_MTU: u32 = 1500;
/// The least MTU that an IPv4 host must accept.
const MIN_MTU: u32 = 576;
const STRICT_RP_FILTER: u64 = 1;
const LOOSE_RP_FILTER: u64 = 2;

pub(super) struct Host<'a> {
    settings: &'a BackendSettings,
    rtnetlink: Rtnetlink,
    /// The device to the peers, and then those from the balancers.
    devices: Vec<Link>,
    originals: Originals,
    /// Whether a killed process has left its devices, through which connections may be running.
    is_adopted: bool,
    _locks: (lock::Lock, Option<OwnedFd>),
}

impl<'a> Host<'a> {
    /// Takes the instance's lock, and changes nothing yet.
    pub(super) fn lock(settings: &'a BackendSettings) -> Result<Self, Error> {
        let instance = &settings.instance;
        let locks = (lock::acquire(instance)?, lock::bind_legacy(instance));
        let rtnetlink = Rtnetlink::open()?;
        let left = rtnetlink.link(&instance.device('p'))?;
        let left = left.filter(|link| link.is_ours);
        Ok(Self {
            settings,
            rtnetlink,
            devices: Vec::new(),
            is_adopted: left.is_some(),
            originals: left.map_or_else(Originals::default, |it| Originals::parse(&it.alias)),
            _locks: locks,
        })
    }

    /// Returns the index of the device to the peers.
    pub(super) fn peer_device(&self) -> u32 {
        self.devices.first().map_or(0, |link| link.index)
    }

    /// Makes the devices that are missing, and removes those that other flags had called for.
    pub(super) fn add_devices(&mut self) -> Result<(), CommandError> {
        let settings = self.settings;
        let mut devices = vec![self.add_device('p', "--peer-port", settings.peer_port, None)?];
        if settings.encapsulation == Encapsulation::Vxlan {
            for version in sysctl::versions() {
                let (kind, network) = (version.pick('4', '6'), (settings.vxlan_id, version));
                let port = settings.vxlan_port;
                devices.push(self.add_device(kind, "--vxlan-port", port, Some(network))?);
            }
        }
        self.devices = devices;
        Ok(self.remove_devices(|link| self.position(link).is_none())?)
    }

    /// Returns the size of the largest packet that can be passed on to each of these peers.
    pub(super) fn mtu_towards(&self, peers: impl Iterator<Item = IpAddr>) -> Result<u32, Error> {
        let links = self.rtnetlink.links()?;
        let mtu = |peer| match self.rtnetlink.path_to(peer)? {
            Path::OnLink { device } | Path::Routed { device } => {
                Some(links.iter().find(|link| link.index == device)?.mtu)
            }
            Path::Local => None,
        };
        let smallest = peers.filter_map(mtu).min().unwrap_or(ETHERNET_MTU);
        Ok(smallest.saturating_sub(TUNNEL_OVERHEAD).max(MIN_MTU))
    }

    /// Attaches the programs, in place of a killed process's. Returns an error for each of the
    /// host's devices that refuses them.
    pub(super) fn attach(&self, programs: &Programs) -> Result<Vec<Error>, Error> {
        let refusals = tc_programs::attach_for_backend(&self.settings.instance, |link| {
            let ingress = match self.position(link) {
                Some(0) => &programs.from_peer,
                Some(_) => &programs.from_tunnel,
                None if tc_programs::needs_programs(link) && link.mac.is_some() => {
                    &programs.from_link
                }
                None => return None,
            };
            Some([ingress, &programs.to_client])
        })?;
        // Our own devices are of no use without the programs.
        let judge = |(link, error): (Link, Error)| match self.position(&link) {
            Some(_) => Err(error),
            None => Ok(error),
        };
        refusals.into_iter().map(judge).collect()
    }

    /// Gives each of our devices the VIPs and no other address. `rp_filter` drops everything on a
    /// device that has none.
    pub(super) fn hold_vips(&mut self) -> Result<(), Error> {
        let vips = BTreeSet::from_iter(self.settings.vips());
        if vips.iter().any(IpAddr::is_ipv4) {
            self.set_sysctls()?;
        }
        let addresses = self.rtnetlink.addresses()?;
        for link in &self.devices {
            let own = addresses.iter().filter(|it| it.device == link.index);
            let own = own.filter(|it| it.is_host_address());
            let held = BTreeSet::from_iter(own.map(|it| it.network.addr()));
            for &vip in vips.difference(&held) {
                self.rtnetlink.add_address(link.index, vip, None)?;
            }
            for &stale in held.difference(&vips) {
                self.rtnetlink.remove_address(link.index, stale)?;
            }
        }
        Ok(())
    }

    /// Lists the VIPs that a device of someone else's has too, with that device's name.
    pub(super) fn vips_held_by_others(&self) -> Result<Vec<(IpAddr, String)>, Error> {
        let links = self.rtnetlink.links()?;
        let held = self.rtnetlink.addresses()?.into_iter().filter_map(|it| {
            let vip = self.settings.vips().find(|&vip| vip == it.network.addr())?;
            let link = links
                .iter()
                .find(|link| link.index == it.device && !link.is_ours)?;
            Some((vip, link.name.clone()))
        });
        Ok(held.collect())
    }

    /// Removes everything. The programs go after the VIPs, or the kernel would reset the peers'
    /// connections in between.
    pub(super) fn withdraw(&self) -> Result<(), Error> {
        self.remove_devices(|_| true)?;
        tc_programs::detach(&self.settings.instance)?;
        self.originals.restore()
    }

    /// Undoes a failed start. What a killed process has left stays, and serves on.
    pub(super) fn abandon(&self) {
        if !self.is_adopted
            && let Err(error) = self.withdraw()
        {
            warn!("host state is left behind: {error}; run `ringway cleanup`");
        }
    }

    fn add_device(
        &self,
        kind: char,
        port_flag: &str,
        port: u16,
        network: Option<(u32, IpVersion)>,
    ) -> Result<Link, CommandError> {
        let device = self.settings.instance.device(kind);
        let in_use = || {
            CommandError::Runtime(format!(
                "UDP port {port} is in use; stop its owner, or change {port_flag} on every host"
            ))
        };
        // A device with another port is replaced, and its VIPs would be lost if that failed.
        let old = self.rtnetlink.link(&device)?.and_then(|link| link.vxlan);
        if network.is_none() && old.is_some_and(|(_, old_port)| old_port != port) {
            UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port)).map_err(|_| in_use())?;
        }
        let added = self.rtnetlink.set_vxlan(&device, port, network);
        added.map_err(|error| match &error {
            Error::System(_, cause) if cause.kind() == ErrorKind::AddrInUse => in_use(),
            Error::TunnelTaken(..) => CommandError::Runtime(format!(
                "another VXLAN device has port {port} and our id; remove it (`ip -d link` lists \
                 it), or change {port_flag} on every host"
            )),
            _ => error.into(),
        })
    }

    fn position(&self, link: &Link) -> Option<usize> {
        self.devices.iter().position(|it| it.index == link.index)
    }

    fn remove_devices(&self, is_unwanted: impl Fn(&Link) -> bool) -> Result<(), Error> {
        for kind in ['p', '4', '6'] {
            let link = self.rtnetlink.link(&self.settings.instance.device(kind))?;
            if let Some(link) = link.filter(|link| link.is_ours && is_unwanted(link)) {
                self.rtnetlink.remove_link(link.index)?;
            }
        }
        Ok(())
    }

    /// Keeps the VIPs out of ARP, and lets clients' packets in on devices that replies do not take.
    fn set_sysctls(&mut self) -> Result<(), Error> {
        let is_strict = |link: &Link| {
            let values = ["all", &link.name].map(|it| sysctl::read(&ipv4_key(it, "rp_filter")));
            values.into_iter().max() == Some(Some(STRICT_RP_FILTER))
        };
        for link in self.devices.iter().filter(|link| is_strict(link)) {
            sysctl::write(&ipv4_key(&link.name, "rp_filter"), LOOSE_RP_FILTER)?;
        }
        let is_on_link = self.settings.encapsulation == Encapsulation::None;
        let links = self.rtnetlink.links()?;
        let mut changes = Vec::new();
        for (key, wanted) in BACKEND_KEYS {
            let path = ipv4_key("all", key);
            let value = sysctl::read(&path).unwrap_or_default();
            let is_needed = match key {
                "rp_filter" => {
                    is_on_link && links.iter().filter(|it| it.name != "lo").any(is_strict)
                }
                // These values are stricter than ours.
                "arp_ignore" if [2, 8].contains(&value) => false,
                _ => value != wanted,
            };
            if is_needed {
                self.originals.0.insert(key, value);
                changes.push((path, wanted));
            }
        }

        // The old values are stored first, so that no crash can lose them.
        let alias = self.originals.to_string();
        let device = self.settings.instance.device('p');
        let has_alias = self.devices.first().is_some_and(|it| it.alias == alias);
        if !has_alias && !self.originals.0.is_empty() {
            self.rtnetlink.set_alias(&device, alias)?;
        }
        for (path, value) in changes {
            sysctl::write(&path, value)?;
            info!(key = path.replace('/', "."), value, "set a sysctl");
        }
        Ok(())
    }
}
