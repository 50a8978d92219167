//! The listening sockets. A socket lives as long as any listener wants its address, so that no
//! change refuses a client.

use std::collections::{HashMap, HashSet};
use std::io;
use std::num::NonZeroUsize;
use std::sync::Arc;

use ringway_config::schema::{self, Change, Desired, Listen, Name};
use ringway_config::text::quote;
use ringway_host::process;
use ringway_lb::{BindError, Host, Key, ListenAddress, ListenSocket, Port, Protocol, Snapshot};

use crate::fds::InheritedFds;

/// What the workers do with the clients of an address.
pub(super) type Rules = Arc<ringway_lb::Listener>;
/// A protocol and a port number. Only sockets in the same group can overlap.
type Group = (Protocol, u16);
type ByAddress<T> = HashMap<Group, HashMap<Host, T>>;

#[derive(Default)]
pub(super) struct Ports {
    workers: usize,
    /// The packet mark of every socket, or 0 for none.
    mark: u32,
    groups: ByAddress<OpenPort>,
    /// What listeners have claimed (or, with `None`, released) since the last commit.
    claims: HashMap<ListenAddress, Option<Rules>>,
    /// Wildcard sockets that were replaced by a socket on a specific address. They stay open for
    /// the handshakes under way.
    lingering: HashSet<ListenAddress>,
    /// The old process's sockets, kept until the takeover is complete.
    inherited: ByAddress<Arc<ListenSocket>>,
    /// How many descriptors the open sockets take.
    pub(super) descriptors: usize,
    /// The protocols whose ports are closed for good, by a shutdown or a handover.
    closed: HashSet<Protocol>,
}

struct OpenPort {
    port: Port,
    key: Key<Port>,
    /// Whether a listener names this address. If not, the socket is kept only because it overlaps a
    /// claimed one.
    claimed: bool,
}

/// Sockets that are bound for a change, and not served yet.
#[derive(Default)]
pub(crate) struct PreparedSockets(HashMap<ListenAddress, Arc<ListenSocket>>);

pub(crate) struct ListenerBindError {
    pub(crate) listener: Name,
    pub(crate) cause: BindError,
}

impl Ports {
    pub(super) fn new(workers: usize, mark: u32) -> Self {
        Self {
            workers,
            mark,
            ..Self::default()
        }
    }

    /// Takes the old process's listening sockets, which `bind` then uses in place of new ones.
    pub(super) fn inherit(&mut self, inherited_fds: &InheritedFds) -> io::Result<()> {
        for (address, shards) in inherited_fds.take_listeners() {
            let socket = Arc::new(ListenSocket::inherit(address, shards)?);
            let group = self.inherited.entry(group_of(address)).or_default();
            group.insert(address.host, socket);
        }
        Ok(())
    }

    /// Serves each inherited socket whose address one of our wildcard listeners covers.
    pub(super) fn adopt_covered(&mut self, snapshot: &mut Snapshot) {
        for (key, sockets) in self.inherited.clone() {
            for (host, socket) in sockets {
                let address = address_in(key, host);
                // The kernel gives clients to the more specific socket, so it must be served.
                if let Some(group) = self.groups.get(&key)
                    && !group.contains_key(&host)
                    && let Some((_, wider)) = overlapping(group, address)
                        .into_iter()
                        .find(|(other, open)| open.claimed && other.covers(address))
                {
                    let rules = wider.port.listener.clone();
                    self.insert(address, Port::new(socket, rules), false, snapshot);
                }
            }
        }
    }

    /// Closes the inherited sockets that are not in use.
    pub(super) fn forget_inherited(&mut self) {
        self.inherited = HashMap::new();
    }

    /// Sets our mark on every socket, since another process may have set its own.
    pub(super) fn reapply_mark(&self) {
        for (_, socket) in self.sockets() {
            // `SO_MARK` needs a capability that we may lack if `notrack` is off, and then we need
            // no mark.
            let _ = socket.set_mark(self.mark);
        }
    }

    pub(super) fn sockets(&self) -> impl Iterator<Item = (ListenAddress, Arc<ListenSocket>)> {
        self.groups.iter().flat_map(|(&key, group)| {
            group
                .iter()
                .map(move |(&host, open)| (address_in(key, host), open.port.socket.clone()))
        })
    }

    /// Binds the addresses that a change adds. It calls `failed` for each that cannot be bound, and
    /// stops if that returns an error.
    pub(super) fn bind<E>(
        &self,
        change: &Change,
        mut failed: impl FnMut(ListenAddress, ListenerBindError) -> Result<(), E>,
    ) -> Result<PreparedSockets, E> {
        let mut missing = Vec::new();
        for (name, listener) in &change.listeners {
            let Some(listener) = listener else { continue };
            for (listen, shards) in shards(listener, self.workers) {
                let absent = listen
                    .addresses()
                    .filter(|&address| self.get(address).is_none())
                    .filter(|address| !self.closed.contains(&address.protocol));
                missing.extend(absent.map(|address| (address, shards, name)));
            }
        }
        // Addresses that overlap an open socket are bound last. A socket there receives clients at
        // once, and they are lost if a later bind fails.
        missing.sort_by_cached_key(|&(address, ..)| self.overlaps(address));
        let mut bound = PreparedSockets::default();
        let mut fresh = ByAddress::new();
        for (address, shards, name) in missing {
            let siblings = fresh.entry(group_of(address)).or_default();
            let beside_ours = self.overlaps(address) || !overlapping(siblings, address).is_empty();
            match self.open(address, shards, beside_ours) {
                Ok(socket) => {
                    siblings.insert(address.host, ());
                    bound.0.insert(address, socket);
                }
                Err(cause) => {
                    let listener = name.clone();
                    failed(address, ListenerBindError { listener, cause })?;
                }
            }
        }
        Ok(bound)
    }

    /// Returns a note for each listener whose `shards` cannot change while its sockets stay open.
    pub(super) fn notes(&self, change: &Change, old: &Desired) -> Vec<String> {
        let differs = |(listen, shards): (&Listen, NonZeroUsize)| {
            let socket = |address| {
                let open = self.get(address).map(|open| &open.port.socket);
                open.or(self.inherited(address))
            };
            let mut open = listen.addresses().filter_map(socket);
            open.any(|socket| socket.descriptors().len() != shards.get())
        };
        let mut notes = Vec::new();
        for (name, new) in &change.listeners {
            let Some(new) = new else { continue };
            let is_asked = match old.listeners.get(name) {
                Some(old) => old.shards != new.shards,
                None => new.shards.0.is_some() || self.inherited.is_empty(),
            };
            if is_asked && shards(new, self.workers).any(differs) {
                let name = quote(name);
                notes.push(format!(
                    "listener {name}: the change of `shards` needs a restart"
                ));
            }
        }
        notes
    }

    /// Claims a listener's addresses for `rules`, or with `None` releases them.
    ///
    /// Release every changed listener before claiming for any, since an address may move.
    pub(super) fn set(&mut self, listener: &schema::Listener, rules: Option<&Rules>) {
        for address in listener.sockets().iter().flat_map(Listen::addresses) {
            self.claims.insert(address, rules.cloned());
        }
    }

    /// Puts the claims into the snapshot.
    pub(super) fn commit(&mut self, mut bound: PreparedSockets, snapshot: &mut Snapshot) {
        let mut touched = HashSet::new();
        for (address, rules) in std::mem::take(&mut self.claims) {
            touched.insert(group_of(address));
            let group = self.groups.entry(group_of(address)).or_default();
            let socket = bound.0.remove(&address);
            match (group.get_mut(&address.host), rules, socket) {
                (Some(open), None, _) => open.claimed = false,
                (Some(open), Some(rules), _) => {
                    open.claimed = true;
                    open.serve(rules, snapshot);
                    self.lingering.remove(&address);
                }
                (None, Some(listener), Some(socket)) => {
                    self.insert(address, Port::new(socket, listener), true, snapshot);
                }
                (None, ..) => {}
            }
        }

        for key in touched {
            let unclaimed = self.groups[&key].iter().filter(|(_, open)| !open.claimed);
            let unclaimed: Vec<_> = unclaimed.map(|(&host, _)| address_in(key, host)).collect();
            for address in unclaimed {
                self.retire(address, snapshot);
            }
        }
    }

    pub(super) fn close_lingering(&mut self, snapshot: &mut Snapshot) {
        for address in std::mem::take(&mut self.lingering) {
            self.close(address, snapshot);
        }
    }

    /// Closes the sockets of a protocol, and makes `bind` skip it from now on.
    pub(super) fn close_for_good(&mut self, protocol: Protocol, snapshot: &mut Snapshot) {
        self.closed.insert(protocol);
        self.inherited.retain(|group, _| group.0 != protocol);
        let addresses = self.sockets().map(|(address, _)| address);
        for address in Vec::from_iter(addresses.filter(|address| address.protocol == protocol)) {
            self.close(address, snapshot);
        }
    }

    pub(super) fn has_lingering(&self) -> bool {
        !self.lingering.is_empty()
    }

    fn open(
        &self,
        address: ListenAddress,
        shards: NonZeroUsize,
        beside_ours: bool,
    ) -> Result<Arc<ListenSocket>, BindError> {
        if let Some(inherited) = self.inherited(address) {
            return Ok(inherited.clone());
        }
        let socket = ListenSocket::bind(address, shards, beside_ours)?;
        if self.mark != 0 {
            let explain = |error| BindError::Other(address, error);
            socket.set_mark(self.mark).map_err(explain)?;
        }
        Ok(Arc::new(socket))
    }

    fn insert(
        &mut self,
        address: ListenAddress,
        port: Port,
        claimed: bool,
        snapshot: &mut Snapshot,
    ) {
        self.descriptors += port.socket.descriptors().len();
        let key = snapshot.ports.insert(port.clone());
        let group = self.groups.entry(group_of(address)).or_default();
        group.insert(address.host, OpenPort { port, key, claimed });
    }

    fn inherited(&self, address: ListenAddress) -> Option<&Arc<ListenSocket>> {
        self.inherited.get(&group_of(address))?.get(&address.host)
    }

    /// Closes a socket that no listener claims, unless a claimed socket overlaps it. If the claimed
    /// one is a wildcard that covers it, it stays open. If it is itself the wildcard, it lingers.
    fn retire(&mut self, address: ListenAddress, snapshot: &mut Snapshot) {
        let Some(group) = self.groups.get_mut(&group_of(address)) else {
            return;
        };
        let claimed = overlapping(group, address)
            .into_iter()
            .filter(|(_, open)| open.claimed);
        let replacement =
            claimed.map(|(other, open)| (other.covers(address), open.port.listener.clone()));
        let replacement = replacement.max_by_key(|&(is_covered, _)| is_covered);
        let (Some(open), Some((is_covered, rules))) = (group.get_mut(&address.host), replacement)
        else {
            return self.close(address, snapshot);
        };
        if is_covered {
            // The kernel gives clients to the more specific socket, so closing it at any time could
            // reset those in its backlog.
            open.serve(rules, snapshot);
            self.lingering.remove(&address);
            return;
        }
        // The wildcard socket keeps its own rules, as the replacement's may not suit its other
        // addresses. If its pool is gone, it takes the replacement's pool, SNI routes and TLS.
        if snapshot.pools.get(open.port.listener.pool).is_none() {
            let own = ringway_lb::Listener {
                pool: rules.pool,
                sni: rules.sni.clone(),
                quic: rules.quic,
                tls: rules.tls.clone(),
                ..(*open.port.listener).clone()
            };
            open.serve(Arc::new(own), snapshot);
        }
        self.lingering.insert(address);
    }

    fn close(&mut self, address: ListenAddress, snapshot: &mut Snapshot) {
        self.lingering.remove(&address);
        let Some(group) = self.groups.get_mut(&group_of(address)) else {
            return;
        };
        if let Some(open) = group.remove(&address.host) {
            self.descriptors -= open.port.socket.descriptors().len();
            snapshot.ports.remove(open.key);
        }
        if group.is_empty() {
            self.groups.remove(&group_of(address));
        }
    }

    fn get(&self, address: ListenAddress) -> Option<&OpenPort> {
        self.groups.get(&group_of(address))?.get(&address.host)
    }

    fn overlaps(&self, address: ListenAddress) -> bool {
        let open = self.groups.get(&group_of(address));
        let inherited = self.inherited.get(&group_of(address));
        open.is_some_and(|group| !overlapping(group, address).is_empty())
            || inherited.is_some_and(|group| !overlapping(group, address).is_empty())
    }
}

/// The addresses that a listener binds, each with the number of sockets for one port.
pub(super) fn shards(
    listener: &schema::Listener,
    workers: usize,
) -> impl Iterator<Item = (&Listen, NonZeroUsize)> {
    let bound = listener.sockets().iter().filter(|_| !listener.captured);
    bound.map(move |listen| {
        let is_single_udp = listen.protocol == Protocol::Udp && listen.ports.len() == 1;
        let default = if is_single_udp { workers } else { 1 };
        let shards = listener.shards.0.map_or(default, |shards| shards as usize);
        let shards = NonZeroUsize::new(shards).unwrap_or(NonZeroUsize::MIN);
        (listen, shards)
    })
}

impl OpenPort {
    fn serve(&mut self, rules: Rules, snapshot: &mut Snapshot) {
        self.port.listener = rules;
        snapshot.ports.replace(self.key, self.port.clone());
    }
}

fn group_of(address: ListenAddress) -> Group {
    (address.protocol, address.port)
}

fn address_in((protocol, port): Group, host: Host) -> ListenAddress {
    ListenAddress {
        protocol,
        host,
        port,
    }
}

/// Returns the entries of `group` that overlap `address`.
///
/// A group can hold thousands of addresses, so only a wildcard looks through it all.
fn overlapping<T>(group: &HashMap<Host, T>, address: ListenAddress) -> Vec<(ListenAddress, &T)> {
    let hosts = match address.host {
        Host::Ip(ip) if !ip.is_unspecified() => process::receivers(ip).to_vec(),
        _ => group.keys().copied().collect(),
    };
    let found = hosts
        .into_iter()
        .filter_map(|host| Some((ListenAddress { host, ..address }, group.get(&host)?)));
    found.filter(|(other, _)| other.overlaps(address)).collect()
}
