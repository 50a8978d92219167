//! The nftables commands that lead from one version of a table to the next.

use std::collections::BTreeMap;
use std::fmt::Write;

use imbl::OrdMap;
use imbl::ordmap::DiffItem;

use super::{program, query};
use crate::{Chain, Element, Error, Family, MapValue, NftExpr, Ruleset, Set, Table};

/// An empty chain in each of our tables. It shows that the table's owner uses the netlink lock, and
/// not the abstract socket of earlier builds (see `lock`).
pub(crate) const MARKER_CHAIN: &str = "netlink_lock";

/// Replaces the elements of a dynamic set in an `inet` table, in one transaction. A ruleset cannot do
/// that, since it does not know which elements the rules have deleted.
pub fn refill(table: &str, set: &NftExpr, elements: &[NftExpr]) -> Result<(), Error> {
    let mut script = format!("flush set inet {table} {set}\n");
    if let Some(list) = list(elements.iter().map(NftExpr::to_string)) {
        let _ = writeln!(script, "add element inet {table} {set} {list}");
    }
    Script(script).apply()
}

/// Has the kernel judge a ruleset's tables, without adding them.
pub fn check(ruleset: &Ruleset) -> Result<(), Error> {
    let Script(script) = Script::between("ringway_check", None, ruleset);
    program::run("nft", &["--check", "-f", "-"], &script).map(drop)
}

/// The commands of one transaction.
#[derive(Default)]
pub(crate) struct Script(String);

impl Script {
    /// Turns the tables called `name` from `old` into `new`. Without `old`, they are replaced.
    pub(crate) fn between(name: &str, old: Option<&Ruleset>, new: &Ruleset) -> Self {
        let mut script = Self::default();
        for (&family, table) in &new.tables {
            let old = old.and_then(|old| old.tables.get(&family));
            script.change(family, name, old, table);
        }
        let old = old.iter().flat_map(|old| old.tables.keys());
        for &family in old.filter(|family| !new.tables.contains_key(family)) {
            script.remove(family, name);
        }
        script
    }

    /// Replaces tables whose contents are unknown, but keeps the elements of their dynamic sets.
    pub(crate) fn renewing(name: &str, new: &Ruleset) -> Result<Self, Error> {
        let mut script = Self::default();
        for (&family, table) in &new.tables {
            if table.sets.values().any(Set::is_dynamic) {
                script.renew(family, name, &query::contents(family, name)?, table);
            } else {
                script.change(family, name, None, table);
            }
        }
        Ok(script)
    }

    /// Runs the commands as one transaction.
    pub(crate) fn apply(self) -> Result<(), Error> {
        if !self.0.is_empty() {
            program::run("nft", &["-f", "-"], &self.0)?;
        }
        Ok(())
    }

    /// Removes a table, whether or not it exists.
    pub(crate) fn remove(&mut self, family: Family, name: &str) {
        let table = format!("table {family} {name}");
        let _ = writeln!(self.0, "add {table}\ndelete {table}");
    }

    /// Turns one table from `old` into `new`. The table is replaced if there is no `old`, or if the
    /// definition of a set has changed.
    fn change(&mut self, family: Family, name: &str, old: Option<&Table>, new: &Table) {
        let is_redefined = |(name, old): (&NftExpr, &Set)| {
            let new = new.sets.get(name);
            new.is_some_and(|new| new.definition != old.definition)
        };
        let table = format!("{family} {name}");
        match old.filter(|old| !old.sets.iter().any(is_redefined)) {
            Some(old) => self.difference(&table, old, new),
            None => {
                self.remove(family, name);
                let _ = writeln!(self.0, "add table {table}");
                self.fill(&table, new);
            }
        }
    }

    /// Deletes the `present` objects and adds those of `new`. A dynamic set that `new` also has is
    /// kept, with its elements.
    fn renew(&mut self, family: Family, name: &str, present: &[(&str, String)], new: &Table) {
        let table = format!("{family} {name}");
        let _ = writeln!(self.0, "add table {table}\nflush table {table}");
        for (keyword, name) in present {
            let mut dynamic = new.sets.iter().filter(|(_, set)| set.is_dynamic());
            if *keyword != "set" || !dynamic.any(|(ours, _)| ours.to_string() == *name) {
                let _ = writeln!(self.0, "delete {keyword} {table} {name}");
            }
        }
        self.fill(&table, new);
    }

    /// Adds the marker chain and all of `new` to an empty table.
    fn fill(&mut self, table: &str, new: &Table) {
        let _ = writeln!(self.0, "add chain {table} {MARKER_CHAIN}");
        self.difference(table, &Table::default(), new);
    }

    /// Writes the commands for what differs. Their order matters: nftables cannot delete an object
    /// that is referred to, nor refer to one before it is added.
    fn difference(&mut self, table: &str, old: &Table, new: &Table) {
        let mut line = |text: String| _ = writeln!(self.0, "{text}");
        let is_kept = |name: &NftExpr, chain: &Chain, other: &Table| {
            let other = other.chains.get(name);
            other.is_some_and(|other| {
                other.hook == chain.hook && other.generation == chain.generation
            })
        };
        for (name, _) in changed(&old.chains, &new.chains) {
            line(format!("flush chain {table} {name}"));
        }
        for (name, set) in &old.sets {
            let Some(next) = new.sets.get(name) else {
                line(format!("flush {} {table} {name}", set.kind));
                line(format!("delete set {table} {name}"));
                continue;
            };
            let gone = missing_from(&set.elements, &next.elements);
            let gone = gone.map(|(element, _)| element.to_string());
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
                let Set {
                    kind, definition, ..
                } = set;
                line(format!("add {kind} {table} {name} {{ {definition}; }}"));
            }
            let present = before.map(|set| set.elements.clone()).unwrap_or_default();
            let added = missing_from(&set.elements, &present).map(|entry| match entry {
                (element, Some(value)) => format!("{element} : {value}"),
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

/// The elements of `ours` that `theirs` lacks, or maps to another value.
fn missing_from<'a>(
    ours: &'a OrdMap<Element, Option<MapValue>>,
    theirs: &'a OrdMap<Element, Option<MapValue>>,
) -> impl Iterator<Item = (&'a Element, &'a Option<MapValue>)> {
    ours.diff(theirs).filter_map(|difference| match difference {
        DiffItem::Remove(element, value) => Some((element, value)),
        DiffItem::Update { old, .. } => Some(old),
        DiffItem::Add(..) => None,
    })
}

/// Formats `{ a, b }`. Returns `None` for no items, since `nft` refuses an empty list.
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
            let slots = table.map(nft!("slots"), "type mark : verdict");
            slots.put(Element::Number(slot), MapValue::Goto(nft!("a")));
        }
        table
    }

    fn script(change: impl FnOnce(&mut Table)) -> String {
        let old = table();
        let mut script = Script::default();
        let mut new = old.clone();
        change(&mut new);
        script.change(Family::Inet, "t", Some(&old), &new);
        script.0
    }

    #[test]
    fn only_what_changed_is_touched() {
        assert_eq!(script(|_| ()), "");
        let moved = script(|table| {
            let slots = table.map(nft!("slots"), "");
            slots.remove(Element::Number(3));
            slots.put(Element::Number(7), MapValue::Goto(nft!("b")));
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
