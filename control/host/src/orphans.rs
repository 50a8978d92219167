//! Finds the tables, devices, routes and rules that bear Ringway's tags, and removes them.

use std::collections::{BTreeSet, HashSet};

use crate::lock::Running;
use crate::netlink::{RouteKey, Tagged};
use crate::nftables::{self, Script};
use crate::ruleset::Features;
use crate::sysctl::Originals;
use crate::{Error, Family, Instance, Link, Rtnetlink, Rule};

/// A listing of tagged objects. Narrow it down, then [`remove`](Self::remove) what is left.
pub struct TaggedObjects {
    rtnetlink: Rtnetlink,
    tables: Vec<(Instance, Family, String)>,
    devices: Vec<(Instance, Link)>,
    routes: Vec<Tagged<RouteKey>>,
    /// Instances share routing rules, so none is removed while another instance runs.
    rules: Vec<Tagged<Rule>>,
}

impl TaggedObjects {
    /// Lists the objects that belong to no running instance.
    pub fn orphaned() -> Result<Self, Error> {
        let mut found = Self::find()?;
        found.exclude_running(&Running::find()?);
        Ok(found)
    }

    /// Returns a line of text for each object.
    pub fn describe(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for (_, family, name) in &self.tables {
            lines.push(format!("table {family} {name}"));
        }
        for Tagged { key, .. } in &self.rules {
            let version = key.version.pick("IPv4", "IPv6");
            lines.push(format!("{version} rule {}", key.priority));
        }
        for Tagged { key, .. } in &self.routes {
            lines.push(format!("route {} in table {}", key.destination, key.table));
        }
        for (_, link) in &self.devices {
            lines.push(format!("device {}", link.name));
        }
        lines
    }

    /// Lists the objects of every instance in this network namespace.
    pub fn find() -> Result<Self, Error> {
        let rtnetlink = Rtnetlink::open()?;
        let tables = nftables::tables()?.into_iter();
        let links = rtnetlink.links()?.into_iter();
        Ok(Self {
            tables: tables
                .filter_map(|(family, name)| Some((Instance::of_table(&name)?, family, name)))
                .collect(),
            devices: links
                .filter_map(|link| Some((link.owner()?, link)))
                .collect(),
            routes: rtnetlink.our_routes()?,
            rules: rtnetlink.our_rules()?,
            rtnetlink,
        })
    }

    /// Removes the routing rules if no instance runs.
    pub(crate) fn remove_unused_rules() -> Result<(), Error> {
        let rtnetlink = Rtnetlink::open()?;
        if Running::find()?.is_empty() {
            for rule in rtnetlink.our_rules()? {
                rtnetlink.remove(rule)?;
            }
        }
        Ok(())
    }

    /// Removes an instance's routes from one routing table.
    pub fn remove_routes(instance: &Instance, table: u32) -> Result<(), Error> {
        let rtnetlink = Rtnetlink::open()?;
        for route in rtnetlink.our_routes()? {
            if route.key.table == table && route.key.metric == instance.metric() {
                rtnetlink.remove(route)?;
            }
        }
        Ok(())
    }

    /// Narrows the listing to one instance's objects, and the shared rules.
    pub fn keep_only(&mut self, instance: &Instance) {
        self.tables.retain(|(owner, ..)| owner == instance);
        self.devices.retain(|(owner, _)| owner == instance);
        self.routes
            .retain(|route| route.key.metric == instance.metric());
    }

    /// Narrows the listing to what the running `instance` no longer wants.
    pub(crate) fn exclude_wanted(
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
        self.routes
            .retain(|Tagged { key, .. }| !routes.contains(&(key.table, key.destination)));
        let is_alone = Running::find()?.is_only(instance);
        let is_wanted = |rule| states().any(|state| state.rules.contains(&rule));
        self.rules.retain(|rule| is_alone && !is_wanted(rule.key));
        Ok(())
    }

    /// Removes the listed objects from the host.
    pub fn remove(self) -> Result<(), Error> {
        let mut script = Script::default();
        for (_, family, name) in &self.tables {
            script.remove(*family, name);
        }
        script.apply()?;
        for rule in self.rules {
            self.rtnetlink.remove(rule)?;
        }
        for route in self.routes {
            self.rtnetlink.remove(route)?;
        }
        for (_, link) in &self.devices {
            self.rtnetlink.remove_link(link.index)?;
        }
        // This comes last, or a backend would answer ARP for the VIPs on those devices.
        let mut devices = self.devices.iter();
        devices.try_for_each(|(_, link)| Originals::parse(&link.alias).restore())
    }

    /// Narrows the listing to the objects of instances that do not run.
    pub fn exclude_running(&mut self, running: &Running) {
        self.tables.retain(|(owner, ..)| !running.contains(owner));
        self.devices.retain(|(owner, _)| !running.contains(owner));
        self.routes
            .retain(|route| !running.has_metric(route.key.metric));
        self.rules.retain(|_| running.is_empty());
    }

    /// Returns the owners of the listed tables and devices.
    pub fn instances(&self) -> BTreeSet<&Instance> {
        let tables = self.tables.iter().map(|(owner, ..)| owner);
        let devices = self.devices.iter().map(|(owner, _)| owner);
        tables.chain(devices).collect()
    }
}
