//! HAProxy's conditions, as far as they depend on a client's address, port, first bytes, TLS name or
//! counters.

use std::collections::HashMap;
use std::rc::Rc;

use ipnet::IpNet;
use ringway_config::schema::FirstBytes;
use ringway_config::text::quote;

use super::proxy::{Config, Proxy};
use super::words;
use crate::directive::{Directive, Word};
use crate::names::{ANY_LABEL, Pattern};
use crate::networks::{self, Networks};
use crate::report::Refused;
use crate::source::Reader;

/// Alternatives, each a list of terms that must all hold.
pub(super) struct Condition<'a> {
    pub(super) is_negated: bool,
    pub(super) alternatives: Vec<Vec<Term<'a>>>,
}

/// An ACL, which matches if any of its tests does.
pub(super) struct Term<'a> {
    pub(super) is_negated: bool,
    pub(super) tests: Rc<Vec<Test<'a>>>,
}

pub(super) struct Test<'a> {
    pub(super) line: &'a Directive,
    pub(super) subject: Subject,
}

pub(super) enum Subject {
    Constant(bool),
    /// The client's address, with the networks as they were written.
    Source(Networks, Vec<IpNet>),
    Port(Vec<(u32, u32)>),
    /// The client opens with a ClientHello that HAProxy passes on.
    IsHello,
    /// The client's stream begins with one of these, none of which is the start of TLS.
    FirstBytes(Vec<String>),
    /// Whether the client has sent anything.
    HasSent(bool),
    /// HAProxy terminates TLS.
    IsTerminated,
    Name(NameTest),
    Counter(Counter),
}

pub(super) struct NameTest {
    /// Whether it reads the name from HAProxy's own handshake.
    pub(super) is_terminated: bool,
    pub(super) patterns: Vec<Pattern>,
    /// Parts of a name that HAProxy also matches elsewhere than after a dot at the end.
    pub(super) loose: Vec<Loose>,
    /// Whether any name matches.
    pub(super) is_any: bool,
}

pub(super) enum Loose {
    Suffix(String),
    Labels(String),
}

/// A test that a client has gone over a limit.
#[derive(Clone, PartialEq)]
pub(super) struct Counter {
    /// `conn_rate`, `sess_rate` or `conn_cur`.
    pub(super) data: String,
    /// The number of the `track-sc` rule, or `None` for a look-up by the client's address.
    pub(super) slot: Option<String>,
    pub(super) table: Option<String>,
    /// The lowest count that matches.
    pub(super) least: u32,
}

impl<'a> Condition<'a> {
    pub(super) fn always() -> Self {
        Self {
            is_negated: true,
            alternatives: Vec::new(),
        }
    }

    pub(super) fn of(test: Test<'a>) -> Self {
        let term = Term {
            is_negated: false,
            tests: Rc::new(vec![test]),
        };
        Self {
            is_negated: false,
            alternatives: vec![vec![term]],
        }
    }

    pub(super) fn tests(&self) -> impl Iterator<Item = &Test<'a>> {
        let terms = self.alternatives.iter().flatten();
        terms.flat_map(|term| term.tests.iter())
    }

    /// Returns the patterns of which a client's name must match one, if it only tests for those.
    pub(super) fn needed_names(&self) -> Option<Vec<&Pattern>> {
        if self.is_negated || self.alternatives.iter().flatten().any(|it| it.is_negated) {
            return None;
        }
        let mut patterns = Vec::new();
        for test in self.tests() {
            match &test.subject {
                Subject::Name(names) if !names.is_any && names.loose.is_empty() => {
                    patterns.extend(&names.patterns);
                }
                _ => return None,
            }
        }
        Some(patterns)
    }

    /// Returns the clients for which it holds, given those that pass each test.
    pub(super) fn clients(&self, passing: &mut dyn FnMut(&Test<'a>) -> Networks) -> Networks {
        let negated_if = |is_negated: bool, set: Networks| {
            if is_negated { set.complement() } else { set }
        };
        let mut any = Networks::default();
        for terms in &self.alternatives {
            let mut all = Networks::all();
            for term in terms {
                let tests = term.tests.iter();
                let set = tests.fold(Networks::default(), |set, it| set.union(&passing(it)));
                all = all.intersection(&negated_if(term.is_negated, set));
            }
            any = any.union(&all);
        }
        negated_if(self.is_negated, any)
    }
}

impl Subject {
    /// Whether it tests the bytes that HAProxy passes on.
    pub(super) fn reads_stream(&self) -> bool {
        match self {
            Self::IsHello | Self::FirstBytes(_) | Self::HasSent(_) => true,
            Self::Name(names) => !names.is_terminated,
            _ => false,
        }
    }
}

impl NameTest {
    pub(super) fn matches(&self, name: &str) -> bool {
        let is_loose_match = |loose: &Loose| match loose {
            Loose::Suffix(suffix) => name.ends_with(suffix),
            Loose::Labels(labels) => format!(".{name}.").contains(&format!(".{labels}.")),
        };
        self.is_any
            || self.patterns.iter().any(|pattern| pattern.matches(name))
            || self.loose.iter().any(is_loose_match)
    }
}

impl Loose {
    /// Returns a name that HAProxy matches and `sni` cannot.
    pub(super) fn sample(&self) -> String {
        match self {
            Self::Suffix(suffix) => format!("{ANY_LABEL}{suffix}"),
            Self::Labels(labels) => format!("{labels}.{ANY_LABEL}"),
        }
    }
}

/// Reads the conditions of one proxy.
pub(super) struct Acls<'a, 'r, 'h> {
    config: &'r Config<'a>,
    reader: &'r mut Reader<'h>,
    lines: HashMap<&'a str, Vec<&'a Directive>>,
    /// The named ACLs that have been read.
    known: HashMap<&'a str, Rc<Vec<Test<'a>>>>,
}

impl<'a, 'r, 'h> Acls<'a, 'r, 'h> {
    pub(super) fn new(
        config: &'r Config<'a>,
        proxy: &Proxy<'a>,
        reader: &'r mut Reader<'h>,
    ) -> Self {
        let mut lines: HashMap<_, Vec<_>> = HashMap::new();
        for line in proxy.directives().filter(|it| it.name == "acl") {
            lines.entry(line.arg(0)).or_default().push(line);
        }
        Self {
            config,
            reader,
            lines,
            known: HashMap::new(),
        }
    }

    /// Reads `if …` or `unless …`. No words at all are a condition that always holds.
    pub(super) fn condition(
        &mut self,
        rule: &'a Directive,
        words: &'a [Word],
    ) -> Result<Condition<'a>, Refused> {
        let (is_negated, mut rest) = match words.split_first() {
            None => return Ok(Condition::always()),
            Some((first, rest)) if **first == *"if" => (false, rest),
            Some((first, rest)) if **first == *"unless" => (true, rest),
            Some((first, _)) => return Err(rule.refuse(format!("{} is unknown", quote(first)))),
        };
        let mut alternatives = vec![Vec::new()];
        let mut negations = 0;
        while let Some(word) = rest.split_off_first() {
            let name = word.trim_start_matches('!');
            negations += word.len() - name.len();
            let tests = match name {
                "" => continue,
                "||" | "or" | "OR" => {
                    alternatives.push(Vec::new());
                    continue;
                }
                "{" => {
                    let end = rest.iter().position(|word| **word == *"}");
                    let end = end.ok_or_else(|| rule.refuse("a { is not closed"))?;
                    let test = self.test(rule, &rest[..end])?;
                    rest = &rest[end + 1..];
                    Rc::new(vec![test])
                }
                _ => self.named(rule, name)?,
            };
            let is_negated = std::mem::take(&mut negations) % 2 == 1;
            let last = alternatives.len() - 1;
            alternatives[last].push(Term { is_negated, tests });
        }
        if alternatives.iter().any(Vec::is_empty) {
            return Err(rule.refuse("its condition is incomplete"));
        }
        Ok(Condition {
            is_negated,
            alternatives,
        })
    }

    fn named(&mut self, rule: &'a Directive, name: &'a str) -> Result<Rc<Vec<Test<'a>>>, Refused> {
        if let Some(tests) = self.known.get(name) {
            return Ok(tests.clone());
        }
        let Some(lines) = self.lines.get(name).cloned() else {
            let words: &[&str] = match name {
                "TRUE" => &["always_true"],
                "FALSE" => &["always_false"],
                "LOCALHOST" => &["src", "127.0.0.0/8", "::1"],
                _ => return Err(rule.refuse(format!("Ringway cannot test for {}", quote(name)))),
            };
            let words = Vec::from_iter(words.iter().copied().map(Word::from));
            return Ok(Rc::new(vec![self.test(rule, &words)?]));
        };
        let tests = lines.iter().map(|it| self.test(it.take(), &it.args[1..]));
        let tests = tests.collect::<Result<Vec<_>, _>>().map(Rc::new);
        let tests = tests.inspect_err(|_| {
            rule.left_out(format!("it needs the ACL {}", quote(name)));
        })?;
        self.known.insert(name, tests.clone());
        Ok(tests)
    }

    /// Reads a criterion with its flags and values.
    pub(super) fn test(
        &mut self,
        line: &'a Directive,
        words: &[Word],
    ) -> Result<Test<'a>, Refused> {
        let Some((criterion, mut rest)) = words.split_first() else {
            return Err(line.refuse("it names nothing to test"));
        };
        let lowered = criterion.strip_suffix(",lower");
        let mut criterion = lowered.unwrap_or(criterion);
        let mut ignores_case = lowered.is_some();
        let mut method = "";
        for (suffix, implied) in [("_end", "end"), ("_reg", "reg")] {
            if criterion.strip_prefix("ssl_fc_sni") == Some(suffix) {
                (criterion, method) = ("ssl_fc_sni", implied);
            }
        }
        let mut values = Vec::new();
        while let Some(flag) = rest.first().filter(|word| word.starts_with('-')) {
            rest = &rest[1..];
            let mut argument = || rest.split_off_first().map_or("", |word| &**word);
            match &**flag {
                "-i" => ignores_case = true,
                "-m" => method = argument(),
                "-f" => values.extend(self.lines_of(line, argument())?),
                "-n" => {}
                "--" => break,
                _ => return Err(line.refuse(format!("the flag {} is unknown", quote(flag)))),
            }
        }
        for word in rest {
            if !words::fixed(line, word) {
                return Err(Refused(line.place.origin.clone()));
            }
            values.push(word.text.clone());
        }
        let subject = match (criterion, method) {
            ("always_true", "") => Some(Subject::Constant(true)),
            ("always_false", "") => Some(Subject::Constant(false)),
            ("src", "" | "ip") => Some(source(line, &values)?),
            ("dst_port", "" | "int") => integers(&values).map(Subject::Port),
            ("ssl_fc", "") if values.is_empty() => Some(Subject::IsTerminated),
            ("req.ssl_hello_type" | "req_ssl_hello_type", "" | "int") => {
                (integers(&values) == Some(vec![(1, 1)])).then_some(Subject::IsHello)
            }
            ("req.ssl_sni" | "req_ssl_sni" | "ssl_fc_sni", _) => {
                if !ignores_case && method != "found" {
                    line.approximated("names match in any letter case");
                }
                let is_terminated = criterion == "ssl_fc_sni";
                Some(Subject::Name(names(line, is_terminated, method, &values)?))
            }
            ("req.len" | "req_len", "" | "int") => match integers(&values).as_deref() {
                Some([(0, 0)]) => Some(Subject::HasSent(false)),
                Some([(1, u32::MAX)]) => Some(Subject::HasSent(true)),
                _ => None,
            },
            (_, "bin" | "str" | "beg") if !ignores_case => {
                first_bytes(criterion, method, &values).map(Subject::FirstBytes)
            }
            (_, "" | "int") => counter(criterion, &values).map(Subject::Counter),
            _ => None,
        };
        let cannot = || line.refuse(format!("Ringway has no such test of {}", quote(criterion)));
        let subject = subject.ok_or_else(cannot)?;
        Ok(Test { line, subject })
    }

    /// Reads a file of patterns or a map, without its comments and empty lines.
    pub(super) fn lines_of(
        &mut self,
        line: &Directive,
        path: &str,
    ) -> Result<Vec<String>, Refused> {
        let path = self.config.folder.join(path);
        let text = self.reader.read_named(&path, &Default::default());
        let text = text.map_err(|error| line.refuse(error.to_string()))?;
        line.approximated(format!("the entries of {} are copied", path.display()));
        let lines = text.lines().map(str::trim);
        let entries = lines.filter(|it| !it.is_empty() && !it.starts_with('#'));
        Ok(entries.map(str::to_owned).collect())
    }
}

fn source(line: &Directive, values: &[String]) -> Result<Subject, Refused> {
    let mut written = Vec::new();
    for (index, value) in values.iter().enumerate() {
        // The value may come from any file, so it is not quoted.
        let refuse = || line.refuse(format!("its entry {} is not an IP network", index + 1));
        let network = networks::parse(value).ok_or_else(refuse)?;
        written.push(network);
        // HAProxy maps an IPv4 client into IPv6 to compare it with an IPv6 network.
        written.extend(networks::mapped(network));
    }
    Ok(Subject::Source(written.iter().copied().collect(), written))
}

fn names(
    line: &Directive,
    is_terminated: bool,
    method: &str,
    values: &[String],
) -> Result<NameTest, Refused> {
    let mut test = NameTest {
        is_terminated,
        patterns: Vec::new(),
        loose: Vec::new(),
        is_any: method == "found",
    };
    for value in values {
        let domain = value.trim_matches('.').to_ascii_lowercase();
        let with_subdomains = || Some(vec![Pattern::exact(&domain)?, Pattern::below(&domain)?]);
        let patterns = match method {
            "" | "str" => Some(Vec::from_iter(Pattern::exact(value).or_else(|| {
                line.not_needed(format!("{} matches no real server name", quote(value)));
                None
            }))),
            "end" if value.ends_with('.') => None,
            "end" if value.starts_with('.') => Pattern::below(&value[1..]).map(|it| vec![it]),
            "end" => {
                test.loose.push(Loose::Suffix(domain.clone()));
                with_subdomains()
            }
            "dom" => {
                test.loose.push(Loose::Labels(domain.clone()));
                with_subdomains()
            }
            "reg" => Pattern::from_regex(value),
            _ => None,
        };
        test.patterns.extend(patterns.ok_or_else(|| {
            let value = quote(value);
            line.refuse(format!(
                "`sni` takes names and `*.` wildcards, and -m {method} {value} is neither"
            ))
        })?);
    }
    Ok(test)
}

/// Reads a test of `req.payload(0,N)`, if `first_bytes` can say the same.
fn first_bytes(criterion: &str, method: &str, values: &[String]) -> Option<Vec<String>> {
    let fetch = criterion.strip_prefix("req.").unwrap_or(criterion);
    let len = fetch.strip_prefix("payload(0,")?.strip_suffix(')')?;
    let len: usize = len.parse().ok()?;
    let entry = |value: &String| {
        let bytes = match method {
            "bin" => String::from_utf8(hex::decode(value).ok()?).ok()?,
            _ => value.clone(),
        };
        // A length of 0 fetches all that has come.
        let fits = bytes.len() == len || method == "beg" && (len == 0 || len > bytes.len());
        (fits && !bytes.is_empty() && FirstBytes::problem_with(&bytes).is_none()).then_some(bytes)
    };
    values.iter().map(entry).collect()
}

/// Reads comparisons such as `gt 10`, `80` or `1024:2048` as inclusive ranges.
fn integers(values: &[String]) -> Option<Vec<(u32, u32)>> {
    let mut operator = "eq";
    let mut ranges = Vec::new();
    for value in values {
        if ["eq", "ge", "gt", "le", "lt"].contains(&&**value) {
            operator = value;
            continue;
        }
        ranges.push(match (operator, value.split_once([':', '-'])) {
            ("eq", Some((first, last))) => {
                let or = |text: &str, open| text.parse().ok().or(text.is_empty().then_some(open));
                (or(first, 0)?, or(last, u32::MAX)?)
            }
            _ => {
                let number: u32 = value.parse().ok()?;
                match operator {
                    "ge" => (number, u32::MAX),
                    "gt" => (number.checked_add(1)?, u32::MAX),
                    "le" => (0, number),
                    "lt" => (0, number.checked_sub(1)?),
                    _ => (number, number),
                }
            }
        });
    }
    Some(ranges)
}

/// Reads `src_conn_rate(TABLE)`, `sc0_conn_rate(TABLE)` or `sc_conn_rate(0,TABLE)`, and their like.
fn counter(criterion: &str, values: &[String]) -> Option<Counter> {
    let (fetch, arguments) = match criterion.split_once('(') {
        Some((fetch, rest)) => (fetch, rest.strip_suffix(')')?),
        None => (criterion, ""),
    };
    let arguments = arguments.split(',').filter(|it| !it.is_empty());
    let mut arguments = arguments.map(str::to_owned);
    let (key, data) = fetch.split_once('_')?;
    let slot = match key {
        "src" => None,
        "sc" => Some(arguments.next()?),
        _ => Some(key.strip_prefix("sc")?.to_owned()),
    };
    let [(least, u32::MAX)] = integers(values)?[..] else {
        return None;
    };
    let is_known = ["conn_rate", "sess_rate", "conn_cur"].contains(&data);
    is_known.then(|| Counter {
        data: data.to_owned(),
        slot,
        table: arguments.next(),
        least,
    })
}
