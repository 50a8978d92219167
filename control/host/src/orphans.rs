//! Finds what bears our tags on the host, and removes it.

use std::collections::{BTreeSet, HashSet};

use crate::host_state::Features;
use crate::lock::Running;
use crate::rtnetlink::{RouteKey, Tagged};
use crate::script::Script;
use crate::{Error, Family, Instance, Link, Rtnetlink, Rule, nftables};

pub struct TaggedObjects {
    rtnetlink: Rtnetlink,
    tables: Vec<(Instance, Family, String)>,
    devices: Vec<(Instance, Link)>,
    routes: Vec<Tagged<RouteKey>>,
    /// Instances share these, so none goes while another instance runs.
    rules: Vec<Tagged<Rule>>,
}

impl TaggedObjects {
    /// What belongs to no running instance.
    pub fn orphaned() -> Result<Self, Error> {
        let mut found = Self::find()?;
        found.leave_out(&Running::find()?);
        Ok(found)
    }

    pub fn describe(&self) -> Vec<String> {
        let tables = (self.tables.iter()).map(|(_, family, name)| format!("table {family} {name}"));
        let rules = self.rules.iter().map(|Tagged { key: rule, .. }| {
            format!(
                "{} rule {}",
                rule.version.pick("IPv4", "IPv6"),
                rule.priority
            )
        });
        let routes = self
            .routes
            .iter()
            .map(|Tagged { key, .. }| format!("route {} in table {}", key.destination, key.table));
        let devices = (self.devices.iter()).map(|(_, link)| format!("device {}", link.name));
        tables.chain(rules).chain(routes).chain(devices).collect()
    }

    pub fn find() -> Result<Self, Error> {
        let rtnetlink = Rtnetlink::open()?;
        let tables = nftables::tables()?.into_iter();
        let links = rtnetlink.links()?.into_iter().filter(|link| link.is_ours);
        Ok(Self {
            tables: tables
                .filter_map(|(family, name)| Some((Instance::of_table(&name)?, family, name)))
                .collect(),
            devices: links
                .filter_map(|link| Some((Instance::of_device(&link.name)?, link)))
                .collect(),
            routes: rtnetlink.our_routes()?,
            rules: rtnetlink.our_rules()?,
            rtnetlink,
        })
    }

    pub fn remove_unused_rules() -> Result<(), Error> {
        let rtnetlink = Rtnetlink::open()?;
        if !Running::find()?.is_empty() {
            return Ok(());
        }
        (rtnetlink.our_rules()?.into_iter()).try_for_each(|rule| rtnetlink.remove(rule))
    }

    pub fn keep_only(&mut self, instance: &Instance) {
        self.tables.retain(|(owner, ..)| owner == instance);
        self.devices.retain(|(owner, _)| owner == instance);
        self.routes
            .retain(|route| route.key.metric == instance.metric());
    }

    /// Leaves out what a running instance still wants.
    pub fn exclude_wanted(
        &mut self,
        instance: &Instance,
        features: &Features,
    ) -> Result<(), Error> {
        let states = || features.values();
        self.tables.retain(|(_, family, name)| {
            let mut features = features.iter();
            !features.any(|(feature, state)| {
                instance.table(feature) == *name && state.tables.contains_key(family)
            })
        });
        // A TUN device goes by itself, when its descriptors are closed.
        self.devices.retain(|(_, link)| {
            let mut wanted = states().flat_map(|state| state.tunnels.keys());
            link.mac.is_some() && !wanted.any(|device| device.as_str() == link.name)
        });
        let routes = states().flat_map(|state| &state.routes);
        let routes: HashSet<_> = routes.map(|r| (r.table, r.destination)).collect();
        (self.routes).retain(|Tagged { key, .. }| !routes.contains(&(key.table, key.destination)));
        let is_alone = Running::find()?.is_only(instance);
        let is_wanted = |rule| states().any(|state| state.rules.contains(&rule));
        self.rules.retain(|rule| is_alone && !is_wanted(rule.key));
        Ok(())
    }

    pub fn remove(self) -> Result<(), Error> {
        let mut script = Script::default();
        for (_, family, name) in &self.tables {
            script.remove(*family, name);
        }
        nftables::apply(&script.0)?;
        let rtnetlink = self.rtnetlink;
        (self.rules.into_iter()).try_for_each(|rule| rtnetlink.remove(rule))?;
        (self.routes.into_iter()).try_for_each(|route| rtnetlink.remove(route))?;
        (self.devices.iter()).try_for_each(|(_, link)| rtnetlink.remove_link(link.index))
    }

    pub fn leave_out(&mut self, running: &Running) {
        self.tables.retain(|(owner, ..)| !running.contains(owner));
        self.devices.retain(|(owner, _)| !running.contains(owner));
        self.routes
            .retain(|route| !running.has_metric(route.key.metric));
        self.rules.retain(|_| running.is_empty());
    }

    pub fn instances(&self) -> BTreeSet<&Instance> {
        let tables = self.tables.iter().map(|(owner, ..)| owner);
        (tables.chain(self.devices.iter().map(|(owner, _)| owner))).collect()
    }
}
