//! The addresses that a TPROXY socket serves.

use std::hash::BuildHasher;
use std::net::SocketAddr;
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::fast::FixedState;

use super::Listener;

const BUCKETS: usize = 256;

type Bucket = HashMap<SocketAddr, Arc<Listener>>;

/// A listener for each address. Clones share their buckets, so a change copies only one.
#[derive(Clone, Default)]
pub struct Destinations(Option<Arc<[Arc<Bucket>; BUCKETS]>>);

impl Destinations {
    /// Sets the listener of an address. `None` removes the address.
    pub fn set(&mut self, address: SocketAddr, listener: Option<Arc<Listener>>) {
        let empty = || Arc::new(std::array::from_fn(|_| Arc::default()));
        let buckets = Arc::make_mut(self.0.get_or_insert_with(empty));
        let bucket = Arc::make_mut(&mut buckets[bucket_of(address)]);
        match listener {
            Some(listener) => bucket.insert(address, listener),
            None => bucket.remove(&address),
        };
    }

    pub(crate) fn get(&self, address: SocketAddr) -> Option<&Arc<Listener>> {
        self.0.as_ref()?[bucket_of(address)].get(&address)
    }
}

fn bucket_of(address: SocketAddr) -> usize {
    FixedState::default().hash_one(address) as usize % BUCKETS
}
