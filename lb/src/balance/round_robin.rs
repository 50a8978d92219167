//! Weighted round robin, computed from a counter of picks.

/// A stateless weighted round robin.
///
/// Each cycle gives every candidate exactly its weight in turns, spread over the cycle.
///
/// The candidates lie along a line, each as long as its weight, and the turns step round that line
/// by a stride near its golden section. So no table grows with the weights, and the workers share
/// nothing but a counter.
pub(super) struct WeightedRoundRobin {
    /// The running totals of the weights, which mark where each candidate ends on the line.
    ends: Vec<u64>,
    stride: u64,
}

impl WeightedRoundRobin {
    /// Makes the schedule. There must be at least one weight, and none may be 0.
    pub(super) fn new(weights: &[u32]) -> Self {
        let unit = weights.iter().fold(0, |unit, &w| gcd(unit, w.into()));
        let mut length = 0;
        let mut ends = Vec::with_capacity(weights.len());
        for &weight in weights {
            length += u64::from(weight) / unit;
            ends.push(length);
        }

        // Equal weights go in the order given, as people expect.
        let mut stride = 1;
        if length > ends.len() as u64 {
            stride = (length as f64 * 0.618) as u64;
            while gcd(stride, length) != 1 {
                stride += 1;
            }
        }
        Self { ends, stride }
    }

    /// Returns the index of the weight whose turn this is.
    pub(super) fn at(&self, turn: u64) -> usize {
        let length = self.ends[self.ends.len() - 1];
        let point = u128::from(turn) * u128::from(self.stride) % u128::from(length);
        self.ends.partition_point(|&end| end <= point as u64)
    }
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}
