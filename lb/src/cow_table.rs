//! A map that is cheap to clone and to compare with an earlier clone.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::sync::Arc;

const CHUNK: usize = 64;

/// Values in copy-on-write chunks, found by the key that [`insert`](Self::insert) gave.
pub struct Table<T> {
    chunks: Arc<Vec<Arc<Chunk<T>>>>,
    /// No chunk before this one has a vacancy.
    first_open: usize,
    next_serial: u64,
}

/// Names one entry of a [`Table`]. It finds nothing once that entry is removed.
pub struct Key<T> {
    index: u32,
    serial: u64,
    kind: PhantomData<fn() -> T>,
}

/// An entry that differs between two versions of a table.
pub(crate) struct Change<'a, T> {
    pub(crate) key: Key<T>,
    pub(crate) old: Option<&'a Arc<T>>,
    pub(crate) new: Option<&'a Arc<T>>,
}

type Slot<T> = Option<(Key<T>, Arc<T>)>;
type Chunk<T> = [Slot<T>; CHUNK];

impl<T> Key<T> {
    /// A key that finds nothing in any table.
    pub(crate) const NONE: Self = Self {
        index: u32::MAX,
        serial: u64::MAX,
        kind: PhantomData,
    };
}

impl<T> Table<T> {
    pub fn insert(&mut self, value: impl Into<Arc<T>>) -> Key<T> {
        let index = self.vacancy();
        let key = Key {
            index: index as u32,
            serial: self.next_serial,
            kind: PhantomData,
        };
        self.next_serial += 1;
        *self.slot_mut(key) = Some((key, value.into()));
        key
    }

    /// Replaces an entry's value. Panics if the entry was removed.
    pub fn replace(&mut self, key: Key<T>, value: impl Into<Arc<T>>) {
        assert!(self.get(key).is_some(), "{key:?} names no entry");
        *self.slot_mut(key) = Some((key, value.into()));
    }

    pub fn remove(&mut self, key: Key<T>) -> Option<Arc<T>> {
        self.get(key)?;
        self.first_open = self.first_open.min(key.index as usize / CHUNK);
        self.slot_mut(key).take().map(|(_, value)| value)
    }

    pub fn get(&self, key: Key<T>) -> Option<&Arc<T>> {
        let index = key.index as usize;
        let (found, value) = self.chunks.get(index / CHUNK)?[index % CHUNK].as_ref()?;
        (*found == key).then_some(value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Key<T>, &Arc<T>)> {
        self.chunks.iter().flat_map(|chunk| entries(chunk))
    }

    /// What was removed, replaced or added since `old`, an earlier clone of this table.
    pub(crate) fn changes_since<'a>(&'a self, old: &'a Self) -> Vec<Change<'a, T>> {
        let mut changes = Vec::new();
        for (index, chunk) in self.chunks.iter().enumerate() {
            let before = old.chunks.get(index);
            if before.is_some_and(|before| Arc::ptr_eq(before, chunk)) {
                continue;
            }
            for (key, value) in before.into_iter().flat_map(|before| entries(before)) {
                let new = self.get(key);
                if !new.is_some_and(|new| Arc::ptr_eq(new, value)) {
                    let old = Some(value);
                    changes.push(Change { key, old, new });
                }
            }
            let added = entries(chunk).filter(|&(key, _)| old.get(key).is_none());
            changes.extend(added.map(|(key, value)| Change {
                key,
                old: None,
                new: Some(value),
            }));
        }
        changes
    }

    fn vacancy(&mut self) -> usize {
        loop {
            if self.first_open == self.chunks.len() {
                Arc::make_mut(&mut self.chunks).push(Arc::new([const { None }; CHUNK]));
            }
            let chunk = &self.chunks[self.first_open];
            match chunk.iter().position(Option::is_none) {
                Some(offset) => return self.first_open * CHUNK + offset,
                None => self.first_open += 1,
            }
        }
    }

    fn slot_mut(&mut self, key: Key<T>) -> &mut Slot<T> {
        let index = key.index as usize;
        let chunks = Arc::make_mut(&mut self.chunks);
        &mut Arc::make_mut(&mut chunks[index / CHUNK])[index % CHUNK]
    }
}

fn entries<T>(chunk: &Chunk<T>) -> impl Iterator<Item = (Key<T>, &Arc<T>)> {
    chunk.iter().flatten().map(|(key, value)| (*key, value))
}

// Deriving the traits below would demand them of `T` too.

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self {
            chunks: Arc::default(),
            first_open: 0,
            next_serial: 0,
        }
    }
}

impl<T> Clone for Table<T> {
    fn clone(&self) -> Self {
        Self {
            chunks: self.chunks.clone(),
            ..*self
        }
    }
}

impl<T> Copy for Key<T> {}

impl<T> Clone for Key<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Eq for Key<T> {}

impl<T> PartialEq for Key<T> {
    fn eq(&self, other: &Self) -> bool {
        self.serial == other.serial
    }
}

impl<T> Hash for Key<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.serial.hash(state);
    }
}

impl<T> fmt::Debug for Key<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Key({})", self.serial)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changes_name_only_what_differs() {
        let mut table = Table::<u32>::default();
        let keys: Vec<_> = (0..1000).map(|n| table.insert(n)).collect();
        let before = table.clone();
        table.remove(keys[3]);
        table.replace(keys[700], 7);
        let added = table.insert(42);

        let changes: Vec<_> = table
            .changes_since(&before)
            .iter()
            .map(|c| (c.key, c.old.map(|v| **v), c.new.map(|v| **v)))
            .collect();
        assert_eq!(
            changes,
            [
                (keys[3], Some(3), None),
                (added, None, Some(42)),
                (keys[700], Some(700), Some(7))
            ]
        );
        assert_eq!(**before.get(keys[700]).unwrap(), 700);
    }

    #[test]
    fn a_stale_key_does_not_find_the_next_tenant() {
        let mut table = Table::<u32>::default();
        let stale = table.insert(1);
        table.remove(stale);
        let fresh = table.insert(2);
        assert_eq!(stale.index, fresh.index);
        assert!(table.get(stale).is_none());
        assert!(table.remove(stale).is_none());
        assert!(table.get(fresh).is_some());
    }
}
