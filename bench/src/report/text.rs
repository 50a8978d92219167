//! Results for a terminal.

use std::collections::BTreeMap;

use super::format::{Body, Comparison, Datagrams, Document, Errors, Footprint, Kind, Load, Soak};
use super::{table, verdict};
use crate::units;

pub(super) fn render(document: &Document) -> String {
    let lines = match &document.body {
        Body::Load(results) => load(results),
        Body::Compare(results) => comparison(document, results),
        Body::Soak(results) => soak(results),
    };
    // A stored file is untrusted, so strip the control characters that could steer the terminal.
    let plain = |line: String| line.replace(char::is_control, " ").trim_end().to_owned() + "\n";
    lines.into_iter().map(plain).collect()
}

/// Where and how a comparison ran.
pub(super) fn environment(document: &Document, comparison: &Comparison) -> Vec<String> {
    let machine = &document.machine;
    let cpus = Vec::from_iter(comparison.generator_cpus.iter().map(usize::to_string));
    let means_veth = |argument: &String| argument == "--veth" || argument == "--direct-return";
    let network = if comparison.arguments.iter().any(means_veth) {
        "veth with reno".into()
    } else {
        format!("loopback with {}", machine.congestion_control)
    };
    let mut lines = vec![
        format!(
            "{}, {} cores, Linux {}, {}",
            machine.cpu, machine.cores, machine.kernel, document.finished_at
        ),
        format!(
            "{network}; proxy on core {}, generator and backend on {}; rounds of {} s",
            comparison.proxy_cpu,
            cpus.join(", "),
            comparison.round_seconds
        ),
    ];
    for (name, version) in &comparison.versions {
        lines.push(format!("{name}: {version}"));
    }
    lines
}

fn load(load: &Load) -> Vec<String> {
    let kind = load.traffic.kind;
    let outcome = &load.outcome;
    let mut lines = vec![format!(
        "{} to {} for {:.1} s",
        load.traffic.describe(),
        load.targets.join(", "),
        outcome.seconds
    )];
    let bytes = outcome.bytes as f64 / outcome.seconds;
    let payload = format!(
        "{}/s ({}bit/s) received",
        units::bytes(bytes),
        units::count(8.0 * bytes)
    );
    lines.push(match kind {
        Kind::Idle => row("survived", format!("{} connections", outcome.operations)),
        Kind::Bulk => row("throughput", payload),
        _ => {
            let rate = units::count(outcome.throughput(kind));
            row("throughput", format!("{rate} {}/s, {payload}", kind.unit()))
        }
    });
    if let Some(latency) = outcome.latency_us {
        let points = [
            ("p50", latency.p50),
            ("p90", latency.p90),
            ("p99", latency.p99),
            ("p99.9", latency.p99_9),
            ("max", latency.max),
        ];
        let points = points.map(|(name, value)| format!("{name} {}", units::micros(value)));
        lines.push(row("latency", points.join(", ")));
    }
    if kind == Kind::Udp {
        let Datagrams {
            sent,
            lost,
            reordered,
            duplicated,
        } = outcome.datagrams;
        let counts =
            format!("{sent} sent, {lost} lost, {reordered} reordered, {duplicated} duplicated");
        lines.push(row("datagrams", counts));
    }
    let Errors {
        connect,
        closed,
        timeout,
        corrupt,
    } = outcome.errors;
    let counts =
        format!("{connect} connect, {closed} closed, {timeout} timeout, {corrupt} corrupt");
    lines.push(row("errors", counts));
    if let Some(error) = &outcome.first_error {
        lines.push(row("first error", error.clone()));
    }
    for warning in &load.warnings {
        lines.push(format!("warning: {warning}"));
    }
    lines
}

fn comparison(document: &Document, comparison: &Comparison) -> Vec<String> {
    let mut lines = environment(document, comparison);
    for workload in &comparison.workloads {
        lines.push(String::new());
        lines.push(format!("{}: {}", workload.name, workload.title));
        lines.push(format!("  ratio: {}", table::caption(workload)));
        lines.extend(align(&table::rows(workload)));
        let remarks = verdict::winner(workload)
            .into_iter()
            .chain(verdict::absences(comparison, workload));
        lines.extend(remarks.map(|remark| format!("  {remark}")));
        for proxy in workload.proxies.iter().filter(|it| !it.settings.is_empty()) {
            lines.push(format!("  {}: {}", proxy.name, proxy.settings.join("; ")));
        }
        for warning in &workload.warnings {
            lines.push(format!("  warning: {warning}"));
        }
    }
    lines.extend([String::new(), verdict::BUSY.to_owned()]);
    for warning in &comparison.warnings {
        lines.push(format!("warning: {warning}"));
    }
    lines
}

fn soak(soak: &Soak) -> Vec<String> {
    let tally = &soak.tally;
    let by_fault = |counts: &BTreeMap<String, u64>| {
        if counts.is_empty() {
            return "none".into();
        }
        let cell = |(fault, count)| format!("{fault} {count}");
        Vec::from_iter(counts.iter().map(cell)).join(", ")
    };
    let bytes = units::bytes(tally.bytes as f64);
    let mut lines = vec![
        format!(
            "ringway {} on {}, with --seed {}",
            soak.version, soak.engine, soak.seed
        ),
        row("faults", by_fault(&tally.faults)),
        row(
            "connections",
            format!("{} whole, with {bytes}", tally.connections),
        ),
        row("  cut by", by_fault(&tally.connections_cut)),
        row("datagrams", format!("{} echoed", tally.datagrams)),
        row("  lost to", by_fault(&tally.datagrams_lost)),
    ];
    if tally.most_offloaded > 0 {
        lines.push(row(
            "offloaded",
            format!("up to {} at once", tally.most_offloaded),
        ));
    }
    lines.push(String::new());
    if !tally.modes.is_empty() {
        let headings = ["mode", "whole connections", "their bytes", "datagrams"];
        let mut rows = vec![headings.map(String::from).to_vec()];
        rows.extend(tally.modes.iter().map(|(mode, delivered)| {
            vec![
                mode.clone(),
                delivered.connections.to_string(),
                units::bytes(delivered.bytes as f64),
                delivered.datagrams.to_string(),
            ]
        }));
        lines.extend(align(&rows));
        lines.push(String::new());
    }
    let cells = |it: Footprint| {
        [
            it.descriptors.to_string(),
            units::bytes(it.memory_bytes as f64),
        ]
    };
    let blank = || [String::new(), String::new()];
    let headings = [
        "traffic",
        "process",
        "descriptors at rest",
        "memory at rest",
        "peak descriptors",
        "peak memory",
    ];
    let mut rows = vec![
        headings.map(String::from).to_vec(),
        [["0 s".into(), String::new()], cells(soak.at_start), blank()].concat(),
    ];
    let mut seconds = 0.0;
    for leg in &soak.legs {
        seconds += leg.seconds;
        let when = [format!("{seconds:.0} s"), leg.pid.to_string()];
        rows.push([when, cells(leg.at_rest), cells(leg.peak)].concat());
    }
    lines.extend(align(&rows));
    lines.push(String::new());
    for failure in &tally.failures {
        lines.push(format!("FAILED {failure}"));
    }
    if tally.failures.is_empty() {
        lines
            .push("passed: nothing corrupt or unexplained; descriptors and memory are flat".into());
    }
    lines
}

fn row(name: &str, value: String) -> String {
    format!("  {name:<12}{value}")
}

fn align(rows: &[Vec<String>]) -> Vec<String> {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let pad = |(column, cell): (usize, &String)| {
        let padding = " ".repeat(width(column).unwrap_or(0) - cell.chars().count());
        match column {
            0 => format!("  {cell}{padding}"),
            _ => format!("  {padding}{cell}"),
        }
    };
    rows.iter()
        .map(|row| row.iter().enumerate().map(pad).collect())
        .collect()
}
