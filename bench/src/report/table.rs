//! The cells of a workload's table, shared by the terminal and the page.

use super::format::{Kind, Latency, Metric, Run, Score, Workload};
use crate::units;

/// A row of headings, then a row for each proxy.
pub(super) fn rows(workload: &Workload) -> Vec<Vec<String>> {
    let columns: Vec<_> = workload
        .proxies
        .iter()
        .map(|proxy| cells(workload, proxy))
        .collect();
    let headings = columns
        .first()
        .into_iter()
        .flatten()
        .map(|(heading, _)| (*heading).into());
    let mut rows = vec![headings.collect()];
    rows.extend(
        columns
            .into_iter()
            .map(|row| row.into_iter().map(|(_, cell)| cell).collect()),
    );
    rows
}

/// What the ratio column means.
pub(super) fn caption(workload: &Workload) -> String {
    let metric = workload.metric.describe(workload.traffic.kind);
    let rounds = match workload
        .proxies
        .first()
        .map_or(0, |proxy| proxy.rounds.len())
    {
        1 => "1 round".into(),
        rounds => format!("medians of {rounds} rounds"),
    };
    format!(
        "{metric} against {}; above 1 is better; {rounds}",
        workload.baseline
    )
}

fn cells(workload: &Workload, proxy: &Score) -> Vec<(&'static str, String)> {
    let (kind, metric, ratio) = (workload.traffic.kind, workload.metric, proxy.ratio);
    let median = |of: &dyn Fn(&Run) -> Option<f64>, format: &dyn Fn(f64) -> String| {
        proxy
            .median(|round| of(&round.run))
            .map_or("-".into(), format)
    };
    let latency =
        |pick: fn(Latency) -> f64| median(&|run| run.outcome.latency_us.map(pick), &units::micros);
    let work = |value| kind.format_work(value);
    let percent = |share| format!("{:.0}%", 100.0 * share);
    let cost = |run: &Run| Some(1e6 / run.work_per_cpu_second(kind));

    let mut cells = vec![("proxy", proxy.name.clone())];
    cells.extend(match proxy.name == workload.baseline {
        true => [("ratio", "1".into()), ("quartiles", "-".into())],
        false => [
            ("ratio", format!("{:.2}×", ratio.median)),
            ("quartiles", format!("{:.2}–{:.2}", ratio.q1, ratio.q3)),
        ],
    });
    match metric {
        Metric::MemoryPerConnection => cells.extend([
            ("per connection", metric.format(proxy.value.median, kind)),
            (
                "memory at start",
                median(
                    &|run| Some(run.usage.resident_bytes_before as f64),
                    &units::bytes,
                ),
            ),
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
    if kind != Kind::Idle {
        cells.extend([
            (
                "per second",
                median(&|run| Some(run.outcome.throughput(kind)), &work),
            ),
            ("busy", median(&|run| Some(run.proxy_busy()), &percent)),
        ]);
    }
    if !matches!(kind, Kind::Idle | Kind::Bulk) {
        cells.extend([
            ("p50", latency(|latency| latency.p50)),
            ("p99", latency(|latency| latency.p99)),
            ("p99.9", latency(|latency| latency.p99_9)),
        ]);
    }
    cells.extend([
        (
            "memory",
            median(&|run| Some(run.usage.resident_bytes as f64), &units::bytes),
        ),
        (
            "errors",
            proxy.total(|outcome| outcome.errors.total()).to_string(),
        ),
    ]);
    if kind == Kind::Udp {
        cells.push((
            "lost",
            proxy.total(|outcome| outcome.datagrams.lost).to_string(),
        ));
    }
    cells
}
