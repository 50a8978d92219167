//! Kubernetes' label selectors.

use super::yaml::{field, items, text, texts};
use crate::directive::Directive;
use crate::report::Refused;

/// Requirements that must all hold.
pub(super) struct Selector<'a>(Vec<Requirement<'a>>);

struct Requirement<'a> {
    key: &'a str,
    /// With no values, it is about whether the label exists.
    values: Vec<&'a str>,
    is_negated: bool,
}

impl<'a> Selector<'a> {
    /// Reads a list of selectors, of which one must match.
    pub(super) fn list(parent: &'a Directive, name: &str) -> Result<Vec<Self>, Refused> {
        items(parent, name).into_iter().map(Self::read).collect()
    }

    fn read(selector: &'a Directive) -> Result<Self, Refused> {
        let mut all = Vec::new();
        for label in items(selector, "matchLabels") {
            all.push(Requirement {
                key: &label.name,
                values: vec![label.arg(0)],
                is_negated: false,
            });
        }
        for expression in items(selector, "matchExpressions") {
            let values = texts(expression, "values");
            let is_negated = match (text(expression, "operator"), values.is_empty()) {
                ("In", false) | ("Exists", true) => false,
                ("NotIn", false) | ("DoesNotExist", true) => true,
                _ => return Err(expression.refuse("its operator does not suit its values")),
            };
            all.push(Requirement {
                key: text(expression, "key"),
                values,
                is_negated,
            });
        }
        let is_label = |text: &str| {
            let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_./".contains(c);
            text.chars().all(is_allowed)
        };
        let is_sound = |it: &Requirement<'_>| {
            !it.key.is_empty() && is_label(it.key) && it.values.iter().all(|it| is_label(it))
        };
        let mut fields = selector.children().iter();
        let is_known = fields.all(|it| ["matchLabels", "matchExpressions"].contains(&&*it.name));
        if !is_known || !selector.args.is_empty() || !all.iter().all(is_sound) {
            return Err(selector.take_whole().refuse("it is not a label selector"));
        }
        Ok(Self(all))
    }

    pub(super) fn matches_all(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether it selects an object.
    pub(super) fn matches(&self, object: &Directive) -> bool {
        let labels = field(object, "metadata").and_then(|it| field(it, "labels"));
        self.0.iter().all(|requirement| {
            let label = labels.and_then(|labels| labels.last(requirement.key));
            let values = &requirement.values;
            let has = label.is_some_and(|it| values.is_empty() || values.contains(&it.arg(0)));
            has != requirement.is_negated
        })
    }

    /// Returns the namespaces that it selects, if it goes by their names alone.
    pub(super) fn namespaces(&self) -> Option<&[&'a str]> {
        match &self.0[..] {
            [only] if only.key == "kubernetes.io/metadata.name" && !only.is_negated => {
                Some(&only.values[..]).filter(|names| !names.is_empty())
            }
            _ => None,
        }
    }

    /// Writes it as `kubectl -l` takes it.
    pub(super) fn text(&self) -> String {
        let requirement = |it: &Requirement<'_>| match (it.key, &it.values[..], it.is_negated) {
            (key, [], false) => key.to_owned(),
            (key, [], true) => format!("!{key}"),
            (key, [value], false) => format!("{key}={value}"),
            (key, [value], true) => format!("{key}!={value}"),
            (key, values, false) => format!("{key} in ({})", values.join(",")),
            (key, values, true) => format!("{key} notin ({})", values.join(",")),
        };
        Vec::from_iter(self.0.iter().map(requirement)).join(",")
    }
}
