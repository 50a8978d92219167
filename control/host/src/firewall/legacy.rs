//! Reads the tables of legacy iptables from the kernel, so that no iptables program is needed. The
//! offsets are those of the structs in linux/netfilter_ipv4/ip_tables.h and its IPv6 twin.

use std::collections::HashMap;
use std::{fs, io};

use super::rule::{Field, Match, Rule, Verdict, big_endian};
use super::sys::iptables_option;
use super::table::{BaseChain, Hook, Table};
use super::xtables::{self, Info};
use crate::{Error, IpVersion};

const IPT_SO_GET_INFO: i32 = 64;
const IPT_SO_GET_ENTRIES: i32 = 65;
const TABLE_NAME_LEN: usize = 32;
/// The size of `struct ipt_getinfo`.
const INFO_LEN: usize = 84;
/// The size of `struct ipt_get_entries`, which the entries follow.
const ENTRIES_OFFSET: usize = (TABLE_NAME_LEN + 4).next_multiple_of(align_of::<u64>());
/// The size of the header of a match or a target: its length, name and revision.
const EXTENSION_LEN: usize = 32;

/// The built-in chains, in the order of their hooks' numbers.
const BUILT_IN: [(&str, Option<Hook>); 5] = [
    ("PREROUTING", None),
    ("INPUT", Some(Hook::Input)),
    ("FORWARD", Some(Hook::Forward)),
    ("OUTPUT", Some(Hook::Output)),
    ("POSTROUTING", Some(Hook::Forward)),
];

/// One `struct ipt_entry`: a rule, the policy of a built-in chain, or the name of the next chain.
struct Entry<'a> {
    version: IpVersion,
    offset: usize,
    /// The fixed part, followed by the matches.
    conditions: &'a [u8],
    target: Extension<'a>,
}

struct Extension<'a> {
    name: String,
    revision: u8,
    info: &'a [u8],
}

/// Lists the loaded tables that can filter. Asking the kernel about any other would load it.
pub(super) fn table_names() -> Vec<(IpVersion, &'static str)> {
    let mut tables = Vec::new();
    for version in IpVersion::BOTH {
        let list = version.pick("/proc/net/ip_tables_names", "/proc/net/ip6_tables_names");
        let loaded = match fs::read_to_string(list) {
            // Only root may read the list, whatever our capabilities.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                let modules = fs::read_to_string("/proc/modules").unwrap_or_default();
                tables_of_modules(version, &modules)
            }
            list => list.unwrap_or_default(),
        };
        let names = ["filter", "mangle"].into_iter();
        let names = names.filter(|&name| loaded.lines().any(|line| line == name));
        tables.extend(names.map(|name| (version, name)));
    }
    tables
}

pub(super) fn read(version: IpVersion, name: &str) -> Result<Table, Error> {
    let failed = |error| Error::system("read the legacy iptables rules", error);
    let request = |len| {
        let mut buffer = name.as_bytes().to_vec();
        buffer.resize(len, 0);
        buffer
    };
    let mut info = request(INFO_LEN);
    iptables_option(version, IPT_SO_GET_INFO, &mut info).map_err(failed)?;
    let size = Info(&info).u32(INFO_LEN - 4).unwrap_or_default();
    let mut entries = request(ENTRIES_OFFSET + size as usize);
    entries[TABLE_NAME_LEN..][..4].copy_from_slice(&size.to_ne_bytes());
    iptables_option(version, IPT_SO_GET_ENTRIES, &mut entries).map_err(failed)?;
    parse(version, name, Info(&info), &entries[ENTRIES_OFFSET..])
        .ok_or_else(|| failed(io::ErrorKind::InvalidData.into()))
}

/// Lists the tables whose kernel modules are loaded, one on each line.
fn tables_of_modules(version: IpVersion, modules: &str) -> String {
    let prefix = version.pick("iptable_", "ip6table_");
    let lines = modules.lines();
    let tables = lines.filter_map(|line| line.strip_prefix(prefix)?.split(' ').next());
    Vec::from_iter(tables).join("\n")
}

fn parse(version: IpVersion, name: &str, info: Info<'_>, bytes: &[u8]) -> Option<Table> {
    let mut entries = Vec::new();
    let mut offset = 0;
    while offset < bytes.len() {
        let (entry, len) = Entry::read(version, offset, bytes.get(offset..)?)?;
        entries.push(entry);
        offset += len;
    }

    // A jump names the offset of its chain's first rule.
    let mut starts = HashMap::new();
    for pair in entries.windows(2).filter(|pair| pair[0].is_chain_name()) {
        starts.insert(pair[1].offset, text(pair[0].target.info));
    }
    let mut base_chains = Vec::new();
    let mut policies = Vec::new();
    let valid_hooks = info.u32(TABLE_NAME_LEN)?;
    for (number, (name, hook)) in BUILT_IN.into_iter().enumerate() {
        if valid_hooks & 1 << number == 0 {
            continue;
        }
        starts.insert(info.u32(36 + 4 * number)? as usize, name.to_owned());
        let underflow = info.u32(56 + 4 * number)? as usize;
        policies.push(underflow);
        let policy = entries.iter().find(|entry| entry.offset == underflow)?;
        base_chains.extend(hook.map(|hook| BaseChain {
            name: name.to_owned(),
            hook,
            drops: policy.verdict(&starts) == Some(Verdict::Drop),
        }));
    }

    let mut rules: HashMap<&str, Vec<Rule>> = HashMap::new();
    let mut chain = "";
    for entry in &entries {
        chain = starts.get(&entry.offset).map_or(chain, String::as_str);
        if !policies.contains(&entry.offset)
            && let Some(verdict) = entry.verdict(&starts)
        {
            let matches = entry.matches()?;
            let rule = Rule { matches, verdict };
            rules.entry(chain).or_default().push(rule);
        }
    }
    let rules = rules.into_iter();
    let rules = rules.map(|(chain, rules)| (chain.to_owned(), rules.into()));
    Some(Table {
        family: version.pick("ip", "ip6"),
        name: name.to_owned(),
        version,
        rules: rules.collect(),
        chains: starts.into_values().collect(),
        base_chains,
        read: Box::new(|_| Ok(Vec::new())),
    })
}

impl<'a> Entry<'a> {
    /// Reads the entry that begins `bytes`, and returns its length too.
    fn read(version: IpVersion, offset: usize, bytes: &'a [u8]) -> Option<(Self, usize)> {
        let target_offset = version.pick(88, 140);
        let target = usize::from(Info(bytes).u16(target_offset)?);
        let len = usize::from(Info(bytes).u16(target_offset + 2)?);
        let entry = Self {
            version,
            offset,
            conditions: bytes.get(..target)?,
            target: Extension::read(bytes.get(target..len)?)?.0,
        };
        Some((entry, len))
    }

    fn is_chain_name(&self) -> bool {
        self.target.name == "ERROR"
    }

    /// Returns the verdict, or `None` if packets go on to the next rule.
    fn verdict(&self, starts: &HashMap<usize, String>) -> Option<Verdict> {
        if !self.target.name.is_empty() {
            return xtables::verdict(&self.target.name);
        }
        let (flags, goto) = self.version.pick((82, 0x02), (131, 0x04));
        let is_goto = Info(self.conditions).u8(flags)? & goto != 0;
        let code = Info(self.target.info).u32(0)? as i32;
        // A verdict of netfilter is stored as its negative, less one.
        match !code {
            libc::NF_DROP | libc::NF_QUEUE => Some(Verdict::Drop),
            libc::NF_ACCEPT => Some(Verdict::Accept),
            libc::NF_REPEAT => Some(Verdict::Return),
            _ if is_goto => starts.get(&(code as usize)).cloned().map(Verdict::Goto),
            _ => starts.get(&(code as usize)).cloned().map(Verdict::Jump),
        }
    }

    fn matches(&self) -> Option<Vec<Match>> {
        let bytes = self.conditions;
        let ip_len = self.version.pick(4, 16);
        let inverted = Info(bytes).u8(self.version.pick(83, 132))?;
        let is_inverted = |bit: u8| inverted & bit != 0;
        let mut matches = Vec::new();

        // The entry begins with the two addresses, their masks, and the two devices.
        let address = |index: usize| bytes.get(index * ip_len..)?.get(..ip_len).map(big_endian);
        for (index, field, bit) in [(0, Field::Source, 0x08), (1, Field::Destination, 0x10)] {
            let (ip, mask) = (address(index)?, address(index + 2)?);
            if mask != 0 {
                matches.push(Match::masked(field, mask, ip, is_inverted(bit)));
            }
        }
        for (index, bit) in [(0, 0x01), (1, 0x02)] {
            let start = 4 * ip_len + index * libc::IFNAMSIZ;
            let device = bytes.get(start..start + libc::IFNAMSIZ)?;
            if device[0] != 0 {
                matches.push(Match::device(device, is_inverted(bit)));
            }
        }
        let protocol = Info(bytes).u16(self.version.pick(80, 128))?;
        if protocol != 0 {
            let test = Match::masked(Field::Protocol, 0xff, protocol.into(), is_inverted(0x40));
            matches.push(test);
        }

        let mut rest = bytes.get(self.version.pick(112, 168)..)?;
        while !rest.is_empty() {
            let (found, after) = Extension::read(rest)?;
            let revision = found.revision.into();
            matches.extend(xtables::matches(&found.name, revision, found.info));
            rest = after;
        }
        Some(matches)
    }
}

impl<'a> Extension<'a> {
    /// Reads the match or the target that begins `bytes`, and returns what follows it too.
    fn read(bytes: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (own, rest) = bytes.split_at_checked(Info(bytes).u16(0)?.into())?;
        let ([_, _, name @ .., revision], info) = own.split_first_chunk::<EXTENSION_LEN>()?;
        let extension = Self {
            name: text(name),
            revision: *revision,
            info,
        };
        Some((extension, rest))
    }
}

fn text(c_string: &[u8]) -> String {
    let text = c_string.split(|&byte| byte == 0).next();
    String::from_utf8_lossy(text.unwrap_or_default()).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_is_known_by_its_module() {
        let modules = "iptable_mangle 12288 1 - Live 0x0000000000000000\n\
                       ip6table_filter 12288 1 - Live 0x0000000000000000\n\
                       iptable_filter 12288 1 - Live 0x0000000000000000\n\
                       ip_tables 32768 2 iptable_mangle,iptable_filter, Live 0x0000000000000000\n";
        assert_eq!(tables_of_modules(IpVersion::V4, modules), "mangle\nfilter");
        assert_eq!(tables_of_modules(IpVersion::V6, modules), "filter");
    }
}
