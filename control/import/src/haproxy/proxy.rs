//! HAProxy's `frontend`, `backend` and `listen` sections, each with the defaults that it inherits.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use ringway_config::keys::{Error, Result};
use ringway_config::text::quote;

use super::words;
use crate::directive::{Directive, Word};
use crate::report::is_listed;
use crate::value::Scope;

const MAX_DEFAULTS_DEPTH: usize = 32;

/// The whole configuration.
pub(super) struct Config<'a> {
    globals: Vec<&'a Directive>,
    pub(super) proxies: Vec<Proxy<'a>>,
    /// The index of each proxy that can be a backend.
    backends: HashMap<&'a str, usize>,
    /// The folder of the first file, where relative paths are looked for.
    pub(super) folder: &'a Path,
}

impl<'a> Config<'a> {
    pub(super) fn new(sections: &'a [Directive], folder: &'a Path) -> Result<Self> {
        let mut config = Self {
            globals: Vec::new(),
            proxies: Vec::new(),
            backends: HashMap::new(),
            folder,
        };
        let mut named: HashMap<&str, Vec<&Directive>> = HashMap::new();
        let mut latest = Vec::new();
        for section in sections {
            if section.name == "global" {
                config.globals.push(section.take());
            }
            if !is_listed(&section.name, "defaults, frontend, backend, listen") {
                continue;
            }
            let fail = |cause: String| Error::new(&section.place.origin, cause);
            let mut layers = match &section.take().args[..] {
                [.., from, name] if **from == *"from" => {
                    let unknown = || fail(format!("no `defaults` is called {}", quote(name)));
                    named.get(&**name).cloned().ok_or_else(unknown)?
                }
                _ if section.name == "defaults" => Vec::new(),
                _ => latest.clone(),
            };
            layers.push(section);
            if layers.len() > MAX_DEFAULTS_DEPTH {
                let cause = format!("inherits from over {MAX_DEFAULTS_DEPTH} `defaults`");
                return Err(fail(cause));
            }
            if section.name == "defaults" {
                named.insert(section.arg(0), layers.clone());
                latest = layers;
                continue;
            }
            if section.name != "frontend"
                && let Some(first) = config.backends.insert(section.arg(0), config.proxies.len())
            {
                let first = &config.proxies[first].section.place.origin;
                let name = quote(section.arg(0));
                return Err(fail(format!(
                    "{name} is also the name of {first}; rename one"
                )));
            }
            config.proxies.push(Proxy { section, layers });
        }
        Ok(config)
    }

    pub(super) fn backend(&self, name: &str) -> Option<usize> {
        self.backends.get(name).copied()
    }

    /// Takes the directives of `global` with this keyword.
    pub(super) fn all_global(&self, name: &str) -> Vec<&'a Directive> {
        self.globals.iter().flat_map(|it| it.all(name)).collect()
    }

    pub(super) fn global(&self, name: &str) -> Option<&'a Directive> {
        self.all_global(name).pop()
    }

    /// Puts the folder that a keyword such as `crt-base` names before a relative path.
    pub(super) fn based(&self, base: &str, path: &Word) -> Word {
        match self.global(base).and_then(|it| it.args.first()) {
            Some(base) if !path.starts_with('/') => {
                let slash = if base.ends_with('/') { "" } else { "/" };
                path.with_prefix(&Word::from(slash).with_prefix(base))
            }
            _ => path.clone(),
        }
    }
}

pub(super) struct Proxy<'a> {
    pub(super) section: &'a Directive,
    /// Its `defaults` sections, the outermost first, and then its own.
    pub(super) layers: Vec<&'a Directive>,
}

impl<'a> Proxy<'a> {
    pub(super) fn name(&self) -> &'a str {
        self.section.arg(0)
    }

    /// Lists the inherited and its own directives in order, and takes none.
    pub(super) fn directives(&self) -> impl Iterator<Item = &'a Directive> {
        self.layers.iter().flat_map(|layer| layer.children())
    }

    /// Takes the directives whose keyword is in a list, the inherited ones first.
    pub(super) fn all(&self, names: &str) -> Vec<&'a Directive> {
        let named = self.directives().filter(|it| is_listed(&it.name, names));
        named.map(Directive::take).collect()
    }

    /// Takes the directives whose keyword is in a list, and returns the one that counts.
    pub(super) fn last(&self, names: &str) -> Option<&'a Directive> {
        self.all(names).pop()
    }

    /// Returns an `option`, unless `no option` turns it off.
    pub(super) fn option(&self, names: &str) -> Option<&'a Directive> {
        self.last(names).filter(|option| option.arg(0) != "off")
    }

    pub(super) fn timeout(&self, name: &str) -> Option<(Duration, Scope)> {
        let directive = self.last(name)?;
        let time = words::time(directive, directive.args.first())?;
        Some((time, self.scope_of(directive)))
    }

    pub(super) fn scope_of(&self, directive: &Directive) -> Scope {
        self.section.scope_of(directive)
    }

    pub(super) fn mode(&self) -> &'a str {
        self.last("mode").map_or("tcp", |mode| mode.arg(0))
    }

    pub(super) fn is_disabled(&self) -> bool {
        let state = self.last("disabled, enabled");
        state.is_some_and(|it| it.name == "disabled")
    }

    pub(super) fn has_servers(&self) -> bool {
        let mut own = self.section.children().iter();
        own.any(|it| is_listed(&it.name, "server, server-template, dispatch"))
    }
}

/// The options of a `bind` or a `server`, each with the line that it stands on.
#[derive(Clone, Default)]
pub(super) struct Options<'a>(Vec<Setting<'a>>);

#[derive(Clone, Copy)]
pub(super) struct Setting<'a> {
    pub(super) name: &'a str,
    /// Its argument. For an option that takes none, the option itself.
    pub(super) word: &'a Word,
    pub(super) line: &'a Directive,
}

impl<'a> Options<'a> {
    /// Adds the options on a line, from the argument `start`. Those in `with_value` take one.
    pub(super) fn read(&mut self, line: &'a Directive, start: usize, with_value: &str) {
        let mut words = line.args.iter().skip(start);
        while let Some(name) = words.next() {
            let has_value = is_listed(name, with_value);
            let word = has_value.then(|| words.next()).flatten().unwrap_or(name);
            self.0.push(Setting { name, word, line });
        }
    }

    pub(super) fn append(&mut self, later: Self) {
        self.0.extend(later.0);
    }

    pub(super) fn iter(&self) -> impl DoubleEndedIterator<Item = Setting<'a>> {
        self.0.iter().copied()
    }

    /// Returns the last of the options in a list.
    pub(super) fn last(&self, names: &str) -> Option<Setting<'a>> {
        self.iter().rfind(|it| is_listed(it.name, names))
    }

    /// Returns an option that takes no value, unless its `no-` form follows.
    pub(super) fn flag(&self, name: &str) -> Option<Setting<'a>> {
        let last = self
            .iter()
            .rfind(|it| it.name.trim_start_matches("no-") == name);
        last.filter(|it| it.name == name)
    }
}

impl Setting<'_> {
    pub(super) fn time(&self) -> Option<Duration> {
        words::time(self.line, Some(self.word))
    }
}

/// A `server` or a `server-template`.
pub(super) struct Server<'a> {
    pub(super) line: &'a Directive,
    pub(super) address: &'a Word,
    pub(super) options: Options<'a>,
    pub(super) is_backup: bool,
}

impl<'a> Server<'a> {
    /// Returns the option that gives it a PROXY header, and the version. HAProxy has a flag for each
    /// version, and the second wins.
    pub(super) fn proxy_header(&self) -> Option<(Setting<'a>, &'static str)> {
        let v2 = self.options.last("send-proxy-v2*, no-send-proxy-v2*");
        let v2 = v2.filter(|it| it.name.starts_with("send"));
        let v1 = self.options.flag("send-proxy");
        v2.map(|it| (it, "v2")).or(v1.map(|it| (it, "v1")))
    }

    pub(super) fn is_disabled(&self) -> bool {
        let state = self.options.last("disabled, enabled");
        state.is_some_and(|it| it.name == "disabled")
    }

    /// Returns a limit, of which 0 is none.
    pub(super) fn limit(&self, name: &str) -> Option<Setting<'a>> {
        self.options.last(name).filter(|it| **it.word != *"0")
    }

    /// Returns the first server's option, for a key that a whole pool shares. Each server that
    /// differs gets a note.
    pub(super) fn shared<'s>(
        mut servers: impl Iterator<Item = &'s Self>,
        name: &str,
    ) -> Option<Setting<'a>>
    where
        'a: 's,
    {
        let first = servers.next()?.options.flag(name);
        for server in servers {
            let own = server.options.flag(name).map(|it| it.word);
            // One of `default-server` is the first server's word too.
            let is_first = |word: &&Word| first.is_some_and(|it| std::ptr::eq(it.word, *word));
            own.into_iter()
                .filter(|it| !is_first(it))
                .for_each(Word::take);
            if own != first.map(|it| it.word) {
                let how = format!("`{name}`: all of a pool's backends have the first one's");
                server.line.approximated(how);
            }
        }
        first
    }
}
