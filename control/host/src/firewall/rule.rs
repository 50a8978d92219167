//! A firewall rule, reduced to what decides whether it can drop the packets that we care about.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;

// The bits of `ct state`.
pub(super) const INVALID: u128 = 1;
pub(super) const NEW: u128 = 1 << 3;
pub(super) const UNTRACKED: u128 = 1 << 6;
/// iptables counts DNAT among the states. This bit lies beyond the 32 that nftables compares.
pub(super) const STATE_DNAT: u128 = 1 << 32;

// The bits of `ct status`.
pub(super) const STATUS_SNAT: u128 = 1 << 4;
pub(super) const STATUS_DNAT: u128 = 1 << 5;

#[derive(Clone, Debug)]
pub(super) struct Rule {
    pub(super) matches: Vec<Match>,
    pub(super) verdict: Verdict,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Verdict {
    Accept,
    /// Drops or rejects the packet, or queues it for a program that may.
    Drop,
    Return,
    Jump(String),
    Goto(String),
}

/// One condition of a rule.
#[derive(Clone, Debug)]
pub(super) struct Match {
    pub(super) test: Test,
    pub(super) is_negated: bool,
}

#[derive(Clone, Debug)]
pub(super) enum Test {
    /// The field's value under `mask` is in one of the ranges.
    Field {
        field: Field,
        mask: u128,
        ranges: Values,
    },
    /// The answer is the same for all of our packets.
    Known(Truth),
    /// The test is of a kind that we do not read, such as a look-up in an IP set.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Field {
    CtState,
    CtStatus,
    Mark,
    Protocol,
    Source,
    Destination,
    DestinationPort,
    TcpFlags,
}

pub(super) type Values = Vec<RangeInclusive<u128>>;

/// Whether a condition holds for none, some or all of a class of packets.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Truth {
    Never,
    Sometimes,
    Always,
}

/// A class of packets.
#[derive(Clone)]
pub(super) struct Packets {
    /// The values that each field may have. A test of any other field counts as unknown.
    pub(super) fields: Vec<(Field, Values)>,
    /// The answer to an unknown test.
    pub(super) unknown: Truth,
}

impl Rule {
    pub(super) fn applies_to(&self, packets: &Packets) -> Truth {
        let truths = self.matches.iter().map(|it| it.holds_for(packets));
        truths.min().unwrap_or(Truth::Always)
    }
}

impl Match {
    pub(super) const UNKNOWN: Self = Self::new(Test::Unknown, false);
    /// A test for something that ordinary traffic lacks, such as a routing header.
    pub(super) const NEVER: Self = Self::new(Test::Known(Truth::Never), false);

    pub(super) const fn new(test: Test, is_negated: bool) -> Self {
        Self { test, is_negated }
    }

    pub(super) fn masked(field: Field, mask: u128, value: u128, is_negated: bool) -> Self {
        let ranges = vec![value..=value];
        Self::new(
            Test::Field {
                field,
                mask,
                ranges,
            },
            is_negated,
        )
    }

    pub(super) fn within(field: Field, ranges: Values, is_negated: bool) -> Self {
        let mask = u128::MAX;
        Self::new(
            Test::Field {
                field,
                mask,
                ranges,
            },
            is_negated,
        )
    }

    /// Tests the name of the input or the output device. Traffic between pods and their clients may
    /// pass any device but loopback and Docker's bridges.
    pub(super) fn device(name: &[u8], is_negated: bool) -> Self {
        let name = name.split(|&byte| byte == 0).next().unwrap_or_default();
        let is_docker_id = |id: &[u8]| id.len() == 12 && id.iter().all(u8::is_ascii_hexdigit);
        let is_foreign = matches!(name, b"lo" | b"docker0" | b"docker_gwbridge")
            || name.strip_prefix(b"br-").is_some_and(is_docker_id);
        let truth = if is_foreign {
            Truth::Never
        } else {
            Truth::Sometimes
        };
        Self::new(Test::Known(truth), is_negated)
    }

    pub(super) fn tests(&self, wanted: Field) -> bool {
        matches!(self.test, Test::Field { field, .. } if field == wanted)
    }

    fn holds_for(&self, packets: &Packets) -> Truth {
        let truth = match &self.test {
            Test::Known(truth) => *truth,
            Test::Unknown => packets.unknown,
            Test::Field {
                field,
                mask,
                ranges,
            } => match packets.fields.iter().find(|(known, _)| known == field) {
                Some((_, values)) => overlap(values, *mask, ranges),
                None => packets.unknown,
            },
        };
        match truth {
            Truth::Never if self.is_negated => Truth::Always,
            Truth::Always if self.is_negated => Truth::Never,
            _ => truth,
        }
    }
}

impl Packets {
    /// Returns all packets, for which each unknown test gives `unknown`.
    pub(super) fn new(unknown: Truth) -> Self {
        let fields = Vec::new();
        Self { fields, unknown }
    }

    /// Narrows the class to the packets whose `field` has one of these values.
    pub(super) fn with(self, field: Field, values: impl IntoIterator<Item = u128>) -> Self {
        self.within(field, values.into_iter().map(|it| it..=it).collect())
    }

    /// Narrows the class to the packets whose address `field` is in one of these networks.
    pub(super) fn in_networks(self, field: Field, networks: &[IpNet]) -> Self {
        let range = |network: &IpNet| number(network.network())..=number(network.broadcast());
        self.within(field, networks.iter().map(range).collect())
    }

    fn within(mut self, field: Field, values: Values) -> Self {
        if !values.is_empty() {
            self.fields.push((field, values));
        }
        self
    }
}

/// Reads up to 16 bytes in network byte order.
pub(super) fn big_endian(bytes: &[u8]) -> u128 {
    let step = |number: u128, &byte| number << 8 | u128::from(byte);
    bytes.iter().fold(0, step)
}

fn number(ip: IpAddr) -> u128 {
    match ip {
        IpAddr::V4(ip) => ip.to_bits().into(),
        IpAddr::V6(ip) => ip.to_bits(),
    }
}

/// Says how many of `values` are in `ranges` under `mask`. Masking the two ends of a range is exact
/// for a single value, and for a mask that is a prefix.
fn overlap(values: &Values, mask: u128, ranges: &Values) -> Truth {
    let masked = || values.iter().map(|it| (it.start() & mask, it.end() & mask));
    let is_inside = |(first, last)| {
        let mut ranges = ranges.iter();
        ranges.any(|range| range.contains(&first) && range.contains(&last))
    };
    let touches = |(first, last)| {
        let mut ranges = ranges.iter();
        ranges.any(|range| *range.start() <= last && first <= *range.end())
    };
    if masked().all(is_inside) {
        Truth::Always
    } else if masked().any(touches) {
        Truth::Sometimes
    } else {
        Truth::Never
    }
}
