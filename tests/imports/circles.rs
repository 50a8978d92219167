//! Builds the graph of imports between sibling modules, and finds its circles.

use std::collections::{BTreeMap, BTreeSet};

use crate::modules::{Crate, ModulePath};

/// For each module, the siblings that it imports, each with one `use` as evidence.
type Graph = BTreeMap<ModulePath, BTreeMap<ModulePath, String>>;

/// Describes each set of siblings that all reach each other, with the imports between them.
pub(crate) fn find(source: &Crate) -> Vec<String> {
    let graph = sibling_graph(source);
    let mut circles = BTreeSet::new();
    for module in graph.keys() {
        let mut circle = reachable(&graph, module);
        circle.retain(|other| reachable(&graph, other).contains(module));
        if !circle.is_empty() {
            circles.insert(circle);
        }
    }
    circles
        .iter()
        .map(|circle| describe(&graph, circle))
        .collect()
}

fn sibling_graph(source: &Crate) -> Graph {
    let mut graph = Graph::new();
    for (from, module) in &source.modules {
        for import in &module.imports {
            for to in source.resolve(from, &import.path).unwrap_or_default() {
                // The siblings are where the two paths part. A module's path and its ancestor's never do.
                let Some(depth) = from.iter().zip(&to).position(|(a, b)| a != b) else {
                    continue;
                };
                let evidence =
                    format!("crate::{} uses {}", from.join("::"), import.path.join("::"));
                let edges = graph.entry(from[..=depth].to_vec()).or_default();
                edges.entry(to[..=depth].to_vec()).or_insert(evidence);
            }
        }
    }
    graph
}

/// Returns the modules that one or more imports lead to from `start`.
fn reachable<'a>(graph: &'a Graph, start: &'a ModulePath) -> BTreeSet<&'a ModulePath> {
    let mut reached = BTreeSet::new();
    let mut pending = vec![start];
    while let Some(module) = pending.pop() {
        for next in graph.get(module).into_iter().flat_map(BTreeMap::keys) {
            if reached.insert(next) {
                pending.push(next);
            }
        }
    }
    reached
}

fn describe(graph: &Graph, circle: &BTreeSet<&ModulePath>) -> String {
    let names = Vec::from_iter(circle.iter().map(|module| module.last().unwrap().as_str()));
    let mut text = format!("a circle of {}\n", names.join(", "));
    for (to, evidence) in circle.iter().flat_map(|&module| &graph[module]) {
        if circle.contains(to) {
            text += &format!("    {evidence}\n");
        }
    }
    text
}
