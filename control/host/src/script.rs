//! The nftables commands that lead from one version of a table to the next.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Arc;

use crate::lock::MARKER_CHAIN;
use crate::nftables::Contents;
use crate::{Chain, Element, Family, NftExpr, Set, Table};

/// Commands for one transaction.
#[derive(Default)]
pub(crate) struct Script(pub String);

impl Script {
    /// Removes a table, whether or not it exists.
    pub(crate) fn remove(&mut self, family: Family, name: &str) {
        let _ = writeln!(
            self.0,
            "add table {family} {name}\ndelete table {family} {name}"
        );
    }

    /// Without `old`, whatever has this name is replaced.
    pub(crate) fn change(&mut self, family: Family, name: &str, old: Option<&Table>, new: &Table) {
        let is_redefined = |old: &Table| {
            let differs = |name, set: &Set| {
                (new.sets.get(name)).is_some_and(|new| new.definition != set.definition)
            };
            old.sets.iter().any(|(name, set)| differs(name, set))
        };
        let table = format!("{family} {name}");
        match old.filter(|old| !is_redefined(old)) {
            Some(old) => self.difference(&table, old, new),
            None => {
                self.remove(family, name);
                let _ = writeln!(self.0, "add table {table}");
                self.fill(&table, new);
            }
        }
    }

    /// Replaces all that is `present` but the dynamic sets that `new` has too.
    pub(crate) fn renew(&mut self, family: Family, name: &str, present: &Contents, new: &Table) {
        let table = format!("{family} {name}");
        let _ = writeln!(self.0, "add table {table}\nflush table {table}");
        let is_kept = |name: &&String| {
            (new.sets.iter()).any(|(ours, set)| set.is_dynamic() && ours.to_string() == **name)
        };
        let sets = present.sets.iter().filter(|name| !is_kept(name));
        let stale = (sets.map(|name| ("set", name)))
            .chain(present.chains.iter().map(|name| ("chain", name)))
            .chain(present.counters.iter().map(|name| ("counter", name)));
        for (kind, name) in stale {
            let _ = writeln!(self.0, "delete {kind} {table} {name}");
        }
        self.fill(&table, new);
    }

    fn fill(&mut self, table: &str, new: &Table) {
        let _ = writeln!(self.0, "add chain {table} {MARKER_CHAIN}");
        self.difference(table, &Table::default(), new);
    }

    /// Nothing can be deleted while something refers to it, nor referred to before it is added.
    fn difference(&mut self, table: &str, old: &Table, new: &Table) {
        let mut line = |text: String| {
            self.0.push_str(&text);
            self.0.push('\n');
        };
        let is_kept = |name: &NftExpr, chain: &Chain, other: &Table| {
            (other.chains.get(name)).is_some_and(|same_name| {
                (&same_name.hook, same_name.generation) == (&chain.hook, chain.generation)
            })
        };
        for (name, _) in changed(&old.chains, &new.chains) {
            line(format!("flush chain {table} {name}"));
        }
        for (name, set) in &old.sets {
            let Some(next) = new.sets.get(name) else {
                line(format!("flush {} {table} {name}", kind(set)));
                line(format!("delete set {table} {name}"));
                continue;
            };
            let gone = missing_from(set, Some(next)).map(|(element, _)| element.to_string());
            if let Some(list) = list(gone) {
                line(format!("delete element {table} {name} {list}"));
            }
        }
        for (name, chain) in &old.chains {
            if !is_kept(name, chain, new) {
                line(format!("delete chain {table} {name}"));
            }
        }
        for name in old.counters.difference(&new.counters) {
            line(format!("delete counter {table} {name}"));
        }

        for name in new.counters.difference(&old.counters) {
            line(format!("add counter {table} {name}"));
        }
        for (name, chain) in &new.chains {
            match &chain.hook {
                _ if is_kept(name, chain, old) => {}
                Some(hook) => line(format!("add chain {table} {name} {{ {hook}; }}")),
                None => line(format!("add chain {table} {name}")),
            }
        }
        for (name, set) in &new.sets {
            let before = old.sets.get(name);
            if before.is_none() {
                let (kind, definition) = (kind(set), set.definition);
                line(format!("add {kind} {table} {name} {{ {definition}; }}"));
            }
            let added = missing_from(set, before).map(|entry| match entry {
                (element, Some(chain)) => format!("{element} : goto {chain}"),
                (element, None) => element.to_string(),
            });
            if let Some(list) = list(added) {
                line(format!("add element {table} {name} {list}"));
            }
        }
        for (name, chain) in changed(&new.chains, &old.chains) {
            for rule in &chain.rules {
                line(format!("add rule {table} {name} {rule}"));
            }
        }
    }
}

/// The entries of `ours` that `theirs` lacks, or has with another value.
fn changed<'a, K: Ord, V: PartialEq>(
    ours: &'a BTreeMap<K, V>,
    theirs: &'a BTreeMap<K, V>,
) -> impl Iterator<Item = (&'a K, &'a V)> {
    let mut theirs = theirs.iter().peekable();
    ours.iter().filter(move |&(key, value)| {
        while theirs.next_if(|&(other, _)| other < key).is_some() {}
        theirs.peek() != Some(&(key, value))
    })
}

fn missing_from<'a>(
    ours: &'a Set,
    theirs: Option<&'a Set>,
) -> impl Iterator<Item = (&'a Element, &'a Option<NftExpr>)> {
    static NONE: BTreeMap<Element, Option<NftExpr>> = BTreeMap::new();
    match theirs {
        Some(theirs) if Arc::ptr_eq(&ours.elements, &theirs.elements) => changed(&NONE, &NONE),
        Some(theirs) => changed(&ours.elements, &theirs.elements),
        None => changed(&ours.elements, &NONE),
    }
}

fn kind(set: &Set) -> &'static str {
    if set.definition.contains(':') {
        "map"
    } else {
        "set"
    }
}

fn list(items: impl Iterator<Item = String>) -> Option<String> {
    let items: Vec<String> = items.collect();
    (!items.is_empty()).then(|| format!("{{ {} }}", items.join(", ")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nft;

    fn table() -> Table {
        let mut table = Table::default();
        let chain = Chain::hooked(
            nft!("type filter hook input priority 0"),
            vec![nft!("accept")],
        );
        table.chains.insert(nft!("input"), chain);
        for slot in 0..1000 {
            (table.set(nft!("slots"), "type mark : verdict"))
                .send_to(Element::Number(slot), nft!("a"));
        }
        table
    }

    fn script(change: impl FnOnce(&mut Table)) -> String {
        let (old, mut script) = (table(), Script::default());
        let mut new = old.clone();
        change(&mut new);
        script.change(Family::Inet, "t", Some(&old), &new);
        script.0
    }

    #[test]
    fn only_what_changed_is_touched() {
        assert_eq!(script(|_| ()), "");
        let moved = script(|table| {
            let slots = table.set(nft!("slots"), "");
            slots.remove(Element::Number(3));
            slots.send_to(Element::Number(7), nft!("b"));
        });
        assert_eq!(
            moved,
            "delete element inet t slots { 3, 7 }\nadd element inet t slots { 7 : goto b }\n"
        );
    }

    #[test]
    fn a_new_generation_makes_the_chain_anew() {
        let renewed = script(|table| table.chains.get_mut(&nft!("input")).unwrap().generation += 1);
        assert_eq!(
            renewed,
            "flush chain inet t input\ndelete chain inet t input\n\
             add chain inet t input { type filter hook input priority 0; }\n\
             add rule inet t input accept\n"
        );
    }
}
