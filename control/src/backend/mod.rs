//! `ringway backend`: the backend's side of direct return.
//!
//! BPF programs pass a TCP packet that has no socket here on to the backend that has one, so the
//! balancers need not know where a connection began. This process only keeps the host set up, and
//! tells the programs which other backends answer. They work on without it.

mod host;
mod named;
mod peers;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, UdpSocket};
use std::ops::RangeInclusive;
use std::time::Duration;

use ipnet::IpNet;
use ringway_config::keys::Table;
use ringway_config::schema::{BackendSettings, LogDestination};
use ringway_host::process::{self, LocalAddresses};
use ringway_offload::backend::{self, Maps, Programs, Settings};
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::time::sleep;
use tracing::{info, warn};

use self::host::Host;
use self::named::NamedPeers;
use self::peers::Peers;
use crate::error::CommandError;
use crate::run::notify;
use crate::run::signals::{ReloadSignals, ShutdownSignals};
use crate::{VERSION, log, task};

/// The time between two probes of a peer. The other times are counted in these rounds, so a pause
/// of this process counts against no peer.
const ROUND: Duration = Duration::from_millis(250);
/// By the first of these rounds, we and the peers that answer have each other in our maps. The
/// others are waited for until the last.
const READY_ROUNDS: RangeInclusive<u64> = 3..=24;
const ROUNDS_PER_REPAIR: u64 = 8;
/// A lasting fault is logged this seldom.
const ROUNDS_PER_WARNING: u64 = 240;

/// Serves until a signal, and then removes what it has added to the host.
pub(crate) fn run(flags: &Table) -> Result<(), CommandError> {
    let settings = BackendSettings::read(flags)?;
    let cannot_start = |error| CommandError::Runtime(format!("cannot start: {error}"));
    log::configure(settings.log_format, settings.log_level);
    log::start(&LogDestination::Stderr).map_err(cannot_start)?;
    task::runtime().map_err(cannot_start)?.block_on(async {
        let mut shutdown = ShutdownSignals::listen().map_err(cannot_start)?;
        // There is no file to reload, but SIGHUP must not end the process.
        let _ignored = ReloadSignals::listen().map_err(cannot_start)?;
        let mut backend = Backend::start(&settings)?;
        tokio::select! {
            () = shutdown.requested() => {}
            () = backend.serve() => {}
        }
        Ok(backend.host.withdraw()?)
    })
}

struct Backend<'a> {
    settings: &'a BackendSettings,
    host: Host<'a>,
    programs: Programs,
    maps: Maps,
    named: NamedPeers,
    peers: Peers,
    /// A socket for each peer. Probes that wait for a dead host's ARP reply would fill the buffer of
    /// a shared one.
    sockets: BTreeMap<IpAddr, UdpSocket>,
    /// What the maps were last given.
    allowed: BTreeSet<IpNet>,
    slots: BTreeMap<u8, IpAddr>,
    mtu: u32,
    /// The packets that the programs had dropped at the last look.
    dropped: u64,
    round: u64,
    /// The round in which each kind of fault was last logged.
    warned: BTreeMap<Fault, u64>,
}

#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Fault {
    Maps,
    Host,
    Stranger,
    TooManyPeers,
    TooManySearches,
}

impl<'a> Backend<'a> {
    fn start(settings: &'a BackendSettings) -> Result<Self, CommandError> {
        let (programs, mut maps) = load()?;
        for vip in settings.vips() {
            maps.add_vip(vip).map_err(runtime)?;
        }
        let mut backend = Self {
            settings,
            host: Host::lock(settings)?,
            programs,
            maps,
            named: NamedPeers::follow(&settings.peers),
            peers: Peers::default(),
            sockets: BTreeMap::new(),
            allowed: BTreeSet::new(),
            slots: BTreeMap::new(),
            mtu: 0,
            dropped: 0,
            round: 0,
            warned: BTreeMap::new(),
        };
        if let Err(error) = backend.update_peers().and_then(|()| backend.set_up()) {
            backend.host.abandon();
            return Err(error);
        }
        if settings.peers.is_empty() {
            warn!(
                "without --peers, a change of the pool resets the connections that move, unless another backend names this one"
            );
        }
        for (vip, device) in backend.host.vips_held_by_others()? {
            warn!(
                "{vip} is also on {device}; remove it there, or a restart of this command resets the connections that have moved"
            );
        }
        Ok(backend)
    }

    async fn serve(&mut self) {
        let mut is_ready = false;
        loop {
            self.probe();
            sleep(ROUND).await;
            self.round += 1;
            if let Err(error) = self.update_peers() {
                self.warn(Fault::Maps, &error.to_string());
            }
            if self.round.is_multiple_of(ROUNDS_PER_REPAIR)
                && let Err(error) = self.set_up()
            {
                self.warn(Fault::Host, &error.to_string());
            }
            self.report_refusals();
            let waits = self.round < *READY_ROUNDS.start()
                || self.round < *READY_ROUNDS.end()
                    && (self.peers.is_in_doubt() || self.named.is_pending());
            if !waits && !std::mem::replace(&mut is_ready, true) {
                let peers = self.slots.len();
                let silent = self.peers.addresses().count() - peers;
                info!(version = VERSION, peers, silent, "ready");
                notify::ready();
            }
        }
    }

    /// Sends each peer a probe. A failure shows as the peer's silence.
    fn probe(&mut self) {
        let mut old = std::mem::take(&mut self.sockets);
        let introductions = self.peers.introductions();
        for peer in self.peers.addresses() {
            let bind = || {
                let socket = UdpSocket::bind((process::wildcard_of(peer), 0)).ok()?;
                socket.set_nonblocking(true).ok().map(|()| socket)
            };
            if let Some(socket) = old.remove(&peer).or_else(bind) {
                // A peer ignores an introduction to itself.
                let datagram = backend::probe(introductions.map(|it| it.unwrap_or(peer)));
                let _ = socket.send_to(&datagram, (peer, self.settings.peer_port));
                self.sockets.insert(peer, socket);
            }
        }
    }

    /// Adds to the host what it lacks. The programs are in place before the VIPs are, so that the
    /// kernel never resets a peer's connection.
    fn set_up(&mut self) -> Result<(), CommandError> {
        self.host.add_devices()?;
        self.mtu = self.host.mtu_towards(self.peers.addresses())?;
        self.configure()?;
        for refusal in self.host.attach(&self.programs)? {
            let cause = format!("connections that move to this host may be reset: {refusal}");
            self.warn(Fault::Host, &cause);
        }
        Ok(self.host.hold_vips()?)
    }

    /// Notes who has probed or answered, and tells the programs.
    fn update_peers(&mut self) -> Result<(), CommandError> {
        let local = LocalAddresses::now();
        let mut named = self.named.addresses();
        named.retain(|&ip| !local.contains(ip));
        let mut heard = self.maps.take_heard();
        heard.retain(|&(ip, _)| !local.contains(ip));
        let unplaced = self.peers.advance(&named, heard);
        if let Some(peer) = unplaced {
            let cause = format!("{peer} is left out: there are {} peers", backend::SLOTS);
            self.warn(Fault::TooManyPeers, &cause);
        }

        // A peer that has left its DNS name stays allowed while it answers, as it has connections.
        let mut allowed = BTreeSet::from_iter(self.settings.allow_peers.iter().map(IpNet::trunc));
        allowed.extend(self.peers.addresses().map(IpNet::from));
        for network in &allowed - &self.allowed {
            self.maps.allow(network).map_err(runtime)?;
            self.allowed.insert(network);
        }
        for network in &self.allowed - &allowed {
            self.maps.disallow(network).map_err(runtime)?;
            self.allowed.remove(&network);
        }

        // A search must not count as complete while it lacks a peer, whichever way they change.
        if self.peers.is_incomplete() {
            self.configure()?;
        }
        let slots = self.peers.answering();
        if slots != self.slots {
            self.maps.set_peers(&slots).map_err(runtime)?;
            self.slots = slots;
        }
        self.configure()
    }

    fn configure(&mut self) -> Result<(), CommandError> {
        // A backend that can have no peer leaves every packet as it is.
        let is_alone = self.settings.peers.is_empty() && self.settings.allow_peers.is_empty();
        let settings = Settings {
            device: self.host.peer_device(),
            mtu: if is_alone { u16::MAX.into() } else { self.mtu },
            is_incomplete: !is_alone && (self.peers.is_incomplete() || self.named.is_pending()),
        };
        self.maps.configure(&settings).map_err(runtime)
    }

    fn report_refusals(&mut self) {
        if let Some(stranger) = self.maps.take_stranger() {
            let cause = format!("{stranger} asks to be a peer; if it is one, add --allow-peers");
            self.warn(Fault::Stranger, &cause);
        }
        let dropped = self.maps.dropped();
        if std::mem::replace(&mut self.dropped, dropped) != dropped {
            let cause = format!(
                "too many packets have no socket here, as in a flood; {dropped} dropped so far"
            );
            self.warn(Fault::TooManySearches, &cause);
        }
    }

    fn warn(&mut self, fault: Fault, cause: &str) {
        let last = self.warned.get(&fault);
        if last.is_none_or(|last| self.round - last >= ROUNDS_PER_WARNING) {
            self.warned.insert(fault, self.round);
            warn!("{cause}");
        }
    }
}

fn load() -> Result<(Programs, Maps), CommandError> {
    // Linux 5.10 counts the maps as locked memory. Only root can raise the hard limit.
    let mut limit = getrlimit(Resource::Memlock);
    for wanted in [limit.maximum, None] {
        (limit.current, limit.maximum) = (wanted, wanted);
        let _ = setrlimit(Resource::Memlock, limit);
    }
    backend::load().map_err(|error| match error {
        ringway_offload::Error::NoCapability => runtime(
            "`ringway backend` needs CAP_BPF, CAP_NET_ADMIN and CAP_PERFMON; run it as root, or \
             as ringway-backend.service",
        ),
        error => runtime(format!(
            "{error}; they need Linux 5.10 or later, no user namespace, and 32 MiB of `ulimit -l`"
        )),
    })
}

fn runtime(error: impl ToString) -> CommandError {
    CommandError::Runtime(error.to_string())
}
