//! Maglev consistent hashing.
//!
//! Everything here decides which backend a client reaches, on every node and in every release.
//! Changing a constant, a seed or the order of filling moves clients during an upgrade.

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};

use super::jhash::jhash;

/// The size of the lookup table. It must be prime, so that each permutation visits every slot.
pub const MAGLEV_SLOTS: usize = 16_381;
pub const MAGLEV_SEED: u32 = 1;

const OFFSET_SEED: u32 = 2;
const SKIP_SEED: u32 = 3;

/// The most candidates for which a worker fills the table. A larger table would stall it.
const MAX_LAZY_CANDIDATES: usize = 64;

/// The slot of a flow; in nftables, `jhash ip saddr . th sport . th dport mod 16381 seed 1`.
pub(crate) fn flow_slot(client: SocketAddr, destination_port: u16) -> usize {
    let mut key = [0; 24];
    let len = write_address(&mut key, client.ip());
    // nftables pads each field to four bytes.
    key[len..len + 2].copy_from_slice(&client.port().to_be_bytes());
    key[len + 4..len + 6].copy_from_slice(&destination_port.to_be_bytes());
    slot(&key[..len + 8])
}

/// The slot of an address; in nftables, `jhash ip saddr mod 16381 seed 1`.
pub(crate) fn client_slot(client: IpAddr) -> usize {
    let mut key = [0; 24];
    let len = write_address(&mut key, client);
    slot(&key[..len])
}

/// A lookup table from slots to candidates. It is filled when first needed, and a slot takes only
/// the bits that the number of candidates needs, so thousands of pools cost little memory.
pub(super) struct Table {
    candidates: Box<[Candidate]>,
    /// The width of a slot. It is a power of two, so that no slot spans two words.
    bits: usize,
    words: OnceLock<Box<[u32]>>,
}

/// A backend's address and weight.
type Candidate = (SocketAddr, u32);

impl Table {
    /// Makes a table, or returns `previous` if its candidates are the same. There must be at least
    /// one candidate, and no weight may be 0.
    pub(super) fn new(candidates: Box<[Candidate]>, previous: Option<Arc<Self>>) -> Arc<Self> {
        let was_used = match previous {
            Some(previous) if previous.candidates == candidates => return previous,
            Some(previous) => previous.words.get().is_some(),
            None => false,
        };
        let needed = (candidates.len() - 1).max(1).ilog2() + 1;
        let table = Self {
            candidates,
            bits: needed.next_power_of_two() as usize,
            words: OnceLock::new(),
        };
        // Fill the table now if it is large or the pool is in use, so that no worker stalls on it.
        // Otherwise a worker fills it for the pool's first client.
        if was_used || table.candidates.len() > MAX_LAZY_CANDIDATES {
            table.words();
        }
        Arc::new(table)
    }

    /// Returns the index of the candidate that owns this slot.
    pub(super) fn owner(&self, slot: usize) -> usize {
        let offset = slot * self.bits;
        let mask = u32::MAX >> (32 - self.bits);
        (self.words()[offset / 32] >> (offset % 32) & mask) as usize
    }

    fn words(&self) -> &[u32] {
        self.words.get_or_init(|| {
            let pack = |owners: &[u32]| {
                let shifted = owners.iter().zip((0..32).step_by(self.bits));
                shifted.fold(0, |word, (owner, shift)| word | owner << shift)
            };
            let owners = fill(&self.candidates);
            owners.chunks(32 / self.bits).map(pack).collect()
        })
    }
}

/// Assigns each slot to a candidate, and returns their indices.
fn fill(candidates: &[Candidate]) -> Vec<u32> {
    let permutation = |(index, &candidate)| Permutation::new(index, candidate);
    let mut permutations: Vec<_> = (0..).zip(candidates).map(permutation).collect();
    permutations.sort_unstable_by(|a, b| a.identity.cmp(&b.identity));
    let heaviest = permutations.iter().map(|c| c.weight).max().unwrap_or(1);

    let mut table = vec![u32::MAX; MAGLEV_SLOTS];
    let mut vacant = MAGLEV_SLOTS;
    loop {
        for permutation in &mut permutations {
            // The heaviest backend takes a slot in every round, and the others in proportion.
            permutation.credit += permutation.weight;
            if permutation.credit < heaviest {
                continue;
            }
            permutation.credit -= heaviest;
            while table[permutation.next_slot] != u32::MAX {
                permutation.next_slot += permutation.skip;
                if permutation.next_slot >= MAGLEV_SLOTS {
                    permutation.next_slot -= MAGLEV_SLOTS;
                }
            }
            table[permutation.next_slot] = permutation.index;
            vacant -= 1;
            if vacant == 0 {
                return table;
            }
        }
    }
}

/// One backend's order of preference among the slots, and its progress through it.
struct Permutation {
    index: u32,
    identity: String,
    weight: u64,
    credit: u64,
    next_slot: usize,
    skip: usize,
}

impl Permutation {
    fn new(index: u32, (address, weight): Candidate) -> Self {
        // Hash the address and not the name, so that nodes agree whatever they call the backend.
        let identity = format!("{} {}", address.ip(), address.port());
        Self {
            index,
            weight: weight.into(),
            credit: 0,
            next_slot: jhash(identity.as_bytes(), OFFSET_SEED) as usize % MAGLEV_SLOTS,
            skip: jhash(identity.as_bytes(), SKIP_SEED) as usize % (MAGLEV_SLOTS - 1) + 1,
            identity,
        }
    }
}

fn write_address(key: &mut [u8; 24], address: IpAddr) -> usize {
    match address.to_canonical() {
        IpAddr::V4(address) => {
            key[..4].copy_from_slice(&address.octets());
            4
        }
        IpAddr::V6(address) => {
            key[..16].copy_from_slice(&address.octets());
            16
        }
    }
}

fn slot(key: &[u8]) -> usize {
    ((u64::from(jhash(key, MAGLEV_SEED)) * MAGLEV_SLOTS as u64) >> 32) as usize
}
