//! A cache of the Services that we serve and their EndpointSlices, which tracks what has changed.

use std::collections::{BTreeSet, HashMap, HashSet};

use crate::objects::{Id, Service, Slice};
use crate::watch::Update;

#[derive(Default)]
pub struct Catalog {
    services: HashMap<Id, Service>,
    /// The slices of each Service, in order of name. A slice may arrive before its Service.
    slices: HashMap<Id, Vec<Slice>>,
    /// The Service that each slice names.
    owners: HashMap<Id, Id>,
    changed: BTreeSet<Id>,
    has_services: bool,
    has_slices: bool,
}

impl Catalog {
    /// Whether the first lists of Services and of EndpointSlices have both arrived.
    pub fn is_complete(&self) -> bool {
        self.has_services && self.has_slices
    }

    pub fn service(&self, id: &Id) -> Option<&Service> {
        self.services.get(id)
    }

    pub fn slices_of(&self, id: &Id) -> &[Slice] {
        self.slices.get(id).map_or(&[], Vec::as_slice)
    }

    pub fn service_count(&self) -> usize {
        self.services.len()
    }

    /// Returns the Services that were added, removed or changed since the last call, or whose
    /// slices were.
    pub fn take_changed(&mut self) -> BTreeSet<Id> {
        std::mem::take(&mut self.changed)
    }

    /// Lists the Services that [`take_changed`](Self::take_changed) would return, if they exist.
    pub fn changed(&self) -> impl Iterator<Item = &Service> {
        self.changed.iter().filter_map(|id| self.services.get(id))
    }

    /// Marks these Services as changed. Unknown ones are skipped.
    pub fn touch<'a>(&mut self, services: impl IntoIterator<Item = &'a Id>) {
        let known = services
            .into_iter()
            .filter(|id| self.services.contains_key(id));
        self.changed.extend(known.cloned());
    }

    /// Marks every Service as changed, after a change to something that they all depend on.
    pub fn touch_all(&mut self) {
        self.changed.extend(self.services.keys().cloned());
    }

    /// Applies an update. A Service that is no longer `wanted` counts as deleted.
    pub fn update_services(&mut self, update: Update<Service>, wanted: impl Fn(&Service) -> bool) {
        match update {
            Update::Changed(service) if wanted(&service) => self.put_service(service),
            Update::Changed(service) | Update::Deleted(service) => {
                if self.services.remove(&service.id).is_some() {
                    self.changed.insert(service.id);
                }
            }
            Update::Listed(mut services) => {
                services.retain(wanted);
                let listed: HashSet<&Id> = services.iter().map(|service| &service.id).collect();
                let gone = self.services.extract_if(|id, _| !listed.contains(id));
                self.changed.extend(gone.map(|(id, _)| id));
                for service in services {
                    self.put_service(service);
                }
                self.has_services = true;
            }
        }
    }

    pub fn update_slices(&mut self, update: Update<Slice>) {
        match update {
            Update::Changed(slice) => self.put_slice(slice),
            Update::Deleted(slice) => self.remove_slice(&slice.id),
            Update::Listed(slices) => {
                let listed: HashSet<&Id> = slices.iter().map(|slice| &slice.id).collect();
                let gone = self.owners.keys().filter(|id| !listed.contains(id));
                for id in gone.cloned().collect::<Vec<_>>() {
                    self.remove_slice(&id);
                }
                for slice in slices {
                    self.put_slice(slice);
                }
                self.has_slices = true;
            }
        }
    }

    fn put_service(&mut self, service: Service) {
        if self.services.get(&service.id) != Some(&service) {
            self.changed.insert(service.id.clone());
            self.services.insert(service.id.clone(), service);
        }
    }

    fn put_slice(&mut self, slice: Slice) {
        let owner = slice.service.clone();
        if owner
            .as_ref()
            .is_some_and(|owner| self.slices_of(owner).contains(&slice))
        {
            return;
        }
        self.remove_slice(&slice.id);
        let Some(owner) = owner else { return };
        self.touch([&owner]);
        self.owners.insert(slice.id.clone(), owner.clone());
        let siblings = self.slices.entry(owner).or_default();
        siblings.reserve_exact(1);
        siblings.insert(siblings.partition_point(|other| other.id < slice.id), slice);
    }

    fn remove_slice(&mut self, id: &Id) {
        let Some(owner) = self.owners.remove(id) else {
            return;
        };
        self.touch([&owner]);
        if let Some(siblings) = self.slices.get_mut(&owner) {
            siblings.retain(|slice| slice.id != *id);
            if siblings.is_empty() {
                self.slices.remove(&owner);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn service(name: &str) -> Service {
        from_value(json!({"metadata": {"namespace": "n", "name": name}})).unwrap()
    }

    fn slice(name: &str, owner: &str) -> Slice {
        let labels = json!({"kubernetes.io/service-name": owner});
        let metadata = json!({"namespace": "n", "name": name, "labels": labels});
        from_value(json!({"metadata": metadata, "ports": null, "endpoints": null})).unwrap()
    }

    fn changed(catalog: &mut Catalog) -> Vec<String> {
        catalog.take_changed().iter().map(Id::to_string).collect()
    }

    #[test]
    fn a_second_list_changes_only_what_differs() {
        let mut catalog = Catalog::default();
        let services = |names: [&str; 3]| Update::Listed(names.map(service).into());
        catalog.update_slices(Update::Listed(vec![slice("a1", "a"), slice("b1", "b")]));
        assert!(!catalog.is_complete());
        catalog.update_services(services(["a", "b", "c"]), |_| true);
        assert!(catalog.is_complete());
        assert_eq!(changed(&mut catalog), ["n/a", "n/b", "n/c"]);

        catalog.update_services(services(["a", "b", "d"]), |_| true);
        catalog.update_slices(Update::Listed(vec![slice("a1", "a"), slice("x1", "x")]));
        assert_eq!(changed(&mut catalog), ["n/b", "n/c", "n/d"]);
    }

    #[test]
    fn a_slice_that_changes_its_label_leaves_its_old_service() {
        let mut catalog = Catalog::default();
        catalog.update_services(Update::Listed(vec![service("a"), service("b")]), |_| true);
        catalog.update_slices(Update::Changed(slice("s", "a")));
        catalog.take_changed();
        catalog.update_slices(Update::Changed(slice("s", "b")));
        assert_eq!(changed(&mut catalog), ["n/a", "n/b"]);
        assert_eq!(catalog.slices_of(&Id::new("n", "a")), []);
        assert_eq!(catalog.slices_of(&Id::new("n", "b")), [slice("s", "b")]);
    }
}
