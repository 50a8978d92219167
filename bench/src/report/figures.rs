//! Computes and labels the figures of stored results.

use super::format::{Kind, Metric, Outcome, Round, Run, Score, Spread, Traffic, Workload};
use crate::units;

/// The busy share above which a core counts as saturated.
pub(crate) const SATURATED: f64 = 0.9;

impl Kind {
    /// The unit in which this kind of traffic counts work.
    pub(crate) fn unit(self) -> &'static str {
        match self {
            Self::RoundTrip => "round trips",
            Self::Connect | Self::Idle => "connections",
            Self::Bulk => "bytes",
            Self::Udp => "datagrams",
        }
    }

    pub(crate) fn format_work(self, work: f64) -> String {
        match self {
            Self::Bulk => units::bytes(work),
            _ => units::count(work),
        }
    }
}

impl Traffic {
    pub(crate) fn describe(&self) -> String {
        let Self {
            connections,
            size,
            burst,
            ..
        } = self;
        let of = |noun| match connections {
            1 => format!("1 {noun}"),
            _ => format!("{connections} {noun}s"),
        };
        let what = match self.kind {
            Kind::RoundTrip => format!("{size}-byte round trips on {}", of("connection")),
            Kind::Connect => format!("a connection per {size}-byte request, {connections} at once"),
            Kind::Bulk => format!("bulk on {}", of("stream")),
            Kind::Udp if *burst == 1 => format!("{size}-byte datagrams on {}", of("flow")),
            Kind::Udp => format!("bursts of {burst} × {size} bytes on {}", of("flow")),
            Kind::Idle => of("idle connection"),
        };
        let what = if self.tls { what + " over TLS" } else { what };
        match self.rate {
            Some(rate) => format!("{what}, {rate} a second"),
            None => what,
        }
    }
}

impl Outcome {
    pub(crate) fn work(&self, kind: Kind) -> f64 {
        match kind {
            Kind::Bulk => self.bytes as f64,
            _ => self.operations as f64,
        }
    }

    pub(crate) fn throughput(&self, kind: Kind) -> f64 {
        self.work(kind) / self.seconds
    }

    pub(crate) fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.generator_busy > SATURATED {
            warnings.push(format!(
                "the generator was the limit (a thread was {:.0}% busy); raise --threads",
                100.0 * self.generator_busy
            ));
        }
        if self.missed > 0 {
            warnings.push(format!(
                "the rate was not kept: {} operations never started, and are in the latency \
                 with the time that they had waited",
                self.missed
            ));
        }
        warnings
    }
}

impl Run {
    pub(crate) fn work_per_cpu_second(&self, kind: Kind) -> f64 {
        self.outcome.work(kind).max(1.0) / self.usage.cpu_seconds.max(1e-9)
    }

    pub(crate) fn proxy_busy(&self) -> f64 {
        self.usage.cpu_seconds / self.outcome.seconds
    }
}

impl Round {
    pub(crate) fn runs(&self) -> impl Iterator<Item = &Run> {
        [&self.run].into_iter().chain(&self.control)
    }
}

impl Metric {
    /// Computes the metric for one round. The result is above zero, so that ratios can be taken.
    pub(crate) fn of(self, round: &Round, traffic: &Traffic) -> f64 {
        let Run { outcome, usage } = &round.run;
        let efficiency = round.run.work_per_cpu_second(traffic.kind);
        // With no reply at all, the wait was at least the whole window.
        let silence = outcome.seconds * 1e6;
        match self {
            Self::WorkPerCpuSecond => efficiency,
            Self::MemoryPerConnection => {
                let growth = usage
                    .resident_bytes
                    .saturating_sub(usage.resident_bytes_before);
                (growth as f64 / traffic.connections as f64).max(1.0)
            }
            Self::P50 => outcome.latency_us.map_or(silence, |latency| latency.p50),
            Self::P99 => outcome.latency_us.map_or(silence, |latency| latency.p99),
            Self::CostGrowth => round.control.as_ref().map_or(1.0, |control| {
                control.work_per_cpu_second(traffic.kind) / efficiency
            }),
        }
    }

    /// How many times better `value` is than `baseline`.
    pub(crate) fn advantage(self, value: f64, baseline: f64) -> f64 {
        match self {
            Self::WorkPerCpuSecond => value / baseline,
            _ => baseline / value,
        }
    }

    pub(crate) fn describe(self, kind: Kind) -> String {
        match self {
            Self::WorkPerCpuSecond => format!("{} per CPU-second", kind.unit()),
            Self::MemoryPerConnection => "resident memory per connection".into(),
            Self::P50 => "median latency".into(),
            Self::P99 => "p99 latency".into(),
            Self::CostGrowth => "growth in CPU per round trip".into(),
        }
    }

    pub(crate) fn format(self, value: f64, kind: Kind) -> String {
        match self {
            Self::WorkPerCpuSecond => kind.format_work(value),
            Self::MemoryPerConnection => units::bytes(value),
            Self::P50 | Self::P99 => units::micros(value),
            Self::CostGrowth => format!("{value:.2}×"),
        }
    }
}

impl Workload {
    /// How many times better `proxy` did than `other`, in each round.
    pub(crate) fn ratios(&self, proxy: &Score, other: &Score) -> Vec<f64> {
        let value = |round| self.metric.of(round, &self.traffic);
        let pairs = proxy.rounds.iter().zip(&other.rounds);
        pairs
            .map(|(own, base)| self.metric.advantage(value(own), value(base)))
            .collect()
    }

    /// The median of a proxy's ratios to the baseline, in work per second of every core's time.
    pub(crate) fn machine_ratio(&self, proxy: &Score) -> Option<f64> {
        let baseline = self.proxies.iter().find(|it| it.name == self.baseline)?;
        let efficiency = |Round { run, .. }: &Round| {
            let work = run.outcome.work(self.traffic.kind).max(1.0);
            Some(work / run.usage.machine_cpu_seconds?.max(1e-9))
        };
        let pairs = proxy.rounds.iter().zip(&baseline.rounds);
        let ratios = pairs.filter_map(|(own, base)| Some(efficiency(own)? / efficiency(base)?));
        Spread::of(ratios).map(|ratios| ratios.median)
    }
}

impl Score {
    pub(crate) fn median(&self, of: impl Fn(&Round) -> Option<f64>) -> Option<f64> {
        Spread::of(self.rounds.iter().filter_map(of)).map(|spread| spread.median)
    }

    /// A count summed over every run, the controls included.
    pub(crate) fn total(&self, of: impl Fn(&Outcome) -> u64) -> u64 {
        let runs = self.rounds.iter().flat_map(Round::runs);
        runs.map(|run| of(&run.outcome))
            .fold(0, u64::saturating_add)
    }
}

impl Spread {
    pub(crate) fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<_> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let last = values.len().checked_sub(1)?;
        let quantile = |share: f64| {
            let rank = share * last as f64;
            let (below, above) = (values[rank.floor() as usize], values[rank.ceil() as usize]);
            below + (above - below) * rank.fract()
        };
        Some(Self {
            min: values[0],
            q1: quantile(0.25),
            median: quantile(0.5),
            q3: quantile(0.75),
            max: values[last],
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quartiles_are_interpolated() {
        let expected = Spread {
            min: 1.0,
            q1: 1.75,
            median: 2.5,
            q3: 3.25,
            max: 4.0,
        };
        assert_eq!(Spread::of([4.0, 1.0, 3.0, 2.0]), Some(expected));
        assert_eq!(Spread::of([]), None);
    }
}
