//! Works out which of the host's name services (NSS) can answer for a name.
//!
//! The C library makes the look-up. This module only tells whether that involves DNS, and so has a
//! TTL and counts as a query.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use ringway_host::files::{Stamp, stamp};

const HOSTS: &str = "/etc/hosts";
const NSSWITCH: &str = "/etc/nsswitch.conf";
const RESOLV_CONF: &str = "/etc/resolv.conf";

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Source {
    /// `/etc/hosts` is asked first, and lists the name.
    HostsFile,
    /// Only DNS can know the name.
    Dns,
    /// Other services are asked, and DNS is not among them.
    NotDns,
    /// Any service may answer, so only `getaddrinfo` gives the right result.
    Any,
}

/// The stamp of each file that governs look-ups, or `None` if it is missing.
#[derive(Eq, PartialEq)]
pub(super) struct FileStamps([Option<Stamp>; 3]);

impl FileStamps {
    /// Calls `stat` on the three files, which may block.
    pub(super) fn current() -> Self {
        Self([HOSTS, NSSWITCH, RESOLV_CONF].map(|path| std::fs::metadata(path).ok().map(stamp)))
    }
}

/// What `/etc/hosts`, `nsswitch.conf` and `resolv.conf` say about look-ups.
#[derive(Default)]
pub(super) struct Sources {
    /// The words after `hosts:` in `nsswitch.conf`. Empty if they are not known.
    services: Vec<String>,
    /// The names in `/etc/hosts`, in lower case.
    listed: HashSet<String>,
    pub(super) lacks_nameserver: bool,
}

impl Sources {
    /// Reads the files again if one has changed. This may block.
    pub(super) fn current() -> Arc<Self> {
        static CACHE: Mutex<Option<(FileStamps, Arc<Sources>)>> = Mutex::new(None);
        let mut cache = CACHE.lock();
        let stamps = FileStamps::current();
        if let Some((_, sources)) = cache.as_ref().filter(|(cached, _)| *cached == stamps) {
            return sources.clone();
        }
        // A failure is not cached, since it may come from a lack of descriptors.
        let [Ok(hosts), Ok(nsswitch), Ok(resolv_conf)] = [HOSTS, NSSWITCH, RESOLV_CONF].map(read)
        else {
            return Arc::default();
        };
        let sources = Arc::new(Self::parse(&hosts, &nsswitch, &resolv_conf));
        *cache = Some((stamps, sources.clone()));
        sources
    }

    pub(super) fn of(&self, name: &str) -> Source {
        let services: Vec<&str> = self.services.iter().map(String::as_str).collect();
        let is_listed = self.lists(name);
        // `getaddrinfo` reads a name such as 127.1 as an address.
        let last_label = name.rsplit('.').next().unwrap_or(name);
        let may_be_number = last_label.starts_with(|letter: char| letter.is_ascii_digit());
        match services[..] {
            [] => Source::Any,
            ["files", action, ..] if action.starts_with('[') => Source::Any,
            ["files", ..] if is_listed => Source::HostsFile,
            ["files", "dns"] | ["dns"] if !may_be_number => Source::Dns,
            _ if services.contains(&"dns") || services.contains(&"resolve") => Source::Any,
            _ => Source::NotDns,
        }
    }

    pub(super) fn lists(&self, name: &str) -> bool {
        self.listed.contains(&name.to_ascii_lowercase())
    }

    fn parse(hosts: &str, nsswitch: &str, resolv_conf: &str) -> Self {
        let listed = lines(hosts).flat_map(|line| line.split_whitespace().skip(1));
        let databases = lines(nsswitch).filter_map(|line| line.split_once(':'));
        let for_hosts: Vec<_> = databases.filter(|(key, _)| key.trim() == "hosts").collect();
        let services = match for_hosts[..] {
            [(_, services)] => services,
            // Versions of glibc differ in their default, and in which of two lines counts.
            _ => "",
        };
        Self {
            services: services.split_whitespace().map(str::to_owned).collect(),
            listed: listed.map(str::to_ascii_lowercase).collect(),
            lacks_nameserver: !lines(resolv_conf).any(|line| line.starts_with("nameserver")),
        }
    }
}

fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.lines().filter_map(|line| line.split('#').next())
}

/// Reads a text file. A missing one counts as empty, and invalid UTF-8 in a comment hides no other
/// line.
fn read(path: &str) -> io::Result<String> {
    match Path::new(path).metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(String::new()),
        Err(error) => Err(error),
        Ok(file) if !file.is_file() => Err(ErrorKind::InvalidInput.into()),
        Ok(_) => Ok(String::from_utf8_lossy(&std::fs::read(path)?).into_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dns_is_the_only_source_only_where_nothing_else_can_answer() {
        let hosts = "10.0.0.1 one Two # three\n";
        for (nsswitch, name, source) in [
            ("hosts: files dns", "two", Source::HostsFile),
            ("hosts: files dns # mdns", "three", Source::Dns),
            ("hosts: files dns", "127.1", Source::Any),
            ("hosts: dns files", "one", Source::Any),
            ("hosts: files [SUCCESS=continue] dns", "one", Source::Any),
            ("hosts: files dns myhostname", "three", Source::Any),
            ("hosts: files myhostname", "three", Source::NotDns),
            ("hosts: files dns\nhosts: files", "three", Source::Any),
            ("", "three", Source::Any),
        ] {
            let sources = Sources::parse(hosts, nsswitch, "");
            assert_eq!(sources.of(name), source, "{name} under {nsswitch:?}");
        }
    }
}
