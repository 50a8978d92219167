//! Shares one TLS configuration among all the keys that name files with the same contents.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Deref;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::files::Error;

/// A shared TLS configuration, made from certificate files. Loading unchanged files returns the
/// same configuration, so TLS sessions can be resumed across a reload. Two values are equal unless
/// a file has changed.
pub struct Loaded<T>(Arc<T>);

pub(super) fn digest(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// The configurations in use, by a digest of everything that each was made from.
pub(super) struct Cache<T>(Mutex<BTreeMap<u64, Weak<T>>>);

impl<T> Cache<T> {
    pub(super) const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    pub(super) fn get_or_make(
        &self,
        sources: &impl Hash,
        make: impl FnOnce() -> Result<T, Error>,
    ) -> Result<Loaded<T>, Error> {
        let digest = digest(sources);
        let mut entries = self.0.lock();
        if let Some(known) = entries.get(&digest).and_then(Weak::upgrade) {
            return Ok(Loaded(known));
        }
        let made = Arc::new(make()?);
        entries.retain(|_, entry| entry.strong_count() > 0);
        entries.insert(digest, Arc::downgrade(&made));
        Ok(Loaded(made))
    }
}

impl<T> Deref for Loaded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> Clone for Loaded<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> PartialEq for Loaded<T> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl<T> fmt::Debug for Loaded<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Loaded")
    }
}
