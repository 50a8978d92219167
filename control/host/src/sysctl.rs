//! Reads the kernel's settings.

use std::fs;

use crate::IpVersion;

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
