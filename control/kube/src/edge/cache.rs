//! What the edge role knows of the cluster.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::objects::{EdgeNode, LbFields, LbService};
use crate::catalog::Catalog;
use crate::objects::{Id, Service, Slice};
use crate::watch::Update;

pub enum News {
    Services(Box<Update<LbService>>),
    Slices(Update<Slice>),
    Nodes(Update<EdgeNode>),
}

#[derive(Default)]
pub struct Knowledge {
    pub catalog: Catalog,
    /// One for each Service of the catalog.
    pub records: HashMap<Id, LbFields>,
    /// `None` until their list has arrived.
    pub machines: Option<BTreeMap<String, EdgeNode>>,
    /// Set by each change that may concern who has which address.
    pub needs_writer: bool,
    /// The Services, ours or not, that have or want an address.
    stale_successors: HashSet<Id>,
}

impl Knowledge {
    pub fn absorb(&mut self, news: News, claim_classless: bool) {
        match news {
            News::Services(update) => self.update_services(*update, claim_classless),
            News::Slices(update) => self.catalog.update_slices(update),
            News::Nodes(update) => self.update_machines(update),
        }
    }

    fn update_services(&mut self, update: Update<LbService>, claim_classless: bool) {
        let update = match update {
            Update::Listed(entries) => {
                self.records.clear();
                self.stale_successors.clear();
                self.needs_writer = true;
                self.catalog.touch_all();
                Update::Listed(
                    entries
                        .into_iter()
                        .map(|entry| self.note(entry, claim_classless))
                        .collect(),
                )
            }
            Update::Changed(entry) => Update::Changed(self.note(entry, claim_classless)),
            Update::Deleted(LbService { service, .. }) => {
                self.forget(&service.id);
                Update::Deleted(service)
            }
        };
        (self.catalog).update_services(update, |service| self.records.contains_key(&service.id));
    }

    /// Keeps the record, and leaves the rest for the catalog.
    fn note(&mut self, entry: LbService, claim_classless: bool) -> Service {
        let id = &entry.service.id;
        self.forget(id);
        if entry.concerns_addresses() {
            self.stale_successors.insert(id.clone());
            self.needs_writer = true;
        }
        if entry.record.is_ours(claim_classless) {
            self.catalog.touch([id]);
            self.records.insert(id.clone(), entry.record);
        }
        entry.service
    }

    fn forget(&mut self, id: &Id) {
        self.records.remove(id);
        self.needs_writer |= self.stale_successors.remove(id);
    }

    /// Most updates of a Node change nothing that we read.
    fn update_machines(&mut self, update: Update<EdgeNode>) {
        let named = |machine: EdgeNode| (machine.node.name.clone(), machine);
        let known = self.machines.get_or_insert_default();
        let differs = match update {
            Update::Listed(all) => {
                std::mem::replace(known, all.into_iter().map(named).collect()) != *known
            }
            Update::Changed(machine) => {
                known.insert(machine.node.name.clone(), machine.clone()) != Some(machine)
            }
            Update::Deleted(machine) => known.remove(&machine.node.name).is_some(),
        };
        if differs {
            self.catalog.touch_all();
            self.needs_writer = true;
        }
    }
}
