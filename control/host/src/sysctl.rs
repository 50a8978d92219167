//! Reads the kernel's settings, and changes the few that `ringway backend` needs.

use std::collections::BTreeMap;
use std::{fmt, fs};

use crate::{Error, IpVersion};

/// The keys under `net.ipv4.conf.all` that `ringway backend` may change, with the values it gives.
pub const BACKEND_KEYS: [(&str, u64); 3] =
    [("arp_ignore", 1), ("arp_announce", 2), ("rp_filter", 2)];

/// The values that some of [`BACKEND_KEYS`] had before we changed them. As text they are the alias
/// of one of our devices, so that they can be restored after a crash.
#[derive(Default)]
pub struct Originals(pub BTreeMap<&'static str, u64>);

impl Originals {
    /// Reads an alias, and ignores what we would not have written there.
    pub fn parse(alias: &str) -> Self {
        let entry = |word: &str| {
            let (key, value) = word.split_once('=')?;
            let (key, _) = BACKEND_KEYS.iter().find(|(known, _)| *known == key)?;
            Some((*key, value.parse().ok()?))
        };
        Self(alias.split(' ').filter_map(entry).collect())
    }

    /// Gives each key its old value again, unless someone else has changed it since.
    pub fn restore(&self) -> Result<(), Error> {
        for (key, ours) in BACKEND_KEYS {
            let path = ipv4_key("all", key);
            if let Some(&original) = self.0.get(key).filter(|_| read(&path) == Some(ours)) {
                write(&path, original)?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Originals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("restores")?;
        let mut entries = self.0.iter();
        entries.try_for_each(|(key, value)| write!(f, " {key}={value}"))
    }
}

/// The IP versions that this host can route.
pub fn versions() -> impl Iterator<Item = IpVersion> {
    let has_ipv6 = read("net/ipv6/conf/lo/disable_ipv6") == Some(0);
    let both = IpVersion::BOTH.into_iter();
    both.filter(move |version| version.pick(true, has_ipv6))
}

/// Reads a number from a file under /proc/sys.
pub fn read(path: &str) -> Option<u64> {
    let text = fs::read_to_string(format!("/proc/sys/{path}")).ok()?;
    text.trim().parse().ok()
}

pub fn write(path: &str, value: u64) -> Result<(), Error> {
    let action = || format!("set {} to {value}", path.replace('/', "."));
    fs::write(format!("/proc/sys/{path}"), value.to_string())
        .map_err(|error| Error::system(action(), error))
}

/// Returns the path of a device's IPv4 setting.
pub fn ipv4_key(device: &str, key: &str) -> String {
    format!("net/ipv4/conf/{device}/{key}")
}
