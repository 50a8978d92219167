//! Translates a listener's configuration into the rules that the workers follow.

use std::num::NonZeroU32;
use std::sync::Arc;

use ringway_config::schema::{self, Mode, OffloadMode};
use ringway_lb::opening::CANCEL_REQUEST;
use ringway_lb::tls::{Routes, Termination};
use ringway_lb::{Key, Listener, ListenerState, Pool, RateLimits, SourceOverride};

/// Builds a listener's rules. `key_of` finds a pool in the snapshot by its name.
pub(super) fn rules(
    spec: &schema::Listener,
    state: Arc<ListenerState>,
    key_of: impl Fn(&str) -> Key<Pool>,
) -> Arc<Listener> {
    let allow = spec.allow.0.as_ref();
    let usual = Listener {
        state,
        pool: key_of(spec.pools().next().expect("a listener has a destination")),
        sni: routes(spec, &key_of).map(Arc::new),
        quic: spec.reads_quic(),
        tls: termination(spec).map(Arc::new),
        transparent: spec.mode == Mode::Transparent,
        masquerade_backends: spec.masquerade_backends.iter().copied().collect(),
        source_overrides: Vec::new(),
        send_proxy: spec.send_proxy,
        send_proxy_udp: spec.send_proxy_udp,
        accept_proxy_from: spec.accept_proxy_from.iter().copied().collect(),
        allow: allow.map(|networks| networks.iter().copied().collect()),
        deny: spec.deny.iter().copied().collect(),
        max_connections: spec.max_connections,
        max_connections_per_client: spec.max_connections_per_client,
        on_limit: spec.on_limit,
        rate_limits: RateLimits {
            all: spec.rate_limit,
            per_client: spec.rate_limit_per_client,
        },
        idle_timeout: spec.idle_timeout,
        keepalive: spec.keepalive,
        handshake_timeout: spec.handshake_timeout,
        half_close_timeout: spec.half_close_timeout,
        udp_idle_timeout: spec.udp_idle_timeout,
        udp_max_flows: NonZeroU32::new(spec.udp_max_flows).unwrap_or(NonZeroU32::MIN),
        udp_replies: spec.udp_replies,
        udp_requests: spec.udp_requests.and_then(NonZeroU32::new),
        udp_reply_ports: spec.udp_reply_ports,
        offload_max_rtt: (spec.offload == OffloadMode::Auto).then_some(spec.offload_max_rtt),
    };
    let overrides = spec.source_overrides.iter().map(|rule| SourceOverride {
        peers: rule.peers.clone(),
        listener: Arc::new(Listener {
            pool: key_of(&rule.pool),
            transparent: rule.mode == Mode::Transparent,
            masquerade_backends: rule.masquerade_backends.iter().copied().collect(),
            ..usual.clone()
        }),
    });
    Arc::new(Listener {
        source_overrides: overrides.collect(),
        ..usual
    })
}

fn routes(spec: &schema::Listener, key_of: impl Fn(&str) -> Key<Pool>) -> Option<Routes> {
    if !spec.has_routes() && !spec.starts_tls() {
        return None;
    }
    let names = spec
        .sni
        .0
        .iter()
        .map(|(name, pool)| (&**name, key_of(pool)));
    let first_bytes = spec.first_bytes.0.iter();
    let first_bytes = first_bytes.map(|(bytes, pool)| (bytes.as_bytes().into(), key_of(pool)));
    let fallback = spec.fallback().map(&key_of);
    // Clients cancel a query without TLS, and PostgreSQL allows that whatever its rules are. Such a
    // request must not pass a listener that asks for certificates.
    let is_guarded = spec.tls.iter().any(|it| it.client_ca.is_some());
    let cancel = fallback.filter(|_| spec.starts_tls() && !is_guarded);
    let cancel = cancel.map(|pool| (CANCEL_REQUEST.into(), pool));
    Some(Routes {
        names: names.collect(),
        fallback,
        first_bytes: first_bytes.chain(cancel).collect(),
        on_silence: spec.on_silence.as_deref().map(&key_of),
        starttls: spec.starts_tls(),
    })
}

fn termination(spec: &schema::Listener) -> Option<Termination> {
    let loaded = spec.tls.iter().flat_map(|certificate| &certificate.loaded);
    let identities: Vec<_> = loaded.map(|server| server.identity.clone()).collect();
    Termination::new(&identities)
}
