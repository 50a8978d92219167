//! Policy routing rules, as `ip rule` shows them.

use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};

use super::client::{Message, NEW, Rtnetlink, TAG, Tagged, family, version};
use crate::{Error, Rule};

impl Rtnetlink {
    pub(crate) fn add_rule(&self, rule: &Rule) -> Result<(), Error> {
        let mut message = RuleMessage::default();
        message.header.family = family(rule.version);
        message.header.action = RuleAction::ToTable;
        message.attributes = vec![
            RuleAttribute::Priority(rule.priority),
            RuleAttribute::FwMark(rule.mark),
            RuleAttribute::FwMask(rule.mark),
            RuleAttribute::Table(rule.table),
            RuleAttribute::Protocol(TAG.into()),
        ];
        if rule.from_this_host {
            message.attributes.push(RuleAttribute::Iifname("lo".into()));
        }
        self.change("add a routing rule", Message::NewRule(message), NEW)
    }

    /// Lists the rules that any Ringway instance has added.
    pub(crate) fn our_rules(&self) -> Result<Vec<Tagged<Rule>>, Error> {
        let found = |message| {
            let Message::NewRule(message) = message else {
                return None;
            };
            let mut key = Rule {
                version: version(message.header.family)?,
                priority: 0,
                mark: 0,
                from_this_host: false,
                table: 0,
            };
            for attribute in &message.attributes {
                match attribute {
                    RuleAttribute::Priority(priority) => key.priority = *priority,
                    RuleAttribute::FwMark(mark) => key.mark = *mark,
                    RuleAttribute::Iifname(_) => key.from_this_host = true,
                    RuleAttribute::Table(table) => key.table = *table,
                    _ => {}
                }
            }
            let tag = RuleAttribute::Protocol(TAG.into());
            let is_ours = message.attributes.contains(&tag);
            let removal = Message::DelRule(message);
            is_ours.then_some(Tagged { key, removal })
        };
        let query = Message::GetRule(RuleMessage::default());
        let all = self.dump("list routing rules", query)?;
        Ok(all.into_iter().filter_map(found).collect())
    }
}
