//! Works out what a frontend's rules do to every kind of client, and says that in Ringway's keys.
//!
//! Ringway admits clients by their address, and then routes them by what they say first. So the rules
//! are run once for each kind of hello, on sets of addresses. They can be expressed if every hello that
//! is served at all is served to the same addresses, and always by one backend.

use std::cell::Cell;
use std::collections::{BTreeSet, HashMap, HashSet};

use ringway_config::text::quote;

use super::acl::{Counter, Subject, Test};
use super::proxy::{Config, Proxy};
use super::rules::{Action, Rule, Rules};
use super::words;
use crate::directive::{Directive, LIMIT};
use crate::names::{ANY_LABEL, Routes};
use crate::networks::Networks;
use crate::report::Refused;
use crate::source::Reader;
use crate::value::{Keys, Value};

/// Bounds the work on one frontend, in address ranges and names looked at.
const MAX_STEPS: usize = 20_000_000;

/// A backend, by its index among the proxies, or just one of its servers.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(super) struct Destination {
    pub(super) backend: usize,
    pub(super) server: Option<String>,
}

/// What the rules can know of the `bind` that a client came through.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub(super) struct Entrance {
    pub(super) port: Option<u16>,
    pub(super) terminates_tls: bool,
    pub(super) accepts_proxy: bool,
}

#[derive(Clone, Copy)]
enum Hello<'a> {
    Silent,
    /// The client begins with these bytes, and with no longer ones that a rule tests for.
    NotTls(&'a str),
    Nameless,
    Named(&'a str),
}

#[derive(Clone, Copy)]
struct Client<'a> {
    entrance: Entrance,
    hello: Hello<'a>,
    /// The limit that it has gone over.
    over: Option<&'a Counter>,
}

/// The rules of a frontend, and of the backends that it may choose.
pub(super) struct Policy<'a, 'c> {
    config: &'c Config<'a>,
    proxy: &'c Proxy<'a>,
    rules: Rules<'a>,
    default: Option<usize>,
    backends: Vec<(usize, Rules<'a>)>,
    steps: Cell<usize>,
}

/// Lists the backends that a frontend names, the default one last. That may be its own section.
pub(super) fn named_backends(config: &Config<'_>, proxy: &Proxy<'_>) -> Vec<usize> {
    let lines = proxy.directives().filter(|it| it.name == "use_backend");
    let chosen = lines.filter_map(|line| config.backend(line.arg(0)));
    chosen.chain(default_backend(config, proxy)).collect()
}

pub(super) fn default_backend(config: &Config<'_>, proxy: &Proxy<'_>) -> Option<usize> {
    match proxy.last("default_backend") {
        Some(line) => config.backend(line.arg(0)),
        None => config
            .backend(proxy.name())
            .filter(|_| proxy.section.name == "listen"),
    }
}

impl<'a, 'c> Policy<'a, 'c> {
    pub(super) fn read(
        config: &'c Config<'a>,
        proxy: &'c Proxy<'a>,
        reader: &mut Reader<'_>,
    ) -> Result<Self, Refused> {
        let rules = Rules::of_frontend(config, proxy, reader)?;
        let default_line = proxy.last("default_backend");
        let chosen = rules.choices.iter().map(|rule| (rule.line, &*rule.action));
        for (line, name) in chosen.chain(default_line.map(|line| (line, line.arg(0)))) {
            match config.backend(name).map(|index| &config.proxies[index]) {
                None if line.arg(0).contains('%') => {}
                None => return Err(line.refuse(format!("no backend is called {}", quote(name)))),
                Some(backend) if backend.mode() != "tcp" => {
                    return Err(line.refuse(format!("{} is not in TCP mode", quote(name))));
                }
                Some(_) => {}
            }
        }
        let default = default_backend(config, proxy);
        let chosen = rules.choices.iter();
        let chosen = chosen.filter_map(|rule| config.backend(&rule.action));
        let mut seen = HashSet::new();
        let mut backends = Vec::new();
        for index in chosen.chain(default).filter(|&index| seen.insert(index)) {
            let backend = &config.proxies[index];
            let is_own = std::ptr::eq(backend, proxy);
            backends.push((index, Rules::of_backend(config, backend, is_own, reader)?));
        }
        Ok(Self {
            config,
            proxy,
            rules,
            default,
            backends,
            steps: Cell::new(0),
        })
    }

    pub(super) fn tests_port(&self) -> bool {
        self.tests()
            .any(|it| matches!(it.subject, Subject::Port(_)))
    }

    /// Returns the routes and the other keys of a listener for this entrance.
    pub(super) fn at(&self, entrance: Entrance) -> Result<(Routes<Destination>, Keys), Refused> {
        self.check_tests(entrance)?;
        let mut keys = Keys::default();
        let client = |hello| Client {
            entrance,
            hello,
            over: None,
        };
        let mut admitted = None;
        let mut outcome = |hello: Hello<'_>| {
            let served = self.serve(Client {
                entrance,
                hello,
                over: None,
            })?;
            self.only_destination(served, &mut admitted)
        };
        let fallback = outcome(Hello::Named(ANY_LABEL))?;
        if outcome(Hello::Nameless)? != fallback {
            return Err(self.blame(
                |subject| matches!(subject, Subject::IsHello | Subject::Name(_)),
                "Ringway has one fall-back for other names and for no name",
            ));
        }
        let names = || {
            self.tests().filter_map(|test| match &test.subject {
                Subject::Name(names) => Some((test.line, names)),
                _ => None,
            })
        };
        let mut seen = HashSet::new();
        let mut outcomes = Vec::new();
        let patterns = names().flat_map(|(_, names)| &names.patterns);
        for pattern in patterns.filter(|pattern| seen.insert(*pattern)) {
            outcomes.push((pattern.clone(), outcome(Hello::Named(&pattern.sample()))?));
        }
        let mut routes = Routes::new(outcomes, fallback).map_err(|pattern| {
            self.blame(
                |it| matches!(it, Subject::Name(names) if names.patterns.contains(&pattern)),
                &format!("`sni` cannot refuse {} and serve others", pattern.as_str()),
            )
        })?;
        // On a `bind` with `ssl`, every client that the rules see has spoken TLS.
        if !entrance.terminates_tls {
            self.route_without_tls(&mut routes, &mut outcome)?;
        }
        for (line, names) in names() {
            for name in names.loose.iter().map(|loose| loose.sample()) {
                let (theirs, ours) = (outcome(Hello::Named(&name))?, routes.route(&name));
                let name = name.replace(ANY_LABEL, "x");
                if theirs.is_none() && ours.is_some() {
                    return Err(line.refuse(format!("`sni` cannot refuse a name such as {name}")));
                } else if theirs.as_ref() != ours {
                    line.approximated(format!("a domain and those below it match, not {name}"));
                }
            }
        }
        let written = self.tests().flat_map(|test| match &test.subject {
            Subject::Source(_, written) => &written[..],
            _ => &[],
        });
        let written = Vec::from_iter(written.copied());
        let Some(admitted) = admitted else {
            // No client is served, but a listener needs a pool.
            let with_servers = |&index: &usize| self.config.proxies[index].has_servers();
            let backend = self.backends.iter().map(|it| it.0).rfind(with_servers);
            keys.set("allow", "none");
            let server = None;
            let destination = backend.map(|backend| Destination { backend, server });
            return Ok((Routes::to(destination), keys));
        };
        self.accept_proxy(client(Hello::Nameless), &mut keys)?;
        admitted.admit(&written, &mut keys);
        let samples = Vec::from_iter(routes.by_name.iter().map(|(it, _)| it.sample()));
        let hellos = samples.iter().map(|name| Hello::Named(name));
        let starts = routes.by_bytes.iter().map(|(it, _)| Hello::NotTls(it));
        let hellos = hellos
            .chain(starts)
            .chain([Hello::NotTls(""), Hello::Nameless]);
        let hellos = hellos.chain(routes.on_silence.as_ref().map(|_| Hello::Silent));
        self.limits(&Vec::from_iter(hellos.map(client)), &mut keys)?;
        Ok((routes, keys))
    }

    /// Adds the routes of `first_bytes` and `on_silence`.
    fn route_without_tls(
        &self,
        routes: &mut Routes<Destination>,
        outcome: &mut dyn FnMut(Hello<'_>) -> Result<Option<Destination>, Refused>,
    ) -> Result<(), Refused> {
        let starts = self.tests().flat_map(|test| match &test.subject {
            Subject::FirstBytes(starts) => &starts[..],
            _ => &[],
        });
        // In this order, each comes after the shorter ones that it begins with.
        let starts = BTreeSet::from_iter(starts.map(String::as_str).chain([""]));
        for bytes in starts {
            if !routes.add_first_bytes(bytes, outcome(Hello::NotTls(bytes))?) {
                return Err(self.blame(
                    Subject::reads_stream,
                    "Ringway cannot refuse clients without TLS while a fall-back serves the rest",
                ));
            }
        }
        match outcome(Hello::Silent)? {
            silent if !routes.waits() && silent == routes.fallback => {}
            // Any route makes the listener wait, and then refuse a silent client.
            None if !routes.waits() => {
                let any = routes.fallback.clone().map(|to| (String::new(), to));
                routes.by_bytes.extend(any);
            }
            silent => routes.on_silence = silent,
        }
        Ok(())
    }

    fn all_rules(&self) -> impl Iterator<Item = (&Proxy<'a>, &Rules<'a>)> {
        let backends = self.backends.iter();
        let backends = backends.map(|(index, rules)| (&self.config.proxies[*index], rules));
        [(self.proxy, &self.rules)].into_iter().chain(backends)
    }

    fn tests(&self) -> impl Iterator<Item = &Test<'a>> {
        let conditions = self.all_rules().flat_map(|(_, rules)| rules.conditions());
        conditions.flat_map(|(_, condition)| condition.tests())
    }

    /// Refuses the last rule that has such a test.
    fn blame(&self, is_cause: impl Fn(&Subject) -> bool, reason: &str) -> Refused {
        let conditions = self.all_rules().flat_map(|(_, rules)| rules.conditions());
        let causes = conditions.filter(|(_, it)| it.tests().any(|test| is_cause(&test.subject)));
        let culprit = causes.last().map_or(self.proxy.section, |(line, _)| line);
        culprit.refuse(reason)
    }

    /// Refuses the tests that read something which Ringway does not have at this entrance.
    fn check_tests(&self, entrance: Entrance) -> Result<(), Refused> {
        let mut requests = self.rules.stages.iter().flatten();
        let has_header =
            entrance.accepts_proxy || requests.any(|it| it.action == Action::ExpectProxy);
        for Test { line, subject } in self.tests() {
            if matches!(subject, Subject::Port(_)) && has_header {
                return Err(
                    line.refuse("it tests the port in the PROXY header, which Ringway cannot")
                );
            }
            if subject.reads_stream() && entrance.terminates_tls {
                return Err(line.refuse("on a `bind` with `ssl`, it looks inside TLS"));
            }
            if matches!(subject, Subject::Port(_)) && entrance.port.is_none() {
                return Err(line.refuse("it needs a `bind` of its own for each port"));
            }
        }
        Ok(())
    }

    /// Runs the rules, and returns the addresses that each destination serves.
    fn serve(&self, client: Client<'_>) -> Result<HashMap<Destination, Networks>, Refused> {
        let mut served: HashMap<Destination, Networks> = HashMap::new();
        let is_usable = |&index: &usize| !self.config.proxies[index].is_disabled();
        let admitted = self.admit(&self.rules, Networks::all(), client);
        let is_skipped = |name: &str| self.config.backend(name).is_some_and(|it| !is_usable(&it));
        for (name, clients) in self.choose(&self.rules, admitted, client, &is_skipped) {
            let backend = name.and_then(|name| self.config.backend(name));
            let backend = backend.or(self.default.filter(is_usable));
            let rules = self.backends.iter().find(|it| Some(it.0) == backend);
            let Some((backend, rules)) = rules else {
                continue;
            };
            // A backend without servers is HAProxy's way to turn clients away.
            if !self.config.proxies[*backend].has_servers() {
                continue;
            }
            let admitted = self.admit(rules, clients, client);
            for (server, clients) in self.choose(rules, admitted, client, &|_| false) {
                let (backend, server) = (*backend, server.map(str::to_owned));
                let set = served.entry(Destination { backend, server }).or_default();
                *set = set.union(&clients);
            }
        }
        if self.steps.get() > MAX_STEPS {
            let reason = "it has too many rules to work out; write `allow` and `sni` yourself";
            return Err(self.proxy.section.refuse(reason));
        }
        Ok(served)
    }

    /// Returns those of `clients` that pass the `tcp-request` rules.
    fn admit(&self, rules: &Rules<'a>, mut clients: Networks, client: Client<'_>) -> Networks {
        for stage in &rules.stages {
            let mut undecided = clients.clone();
            for rule in stage {
                if let Action::Accept | Action::Reject = rule.action {
                    let matched = self.matching(rule, &undecided, client);
                    undecided = undecided.without(&matched);
                    if rule.action == Action::Reject {
                        clients = clients.without(&matched);
                    }
                }
            }
        }
        clients
    }

    /// Divides `clients` among the names that the rules choose. The rest have no name.
    fn choose<'r>(
        &self,
        rules: &'r Rules<'a>,
        mut clients: Networks,
        client: Client<'_>,
        is_skipped: &dyn Fn(&str) -> bool,
    ) -> Vec<(Option<&'r str>, Networks)> {
        let mut shares = Vec::new();
        let name = match client.hello {
            Hello::Named(name) => name,
            _ => "",
        };
        for rule in rules.choices_for(name) {
            let matched = self.matching(rule, &clients, client);
            if !matched.is_empty() && !is_skipped(&rule.action) {
                clients = clients.without(&matched);
                shares.push((Some(&*rule.action), matched));
            }
        }
        shares.extend((!clients.is_empty()).then_some((None, clients)));
        shares
    }

    /// Returns those of `among` that meet a rule's condition.
    fn matching<T>(&self, rule: &Rule<'a, T>, among: &Networks, client: Client<'_>) -> Networks {
        let spend = |steps: usize| self.steps.update(|spent| spent + steps);
        if among.is_empty() || self.steps.get() > MAX_STEPS {
            return Networks::default();
        }
        spend(among.ranges());
        let Client { entrance, over, .. } = client;
        let meeting = rule.condition.clients(&mut |test| {
            spend(1);
            Networks::all_if(match (&test.subject, client.hello) {
                (Subject::Source(networks, _), _) => {
                    spend(networks.ranges());
                    return networks.clone();
                }
                (Subject::Constant(holds), _) => *holds,
                (Subject::Port(ranges), _) => {
                    let port = entrance.port.map_or(0, u32::from);
                    ranges.iter().any(|it| (it.0..=it.1).contains(&port))
                }
                (Subject::IsHello, hello) => matches!(hello, Hello::Nameless | Hello::Named(_)),
                (Subject::FirstBytes(starts), Hello::NotTls(bytes)) => {
                    spend(starts.len());
                    starts.iter().any(|start| bytes.starts_with(start))
                }
                (Subject::FirstBytes(_), _) => false,
                (Subject::HasSent(has), hello) => *has != matches!(hello, Hello::Silent),
                (Subject::IsTerminated, _) => entrance.terminates_tls,
                (Subject::Name(names), Hello::Named(name)) => {
                    spend(names.patterns.len());
                    names.is_terminated == entrance.terminates_tls && names.matches(name)
                }
                (Subject::Name(_), _) => false,
                (Subject::Counter(counter), _) => over == Some(counter),
            })
        });
        meeting.intersection(among)
    }

    /// Returns the one destination of a hello, if it is served to the addresses that the others are.
    fn only_destination(
        &self,
        served: HashMap<Destination, Networks>,
        admitted: &mut Option<Networks>,
    ) -> Result<Option<Destination>, Refused> {
        let is_source = |subject: &Subject| matches!(subject, Subject::Source(..));
        if served.len() > 1 {
            return Err(self.blame(is_source, "Ringway cannot route by a client's address"));
        }
        let Some((destination, clients)) = served.into_iter().next() else {
            return Ok(None);
        };
        if *admitted.get_or_insert_with(|| clients.clone()) != clients {
            let reason = "`allow` and `deny` cannot differ from one server name to another";
            return Err(self.blame(is_source, reason));
        }
        Ok(Some(destination))
    }

    /// Sets `accept_proxy_from`.
    fn accept_proxy(&self, client: Client<'_>, keys: &mut Keys) -> Result<(), Refused> {
        let mut peers = Networks::all_if(client.entrance.accepts_proxy);
        let early = self.rules.stages.first().map_or(&[][..], Vec::as_slice);
        for rule in early.iter().filter(|it| it.action == Action::ExpectProxy) {
            peers = peers.union(&self.matching(rule, &Networks::all(), client));
        }
        if peers.is_empty() {
            return Ok(());
        }
        if let Some(rule) = early.iter().find(|it| it.action != Action::ExpectProxy) {
            return Err(rule.line.refuse(
                "it judges the peer that sends the PROXY header, and Ringway the client named in it",
            ));
        }
        keys.set("accept_proxy_from", peers.value());
        Ok(())
    }

    /// Turns each test of a counter into a limit for each client.
    fn limits(&self, clients: &[Client<'_>], keys: &mut Keys) -> Result<(), Refused> {
        let mut tracks = Vec::new();
        for (proxy, rules) in self.all_rules() {
            let mut position = 0;
            for stage in &rules.stages {
                // The first rule so far that lets a client leave the stage.
                let mut accept: Option<&Directive> = None;
                for rule in stage {
                    let matches = |&it| !self.matching(rule, &Networks::all(), it).is_empty();
                    match rule.action {
                        Action::Accept if accept.is_none() && clients.iter().any(matches) => {
                            accept = Some(rule.line);
                        }
                        Action::Track { slot, table } => {
                            let table = table.unwrap_or(proxy.name());
                            tracks.push((proxy.name(), position, slot, table, accept));
                        }
                        _ => {}
                    }
                    position += 1;
                }
            }
        }
        for (proxy, rules) in self.all_rules() {
            let requests = rules.stages.iter().flatten().enumerate();
            let requests = requests.map(|(at, rule)| (at, rule.line, &rule.condition));
            let choices = rules.choices.iter();
            let choices = choices.map(|rule| (usize::MAX, rule.line, &rule.condition));
            for (position, line, condition) in requests.chain(choices) {
                for test in condition.tests() {
                    let Subject::Counter(counter) = &test.subject else {
                        continue;
                    };
                    let over = Some(counter);
                    for &client in clients {
                        if !self.serve(Client { over, ..client })?.is_empty() {
                            let reason =
                                "Ringway's limits refuse every client alike, exempting none";
                            return Err(line.refuse(reason));
                        }
                    }
                    let table = counter.table.as_deref();
                    let track = tracks.iter().find(|track| match &counter.slot {
                        Some(slot) => track.2 == slot && table.is_none_or(|it| it == track.3),
                        None => track.3 == table.unwrap_or(proxy.name()),
                    });
                    let is_counted = |track: &(&str, usize, _, _, _)| {
                        if track.0 == proxy.name() {
                            track.1 < position
                        } else {
                            track.0 == self.proxy.name()
                        }
                    };
                    let track = track.filter(|track| counter.slot.is_none() || is_counted(track));
                    let track = track.ok_or_else(|| line.refuse("no `track-sc src` feeds it"))?;
                    if let Some(accept) = track.4 {
                        return Err(accept.refuse(
                            "its clients skip `track-sc`, and Ringway's limits exempt none",
                        ));
                    }
                    // Once a client is tracked, the count includes the connection being judged.
                    let most = counter.least.saturating_sub(is_counted(track).into());
                    self.limit(line, counter, most, track.3, keys)?;
                }
            }
        }
        Ok(())
    }

    fn limit(
        &self,
        line: &Directive,
        counter: &Counter,
        most: u32,
        table: &str,
        keys: &mut Keys,
    ) -> Result<(), Refused> {
        let mut owners = self.config.proxies.iter().filter(|it| it.name() == table);
        let table = owners.find_map(|owner| owner.section.last("stick-table"));
        let stored = table.iter().flat_map(|table| &table.args);
        let mut stored = stored.flat_map(|word| word.split(','));
        let period = stored.find_map(|data| data.strip_prefix(&counter.data));
        let period = period.ok_or_else(|| line.refuse("no stick table here stores its counter"))?;
        let (key, value) = match words::parse_time(period.trim_matches(['(', ')'])) {
            Some(period) if period.as_millis() > 0 => {
                line.approximated(
                    "only clients that are let in count, on this listener alone, and IPv6 by /64",
                );
                let period = ringway_config::text::format_duration(period).replace(' ', "");
                (
                    "rate_limit_per_client",
                    Value::text(format!("{most}/{period}")),
                )
            }
            _ if counter.data == "conn_cur" => {
                line.approximated("connections are counted on this listener alone");
                ("max_connections_per_client", most.into())
            }
            _ => return Err(line.refuse("its counter has no period")),
        };
        if !LIMIT.contains(&most) || keys.get(key).is_some_and(|it| it.value != value) {
            return Err(line.refuse(format!("`{key}` takes one limit, of at least 1")));
        }
        keys.set(key, value);
        Ok(())
    }
}
