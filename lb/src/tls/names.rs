//! Looking up a server name among exact names and wildcards.

use std::collections::HashMap;

/// A map from server names and wildcards.
///
/// `*.example.com` stands for every name below `example.com`, at any depth. The most specific entry
/// wins. All names are in lower case.
pub struct Names<T>(HashMap<Box<str>, T>);

impl<T> Names<T> {
    pub fn get(&self, name: &str) -> Option<&T> {
        self.matching(name).next()
    }

    /// Every entry that covers `name`, the most specific first.
    pub(super) fn matching(&self, name: &str) -> impl Iterator<Item = &T> {
        let suffixes = name.match_indices('.').map(|(dot, _)| &name[dot..]);
        let keys = [stored(name)].into_iter().chain(suffixes);
        keys.filter_map(|key| self.0.get(key))
    }

    pub(super) fn entry(&mut self, name: &str) -> &mut T
    where
        T: Default,
    {
        self.0.entry(stored(name).into()).or_default()
    }
}

impl<T> Default for Names<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<'a, T> FromIterator<(&'a str, T)> for Names<T> {
    fn from_iter<I: IntoIterator<Item = (&'a str, T)>>(entries: I) -> Self {
        let store = |(name, value)| (stored(name).into(), value);
        Self(entries.into_iter().map(store).collect())
    }
}

/// Returns a name's key. A wildcard is kept as its suffix, so that a look-up builds no string.
fn stored(name: &str) -> &str {
    let suffix = name.strip_prefix('*').filter(|rest| rest.starts_with('.'));
    suffix.unwrap_or(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_specific_entry_wins() {
        let names = Names::from_iter([("a.b.test", 1), ("*.b.test", 2), ("*.test", 3)]);
        for (name, entry) in [
            ("a.b.test", Some(1)),
            ("x.b.test", Some(2)),
            ("x.a.b.test", Some(2)),
            ("b.test", Some(3)),
            ("xb.test", Some(3)),
            ("test", None),
            ("a.b.test.evil", None),
        ] {
            assert_eq!(names.get(name).copied(), entry, "{name}");
        }
    }
}
