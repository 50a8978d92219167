//! Routing by TLS server name. The importers ask the original's rules where each kind of name goes,
//! and write the answers as an `sni` table, in which the most specific entry wins.

use std::collections::{HashMap, HashSet};

/// Stands for any label in a name that is tried on the rules. No real name has it.
pub(crate) const ANY_LABEL: &str = "\0";

/// An entry of `sni`: a name, or `*.` and a name, in lower case.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(crate) struct Pattern(String);

impl Pattern {
    /// Returns `None` for what no client can send.
    pub(crate) fn exact(name: &str) -> Option<Self> {
        is_server_name(name).then(|| Self(name.to_ascii_lowercase()))
    }

    /// Covers the names below `domain`, at any depth.
    pub(crate) fn below(domain: &str) -> Option<Self> {
        Self::exact(domain).map(|domain| Self(format!("*.{}", domain.0)))
    }

    /// Translates the regular expressions that say no more than a name or a wildcard does.
    pub(crate) fn from_regex(regex: &str) -> Option<Vec<Self>> {
        const DOMAIN_AND_BELOW: [&str; 6] = [
            r"(^|\.)",
            r"(?:^|\.)",
            r"^(.*\.)?",
            r"^(.+\.)?",
            r"^(?:.*\.)?",
            r"^(?:.+\.)?",
        ];
        const BELOW: [&str; 7] = [
            r"^.*\.", r"^.+\.", r"^(.*)\.", r"^(.+)\.", r".*\.", r".+\.", r"\.",
        ];
        let regex = regex.strip_suffix('$')?;
        let after = |starts: &[&str]| {
            let rest = starts.iter().find_map(|start| regex.strip_prefix(start))?;
            let labels = Vec::from_iter(rest.split(r"\."));
            (!labels.iter().any(|label| label.contains('.'))).then(|| labels.join("."))
        };
        if let Some(domain) = after(&DOMAIN_AND_BELOW) {
            Some(vec![Self::exact(&domain)?, Self::below(&domain)?])
        } else if let Some(domain) = after(&BELOW) {
            Some(vec![Self::below(&domain)?])
        } else {
            Some(vec![Self::exact(&after(&["^"])?)?])
        }
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns a name that this pattern matches, and no more specific one does.
    pub(crate) fn sample(&self) -> String {
        self.0.replace('*', ANY_LABEL)
    }

    pub(crate) fn matches(&self, name: &str) -> bool {
        match self.0.strip_prefix('*') {
            Some(suffix) => name.ends_with(suffix),
            None => name == self.0,
        }
    }

    /// Lists every pattern that matches `name`.
    pub(crate) fn matching(name: &str) -> impl Iterator<Item = Self> {
        Self::covering(name).chain([Self(name.to_owned())])
    }

    /// Lists the wildcards that cover `name`, the most specific first.
    fn covering(name: &str) -> impl Iterator<Item = Self> {
        let dots = name.match_indices('.');
        dots.map(|(at, _)| Self(format!("*{}", &name[at..])))
    }
}

fn is_server_name(name: &str) -> bool {
    let is_label = |label: &str| {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
        (1..=63).contains(&label.len())
            && label.chars().all(is_allowed)
            && label.trim_matches('-') == label
    };
    let last = name.rsplit('.').next().unwrap_or(name);
    name.len() <= 253 && name.split('.').all(is_label) && !last.bytes().all(|b| b.is_ascii_digit())
}

/// Where each client goes. `None` is a refusal.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Routes<T> {
    pub(crate) by_name: Vec<(Pattern, T)>,
    /// The entries of `first_bytes`.
    pub(crate) by_bytes: Vec<(String, T)>,
    pub(crate) on_silence: Option<T>,
    pub(crate) fallback: Option<T>,
}

impl<T: Clone + PartialEq> Routes<T> {
    pub(crate) fn to(fallback: Option<T>) -> Self {
        Self {
            by_name: Vec::new(),
            by_bytes: Vec::new(),
            on_silence: None,
            fallback,
        }
    }

    /// Makes the table from the outcome for each pattern. It fails with a pattern that must be
    /// refused while a wider one is served, which `sni` cannot say.
    pub(crate) fn new(
        outcomes: Vec<(Pattern, Option<T>)>,
        fallback: Option<T>,
    ) -> Result<Self, Pattern> {
        let known: HashMap<_, _> = outcomes.iter().map(|(name, to)| (name, to)).collect();
        let mut seen = HashSet::new();
        let mut by_name = Vec::new();
        for (pattern, outcome) in outcomes.iter().filter(|(name, _)| seen.insert(name)) {
            let mut wider = Pattern::covering(&pattern.0).filter(|wider| wider != pattern);
            let otherwise = wider.find_map(|wider| known.get(&wider).copied());
            match outcome {
                Some(to) => by_name.push((pattern.clone(), to.clone())),
                None if otherwise.unwrap_or(&fallback).is_none() => {}
                None => return Err(pattern.clone()),
            }
        }
        // If the name decides nothing, there is no need to wait for a hello.
        if by_name.iter().all(|(_, to)| Some(to) == fallback.as_ref()) {
            by_name.clear();
        }
        Ok(Self {
            by_name,
            ..Self::to(fallback)
        })
    }

    /// Adds the outcome for clients that begin with `bytes` and not with TLS. Call it for shorter
    /// bytes first. It returns false if they must be refused while a shorter entry or the fall-back
    /// would serve them.
    pub(crate) fn add_first_bytes(&mut self, bytes: &str, outcome: Option<T>) -> bool {
        let shorter = self.by_bytes.iter().rfind(|(it, _)| bytes.starts_with(it));
        let otherwise = shorter.map(|(_, to)| to).or(self.fallback.as_ref());
        if outcome.as_ref() == otherwise {
            return true;
        }
        let entry = outcome.map(|to| self.by_bytes.push((bytes.to_owned(), to)));
        entry.is_some()
    }

    /// Whether Ringway waits for what a client says first.
    pub(crate) fn waits(&self) -> bool {
        !self.by_name.is_empty() || !self.by_bytes.is_empty() || self.on_silence.is_some()
    }

    /// Says where Ringway sends `name`.
    pub(crate) fn route(&self, name: &str) -> Option<&T> {
        let matching = self.by_name.iter().filter(|(it, _)| it.matches(name));
        let best = matching.max_by_key(|(it, _)| (!it.0.starts_with('*'), it.0.len()));
        best.map(|(_, to)| to).or(self.fallback.as_ref())
    }

    pub(crate) fn destinations(&self) -> impl Iterator<Item = &T> {
        let by_name = self.by_name.iter().map(|(_, to)| to);
        let by_bytes = self.by_bytes.iter().map(|(_, to)| to);
        by_name
            .chain(by_bytes)
            .chain(&self.on_silence)
            .chain(&self.fallback)
    }

    pub(crate) fn map<U>(&self, mut convert: impl FnMut(&T) -> U) -> Routes<U> {
        let (by_name, by_bytes) = (self.by_name.iter(), self.by_bytes.iter());
        Routes {
            by_name: by_name.map(|(it, to)| (it.clone(), convert(to))).collect(),
            by_bytes: by_bytes.map(|(it, to)| (it.clone(), convert(to))).collect(),
            on_silence: self.on_silence.as_ref().map(&mut convert),
            fallback: self.fallback.as_ref().map(convert),
        }
    }
}
