//! What a workload's table comes to, in sentences, for the terminal and the page.

use super::format::{Comparison, Kind, Score, Spread, Workload};

pub(super) const BUSY: &str = "In the tables, \"busy\" is the share of its one core that a proxy \
    used. If that is well under 100%, something else set the pace.";

/// Names the winner, or says that the rounds do not show one. Returns `None` for a single proxy.
///
/// The leader wins if its ratio to each other proxy, round by round, has both quartiles above 1.
pub(super) fn winner(workload: &Workload) -> Option<String> {
    let by_ratio = |a: &&Score, b: &&Score| a.ratio.median.total_cmp(&b.ratio.median);
    let leader = workload.proxies.iter().max_by(by_ratio)?;
    let others = workload.proxies.iter().filter(|it| it.name != leader.name);
    let leads = others.filter_map(|it| Some((&*it.name, Spread::of(workload.ratios(leader, it))?)));
    let leads = Vec::from_iter(leads);
    let (next, lead) = leads
        .iter()
        .min_by(|a, b| a.1.median.total_cmp(&b.1.median))?;
    let close = leads.iter().filter(|(_, lead)| lead.q1 <= 1.0);
    let close = Vec::from_iter(close.map(|&(name, _)| name));
    let (name, times) = (&leader.name, lead.median);
    Some(if !close.is_empty() {
        format!("too close to call between {name} and {}", close.join(", "))
    } else if leader.rounds.len() == 1 {
        format!("{name} leads, {times:.2}× against {next}, but one round shows no spread")
    } else {
        format!("{name} wins, {times:.2}× against {next}")
    })
}

/// Says why a proxy of the comparison has no row in this workload.
pub(super) fn absences(comparison: &Comparison, workload: &Workload) -> Vec<String> {
    let is_absent = |name: &&String| workload.proxies.iter().all(|it| it.name != **name);
    let absent = comparison.versions.keys().filter(is_absent);
    let explain = |name: &String| match workload.traffic.kind {
        Kind::Udp if name == "haproxy" => {
            "haproxy is missing, since its community edition forwards no plain UDP".to_owned()
        }
        _ => format!("{name} did not run this workload"),
    };
    absent.map(explain).collect()
}

#[cfg(test)]
mod tests {
    use super::super::format::{Body, Document};
    use super::*;

    /// The verdict if HAProxy does 100 operations in each round, and nginx these.
    fn verdict(nginx: [u64; 5]) -> String {
        let sample = || {
            let document = Document::parse(include_str!("../../tests/samples/compare-v1.json"));
            let Body::Compare(mut comparison) = document.unwrap().body else {
                panic!("the sample is a comparison");
            };
            comparison.workloads.remove(0)
        };
        let mut workload = sample();
        for (proxy, counts) in workload.proxies.iter_mut().zip([[100; 5], nginx]) {
            let round = |operations| {
                let mut round = sample().proxies.remove(0).rounds.remove(0);
                round.run.outcome.operations = operations;
                round
            };
            proxy.rounds = counts.map(round).into();
            proxy.ratio = Spread::of(counts.map(|count| count as f64 / 100.0)).unwrap();
        }
        winner(&workload).unwrap()
    }

    #[test]
    fn a_winner_needs_both_quartiles_on_its_side() {
        assert_eq!(
            verdict([90, 110, 120, 130, 140]),
            "nginx wins, 1.20× against haproxy"
        );
        assert_eq!(verdict([50; 5]), "haproxy wins, 2.00× against nginx");
        assert_eq!(
            verdict([90, 95, 120, 130, 140]),
            "too close to call between nginx and haproxy"
        );
    }
}
