//! Generates Ringway's configuration files. None lets Ringway close an established connection.

use std::net::SocketAddr;

use fastrand::Rng;

use super::addresses::Addresses;
use super::mode::Mode;
use super::network;
use super::state::SoakState;

/// The weight of each direct-return backend. A weight of 0 leaves the backend out.
pub(super) type Weights = [u8; Addresses::BACKENDS];

pub(super) const EVEN: Weights = [1; Addresses::BACKENDS];

const HEALTH: &str = r#"interval = "100ms", timeout = "1h", rise = 1, fall = 2"#;

/// Returns the configuration for measuring an idle Ringway. It has no probes and no lingering
/// flows, so the same descriptors stay open every time.
pub(super) fn at_rest(state: &SoakState) -> String {
    let addresses = state.addresses;
    let backends =
        (0..Addresses::BACKENDS).map(|index| format!("\"{}\"", addresses.backend(index)));
    file(addresses, "", "100ms", backends)
        + &tls(state)
        + &routed(state, None, "100ms")
        + &direct_return(state, EVEN, "")
}

/// Returns a random configuration for use under traffic, with every backend but `without`.
pub(super) fn varied(
    state: &SoakState,
    without: Option<usize>,
    weights: Weights,
    rng: &mut Rng,
) -> String {
    const BALANCES: [&str; 5] = [
        "round_robin",
        "least_connections",
        "maglev",
        "client_ip",
        "first",
    ];
    let addresses = state.addresses;
    let balance = BALANCES[rng.usize(..BALANCES.len())];
    let settings = if rng.bool() {
        "access_log = \"/dev/null\""
    } else {
        ""
    };
    let udp_idle_timeout = format!("{}s", rng.u8(10..=20));
    let backends = (0..Addresses::BACKENDS)
        .filter(|&index| Some(index) != without)
        .map(|index| {
            let weight = if balance == "first" { 1 } else { rng.u8(1..=4) };
            format!(
                "{{ address = \"{}\", weight = {weight} }}",
                addresses.backend(index)
            )
        });
    let mut text = file(addresses, settings, &udp_idle_timeout, backends);
    text += &format!("balance = \"{balance}\"\n");
    if rng.bool() {
        text += &format!("health = {{ {HEALTH} }}\n");
    }
    if rng.bool() {
        let spare = addresses.spare();
        text += &format!(
            "[listener.spare]\nlisten = [\"tcp://{spare}\", \"udp://{spare}\"]\npool = \"backends\"\n"
        );
    }
    let health = format!(
        "health = {{ kind = \"tcp\", port = {}, {HEALTH} }}\n",
        network::PORT
    );
    text + &tls(state)
        + &routed(state, without, &udp_idle_timeout)
        + &direct_return(state, weights, &health)
}

fn tls(state: &SoakState) -> String {
    let Some(certificate) = &state.certificate else {
        return String::new();
    };
    let address = state.addresses.tls();
    let certificate = certificate.path();
    format!(
        r#"
[listener.tls]
listen = "tcp://{address}"
pool = "backends"
tls = {{ cert = {certificate:?} }}
handshake_timeout = "1h"
"#
    )
}

/// Returns the listeners and pools of the modes whose backends Ringway dials on other hosts.
fn routed(state: &SoakState, without: Option<usize>, udp_idle_timeout: &str) -> String {
    let service = |mode: Mode, address, key: &str, backend: fn(usize) -> SocketAddr| {
        if !state.modes.contains(&mode) {
            return String::new();
        }
        let backends: Vec<_> = (0..Addresses::BACKENDS)
            .filter(|&index| Some(index) != without)
            .map(|index| backend(index).to_string())
            .collect();
        format!(
            r#"
[listener.{mode}]
listen = ["tcp://{address}", "udp://{address}"]
{key}
pool = "{mode}"
udp_idle_timeout = "{udp_idle_timeout}"

[pool.{mode}]
backends = {backends:?}
connect_timeout = "1h"
passive_health = {{ fall = 3, duration = "300ms" }}
"#
        )
    };
    service(
        Mode::Transparent,
        network::TRANSPARENT,
        "mode = \"transparent\"",
        network::backend,
    ) + &service(
        Mode::Offload,
        network::OFFLOAD,
        "offload = \"auto\"",
        network::offload_backend,
    )
}

fn direct_return(state: &SoakState, weights: Weights, health: &str) -> String {
    if !state.modes.contains(&Mode::DirectReturn) {
        return String::new();
    }
    let address = network::VIP;
    let backends: Vec<_> = (0..Addresses::BACKENDS)
        .filter(|&index| weights[index] > 0)
        .map(|index| {
            let ip = network::backend(index).ip();
            format!("{{ address = \"{ip}\", weight = {} }}", weights[index])
        })
        .collect();
    let backends = backends.join(", ");
    format!(
        r#"
[listener.direct]
listen = ["tcp://{address}", "udp://{address}"]
mode = "direct_return"
pool = "direct"

[pool.direct]
backends = [{backends}]
{health}"#
    )
}

/// Returns the common part of a configuration, which ends inside the pool's table. Its timeouts are
/// long because the soak has its own.
fn file(
    addresses: Addresses,
    settings: &str,
    udp_idle_timeout: &str,
    backends: impl Iterator<Item = String>,
) -> String {
    let listener = |name, address| {
        format!(
            "[listener.{name}]\nlisten = [\"tcp://{address}\", \"udp://{address}\"]\n\
             udp_idle_timeout = \"{udp_idle_timeout}\""
        )
    };
    let front = listener("front", addresses.front());
    let outer = listener("outer", addresses.outer());
    let inner = listener("inner", addresses.inner());
    let inner_address = addresses.inner();
    let backends = backends.collect::<Vec<_>>().join(", ");
    format!(
        r#"drain_timeout = "1h"
{settings}
{front}
pool = "backends"

{outer}
pool = "inner"
send_proxy = "v2"
send_proxy_udp = "every"

{inner}
pool = "backends"
accept_proxy_from = "127.0.0.0/8"
handshake_timeout = "1h"

[pool.inner]
backends = "{inner_address}"
connect_timeout = "1h"

[pool.backends]
backends = [{backends}]
connect_timeout = "1h"
passive_health = {{ fall = 3, duration = "300ms" }}
"#
    )
}
