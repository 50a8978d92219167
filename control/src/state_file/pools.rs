//! The state file's section for drains, weights and the backend that `first` stays on.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;

use super::format::Section;
use crate::choices::PoolChoices;
use crate::views::SharedViews;

pub(super) const NAME: &str = "pools";

pub(super) struct PoolsSection(pub(super) SharedViews);

impl PoolsSection {
    fn choices(&self) -> BTreeMap<String, PoolChoices> {
        let views = self.0.lock();
        let pools = views.pools.iter();
        pools
            .filter_map(|(name, view)| Some((view.choices.as_deref()?, name)))
            .map(|(choices, name)| (name.to_string(), choices.clone()))
            .collect()
    }
}

impl Section for PoolsSection {
    fn name(&self) -> &'static str {
        NAME
    }

    fn revision(&self) -> u64 {
        BuildHasherDefault::<DefaultHasher>::default().hash_one(self.choices())
    }

    fn write(&self, out: &mut dyn io::Write) -> serde_json::Result<()> {
        serde_json::to_writer(out, &self.choices())
    }
}
