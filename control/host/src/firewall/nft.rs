//! Reads the tables of nftables over netlink, those of iptables-nft included. The numbers are those
//! of linux/netfilter/nf_tables.h.

use std::collections::{BTreeMap, HashMap};

use libc::{NFT_MSG_GETCHAIN, NFT_MSG_GETRULE, NFT_MSG_GETTABLE, c_int};

use super::rule::{Field, Match, Rule, Test, Truth, Values, Verdict, big_endian};
use super::table::{BaseChain, Hook, Table};
use super::xtables;
use crate::netlink::Attributes;
use crate::nftables::query::{
    self, NFTA_CHAIN_NAME, NFTA_DATA_VALUE, NFTA_EXPR_DATA, NFTA_SET_ELEM_KEY, NFTA_TABLE_NAME,
    Object,
};
use crate::{Error, IpVersion};

const NFTA_TABLE_FLAGS: u16 = 2;
const NFT_TABLE_F_DORMANT: u32 = 1;
const NFTA_CHAIN_HOOK: u16 = 4;
const NFTA_CHAIN_POLICY: u16 = 5;
const NFTA_CHAIN_TYPE: u16 = 7;
const NFTA_HOOK_HOOKNUM: u16 = 1;
const NFTA_HOOK_PRIORITY: u16 = 2;
const NFTA_RULE_EXPRESSIONS: u16 = 4;
const NFTA_EXPR_NAME: u16 = 1;
const NFTA_SET_ELEM_DATA: u16 = 2;
const NFTA_SET_ELEM_FLAGS: u16 = 3;
const NFT_SET_ELEM_INTERVAL_END: u32 = 1;
const NFTA_DATA_VERDICT: u16 = 2;
const NFTA_VERDICT_CODE: u16 = 1;
const NFTA_VERDICT_CHAIN: u16 = 2;

/// Reads the chains of one table for one IP version.
struct Reader {
    family: c_int,
    table: String,
    version: IpVersion,
}

/// What the expressions of a rule have put into the register that the next comparison reads.
#[derive(Clone, Copy)]
enum Register {
    /// The first bytes of a field of `width` bytes, under a mask.
    Field {
        field: Field,
        width: usize,
        mask: u128,
    },
    DeviceName,
    DeviceIndex,
    Family,
    /// The result of a check that ordinary traffic passes, such as that of the reverse path.
    Sanity,
    Unknown,
}

/// An element of a set or of a verdict map.
struct SetElement {
    key: Vec<u8>,
    is_interval_end: bool,
    verdict: Option<Verdict>,
}

/// Lists the active tables, each once for every IP version that it sees.
pub(super) fn tables() -> Result<Vec<Table>, Error> {
    let mut chains: HashMap<_, Vec<Object>> = HashMap::new();
    for chain in query::dump(NFT_MSG_GETCHAIN, NFTA_CHAIN_NAME)? {
        let table = (chain.family, chain.table.clone());
        chains.entry(table).or_default().push(chain);
    }
    let mut tables = Vec::new();
    for table in query::dump(NFT_MSG_GETTABLE, NFTA_TABLE_NAME)? {
        let flags = Attributes(&table.attributes).number(NFTA_TABLE_FLAGS);
        let (family, versions): (_, &[IpVersion]) = match table.family {
            _ if flags.unwrap_or_default() & NFT_TABLE_F_DORMANT != 0 => continue,
            libc::NFPROTO_IPV4 => ("ip", &[IpVersion::V4]),
            libc::NFPROTO_IPV6 => ("ip6", &[IpVersion::V6]),
            libc::NFPROTO_INET => ("inet", &IpVersion::BOTH),
            libc::NFPROTO_BRIDGE => ("bridge", &IpVersion::BOTH),
            _ => continue,
        };
        let chains = chains.remove(&(table.family, table.name.clone()));
        let chains = chains.unwrap_or_default();
        for &version in versions {
            let reader = Reader {
                family: table.family,
                table: table.name.clone(),
                version,
            };
            tables.push(Table {
                family,
                name: table.name.clone(),
                version,
                chains: chains.iter().map(|chain| chain.name.clone()).collect(),
                base_chains: chains.iter().filter_map(base_chain).collect(),
                rules: HashMap::new(),
                read: Box::new(move |chain| reader.chain(chain)),
            });
        }
    }
    Ok(tables)
}

/// Returns `None` for a chain that is no base chain, does NAT, or sees packets before DNAT.
fn base_chain(chain: &Object) -> Option<BaseChain> {
    let attributes = Attributes(&chain.attributes);
    let hook = attributes.get(NFTA_CHAIN_HOOK)?;
    let priority = hook.number(NFTA_HOOK_PRIORITY)? as i32;
    let is_after_dnat = chain.family != libc::NFPROTO_BRIDGE && priority > libc::NF_IP_PRI_NAT_DST;
    let hook = match hook.number(NFTA_HOOK_HOOKNUM)? as c_int {
        _ if attributes.text(NFTA_CHAIN_TYPE)? == "nat" => return None,
        libc::NF_INET_PRE_ROUTING if is_after_dnat => Hook::Forward,
        libc::NF_INET_FORWARD | libc::NF_INET_POST_ROUTING => Hook::Forward,
        libc::NF_INET_LOCAL_IN => Hook::Input,
        libc::NF_INET_LOCAL_OUT => Hook::Output,
        _ => return None,
    };
    Some(BaseChain {
        name: chain.name.clone(),
        hook,
        drops: attributes.number(NFTA_CHAIN_POLICY)? == libc::NF_DROP as u32,
    })
}

impl Reader {
    fn chain(&self, name: &str) -> Result<Vec<Rule>, Error> {
        let mut all = Vec::new();
        query::dump_within(NFT_MSG_GETRULE, self.family, &self.table, name, |rule| {
            all.extend(rule.get(NFTA_RULE_EXPRESSIONS).map(|it| it.0.to_vec()));
        })?;
        let mut rules = Vec::new();
        for expressions in &all {
            rules.extend(self.rule(Attributes(expressions))?);
        }
        Ok(rules)
    }

    /// Reads one rule. It gives none if it has no verdict, and several for a verdict map. In each
    /// expression, the numbers are the types of its attributes.
    fn rule(&self, expressions: Attributes<'_>) -> Result<Vec<Rule>, Error> {
        let mut matches = Vec::new();
        let mut register = Register::Unknown;
        // Several loads in a row build a concatenation.
        let mut follows_load = false;
        for (_, expression) in expressions.iter() {
            let name = expression.text(NFTA_EXPR_NAME).unwrap_or_default();
            let data = expression.get(NFTA_EXPR_DATA).unwrap_or_default();
            let value = |kind| Some(data.get(kind)?.get(NFTA_DATA_VALUE)?.0);
            let mut verdict = None;
            let was_load = std::mem::take(&mut follows_load);
            match name.as_str() {
                "counter" | "log" | "notrack" | "dynset" | "objref" | "last" => {}
                "reject" | "queue" => verdict = Some(Verdict::Drop),
                "immediate" => verdict = data.get(2).and_then(read_verdict),
                "target" => verdict = data.text(1).as_deref().and_then(xtables::verdict),
                "match" => matches.extend(xtables::matches(
                    &data.text(1).unwrap_or_default(),
                    data.number(2).unwrap_or_default(),
                    data.get(3).unwrap_or_default().0,
                )),
                "limit" | "quota" | "connlimit" => matches.push(Match::UNKNOWN),
                "bitwise" => {
                    follows_load = true;
                    register = register.masked(value(4), value(5));
                }
                "cmp" => {
                    let operator = data.number(2).unwrap_or_default() as c_int;
                    matches.push(self.compare(register, operator, value(3).unwrap_or_default()));
                }
                "range" => {
                    let range = value(3).zip(value(4));
                    let range = range.and_then(|(from, to)| register.range(from, to));
                    let is_negated = data.number(2) != Some(0);
                    matches.push(register.within(range.map(|it| vec![it]), is_negated));
                }
                "lookup" if data.number(3) == Some(libc::NFT_REG_VERDICT as u32) => {
                    let map = self.elements(&data.text(1).unwrap_or_default())?;
                    return Ok(verdict_map(&matches, register, &map));
                }
                "lookup" => {
                    let values = self.values(register, &data.text(1).unwrap_or_default())?;
                    let is_negated = data.number(5).unwrap_or_default() != 0;
                    matches.push(register.within(values, is_negated));
                }
                _ => {
                    follows_load = true;
                    let loaded = self.load(&name, data).filter(|_| !was_load);
                    register = loaded.unwrap_or(Register::Unknown);
                }
            }
            if let Some(verdict) = verdict {
                return Ok(vec![Rule { matches, verdict }]);
            }
        }
        Ok(Vec::new())
    }

    fn load(&self, expression: &str, data: Attributes<'_>) -> Option<Register> {
        const NFTA_FIB_F_SADDR: u32 = 1;
        const NFT_FIB_RESULT_ADDRTYPE: u32 = 3;
        let field = |field, width: usize, len: usize| {
            let all = u128::MAX >> (128 - 8 * width);
            let mask = all << (8 * width.checked_sub(len)?) & all;
            Some(Register::Field { field, width, mask })
        };
        match expression {
            "ct" => match data.number(2)? as c_int {
                libc::NFT_CT_STATE => field(Field::CtState, 4, 4),
                libc::NFT_CT_STATUS => field(Field::CtStatus, 4, 4),
                _ => None,
            },
            "meta" => match data.number(2)? as c_int {
                libc::NFT_META_MARK => field(Field::Mark, 4, 4),
                libc::NFT_META_L4PROTO => field(Field::Protocol, 1, 1),
                libc::NFT_META_IIFNAME | libc::NFT_META_OIFNAME => Some(Register::DeviceName),
                libc::NFT_META_IIF | libc::NFT_META_OIF => Some(Register::DeviceIndex),
                libc::NFT_META_NFPROTO => Some(Register::Family),
                _ => None,
            },
            "payload" => {
                const NETWORK: u32 = 1;
                const TRANSPORT: u32 = 2;
                let len = data.number(4)?.max(1) as usize;
                match (data.number(2)?, self.version, data.number(3)?) {
                    (NETWORK, IpVersion::V4, 9) | (NETWORK, IpVersion::V6, 6) => {
                        field(Field::Protocol, 1, len)
                    }
                    (NETWORK, IpVersion::V4, 12) => field(Field::Source, 4, len),
                    (NETWORK, IpVersion::V4, 16) => field(Field::Destination, 4, len),
                    (NETWORK, IpVersion::V6, 8) => field(Field::Source, 16, len),
                    (NETWORK, IpVersion::V6, 24) => field(Field::Destination, 16, len),
                    (TRANSPORT, _, 2) => field(Field::DestinationPort, 2, len),
                    (TRANSPORT, _, 13) => field(Field::TcpFlags, 1, len),
                    _ => None,
                }
            }
            "exthdr" => Some(Register::Sanity),
            // An address's type is no check of sanity: a policy uses it to spare the host.
            "fib" if data.number(2)? == NFT_FIB_RESULT_ADDRTYPE => None,
            "fib" if data.number(3)? & NFTA_FIB_F_SADDR != 0 => Some(Register::Sanity),
            _ => None,
        }
    }

    fn compare(&self, register: Register, operator: c_int, bytes: &[u8]) -> Match {
        let is_negated = operator == libc::NFT_CMP_NEQ;
        let known = |truth| Match::new(Test::Known(truth), is_negated);
        let our_family = self.version.pick(libc::NFPROTO_IPV4, libc::NFPROTO_IPV6);
        match register {
            Register::DeviceName => Match::device(bytes, is_negated),
            Register::DeviceIndex if bytes == 1u32.to_ne_bytes() => {
                Match::device(b"lo", is_negated)
            }
            Register::DeviceIndex => known(Truth::Sometimes),
            Register::Family if bytes == [our_family as u8] => known(Truth::Always),
            Register::Family => known(Truth::Never),
            Register::Sanity => Match::NEVER,
            Register::Field { .. } | Register::Unknown => {
                let Some(value) = register.number(bytes) else {
                    return Match::new(Test::Unknown, is_negated);
                };
                // "Less than" is "not at least", and likewise for "greater than".
                let (range, is_negated) = match operator {
                    libc::NFT_CMP_GTE => (value..=u128::MAX, false),
                    libc::NFT_CMP_LT => (value..=u128::MAX, true),
                    libc::NFT_CMP_LTE => (0..=value, false),
                    libc::NFT_CMP_GT => (0..=value, true),
                    _ => (value..=value, is_negated),
                };
                register.within(Some(vec![range]), is_negated)
            }
        }
    }

    /// Reads a set of values for a register. Sets of addresses stay unknown: they can be huge, and
    /// a policy engine's are empty until it has a policy.
    fn values(&self, register: Register, set: &str) -> Result<Option<Values>, Error> {
        if !register.has_few_values() {
            return Ok(None);
        }
        let elements = self.elements(set)?;
        Ok(Some(
            ranges(register, &elements).map(|(it, _)| it).collect(),
        ))
    }

    fn elements(&self, set: &str) -> Result<Vec<SetElement>, Error> {
        let mut elements = Vec::new();
        query::for_each_element(self.family, &self.table, set, |element| {
            let key = element.get(NFTA_SET_ELEM_KEY);
            let key = key.and_then(|key| key.get(NFTA_DATA_VALUE));
            let flags = element.number(NFTA_SET_ELEM_FLAGS).unwrap_or_default();
            elements.push(SetElement {
                key: key.unwrap_or_default().0.to_vec(),
                is_interval_end: flags & NFT_SET_ELEM_INTERVAL_END != 0,
                verdict: element.get(NFTA_SET_ELEM_DATA).and_then(read_verdict),
            });
        })?;
        Ok(elements)
    }
}

impl Register {
    fn has_few_values(self) -> bool {
        matches!(self, Self::Field { field, .. } if !matches!(field, Field::Source | Field::Destination))
    }

    /// Applies a `bitwise` expression. Only a plain mask keeps the register known.
    fn masked(self, mask: Option<&[u8]>, xor: Option<&[u8]>) -> Self {
        let number = |bytes: Option<&[u8]>| self.number(bytes?);
        match (self, number(mask), number(xor)) {
            (Self::Field { field, width, mask }, Some(more), Some(0)) => Self::Field {
                field,
                width,
                mask: mask & more,
            },
            _ => Self::Unknown,
        }
    }

    /// Reads a constant that is compared with the register, as a value of the whole field.
    fn number(self, bytes: &[u8]) -> Option<u128> {
        match self {
            Self::Field {
                field: Field::CtState | Field::CtStatus | Field::Mark,
                ..
            } => Some(u32::from_ne_bytes(bytes.try_into().ok()?).into()),
            Self::Field { width, .. } if !bytes.is_empty() => {
                Some(big_endian(bytes) << (8 * width.checked_sub(bytes.len())?))
            }
            _ => None,
        }
    }

    fn range(self, from: &[u8], to: &[u8]) -> Option<std::ops::RangeInclusive<u128>> {
        Some(self.number(from)?..=self.number(to)?)
    }

    /// Tests whether the register has one of these values. Without them, the test is unknown.
    fn within(self, ranges: Option<Values>, is_negated: bool) -> Match {
        let test = match (self, ranges) {
            (Self::Field { field, mask, .. }, Some(ranges)) => Test::Field {
                field,
                mask,
                ranges,
            },
            (Self::DeviceName | Self::DeviceIndex, _) => Test::Known(Truth::Sometimes),
            _ => Test::Unknown,
        };
        Match::new(test, is_negated)
    }
}

/// Turns a look-up in a verdict map into a rule for each element.
fn verdict_map(matches: &[Match], register: Register, map: &[SetElement]) -> Vec<Rule> {
    let rule = |values: Option<Values>, element: &SetElement| {
        Some(Rule {
            verdict: element.verdict.clone()?,
            matches: [matches, &[register.within(values, false)]].concat(),
        })
    };
    if register.has_few_values() {
        let rules = ranges(register, map).map(|(range, element)| rule(Some(vec![range]), element));
        return rules.flatten().collect();
    }
    map.iter().filter_map(|it| rule(None, it)).collect()
}

/// Lists the range of values of each element. In an interval set, a range lasts until the next key.
fn ranges(
    register: Register,
    elements: &[SetElement],
) -> impl Iterator<Item = (std::ops::RangeInclusive<u128>, &SetElement)> {
    let has_intervals = elements.iter().any(|element| element.is_interval_end);
    let mut by_key = BTreeMap::new();
    for element in elements {
        if let Some(key) = register.number(&element.key) {
            by_key.insert((key, !element.is_interval_end), element);
        }
    }
    let next_keys = Vec::from_iter(by_key.keys().skip(1).map(|&(key, _)| key));
    let all = by_key
        .into_iter()
        .zip(next_keys.into_iter().chain([u128::MAX]));
    all.filter_map(move |(((first, is_start), element), next)| {
        let last = if has_intervals {
            next.saturating_sub(1)
        } else {
            first
        };
        is_start.then_some((first..=last, element))
    })
}

fn read_verdict(data: Attributes<'_>) -> Option<Verdict> {
    let verdict = data.get(NFTA_DATA_VERDICT)?;
    match verdict.number(NFTA_VERDICT_CODE)? as c_int {
        libc::NF_ACCEPT => Some(Verdict::Accept),
        libc::NF_DROP | libc::NF_QUEUE => Some(Verdict::Drop),
        libc::NFT_RETURN => Some(Verdict::Return),
        libc::NFT_JUMP => verdict.text(NFTA_VERDICT_CHAIN).map(Verdict::Jump),
        libc::NFT_GOTO => verdict.text(NFTA_VERDICT_CHAIN).map(Verdict::Goto),
        _ => None,
    }
}
