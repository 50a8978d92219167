//! The cells of a workload's table, shared by the terminal and the page.

use super::format::{Kind, Latency, Metric, Run, Score, Usage, Workload};
use crate::units;

/// A row of headings, then a row for each proxy.
pub(super) fn rows(workload: &Workload) -> Vec<Vec<String>> {
    let mut rows = Vec::new();
    for proxy in &workload.proxies {
        let (headings, row): (Vec<_>, _) = cells(workload, proxy).into_iter().unzip();
        if rows.is_empty() {
            rows.push(headings.into_iter().map(String::from).collect());
        }
        rows.push(row);
    }
    rows
}

/// What the ratio column means.
pub(super) fn caption(workload: &Workload) -> String {
    let metric = workload.metric.describe(workload.traffic.kind);
    let first = workload.proxies.first();
    let rounds = match first.map_or(0, |proxy| proxy.rounds.len()) {
        1 => "1 round".into(),
        rounds => format!("medians of {rounds} rounds"),
    };
    format!(
        "{metric} against {}; above 1 is better; {rounds}",
        workload.baseline
    )
}

fn cells(workload: &Workload, proxy: &Score) -> Vec<(&'static str, String)> {
    let kind = workload.traffic.kind;
    let metric = workload.metric;
    let ratio = proxy.ratio;
    let median = |of: &dyn Fn(&Run) -> Option<f64>, format: &dyn Fn(f64) -> String| {
        proxy
            .median(|round| of(&round.run))
            .map_or("-".into(), format)
    };
    let latency =
        |pick: fn(Latency) -> f64| median(&|run| run.outcome.latency_us.map(pick), &units::micros);
    let memory =
        |pick: fn(Usage) -> u64| median(&|run| Some(pick(run.usage) as f64), &units::bytes);
    let work = |value| kind.format_work(value);
    let percent = |share| format!("{:.0}%", 100.0 * share);
    let cost = |run: &Run| Some(1e6 / run.work_per_cpu_second(kind));

    let mut cells = vec![("proxy", proxy.name.clone())];
    if proxy.name == workload.baseline {
        cells.extend([("ratio", "1".into()), ("quartiles", "-".into())]);
    } else {
        cells.extend([
            ("ratio", format!("{:.2}×", ratio.median)),
            ("quartiles", format!("{:.2}–{:.2}", ratio.q1, ratio.q3)),
        ]);
    }
    match metric {
        Metric::MemoryPerConnection => cells.extend([
            ("per connection", metric.format(proxy.value.median, kind)),
            ("memory at start", memory(|it| it.resident_bytes_before)),
        ]),
        Metric::CostGrowth => {
            let small = proxy.median(|round| cost(round.control.as_ref()?));
            cells.extend([
                ("growth", metric.format(proxy.value.median, kind)),
                ("CPU, few", small.map_or("-".into(), units::micros)),
                ("CPU, many", median(&cost, &units::micros)),
            ]);
        }
        _ => cells.push((
            "per CPU-s",
            median(&|run| Some(run.work_per_cpu_second(kind)), &work),
        )),
    }
    if let (Metric::WorkPerCpuSecond, Some(ratio)) = (metric, workload.machine_ratio(proxy)) {
        cells.push(("whole machine", format!("{ratio:.2}×")));
    }
    if kind != Kind::Idle {
        let throughput = median(&|run| Some(run.outcome.throughput(kind)), &work);
        cells.push(("per second", throughput));
        cells.push(("busy", median(&|run| Some(run.proxy_busy()), &percent)));
    }
    let is_counted = |proxy: &Score| proxy.rounds.iter().any(|it| it.run.usage.packets.is_some());
    if metric == Metric::WorkPerCpuSecond && workload.proxies.iter().any(is_counted) {
        let (headings, unit) = match kind {
            Kind::Bulk => (["packets/MiB", "wake-ups/MiB"], f64::from(1 << 20)),
            _ => (["packets/op", "wake-ups/op"], 1.0),
        };
        let each = |pick: fn(Usage) -> Option<u64>| {
            let of = |run: &Run| Some(pick(run.usage)? as f64 / run.outcome.work(kind).max(1.0));
            median(&of, &|count| format!("{:.2}", count * unit))
        };
        let counts = [each(|it| it.packets), each(|it| it.wake_ups)];
        cells.extend(headings.into_iter().zip(counts));
    }
    if !matches!(kind, Kind::Idle | Kind::Bulk) {
        cells.extend([
            ("p50", latency(|latency| latency.p50)),
            ("p99", latency(|latency| latency.p99)),
            ("p99.9", latency(|latency| latency.p99_9)),
        ]);
    }
    let errors = proxy.total(|outcome| outcome.errors.total());
    cells.push(("memory", memory(|it| it.resident_bytes)));
    cells.push(("errors", errors.to_string()));
    if kind == Kind::Udp {
        let lost = proxy.total(|outcome| outcome.datagrams.lost);
        cells.push(("lost", lost.to_string()));
    }
    cells
}
