//! What the host's firewall and policy engine would do to our traffic.
//!
//! `nft` and `legacy` read the rules from the kernel, and reduce each to a few conditions and a
//! verdict. `table` then follows a class of packets through the chains, to see whether any of them
//! can reach a drop.

mod devices;
mod legacy;
mod nft;
mod rule;
mod sys;
mod table;
mod xtables;

use std::collections::BTreeSet;

use ipnet::IpNet;

use self::rule::{
    Field, INVALID, NEW, Packets, STATE_DNAT, STATUS_DNAT, STATUS_SNAT, Truth, UNTRACKED, Verdict,
};
use self::table::{End, Hook, Table};
use crate::nftables::query;
use crate::{Capability, Error, Instance, IpVersion, Marks, Transport};

/// The tables in which kube-proxy and Docker turn away only traffic for their own addresses and
/// bridges.
const HARMLESS_TABLES: [&str; 2] = ["kube-proxy", "docker-bridges"];

const SYN: u128 = 0x02;
const ACK: u128 = 0x10;

/// The rules of other programs, in nftables and in legacy iptables.
pub struct Firewall(Vec<Table>);

/// The traffic of a node's Services.
#[derive(Clone, Debug, PartialEq)]
pub struct Traffic {
    /// The IP versions that pods and Services use.
    pub versions: BTreeSet<IpVersion>,
    pub pod_networks: Vec<IpNet>,
    /// The ports that the proxy's packets go to.
    pub ports: BTreeSet<u16>,
    /// The marks that the proxy's packets bear.
    pub marks: Marks,
}

/// What filters a node's [`Traffic`]. Each field names a chain or a device.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Filters {
    /// Something filters pods' forwarded traffic, which a proxy would bypass.
    pub policy: Option<String>,
    /// Something drops the proxy's untracked packets, on input or output.
    pub firewall: Option<String>,
}

/// Looks for [`Filters`] again and again, and reads the rules only if they may have changed.
#[derive(Default)]
pub struct Inspector {
    /// The nftables generation and the traffic that the rules were last judged for.
    judged: Option<(u32, Traffic)>,
    of_rules: Filters,
}

/// The first base chain that drops some packets, and the first that drops by default.
#[derive(Default)]
struct Drops {
    some: Option<String>,
    by_default: Option<String>,
}

impl Inspector {
    pub fn inspect(&mut self, traffic: &Traffic) -> Result<Filters, Error> {
        let now = (query::generation()?, traffic.clone());
        // Legacy iptables has no generation.
        let has_legacy = !legacy::table_names().is_empty();
        if self.judged.take().as_ref() != Some(&now) || has_legacy {
            self.of_rules = Firewall::read()?.filters(traffic)?;
        }
        self.judged = Some(now);
        let mut filters = self.of_rules.clone();
        if filters.policy.is_none() {
            filters.policy = devices::find()?;
        }
        Ok(filters)
    }
}

impl Firewall {
    pub fn read() -> Result<Self, Error> {
        Capability::NetAdmin.require()?;
        let mut tables = nft::tables()?;
        tables.retain(|table| Instance::of_table(&table.name).is_none());
        for (version, name) in legacy::table_names() {
            tables.push(legacy::read(version, name)?);
        }
        Ok(Self(tables))
    }

    /// Whether the kubelet or kube-proxy has a chain here.
    pub fn has_kubernetes_chains(&self) -> bool {
        self.0.iter().any(|table| {
            table.name == "kube-proxy" || table.chains.iter().any(|it| it.starts_with("KUBE-"))
        })
    }

    /// Names the chains with a rule that drops the packets that conntrack calls invalid.
    pub fn chains_dropping_invalid(&mut self) -> Result<BTreeSet<String>, Error> {
        let invalid = Packets::new(Truth::Sometimes).with(Field::CtState, [INVALID]);
        let mut chains = BTreeSet::new();
        for table in &mut self.0 {
            for chain in table.chains.clone() {
                let drops = table.rules(&chain)?.iter().any(|rule| {
                    rule.verdict == Verdict::Drop
                        && rule.matches.iter().any(|it| it.tests(Field::CtState))
                        && rule.applies_to(&invalid) != Truth::Never
                });
                if drops {
                    chains.insert(table.label(&chain));
                }
            }
        }
        Ok(chains)
    }

    /// Names the base chains whose default is to drop untracked packets.
    pub fn chains_dropping_untracked(&mut self) -> Result<BTreeSet<String>, Error> {
        let untracked = untracked_packets();
        let mut chains = BTreeSet::new();
        for table in &mut self.0 {
            for chain in table.base_chains.clone() {
                if table.judge(&chain, &untracked)?.default == End::Drops {
                    chains.insert(table.label(&chain.name));
                }
            }
        }
        Ok(chains)
    }

    fn filters(self, traffic: &Traffic) -> Result<Filters, Error> {
        let mut forwarded = Drops::default();
        let mut proxied = Drops::default();
        for mut table in self.0 {
            if HARMLESS_TABLES.contains(&table.name.as_str())
                || !traffic.versions.contains(&table.version)
            {
                continue;
            }
            for chain in table.base_chains.clone() {
                let drops = match chain.hook {
                    Hook::Forward => &mut forwarded,
                    Hook::Input | Hook::Output => &mut proxied,
                };
                for packets in traffic.at(chain.hook, table.version) {
                    let outcome = table.judge(&chain, &packets)?;
                    if outcome.drops_some {
                        drops.some.get_or_insert_with(|| table.label(&chain.name));
                    }
                    if outcome.default == End::Drops {
                        drops
                            .by_default
                            .get_or_insert_with(|| table.label(&chain.name));
                    }
                }
            }
        }
        // A policy engine also guards the way between its pods and the host, and a firewall often
        // refuses to forward. Neither makes the one the other.
        let has_engine = forwarded.some.is_some();
        let firewall = proxied.by_default.or(proxied.some.filter(|_| !has_engine));
        let policy = forwarded
            .some
            .or(forwarded.by_default.filter(|_| firewall.is_none()));
        Ok(Filters { policy, firewall })
    }
}

impl Traffic {
    /// Lists the classes of packets that matter at a hook.
    fn at(&self, hook: Hook, version: IpVersion) -> Vec<Packets> {
        let Marks {
            untracked,
            deliver,
            divert,
        } = self.marks;
        // Any condition may single out some pod's connection. On input and output, a condition that
        // we cannot read is taken to be about something else, as a list of banned addresses is.
        let proxied = |marks: [u32; 2]| {
            untracked_packets()
                .with(Field::TcpFlags, [SYN, SYN | ACK, ACK])
                .with(Field::Mark, marks.map(u128::from))
                .with(
                    Field::DestinationPort,
                    self.ports.iter().map(|&it| it.into()),
                )
        };
        let all = match hook {
            Hook::Input => proxied([untracked, deliver]),
            Hook::Output => proxied([untracked, divert]),
            Hook::Forward => Packets::new(Truth::Sometimes)
                .with(Field::CtState, [NEW | STATE_DNAT])
                .with(Field::CtStatus, [STATUS_DNAT, STATUS_DNAT | STATUS_SNAT])
                .with(Field::TcpFlags, [SYN]),
        };
        let mut pods = self.pod_networks.clone();
        pods.retain(|network| IpVersion::of(network.addr()) == version);
        let mut classes = Vec::new();
        for transport in [Transport::Tcp, Transport::Udp] {
            let all = all.clone().with(Field::Protocol, [transport as u128]);
            let of_pods = |field| all.clone().in_networks(field, &pods);
            classes.extend([Field::Source, Field::Destination].map(of_pods));
            if hook != Hook::Forward {
                classes.push(all);
            }
        }
        classes
    }
}

fn untracked_packets() -> Packets {
    Packets::new(Truth::Never)
        .with(Field::CtState, [UNTRACKED])
        .with(Field::CtStatus, [0])
}
