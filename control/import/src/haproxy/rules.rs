//! A proxy's `tcp-request`, `use_backend` and `use-server` rules, in the order that HAProxy runs them.

use std::collections::{BTreeSet, HashMap};

use ringway_config::text::quote;

use super::acl::{Acls, Condition, Subject};
use super::proxy::{Config, Proxy};
use crate::directive::{Directive, Word};
use crate::names::Pattern;
use crate::report::{Class, Refused, is_listed};
use crate::source::Reader;

/// The lists of `tcp-request` rules, in the order in which they run.
const STAGES: [&str; 3] = [
    "tcp-request connection",
    "tcp-request session",
    "tcp-request content",
];

#[derive(Default)]
pub(super) struct Rules<'a> {
    /// Each stage's rules. The first that accepts or rejects ends its stage.
    pub(super) stages: Vec<Vec<Rule<'a, Action<'a>>>>,
    /// The `use_backend` rules of a frontend, or the `use-server` rules of a backend, with the name
    /// that each chooses.
    pub(super) choices: Vec<Rule<'a, String>>,
    /// The positions of the choices that need each pattern, and under `None` those of all others.
    index: HashMap<Option<Pattern>, Vec<usize>>,
}

pub(super) struct Rule<'a, T> {
    pub(super) line: &'a Directive,
    pub(super) action: T,
    pub(super) condition: Condition<'a>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Action<'a> {
    Accept,
    Reject,
    ExpectProxy,
    /// Counts the client by its address, in this slot and table.
    Track {
        slot: &'a str,
        table: Option<&'a str>,
    },
}

impl<'a> Rules<'a> {
    pub(super) fn of_frontend(
        config: &Config<'a>,
        proxy: &Proxy<'a>,
        reader: &mut Reader<'_>,
    ) -> Result<Self, Refused> {
        let acls = &mut Acls::new(config, proxy, reader);
        Self::read(proxy, &STAGES, "use_backend", acls)
    }

    /// With `is_own`, the backend is the frontend's own section, whose `tcp-request` rules have run.
    pub(super) fn of_backend(
        config: &Config<'a>,
        proxy: &Proxy<'a>,
        is_own: bool,
        reader: &mut Reader<'_>,
    ) -> Result<Self, Refused> {
        let acls = &mut Acls::new(config, proxy, reader);
        let stages = if is_own { &[] } else { &STAGES[2..] };
        Self::read(proxy, stages, "use-server", acls)
    }

    /// Reads every rule, so that each one that cannot be expressed gets its note.
    fn read(
        proxy: &Proxy<'a>,
        stages: &[&str],
        choice: &str,
        acls: &mut Acls<'a, '_, '_>,
    ) -> Result<Self, Refused> {
        let mut rules = Self::default();
        let mut refusals = Vec::new();
        for stage in stages {
            let mut lines = proxy.all(stage);
            // A stage accepts at its end anyway, so a last `accept` at most makes HAProxy wait.
            while let Some(line) = lines.pop_if(|line| line.arg(0) == "accept") {
                line.not_needed("no later rule refuses a client, and `sni` waits for the hello");
            }
            let mut stage = Vec::new();
            for line in lines {
                match request_rule(line, acls) {
                    Ok(rule) => stage.extend(rule),
                    Err(refused) => refusals.push(refused),
                }
            }
            rules.stages.push(stage);
        }
        for line in proxy.all(choice) {
            match choice_rules(line, acls) {
                Ok(choices) => rules.choices.extend(choices),
                Err(refused) => refusals.push(refused),
            }
        }
        for (position, rule) in rules.choices.iter().enumerate() {
            let keys = match rule.condition.needed_names() {
                Some(patterns) => patterns.into_iter().cloned().map(Some).collect(),
                None => vec![None],
            };
            for key in keys {
                rules.index.entry(key).or_default().push(position);
            }
        }
        let guards = "block, filter, tcp-response content, force-persist, ignore-persist";
        for line in proxy.directives().filter(|it| is_listed(&it.name, guards)) {
            if line.arg(0) == "accept" {
                line.not_needed("Ringway passes every response on");
            } else if line.arg(0).starts_with("bwlim-") {
                line.left_out("Ringway does not limit bandwidth");
            } else if !is_listed(line.arg(0), "compression, comp-*, trace, cache") {
                refusals.push(line.refuse("it may refuse or steer clients, which Ringway cannot"));
            }
        }
        refusals.into_iter().next().map_or(Ok(rules), Err)
    }

    /// Lists, in their order, the choices that may apply to a client with this server name.
    pub(super) fn choices_for(&self, name: &str) -> impl Iterator<Item = &Rule<'a, String>> {
        let keys = Pattern::matching(name).map(Some).chain([None]);
        let positions = BTreeSet::from_iter(keys.filter_map(|key| self.index.get(&key)).flatten());
        positions.into_iter().map(|&at| &self.choices[at])
    }

    /// Lists each rule's line and condition.
    pub(super) fn conditions(&self) -> impl Iterator<Item = (&'a Directive, &Condition<'a>)> {
        let requests = self.stages.iter().flatten();
        let requests = requests.map(|rule| (rule.line, &rule.condition));
        requests.chain(self.choices.iter().map(|rule| (rule.line, &rule.condition)))
    }
}

/// Reads a `tcp-request` rule. One that has no say in who is served gives `None`.
fn request_rule<'a>(
    line: &'a Directive,
    acls: &mut Acls<'a, '_, '_>,
) -> Result<Option<Rule<'a, Action<'a>>>, Refused> {
    let condition_at = line.args.iter().position(|it| is_listed(it, "if, unless"));
    let (action, condition) = line.args.split_at(condition_at.unwrap_or(line.args.len()));
    let action = match Vec::from_iter(action.iter().map(|word| &**word))[..] {
        ["accept"] => Action::Accept,
        ["reject"] => Action::Reject,
        ["silent-drop", ..] => {
            line.approximated("the client is reset");
            Action::Reject
        }
        ["expect-proxy", "layer4"] if line.name == STAGES[0] => Action::ExpectProxy,
        [track, "src", ref table @ ..] if track.starts_with("track-sc") => Action::Track {
            slot: &track["track-sc".len()..],
            table: table.get(1).copied(),
        },
        [other, ..] => {
            let reason = format!("Ringway has no action {}", quote(other));
            // A rule that tests what one of these has stored is refused in its turn.
            if is_listed(
                other,
                "capture, set-var*, unset-var*, set-log-level, do-log",
            ) {
                line.note(Class::LeftOutHarmlessly, reason);
            } else if is_listed(
                other,
                "track-sc*, sc-*, set-mark, set-tos, set-nice, set-fc-*",
            ) || is_listed(other, "set-bc-*, set-priority-*, set-bandwidth-limit")
            {
                line.left_out(reason);
            } else {
                return Err(line.refuse(reason));
            }
            return Ok(None);
        }
        [] => return Err(line.refuse("it has no action")),
    };
    let condition = acls.condition(line, condition)?;
    let is_constant = matches!(action, Action::Track { .. });
    let is_by_source = |subject: &Subject| matches!(subject, Subject::Source(..));
    if is_constant && condition.tests().next().is_some()
        || action == Action::ExpectProxy && !condition.tests().all(|it| is_by_source(&it.subject))
    {
        return Err(line.refuse("Ringway cannot do this on such a condition"));
    }
    Ok(Some(Rule {
        line,
        action,
        condition,
    }))
}

/// Reads a `use_backend` or a `use-server`. A map of server names gives a rule for each entry.
fn choice_rules<'a>(
    line: &'a Directive,
    acls: &mut Acls<'a, '_, '_>,
) -> Result<Vec<Rule<'a, String>>, Refused> {
    let rule = |name: &str, condition| Rule {
        line,
        action: name.to_owned(),
        condition,
    };
    let (name, condition) = (line.arg(0), line.args.get(1..).unwrap_or_default());
    if !name.contains('%') {
        return Ok(vec![rule(name, acls.condition(line, condition)?)]);
    }
    let map = Map::parse(name).filter(|_| condition.is_empty());
    let map = map.ok_or_else(|| line.refuse("Ringway cannot compute the name of a pool"))?;
    let mut rules = Vec::new();
    let mut add = |acls: &mut Acls<'a, '_, '_>, test: &[&str], name: &str| {
        let words = Vec::from_iter(test.iter().copied().map(Word::from));
        rules.push(rule(name, Condition::of(acls.test(line, &words)?)));
        Ok(())
    };
    for entry in acls.lines_of(line, map.path)? {
        let (key, name) = entry.split_once([' ', '\t']).unwrap_or((&entry, ""));
        add(acls, &[map.fetch, "-m", map.method, "--", key], name.trim())?;
    }
    // The map's default needs a name to look up. Any other client gets `default_backend`.
    add(acls, &[map.fetch, "-m", "found"], map.default)?;
    rules.push(rule("", Condition::always()));
    Ok(rules)
}

/// `%[req.ssl_sni,lower,map(PATH,DEFAULT)]` and its like.
struct Map<'a> {
    fetch: &'a str,
    method: &'a str,
    path: &'a str,
    default: &'a str,
}

impl<'a> Map<'a> {
    fn parse(expression: &'a str) -> Option<Self> {
        let inner = expression.strip_prefix("%[")?.strip_suffix(")]")?;
        let (fetch, call) = inner.split_once(",map")?;
        let (method, arguments) = call.split_once('(')?;
        let (path, default) = arguments.split_once(',').unwrap_or((arguments, ""));
        (fetch.contains("sni") && !arguments.contains(['(', ')'])).then_some(Self {
            fetch,
            method: method.strip_prefix('_').unwrap_or("str"),
            path,
            default,
        })
    }
}
