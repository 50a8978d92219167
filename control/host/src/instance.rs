//! The instance name, which tags host state so that several Ringways can share a host.

use std::fmt;

use crate::Device;

#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Instance(String);

impl Instance {
    /// Completes the error message for a name that [`new`](Self::new) refuses.
    pub const FORM: &str = "is not a name of 1 to 11 lower-case letters, digits and `_`";

    pub fn new(name: &str) -> Option<Self> {
        let is_plain = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
        let is_valid = (1..=11).contains(&name.len()) && name.bytes().all(is_plain);
        is_valid.then(|| Self(name.to_owned()))
    }

    /// Returns the name of a feature's nftables tables.
    pub fn table(&self, feature: &str) -> String {
        format!("ringway-{self}-{feature}")
    }

    /// Returns the owner of an nftables table, if the name is one of Ringway's.
    pub fn of_table(name: &str) -> Option<Self> {
        let (instance, feature) = name.strip_prefix("ringway-")?.split_once('-')?;
        Self::new(instance).filter(|_| Self::new(feature).is_some())
    }

    /// Returns the name of a device. `kind` is a letter or digit that tells the instance's devices
    /// apart.
    pub fn device(&self, kind: char) -> Device {
        Device::new(&format!("rw{kind}-{self}")).expect("an instance's name is short and plain")
    }

    /// Returns the owner of a device, if the name is one of Ringway's.
    pub fn of_device(name: &str) -> Option<Self> {
        Self::new(name.strip_prefix("rw")?.get(1..)?.strip_prefix('-')?)
    }

    /// Returns the metric of the instance's routes. Different metrics let two instances have the
    /// same route. Every release must compute the same number: the name's FNV-1a hash, cut to 31
    /// bits and never zero.
    pub fn metric(&self) -> u32 {
        let step = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
        self.0.bytes().fold(0x811c_9dc5, step) >> 1 | 1
    }
}

impl fmt::Display for Instance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
