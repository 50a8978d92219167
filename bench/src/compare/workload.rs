//! The named workloads.

use crate::report::format::{Kind, Metric, Traffic};

#[derive(Clone, Copy)]
pub(super) struct Spec {
    pub(super) name: &'static str,
    pub(super) title: &'static str,
    pub(super) metric: Metric,
    pub(super) case: Case,
    /// A smaller case that also runs in each round, as the reference for [`Metric::CostGrowth`].
    pub(super) control: Option<Case>,
    /// Whether the rate is fixed at half of the fastest third-party proxy's closed-loop rate.
    pub(super) at_half_rate: bool,
}

/// The load and the number of listeners for one run.
#[derive(Clone, Copy)]
pub(super) struct Case {
    pub(super) traffic: Traffic,
    pub(super) listeners: usize,
}

pub(super) const ALL: [Spec; 13] = [
    spec("round-trip", "128-byte round trips, 256 connections", SMALL),
    spec(
        "round-trip-16k",
        "16 KiB round trips, 64 connections",
        case(Kind::RoundTrip, 64, 16384),
    ),
    spec(
        "connect",
        "A connection per request, 64 at once",
        case(Kind::Connect, 64, 128),
    ),
    spec("bulk", "Bulk, 4 streams", case(Kind::Bulk, 4, 0)),
    spec(
        "tls-handshake",
        "A full TLS handshake per request, 64 at once",
        over_tls(case(Kind::Connect, 64, 128)),
    ),
    spec(
        "tls-bulk",
        "Bulk with TLS terminated, 4 streams",
        over_tls(case(Kind::Bulk, 4, 0)),
    ),
    spec(
        "udp",
        "UDP, 128 bytes, 256 flows",
        case(Kind::Udp, 256, 128),
    ),
    spec("udp-burst", "UDP, bursts of 16 × 1,200 bytes, 16 flows", {
        let mut case = case(Kind::Udp, 16, 1200);
        case.traffic.burst = 16;
        case
    }),
    Spec {
        metric: Metric::MemoryPerConnection,
        ..spec(
            "idle",
            "9,000 idle connections",
            case(Kind::Idle, 9000, 128),
        )
    },
    Spec {
        metric: Metric::P50,
        ..spec(
            "latency",
            "128-byte round trips, 1 connection",
            case(Kind::RoundTrip, 1, 128),
        )
    },
    Spec {
        metric: Metric::P99,
        at_half_rate: true,
        ..spec("fixed-rate", "Round trips at half the top rate", SMALL)
    },
    Spec {
        metric: Metric::CostGrowth,
        control: Some(SMALL),
        ..spec(
            "scale-connections",
            "From 256 to 2,560 busy connections",
            case(Kind::RoundTrip, 2560, 128),
        )
    },
    Spec {
        metric: Metric::CostGrowth,
        control: Some(THOUSAND),
        ..spec(
            "scale-listeners",
            "From 1 to 1,000 listeners, 1,000 connections",
            Case {
                listeners: 1000,
                ..THOUSAND
            },
        )
    },
];

const SMALL: Case = case(Kind::RoundTrip, 256, 128);
const THOUSAND: Case = case(Kind::RoundTrip, 1000, 128);

const fn spec(name: &'static str, title: &'static str, case: Case) -> Spec {
    Spec {
        name,
        title,
        metric: Metric::WorkPerCpuSecond,
        case,
        control: None,
        at_half_rate: false,
    }
}

const fn over_tls(mut case: Case) -> Case {
    case.traffic.tls = true;
    case
}

const fn case(kind: Kind, connections: usize, size: usize) -> Case {
    Case {
        traffic: Traffic {
            kind,
            connections,
            size,
            burst: 1,
            rate: None,
            tls: false,
        },
        listeners: 1,
    }
}
