//! The packet marks of `mark_bits`.

/// The three bits of `mark_bits`, from the lowest up.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Marks {
    /// Set on our sockets, to keep their packets out of conntrack.
    pub untracked: u32,
    /// Set on an arriving packet, to deliver it to a local socket whatever its destination address.
    pub deliver: u32,
    /// Set on a packet that this host sends, to loop it back to our TPROXY sockets.
    pub divert: u32,
}

impl Marks {
    /// Splits `mark_bits`. Returns `None` unless exactly three bits are set.
    pub fn new(bits: u32) -> Option<Self> {
        let set = (0..32).map(|n| bits & 1 << n).filter(|&bit| bit != 0);
        let [untracked, deliver, divert] = Vec::from_iter(set).try_into().ok()?;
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
