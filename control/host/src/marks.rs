//! The packet marks of `mark_bits`.

/// The three bits of `mark_bits`, from the lowest up.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Marks {
    /// On our sockets: keep their packets out of conntrack.
    pub untracked: u32,
    /// On an arriving packet: it is for a socket here, whatever its address.
    pub deliver: u32,
    /// On a packet that this host sends: turn it back to us.
    pub divert: u32,
}

impl Marks {
    /// `None` unless exactly three bits are set.
    pub fn new(bits: u32) -> Option<Self> {
        let set: Vec<u32> = (0..32)
            .map(|n| bits & 1 << n)
            .filter(|&bit| bit != 0)
            .collect();
        let [untracked, deliver, divert] = set.try_into().ok()?;
        Some(Self {
            untracked,
            deliver,
            divert,
        })
    }

    pub fn bits(self) -> u32 {
        self.untracked | self.deliver | self.divert
    }
}
