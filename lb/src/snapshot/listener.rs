//! A listener's rules, and the state that outlives a change of them.

use std::net::IpAddr;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use dashmap::DashMap;

use super::Networks;
use crate::balance::Pool;
use crate::cow_table::Key;
use crate::proxy_header::Version;
use crate::stats::{ListenerStats, ListenerTraffic, TcpError};
use crate::tls::{Routes, Termination, TlsInfo};

/// What to do with the clients of one or more ports. A live TCP connection keeps the rules that it
/// was accepted under.
#[derive(Clone)]
pub struct Listener {
    pub state: Arc<ListenerState>,
    /// For UDP, and for TCP unless there is `sni`.
    pub pool: Key<Pool>,
    pub sni: Option<Arc<Routes>>,
    pub tls: Option<Arc<Termination>>,
    /// Dial from the client's address, and so only backends of its family. Needs CAP_NET_ADMIN.
    pub transparent: bool,
    /// Backends whose reply to a client's address would not pass us. They see ours all the same.
    pub masquerade_backends: Networks,
    /// The first that has the peer replaces these rules.
    pub source_overrides: Vec<SourceOverride>,
    /// For TCP.
    pub send_proxy: Option<Version>,
    pub send_proxy_udp: Option<DatagramHeader>,
    pub accept_proxy_from: Networks,
    /// `None` allows everyone.
    pub allow: Option<Networks>,
    pub deny: Networks,
    /// For TCP.
    pub max_connections: Option<u32>,
    /// For TCP. Only connections accepted while this is set count towards it.
    pub max_connections_per_client: Option<u32>,
    pub idle_timeout: Option<Duration>,
    /// Quiet time before the first probe.
    pub keepalive: Option<Duration>,
    pub handshake_timeout: Duration,
    pub half_close_timeout: Duration,
    pub udp_idle_timeout: Duration,
    pub udp_max_flows: NonZeroU32,
    pub udp_replies: Option<u32>,
    pub udp_requests: Option<NonZeroU32>,
}

/// Other rules for some peers. They share the listener's state, and have no exceptions themselves.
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

/// A listener's identity: its name and counts.
pub struct ListenerState {
    pub name: String,
    pub stats: ListenerStats,
    /// Its connections that older processes still serve. They count towards its limit.
    pub(crate) elsewhere: AtomicU32,
    /// With the connections of older processes.
    pub(crate) per_client: DashMap<IpAddr, u32>,
}

/// A connection's place within its listener's limits, given up on drop.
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
            idle_timeout: None,
            keepalive: Some(Duration::from_secs(60)),
            handshake_timeout: Duration::from_secs(5),
            half_close_timeout: Duration::from_secs(300),
            udp_idle_timeout: Duration::from_secs(60),
            udp_max_flows: const { NonZeroU32::new(65_536).unwrap() },
            udp_replies: None,
            udp_requests: None,
        }
    }

    pub fn permits(&self, client: IpAddr) -> bool {
        let allowed = self.allow.as_ref().is_none_or(|set| set.contains(client));
        allowed && !self.deny.contains(client)
    }

    /// The address to dial from in place of one of ours. A reply could not find its way back to one
    /// that means something only on this host or link.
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

    /// The pool for a TCP client, who may have been greeted under earlier rules. `None` if these
    /// have no route for it, or expect other bytes than it will send.
    pub(crate) fn pool_for(&self, greeted: Option<&TlsInfo>) -> Option<Key<Pool>> {
        let is_terminated = greeted.is_some_and(|info| info.negotiated.is_some());
        match &self.sni {
            _ if is_terminated != self.tls.is_some() => None,
            Some(routes) => routes.get(greeted?.server_name.as_deref()),
            None => Some(self.pool),
        }
    }

    /// Counts a new connection, whose client may not be known yet.
    pub(crate) fn admit(&self, admission: &mut Admission) -> Result<(), TcpError> {
        let active = &self.state.stats.connections_active;
        let own_limit = |limit: u32| limit.saturating_sub(self.state.elsewhere.load(Relaxed));
        if !active.raise_below(self.max_connections.map(own_limit)) {
            return Err(TcpError::ListenerLimit);
        }
        admission.is_counted = true;
        Ok(())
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

    /// Applies the rules that depend on who the client is.
    pub(crate) fn admit_client(
        &self,
        admission: &mut Admission,
        client: IpAddr,
    ) -> Result<(), TcpError> {
        if !self.permits(client) {
            return Err(TcpError::Denied);
        }
        let Some(limit) = self.max_connections_per_client else {
            return Ok(());
        };
        let mut count = self.state.per_client.entry(client).or_insert(0);
        // Counted even when refused, so that the drop removes an entry made for nothing.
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
        })
    }
}

impl Admission {
    /// Starts out counted against nothing.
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
