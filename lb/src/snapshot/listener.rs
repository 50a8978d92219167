//! A listener's rules, and the state that outlives a change of them.

use std::net::IpAddr;
use std::num::NonZeroU32;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use dashmap::DashMap;
use parking_lot::Mutex;

use super::Networks;
use super::rate::{Exceeded, RateLimits, Rates};
use crate::balance::{Pool, PoolState};
use crate::cow_table::{Key, Table};
use crate::opening::Opening;
use crate::proxy_header::Version;
use crate::quic::IdTable;
use crate::record::RatesRecord;
use crate::stats::{ListenerStats, ListenerTraffic, TcpError};
use crate::time::Time;
use crate::tls::{Routes, Termination, TlsInfo};

/// What to do with the clients of one or more ports. A live TCP connection keeps the rules that it
/// was accepted under.
#[derive(Clone)]
pub struct Listener {
    pub state: Arc<ListenerState>,
    /// The pool for the clients that `sni` does not apply to.
    pub pool: Key<Pool>,
    pub sni: Option<Arc<Routes>>,
    /// Whether `sni` applies to UDP too.
    pub quic: bool,
    pub tls: Option<Arc<Termination>>,
    /// Whether to dial from the client's address, and so only backends of its family. Needs
    /// CAP_NET_ADMIN.
    pub transparent: bool,
    /// Backends that are dialled from our own address even in transparent mode (SNAT), because
    /// their reply to a client's address would not pass through us.
    pub masquerade_backends: Networks,
    /// Rules by source network. The first override that contains the peer replaces this listener's
    /// rules.
    pub source_overrides: Vec<SourceOverride>,
    /// The version of the PROXY header to send to TCP backends.
    pub send_proxy: Option<Version>,
    pub send_proxy_udp: Option<DatagramHeader>,
    pub accept_proxy_from: Networks,
    /// The clients that are allowed. `None` allows everyone.
    pub allow: Option<Networks>,
    pub deny: Networks,
    /// The limit on TCP connections.
    pub max_connections: Option<u32>,
    /// The limit on TCP connections from one address. Only those accepted while it is set count.
    pub max_connections_per_client: Option<u32>,
    pub on_limit: OnLimit,
    pub rate_limits: RateLimits,
    pub idle_timeout: Option<Duration>,
    /// The idle time before the first TCP keepalive probe.
    pub keepalive: Option<Duration>,
    pub handshake_timeout: Duration,
    pub half_close_timeout: Duration,
    pub udp_idle_timeout: Duration,
    pub udp_max_flows: NonZeroU32,
    pub udp_replies: Option<u32>,
    pub udp_requests: Option<NonZeroU32>,
    pub udp_reply_ports: ReplyPorts,
    /// This is set if the kernel may carry sessions. A TCP connection's two round-trip times must
    /// then add up to less.
    pub offload_max_rtt: Option<Duration>,
}

/// Alternative rules for peers in some networks. They share the listener's state, and cannot have
/// overrides of their own.
#[derive(Clone)]
pub struct SourceOverride {
    pub peers: Arc<Networks>,
    pub listener: Arc<Listener>,
}

/// Which datagrams of a flow carry a PROXY header.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum DatagramHeader {
    Every,
    First,
}

/// What happens to a client beyond the listener's or the process's limit on connections.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum OnLimit {
    Reject,
    /// The client is not accepted until there is room.
    Wait,
}

/// The ports of a backend from which its UDP replies may come.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum ReplyPorts {
    Same,
    /// Requests then go to the port of the last reply.
    Any,
}

/// The part of a listener that outlives a change: its name and counts.
pub struct ListenerState {
    pub name: String,
    pub stats: ListenerStats,
    /// The connections that older processes still serve. They count towards the listener's limit.
    pub(crate) elsewhere: AtomicU32,
    /// The connections of each client address, including those that older processes serve.
    pub(crate) per_client: DashMap<IpAddr, u32>,
    /// This is made when a rate limit first needs it.
    rates: OnceLock<Box<Mutex<Rates>>>,
    quic_ids: OnceLock<Arc<IdTable>>,
}

/// Counts a connection against its listener's limits, until it is dropped.
pub(crate) struct Admission {
    state: Arc<ListenerState>,
    /// Whether it counts against `max_connections`. A refused connection does not.
    pub(crate) is_counted: bool,
    /// The address whose `max_connections_per_client` it counts against.
    pub(crate) client: Option<IpAddr>,
}

impl Listener {
    /// A listener with the default rules.
    pub fn new(state: Arc<ListenerState>, pool: Key<Pool>) -> Self {
        Self {
            state,
            pool,
            sni: None,
            quic: false,
            tls: None,
            transparent: false,
            masquerade_backends: Networks::default(),
            source_overrides: Vec::new(),
            send_proxy: None,
            send_proxy_udp: None,
            accept_proxy_from: Networks::default(),
            allow: None,
            deny: Networks::default(),
            max_connections: None,
            max_connections_per_client: None,
            on_limit: OnLimit::Reject,
            rate_limits: RateLimits::default(),
            idle_timeout: None,
            keepalive: Some(Duration::from_secs(60)),
            handshake_timeout: Duration::from_secs(5),
            half_close_timeout: Duration::from_secs(300),
            udp_idle_timeout: Duration::from_secs(60),
            udp_max_flows: const { NonZeroU32::new(65_536).unwrap() },
            udp_replies: None,
            udp_requests: None,
            udp_reply_ports: ReplyPorts::Same,
            offload_max_rtt: None,
        }
    }

    pub fn permits(&self, client: IpAddr) -> bool {
        let allowed = self.allow.as_ref().is_none_or(|set| set.contains(client));
        allowed && !self.deny.contains(client)
    }

    /// Returns the client address to dial from in transparent mode. Loopback, link-local and
    /// similar addresses are left out, since a reply could not be routed back to them.
    pub(crate) fn transparent_source(&self, client: IpAddr) -> Option<IpAddr> {
        let client = self.transparent.then(|| client.to_canonical())?;
        let is_link_local = matches!(client, IpAddr::V6(ip) if ip.is_unicast_link_local());
        let is_routable =
            !(client.is_loopback() || client.is_unspecified() || client.is_multicast());
        (is_routable && !is_link_local).then_some(client)
    }

    pub(crate) fn traffic(&self, worker: usize) -> &Arc<ListenerTraffic> {
        self.state.stats.traffic.of(worker)
    }

    pub(crate) fn reads_hello(&self) -> bool {
        self.sni.is_some() || self.tls.is_some()
    }

    /// Returns the pool for a TCP client, whose hello may have been read under earlier rules. It is
    /// `None` if these rules have no route for the client, or differ on whether TLS is terminated.
    pub(crate) fn pool_for(&self, greeted: Option<&TlsInfo>) -> Option<Key<Pool>> {
        let is_terminated = greeted.is_some_and(|info| info.negotiated.is_some());
        let routes = self.sni.as_deref();
        match greeted.map(|info| &info.opening) {
            Some(Opening::FirstBytes(bytes)) => return routes?.for_first_bytes(bytes),
            Some(Opening::Silence) => return routes?.on_silence,
            Some(Opening::SslRequest) if !routes?.starttls => return None,
            Some(Opening::SslRequest | Opening::Usual) | None => {}
        }
        match routes {
            _ if is_terminated != self.tls.is_some() => None,
            Some(routes) => routes.get(greeted?.server_name.as_deref()),
            None => Some(self.pool),
        }
    }

    /// Returns the pool for a new UDP flow, whose client may have sent a name over QUIC.
    pub(crate) fn udp_pool(&self, server_name: Option<&str>) -> Option<Key<Pool>> {
        match &self.sni {
            Some(routes) if self.quic => routes.get(server_name),
            _ => Some(self.pool),
        }
    }

    /// Returns the pool that decides whether a flow from the pool `own` may keep its backend. With
    /// `quic` that is `own` while it exists, so that a change of routes cuts no connection.
    pub(crate) fn pool_of_flow<'a>(
        &self,
        pools: &'a Table<Pool>,
        server_name: Option<&str>,
        own: &Arc<PoolState>,
    ) -> Option<&'a Arc<Pool>> {
        let routed = self.udp_pool(server_name).and_then(|key| pools.get(key));
        if !self.quic {
            return routed;
        }
        let mut all = routed.into_iter().chain(pools.iter().map(|(_, pool)| pool));
        all.find(|pool| Arc::ptr_eq(pool.state(), own)).or(routed)
    }

    /// Counts a new connection, whose client may not be known yet.
    pub(crate) fn admit(&self) -> Result<Admission, TcpError> {
        let active = &self.state.stats.connections_active;
        let own_limit = |limit: u32| limit.saturating_sub(self.state.elsewhere.load(Relaxed));
        if !active.raise_below(self.max_connections.map(own_limit)) {
            return Err(TcpError::ListenerLimit);
        }
        Ok(Admission {
            state: self.state.clone(),
            is_counted: true,
            client: None,
        })
    }

    /// Counts a connection that another process admitted, whatever the limits are now.
    pub(crate) fn readmit(&self, client: Option<IpAddr>) -> Admission {
        self.state.stats.connections_active.raise();
        if let Some(client) = client {
            *self.state.per_client.entry(client).or_insert(0) += 1;
        }
        Admission {
            state: self.state.clone(),
            is_counted: true,
            client,
        }
    }

    /// Applies the rules that depend on who the client is. The rate limits come last, so that only
    /// a client that is let in counts against them.
    pub(crate) fn admit_client(
        &self,
        admission: &mut Admission,
        client: IpAddr,
        now: Time,
    ) -> Result<(), TcpError> {
        if !self.permits(client) {
            return Err(TcpError::Denied);
        }
        self.count_for_client(admission, client)?;
        self.admit_at_rate(client, now)
            .map_err(|limit| match limit {
                Exceeded::All => TcpError::RateLimit,
                Exceeded::PerClient => TcpError::ClientRateLimit,
            })
    }

    /// Counts a new connection or flow against the rate limits.
    pub(crate) fn admit_at_rate(&self, client: IpAddr, now: Time) -> Result<(), Exceeded> {
        let limits = self.rate_limits;
        if limits.all.is_none() && limits.per_client.is_none() {
            return Ok(());
        }
        let rates = self.state.rates.get_or_init(Box::default);
        rates.lock().admit(limits, client, now)
    }

    fn count_for_client(&self, admission: &mut Admission, client: IpAddr) -> Result<(), TcpError> {
        let Some(limit) = self.max_connections_per_client else {
            return Ok(());
        };
        let mut count = self.state.per_client.entry(client).or_insert(0);
        // Count the client even if it is refused, so that dropping the admission removes the map
        // entry that may just have been made.
        *count += 1;
        admission.client = Some(client);
        if *count > limit {
            drop(count);
            admission.release_client();
            return Err(TcpError::ClientLimit);
        }
        Ok(())
    }
}

impl ListenerState {
    pub fn new(name: impl Into<String>, workers: usize) -> Arc<Self> {
        Arc::new(Self {
            name: name.into(),
            stats: ListenerStats::new(workers),
            elsewhere: AtomicU32::new(0),
            // The default of four shards per core is too heavy for thousands of listeners.
            per_client: DashMap::with_shard_amount(4),
            rates: OnceLock::new(),
            quic_ids: OnceLock::new(),
        })
    }

    pub(crate) fn quic_ids(&self) -> &Arc<IdTable> {
        self.quic_ids.get_or_init(Arc::default)
    }

    /// How many clients the rate limit remembers.
    pub fn rate_limited_clients(&self) -> usize {
        self.rates.get().map_or(0, |rates| rates.lock().clients())
    }

    /// Returns the recent admissions, if a rate limit has counted any.
    pub fn export_rates(&self, now: Time) -> Option<RatesRecord> {
        Some(self.rates.get()?.lock().export(now))
    }

    pub fn import_rates(&self, record: &RatesRecord, now: Time) {
        let imported = Rates::import(record, now);
        *self.rates.get_or_init(Box::default).lock() = imported;
    }
}

impl Admission {
    /// Makes an admission that counts against no limit yet.
    pub(crate) fn new(state: Arc<ListenerState>) -> Self {
        Self {
            state,
            is_counted: false,
            client: None,
        }
    }

    fn release_client(&mut self) {
        if let Some(client) = self.client.take() {
            self.state.per_client.remove_if_mut(&client, |_, count| {
                *count -= 1;
                *count == 0
            });
        }
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.release_client();
        if self.is_counted {
            self.state.stats.connections_active.lower();
        }
    }
}
