//! Kubernetes label selectors, in the text form that `kubectl -l` takes.

use std::collections::BTreeMap;

use crate::keys::show::{Show, string};
use crate::keys::{Result, Value};
use crate::text::quote;

/// Requirements that must all hold.
#[derive(Clone, Debug, PartialEq)]
pub struct LabelSelector {
    text: String,
    requirements: Vec<Requirement>,
}

#[derive(Clone, Debug, PartialEq)]
struct Requirement {
    key: String,
    /// The label must have one of these values. With `None`, it must only exist.
    values: Option<Vec<String>>,
    is_negated: bool,
}

impl LabelSelector {
    pub(super) fn parse(value: &Value) -> Result<Self> {
        let text = value.text()?;
        let mut is_in_set = false;
        let ends_requirement = |c| {
            is_in_set = c == '(' || is_in_set && c != ')';
            c == ',' && !is_in_set
        };
        let read = |part: &str| {
            Requirement::parse(part.trim()).ok_or_else(|| {
                value.error(format!(
                    "{} is not a requirement such as tier=front, tier!=back, tier, !tier or \
                     tier in (front,back)",
                    quote(part.trim())
                ))
            })
        };
        let parts = text.split(ends_requirement).filter(|_| !text.is_empty());
        Ok(Self {
            requirements: parts.map(read).collect::<Result<_>>()?,
            text: text.to_owned(),
        })
    }

    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.requirements.iter().all(|requirement| {
            let is_listed = |value| {
                let values = requirement.values.as_ref();
                values.is_none_or(|values| values.contains(value))
            };
            labels.get(&requirement.key).is_some_and(is_listed) != requirement.is_negated
        })
    }
}

impl Show for LabelSelector {
    fn show(&self) -> String {
        string(&self.text)
    }
}

impl Requirement {
    fn parse(text: &str) -> Option<Self> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        let unnegated = text.strip_prefix('!').map(str::trim_start);
        let text = unnegated.unwrap_or(text);
        let key_len = text.find(|c| !is_plain(c) && c != '/');
        let (key, rest) = text.split_at(key_len.unwrap_or(text.len()));
        let rest = rest.trim();
        let (values, is_negated) = if rest.is_empty() {
            (None, unnegated.is_some())
        } else if unnegated.is_some() {
            return None;
        } else if let Some((operator, set)) = rest.split_once('(') {
            let is_negated = match operator.trim_end() {
                "in" => false,
                "notin" => true,
                _ => return None,
            };
            (
                Some(set.strip_suffix(')')?.split(',').collect()),
                is_negated,
            )
        } else {
            let mut operators = ["!=", "==", "="].into_iter();
            let value = operators.find_map(|operator| rest.strip_prefix(operator))?;
            (Some(vec![value]), rest.starts_with('!'))
        };
        let trimmed = |values: Vec<&str>| values.iter().map(|it| it.trim().to_owned()).collect();
        let values: Option<Vec<String>> = values.map(trimmed);
        let are_plain = values.iter().flatten().all(|it| it.chars().all(is_plain));
        (are_plain && !key.is_empty()).then(|| Self {
            key: key.to_owned(),
            values,
            is_negated,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::keys::Origin;

    fn matches(text: &str) -> Option<bool> {
        let labels = [("tier", "front"), ("example.com/team", "")];
        let labels = labels.map(|(key, value)| (key.to_owned(), value.to_owned()));
        let selector = LabelSelector::parse(&Value::new(text, Origin::Default));
        Some(selector.ok()?.matches(&labels.into()))
    }

    #[test]
    fn each_operator_means_what_it_does_in_kubernetes() {
        for text in [
            "",
            "tier",
            "tier = front, !app",
            "tier==front,example.com/team=",
            "app!=web",
            "tier in (back, front),app notin (web)",
        ] {
            assert_eq!(matches(text), Some(true), "{text}");
        }
        for text in ["app", "!tier", "tier!=front", "tier,app in (web)"] {
            assert_eq!(matches(text), Some(false), "{text}");
        }
        for text in ["=a", "a,", "!a=b", "a: b", "a in (b", "a on (b)", "a=b c"] {
            assert_eq!(matches(text), None, "{text}");
        }
    }
}
