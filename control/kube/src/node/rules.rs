//! The node role's share of the host state. Both paths have their rules in one nftables table, so
//! that a Service changes its path in one transaction.

use std::collections::BTreeSet;

use ringway_host::{Chain, Family, Feature, HostState, Marks, Ruleset, nft, nftables};
use ringway_lb::Networks;

use super::capture::{Capture, SetEntry};
use super::dnat::{self, Dnat, ServiceRules};
use super::host_scan::Bridge;
use super::syntax::{REFUSE, refuse_chain};
use crate::objects::Id;

/// The name of the feature, which is the last part of the table's name.
pub const FEATURE: &str = "services";

pub struct NodeRules {
    pub services: Feature,
    /// The bridge rules are a separate feature, so that a kernel without nftables for bridges loses
    /// only them.
    bridges: Feature,
    capture: Capture,
    pub dnat: Dnat,
    /// What the hooks were last declared for; `None` before the first update.
    declared: Option<Layout>,
    bridges_generation: u64,
}

/// Which paths have rules on the host. A path that is not in use has none, so it costs nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct InUse {
    pub proxy: bool,
    pub kernel: bool,
}

/// All that the rules depend on, apart from the Services.
#[derive(Clone, Default, PartialEq)]
pub struct Layout {
    pub in_use: InUse,
    pub bridges: Vec<Bridge>,
    pub pods: Networks,
}

/// How the Services differ from those of the last update.
#[derive(Default)]
pub struct Changes {
    pub removed: BTreeSet<SetEntry>,
    pub added: BTreeSet<SetEntry>,
    /// The new DNAT rules of each Service that has or had some.
    pub dnat: Vec<(Id, Option<ServiceRules>)>,
}

impl NodeRules {
    /// Changes nothing on the host yet. The rules of a killed process stay until the first update.
    pub fn new(host_state: &HostState, capture: Capture) -> Self {
        Self {
            services: host_state.feature(FEATURE),
            bridges: host_state.feature("bridges"),
            capture,
            dnat: Dnat::default(),
            declared: None,
            bridges_generation: 0,
        }
    }

    /// Says which paths an earlier process has rules for. Its connections may still need them.
    pub fn found_on_host(&self) -> InUse {
        let table = self.services.table_name();
        let chains = nftables::chains().unwrap_or_default();
        let has = |chain: &str| chains.iter().any(|it| it.0 == table && it.1 == chain);
        InUse {
            proxy: has(Capture::FIRST_CHAIN),
            kernel: has(dnat::FIRST_CHAIN),
        }
    }

    pub fn marks(&self) -> Marks {
        self.capture.marks
    }

    pub fn update(&mut self, layout: Layout, changes: Changes) {
        let Changes {
            removed,
            added,
            dnat,
        } = changes;
        let is_new_layout = self.declared.as_ref() != Some(&layout);
        if !is_new_layout && removed == added && dnat.is_empty() {
            return;
        }
        self.services.clone().edit(|state| {
            if is_new_layout {
                self.declare(state, &layout);
            }
            let table = state.table(Family::Inet);
            for entry in removed.symmetric_difference(&added) {
                let (name, element) = entry.element();
                match table.sets.get_mut(&name) {
                    Some(set) if added.contains(entry) => set.insert(element),
                    Some(set) => set.remove(element),
                    None => {}
                }
            }
            self.dnat.change(table, dnat);
        });
        if is_new_layout {
            self.declare_bridges(&layout);
            self.declared = Some(layout);
        }
    }

    /// Adds the hooks and the sets of the paths in use, and removes those of the others.
    fn declare(&mut self, state: &mut Ruleset, layout: &Layout) {
        let InUse { proxy, kernel } = layout.in_use;
        if self
            .declared
            .as_ref()
            .is_some_and(|old| old.bridges != layout.bridges)
        {
            self.bridges_generation += 1;
        }
        state.rules.clear();
        state.routes.clear();
        if proxy {
            self.capture.add_routing(state);
        }

        let table = state.table(Family::Inet);
        table.chains.insert(nft!("{}", REFUSE), refuse_chain());
        let mut unwanted = self.capture.table(true, 0);
        if proxy {
            let wanted = self.capture.table(kernel, self.bridges_generation);
            unwanted.exclude(&wanted);
            table.include(wanted);
        }
        table.exclude(&unwanted);
        if kernel {
            dnat::declare(table, &layout.pods);
        } else {
            dnat::withdraw(table);
        }
    }

    fn declare_bridges(&self, layout: &Layout) {
        let rules = self.capture.bridge_rules(&layout.bridges);
        self.bridges.edit(|state| {
            state.tables.clear();
            if layout.in_use.proxy && !rules.is_empty() {
                let chain = Chain::hooked(nft!("type filter hook prerouting priority 100"), rules);
                let table = state.table(Family::Bridge);
                table.chains.insert(nft!("prerouting"), chain);
            }
        });
    }
}
