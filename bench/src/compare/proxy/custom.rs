//! Any other proxy, given as a command line with placeholders.

use std::process::Command;
use std::str::FromStr;

use anyhow::Result;

use super::{Case, Protocol, Proxy, Setup, Tuning, ringway};

/// `NAME=COMMAND`. The command is split into words as a shell would, but no shell runs it.
#[derive(Clone)]
pub(crate) struct Custom {
    pub(crate) name: String,
    line: String,
    words: Vec<String>,
}

impl FromStr for Custom {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let in_name = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        let (name, line) = text
            .split_once('=')
            .filter(|(name, _)| !name.is_empty() && name.chars().all(in_name))
            .ok_or("expected NAME=COMMAND, with a name of letters, digits, `-`, `_` and `.`")?;
        let words = shlex::split(line).ok_or("a quote in the command is not closed")?;
        if let Some(unknown) = placeholders(line).find(|name| !PLACEHOLDERS.contains(name)) {
            return Err(format!(
                "{{{unknown}}} is not one of {{{}}}",
                PLACEHOLDERS.join("}, {")
            ));
        }
        let custom = Self {
            name: name.into(),
            line: line.into(),
            words,
        };
        if !custom.uses(&["listen", "listen_port", "listen_ports", "ringway_config"])
            || !custom.uses(&["backend", "backend_port", "ringway_config"])
        {
            return Err(
                "the command must say where to listen and forward, as with {listen} and {backend}"
                    .into(),
            );
        }
        Ok(custom)
    }
}

impl Custom {
    fn uses(&self, any_of: &[&str]) -> bool {
        let mut used = self.words.iter().flat_map(|word| placeholders(word));
        used.any(|name| any_of.contains(&name))
    }
}

impl Proxy for Custom {
    fn version(&self) -> Option<&str> {
        None
    }

    fn tunings(&self, case: &Case) -> Vec<Tuning> {
        let is_tcp = case.traffic.kind.protocol() == Protocol::Tcp;
        let able = (is_tcp || self.uses(&["protocol", "ringway_config"]))
            && (!case.traffic.tls || self.uses(&["ringway_config"]))
            && (case.listeners == 1 || self.uses(&["listen_ports", "ringway_config"]));
        able.then(Tuning::default).into_iter().collect()
    }

    fn settings(&self, _: &Tuning) -> Vec<String> {
        vec![self.line.clone()]
    }

    fn command(&self, setup: &Setup<'_>, _: &Tuning) -> Result<Command> {
        let (first, last) = (setup.listen[0], setup.listen[setup.listen.len() - 1]);
        let mut ports = first.port().to_string();
        if first != last {
            ports += &format!("-{}", last.port());
        }
        let values: [String; PLACEHOLDERS.len()] = [
            setup.protocol.to_string(),
            first.to_string(),
            first.port().to_string(),
            ports,
            setup.backend.to_string(),
            setup.backend.port().to_string(),
            ringway::write_config(setup)?.display().to_string(),
        ];
        let fill = |word: &String| {
            let pairs = PLACEHOLDERS.iter().zip(&values);
            pairs.fold(word.clone(), |word, (name, value)| {
                word.replace(&format!("{{{name}}}"), value)
            })
        };
        let mut command = Command::new(fill(&self.words[0]));
        command.args(self.words[1..].iter().map(fill));
        Ok(command)
    }
}

const PLACEHOLDERS: [&str; 7] = [
    "protocol",
    "listen",
    "listen_port",
    "listen_ports",
    "backend",
    "backend_port",
    "ringway_config",
];

/// Lists the placeholders: lower-case names in braces. Other braces, and a shell's `${name}`,
/// belong to the command.
fn placeholders(text: &str) -> impl Iterator<Item = &str> {
    text.match_indices('{').filter_map(|(at, _)| {
        let (name, _) = text[at + 1..].split_once('}')?;
        let is_name = !name.is_empty() && name.chars().all(|c| c.is_ascii_lowercase() || c == '_');
        (is_name && !text[..at].ends_with('$')).then_some(name)
    })
}
