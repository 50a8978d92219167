//! The edge role's cache of the cluster.

use std::collections::{BTreeMap, HashMap, HashSet};

use ringway_config::schema::Settings;

use super::objects::{EdgeNode, LbFields, LbService};
use crate::catalog::Catalog;
use crate::objects::{Id, Service, Slice};
use crate::watch::Update;

pub enum WatchEvent {
    Services(Box<Update<LbService>>),
    Slices(Update<Slice>),
    Nodes(Update<EdgeNode>),
}

#[derive(Default)]
pub struct ClusterCache {
    pub catalog: Catalog,
    /// The load balancer fields of each Service in the catalog.
    pub lb_fields: HashMap<Id, LbFields>,
    /// The Nodes by name, or `None` until their list has arrived.
    pub nodes: Option<BTreeMap<String, EdgeNode>>,
    /// Whether `nodes` has changed since the role last looked.
    pub has_new_nodes: bool,
    /// Whether a change may have affected the allocation of addresses.
    pub needs_writer: bool,
    /// The Services, ours or not, that have or want an address.
    address_users: HashSet<Id>,
}

impl ClusterCache {
    pub fn apply(&mut self, news: WatchEvent, settings: &Settings) {
        match news {
            WatchEvent::Services(update) => self.update_services(*update, settings),
            WatchEvent::Slices(update) => self.catalog.update_slices(update),
            WatchEvent::Nodes(update) => self.update_nodes(update),
        }
    }

    fn update_services(&mut self, update: Update<LbService>, settings: &Settings) {
        let update = match update {
            Update::Listed(lb_services) => {
                self.lb_fields.clear();
                self.address_users.clear();
                self.needs_writer = true;
                self.catalog.touch_all();
                let note = |lb_service| self.note(lb_service, settings);
                Update::Listed(lb_services.into_iter().map(note).collect())
            }
            Update::Changed(lb_service) => Update::Changed(self.note(lb_service, settings)),
            Update::Deleted(LbService { service, .. }) => {
                self.forget(&service.id);
                Update::Deleted(service)
            }
        };
        self.catalog
            .update_services(update, |service| self.lb_fields.contains_key(&service.id));
    }

    /// Stores a Service's load balancer fields, and returns the rest for the catalog.
    fn note(&mut self, lb_service: LbService, settings: &Settings) -> Service {
        let id = &lb_service.service.id;
        self.forget(id);
        if lb_service.concerns_addresses() {
            self.address_users.insert(id.clone());
            self.needs_writer = true;
        }
        if lb_service.fields.is_ours(settings) {
            self.catalog.touch([id]);
            self.lb_fields.insert(id.clone(), lb_service.fields);
        }
        lb_service.service
    }

    fn forget(&mut self, id: &Id) {
        self.lb_fields.remove(id);
        self.needs_writer |= self.address_users.remove(id);
    }

    /// Applies an update of Nodes. All Services are marked as changed only if a field that we use
    /// has changed; most Node updates change none.
    fn update_nodes(&mut self, update: Update<EdgeNode>) {
        let named = |edge_node: EdgeNode| (edge_node.node.name.clone(), edge_node);
        let known = self.nodes.get_or_insert_default();
        let differs = match update {
            Update::Listed(all) => {
                std::mem::replace(known, all.into_iter().map(named).collect()) != *known
            }
            Update::Changed(edge_node) => {
                known.insert(edge_node.node.name.clone(), edge_node.clone()) != Some(edge_node)
            }
            Update::Deleted(edge_node) => known.remove(&edge_node.node.name).is_some(),
        };
        if differs {
            self.has_new_nodes = true;
            self.catalog.touch_all();
            self.needs_writer = true;
        }
    }
}
