//! Works out where `proxy_pass` sends each TLS server name, and clients without TLS, through
//! `map` and `set`.

use std::collections::HashMap;

use ringway_config::text::quote;

use super::stream::Server;
use super::syntax::variable;
use crate::directive::Directive;
use crate::names::{ANY_LABEL, Pattern, Routes};
use crate::report::Refused;

/// The most variables that one `proxy_pass` may need, which also ends a circle of them.
const MAX_VARIABLES: usize = 32;

/// What the variables depend on, apart from the server name.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub(super) struct Entrance {
    pub(super) port: Option<u16>,
    pub(super) is_udp: bool,
    pub(super) terminates_tls: bool,
}

/// Returns the upstream or the address that each client goes to.
pub(super) fn routes(
    server: Server<'_>,
    pass: &Directive,
    entrance: Entrance,
) -> Result<Routes<String>, Refused> {
    let by_name = |protocol| routes_for(server, pass, entrance, protocol);
    let mut routes = by_name("TLSv1.3")?;
    if by_name("TLSv1.2")? != routes {
        return Err(pass.refuse("Ringway cannot route by the version of TLS"));
    }
    if by_name("TLSv1.1")? != routes || by_name("TLSv1")? != routes {
        pass.approximated("older versions of TLS go where 1.2 does");
    }
    if !routes.add_first_bytes("", by_name("")?.fallback) {
        let reason = "Ringway cannot refuse clients without TLS while a fall-back serves the rest";
        return Err(pass.refuse(reason));
    }
    Ok(routes)
}

/// Routes the clients that have this `$ssl_preread_protocol`. It is empty for one without TLS.
fn routes_for(
    server: Server<'_>,
    pass: &Directive,
    entrance: Entrance,
    protocol: &'static str,
) -> Result<Routes<String>, Refused> {
    let mut variables = Variables {
        server,
        entrance,
        protocol,
        maps: HashMap::new(),
        patterns: Vec::new(),
        looked_up: 0,
    };
    let destination = |variables: &mut Variables<'_>, name: &str| {
        variables.looked_up = 0;
        let text = variables.expand(pass, pass.arg(0), name)?;
        if text.contains(ANY_LABEL) {
            return Err(pass.refuse("Ringway cannot connect to whatever name a client asks for"));
        }
        // With an empty value, nginx closes the connection.
        Ok(Some(text).filter(|text| !text.is_empty()))
    };
    if protocol.is_empty() {
        return destination(&mut variables, "").map(Routes::to);
    }
    let fallback = destination(&mut variables, ANY_LABEL)?;
    if destination(&mut variables, "")? != fallback {
        return Err(pass.refuse("Ringway has one fall-back for other names and for no name"));
    }
    // A name may lead to a further map, which adds its own names.
    let mut outcomes = Vec::new();
    while let Some(pattern) = variables.patterns.get(outcomes.len()).cloned() {
        let outcome = destination(&mut variables, &pattern.sample())?;
        outcomes.push((pattern, outcome));
    }
    Routes::new(outcomes, fallback).map_err(|pattern| {
        pass.refuse(format!(
            "`sni` cannot refuse {} and serve others",
            pattern.as_str()
        ))
    })
}

struct Variables<'a> {
    server: Server<'a>,
    entrance: Entrance,
    protocol: &'static str,
    /// The maps that have been read, by their place in the file.
    maps: HashMap<usize, Map<'a>>,
    /// The names that those maps know.
    patterns: Vec<Pattern>,
    looked_up: usize,
}

impl<'a> Variables<'a> {
    /// Expands the variables in `text`, for a client that asks for the server `name`.
    fn expand(&mut self, line: &Directive, mut text: &str, name: &str) -> Result<String, Refused> {
        let mut expanded = String::new();
        while let Some(at) = text.find('$') {
            let (variable, after) =
                variable(&text[at..]).ok_or_else(|| line.refuse("a ${ is not closed"))?;
            expanded += &text[..at];
            expanded += &self.value(line, variable, name)?;
            text = after;
        }
        Ok(expanded + text)
    }

    fn value(&mut self, line: &Directive, variable: &str, name: &str) -> Result<String, Refused> {
        self.looked_up += 1;
        if self.looked_up > MAX_VARIABLES {
            return Err(line.refuse(format!("it needs over {MAX_VARIABLES} variables")));
        }
        let Entrance {
            port,
            is_udp,
            terminates_tls,
        } = self.entrance;
        let known_if = |is_known: bool, text: &str| Ok(if is_known { text } else { "" }.to_owned());
        let prereads = self.server.is_on("ssl_preread") && !is_udp;
        match (variable, port) {
            ("ssl_preread_server_name" | "ssl_preread_protocol", _) if terminates_tls => {
                return Err(line.refuse("after `listen … ssl`, it looks for TLS inside TLS"));
            }
            ("ssl_preread_server_name", _) => return known_if(prereads, name),
            ("ssl_preread_protocol", _) => return known_if(prereads, self.protocol),
            ("ssl_server_name", _) => return known_if(terminates_tls, name),
            ("server_port", Some(port)) => return Ok(port.to_string()),
            ("protocol", _) => return Ok(if is_udp { "UDP" } else { "TCP" }.to_owned()),
            _ => {}
        }
        let defines = |word: &str| word.strip_prefix('$') == Some(variable);
        let mut own = self.server.block.children().iter();
        if let Some(set) = own.rfind(|it| it.name == "set" && defines(it.arg(0))) {
            return self.expand(set.take(), set.arg(1), name);
        }
        let Some(&block) = self.server.stream.maps.get(&*format!("${variable}")) else {
            return Err(line.refuse(format!("Ringway cannot route by ${variable}")));
        };
        let key = self.expand(block.take_whole(), block.arg(0), name)?;
        let order = block.place.order;
        if !self.maps.contains_key(&order) {
            let map = Map::read(block)?;
            let source = super::syntax::variable(block.arg(0));
            if source.is_some_and(|(it, rest)| it.ends_with("server_name") && rest.is_empty()) {
                self.patterns.extend(map.patterns.iter().cloned());
                for (key, entry) in &map.exact {
                    if !key.is_empty() && Pattern::exact(key).is_none() {
                        entry
                            .approximated("`sni` takes only DNS names, so this gets the fall-back");
                    }
                }
            } else if key.contains(ANY_LABEL) {
                return Err(block.refuse("its key has more than the server name"));
            }
            self.maps.insert(order, map);
        }
        match self.maps[&order].look_up(&key) {
            Some(entry) => self.expand(entry, entry.arg(0), name),
            None => Ok(String::new()),
        }
    }
}

#[derive(Default)]
struct Map<'a> {
    exact: HashMap<String, &'a Directive>,
    /// The wildcards, the longest first, and then the regular expressions in their order.
    ordered: Vec<(Pattern, &'a Directive)>,
    default: Option<&'a Directive>,
    patterns: Vec<Pattern>,
}

impl<'a> Map<'a> {
    fn read(block: &'a Directive) -> Result<Self, Refused> {
        let mut map = Self::default();
        let mut regexes = Vec::new();
        let mut has_wildcards = false;
        for entry in block.children() {
            let key = &*entry.name;
            let refuse = || {
                let key = quote(key);
                entry.refuse(format!(
                    "`sni` takes names and `*.` wildcards, and {key} is neither"
                ))
            };
            match key {
                "hostnames" if entry.args.is_empty() => has_wildcards = true,
                "volatile" => {}
                "include" => entry.refusal()?,
                "default" => map.default = Some(entry),
                _ if key.starts_with('~') => {
                    let regex = key[1..].strip_prefix('*').unwrap_or(&key[1..]);
                    let patterns = Pattern::from_regex(regex).ok_or_else(refuse)?;
                    if !key.starts_with("~*") {
                        entry.approximated("names match in any letter case");
                    }
                    map.patterns.extend(patterns.iter().cloned());
                    regexes.extend(patterns.into_iter().map(|pattern| (pattern, entry)));
                }
                _ if has_wildcards && (key.starts_with('.') || key.contains('*')) => {
                    let domain = key.strip_prefix("*.").or(key.strip_prefix('.'));
                    let below = domain.and_then(Pattern::below).ok_or_else(refuse)?;
                    if let Some(domain) = key.strip_prefix('.') {
                        map.add_exact(domain, entry);
                    }
                    map.patterns.push(below.clone());
                    map.ordered.push((below, entry));
                }
                _ if key.starts_with(['*', '.']) => {
                    entry.not_needed("without `hostnames`, it matches no real name");
                }
                _ => map.add_exact(key.strip_prefix('\\').unwrap_or(key), entry),
            }
        }
        map.ordered
            .sort_by_key(|(it, _)| std::cmp::Reverse(it.as_str().len()));
        map.ordered.extend(regexes);
        Ok(map)
    }

    fn add_exact(&mut self, key: &str, entry: &'a Directive) {
        self.patterns.extend(Pattern::exact(key));
        self.exact.entry(key.to_ascii_lowercase()).or_insert(entry);
    }

    fn look_up(&self, key: &str) -> Option<&'a Directive> {
        let key = key.to_ascii_lowercase();
        let by_pattern = || self.ordered.iter().find(|(it, _)| it.matches(&key));
        let found = self
            .exact
            .get(&key)
            .or_else(|| by_pattern().map(|(_, entry)| entry));
        found.copied().or(self.default)
    }
}
