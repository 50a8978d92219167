//! The listeners and pools that an importer has found, and the checks that span several of them.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;

use ringway_config::keys::{self, Origin};
use ringway_config::schema::{Listen, Target};
use ringway_config::text::quote;

use crate::directive::Directive;
use crate::names::Routes;
use crate::report::{Class, Note, Place, Refused, is_listed};
use crate::value::{Keys, Value};

#[derive(Default)]
pub(crate) struct Plan {
    pub(crate) settings: Keys,
    pub(crate) listeners: Vec<Listener>,
    pub(crate) pools: Vec<Pool>,
    /// The addresses that the original listens on and no listener has, in Ringway's form.
    pub(crate) reserved: Vec<(String, Origin)>,
    /// Tables that are neither listeners nor pools.
    pub(crate) tables: Vec<Table>,
    /// The section whose notes go with `[defaults]`.
    pub(crate) defaults_section: usize,
    /// Lines for a comment at the end.
    pub(crate) appendix: Vec<String>,
}

pub(crate) struct Listener {
    pub(crate) name: String,
    pub(crate) place: Place,
    /// The section that it comes from, as the report names it.
    pub(crate) subject: String,
    pub(crate) listen: Vec<Address>,
    /// Its pools, as indexes into the plan's.
    pub(crate) routes: Routes<usize>,
    pub(crate) keys: Keys,
    pub(crate) refused: Option<Refused>,
}

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Pool {
    /// Without a name, it takes that of its listener.
    pub(crate) name: Option<String>,
    pub(crate) section: usize,
    pub(crate) keys: Keys,
    pub(crate) backends: Vec<Value>,
    /// The backends that are IP addresses, for finding loops.
    pub(crate) addresses: Vec<SocketAddr>,
    pub(crate) has_unix_socket: bool,
    pub(crate) refused: Option<Refused>,
}

pub(crate) struct Table {
    pub(crate) header: String,
    pub(crate) section: usize,
    pub(crate) keys: Keys,
    pub(crate) is_commented_out: bool,
}

/// An address to listen on.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Address {
    Fixed(Listen),
    /// A TCP address with a variable in it, and what that is at present.
    Template {
        text: String,
        present: String,
    },
}

impl Address {
    pub(crate) fn is_udp(&self) -> bool {
        matches!(self, Self::Fixed(listen) if listen.to_string().starts_with("udp"))
    }

    /// Returns its port, if it has just one.
    pub(crate) fn port(&self) -> Option<u16> {
        let ports = &self.fixed()?.ports;
        (ports.len() == 1).then_some(*ports.start())
    }

    pub(crate) fn value(&self) -> Value {
        match self {
            Self::Fixed(listen) => Value::text(listen),
            Self::Template { text, .. } => Value::template(text),
        }
    }

    fn fixed(&self) -> Option<&Listen> {
        match self {
            Self::Fixed(listen) => Some(listen),
            Self::Template { .. } => None,
        }
    }
}

fn parse_listen(text: &str) -> keys::Result<Listen> {
    Listen::parse(&keys::Value::new(text, Origin::Default))
}

/// What is known of an address that may have a name or an unset variable in it.
struct Extent {
    text: String,
    is_udp: bool,
    /// The host, with any port.
    host: Option<Listen>,
    /// The ports, or the text that stands for them.
    ports: Result<RangeInclusive<u16>, String>,
}

impl Extent {
    fn parse(text: String) -> Option<Self> {
        let (host, ports) = text.rsplit_once(':')?;
        let range = parse_listen(&format!(":{ports}")).map(|it| it.ports);
        Some(Self {
            is_udp: text.starts_with("udp"),
            host: parse_listen(&format!("{host}:1")).ok(),
            ports: range.map_err(|_| ports.to_owned()),
            text,
        })
    }

    fn of(address: &Address) -> Option<Self> {
        Self::parse(match address {
            Address::Fixed(listen) => listen.to_string(),
            Address::Template { present, .. } => present.clone(),
        })
    }

    /// Whether it may get clients of `other`, once nothing listens there.
    fn may_take_over(&self, other: &Self) -> bool {
        let shares_port = match (&self.ports, &other.ports) {
            (Ok(a), Ok(b)) => a.start() <= b.end() && b.start() <= a.end(),
            (a, b) => a == b,
        };
        let includes = |wide: &Listen| match &other.host {
            Some(narrow) => covers(wide, narrow),
            None => is_wildcard(wide),
        };
        shares_port && self.is_udp == other.is_udp && self.host.as_ref().is_some_and(includes)
    }
}

/// Reads a backend's address in Ringway's form. If it is none, `directive` is left out.
pub(crate) fn target(text: &str, directive: &Directive) -> Option<Target> {
    let target = Target::parse(&keys::Value::new(text, Origin::Default));
    let target = target.inspect_err(|error| directive.left_out(error.to_string()));
    target.ok()
}

/// Reads a syslog server's address, and gives it the usual port if it has none.
pub(crate) fn syslog_address(text: &str) -> Option<String> {
    let target = Target::parse(&keys::Value::new(text, Origin::Default)).ok()?;
    let is_host = !text.contains('/');
    is_host.then(|| {
        target
            .port()
            .map_or(format!("{text}:514"), |_| text.to_owned())
    })
}

impl Plan {
    /// Reads an address to listen on, in Ringway's form. If it is none, `line` is left out.
    pub(crate) fn address(&mut self, text: String, line: &Directive) -> Option<Address> {
        let listen = parse_listen(&text).inspect_err(|error| {
            line.left_out(error.to_string());
            self.reserve(text.clone(), line);
        });
        listen.ok().map(Address::Fixed)
    }

    /// Keeps every listener from getting the clients of an address that is not imported.
    pub(crate) fn reserve(&mut self, text: String, line: &Directive) {
        self.reserved.push((text, line.place.origin.clone()));
    }

    /// Adds a pool unless it has the same already, and returns its index.
    pub(crate) fn add_pool(&mut self, pool: Pool) -> usize {
        let is_same = |other: &Pool| other.section == pool.section && *other == pool;
        self.pools.iter().position(is_same).unwrap_or_else(|| {
            self.pools.push(pool);
            self.pools.len() - 1
        })
    }

    /// Comments out the listeners that would be wrong or unsafe, and adds a note for each.
    pub(crate) fn check(&mut self, file: &Origin, notes: &mut Vec<Note>) {
        let mut causes = Vec::new();
        for listener in &mut self.listeners {
            merge_wildcards(&mut listener.listen);
            causes.push(listener.fault(&self.pools));
        }
        self.find_shared_addresses(&mut causes);
        self.find_takeovers(&mut causes);
        for (listener, cause) in self.listeners.iter_mut().zip(causes) {
            let Some(cause) = cause else { continue };
            listener.refused = Some(Refused(listener.place.origin.clone()));
            notes.push(Note {
                class: Class::LeftOut,
                place: listener.place.clone(),
                subject: listener.subject.clone(),
                reason: format!("the listener is commented out whole, {cause}"),
            });
        }
        if self.listeners.is_empty() && notes.iter().all(|note| note.class != Class::LeftOut) {
            notes.push(Note {
                class: Class::LeftOut,
                place: Place {
                    origin: file.clone(),
                    ..Place::default()
                },
                subject: "the whole file".to_owned(),
                reason: "it has no TCP or UDP listener; import it with the files that do"
                    .to_owned(),
            });
        }
    }

    /// Finds the listeners that have the same address as another.
    fn find_shared_addresses(&self, causes: &mut [Option<String>]) {
        let mut all = Vec::new();
        for (index, listener) in self.listeners.iter().enumerate() {
            let fixed = listener.listen.iter().filter_map(Address::fixed);
            all.extend(fixed.map(|listen| (index, listen)));
        }
        all.sort_by_key(|(_, listen)| *listen.ports.start());
        for (at, &(one, a)) in all.iter().enumerate() {
            let later = all[at + 1..].iter();
            let mut on_same_port = later.take_while(|(_, b)| b.ports.start() <= a.ports.end());
            let is_same = |b: &Listen| {
                b.protocol == a.protocol
                    && is_wildcard(a) == is_wildcard(b)
                    && (covers(a, b) || covers(b, a))
            };
            let Some(&(other, b)) = on_same_port.find(|(_, b)| is_same(b)) else {
                continue;
            };
            for (this, that, listen) in [(one, other, b), (other, one, a)] {
                let place = &self.listeners[that].place.origin;
                causes[this]
                    .get_or_insert_with(|| format!("since {place} also listens on {listen}"));
            }
        }
    }

    /// Finds the listeners that would get the clients of an address that is no longer served.
    fn find_takeovers(&self, causes: &mut [Option<String>]) {
        let reserved = self.reserved.iter();
        let reserved = reserved.filter_map(|(text, at)| Some((Extent::parse(text.clone())?, at)));
        let mut unserved = Vec::from_iter(reserved);
        let mut served = Vec::new();
        for (listener, cause) in self.listeners.iter().zip(causes) {
            let extents = listener.listen.iter().filter_map(Extent::of);
            let extents = extents.map(|extent| (extent, &listener.place.origin));
            match cause {
                Some(_) => unserved.extend(extents),
                None => served.push((Vec::from_iter(extents), cause)),
            }
        }
        while let Some((narrow, place)) = unserved.pop() {
            for (extents, cause) in &mut served {
                if extents.iter().any(|(wide, _)| wide.may_take_over(&narrow)) {
                    let address = &narrow.text;
                    **cause = Some(format!("or it would take over {address} from {place}"));
                    // Its own addresses are now unserved too.
                    unserved.append(extents);
                }
            }
        }
    }
}

impl Listener {
    /// Says why it cannot be served, if it cannot.
    fn fault(&self, pools: &[Pool]) -> Option<String> {
        let pools = || self.routes.destinations().map(|&index| &pools[index]);
        let of_pools = pools().find_map(|pool| pool.refused.as_ref());
        if let Some(Refused(origin)) = self.refused.as_ref().or(of_pools) {
            return Some(format!("because of {origin}"));
        }
        if self.listen.is_empty() {
            return Some("since it is left with no address".to_owned());
        }
        if pools().next().is_none() || pools().any(|pool| pool.backends.is_empty()) {
            return Some("since it is left with no backend".to_owned());
        }
        if let Some(cause) = pools().find_map(|pool| self.mismatch(pool)) {
            return Some(format!("since {cause}"));
        }
        let is_own = |backend: &&SocketAddr| {
            self.listen.iter().filter_map(Address::fixed).any(|listen| {
                let reaches = match listen.host.ip() {
                    Some(ip) if !ip.is_unspecified() => ip == backend.ip(),
                    ip => {
                        backend.ip().is_loopback()
                            && ip.is_none_or(|ip| ip.is_ipv4() == backend.is_ipv4())
                    }
                };
                reaches && (backend.port() == 0 || listen.ports.contains(&backend.port()))
            })
        };
        let own = pools().flat_map(|pool| &pool.addresses).find(is_own)?;
        Some(format!("since its backend {own} is the listener itself"))
    }

    /// Says why Ringway cannot pass its clients to this pool, if it cannot.
    fn mismatch(&self, pool: &Pool) -> Option<&'static str> {
        let is_transparent = self.keys.has("mode");
        let needs_name = pool.keys.get("tls").is_some_and(|tls| match &tls.value {
            Value::Table(keys) => !keys
                .iter()
                .any(|it| is_listed(&it.0, "verify, server_name")),
            _ => true,
        });
        let lacks_family = |ip: IpAddr| {
            let others = pool.addresses.iter();
            others.filter(|it| it.is_ipv4() != ip.is_ipv4()).count() == pool.backends.len()
        };
        let mut hosts = self.listen.iter().filter_map(|it| it.fixed()?.host.ip());
        if pool.has_unix_socket && (is_transparent || self.listen.iter().any(Address::is_udp)) {
            Some("a Unix socket takes neither UDP nor a client's own address")
        } else if pool.has_unix_socket && needs_name {
            Some("a Unix socket's certificate needs a `server_name`")
        } else if is_transparent && !self.keys.has("accept_proxy_from") && hosts.any(lacks_family) {
            Some("a transparent listener needs a backend of its own address family")
        } else {
            None
        }
    }
}

fn is_wildcard(listen: &Listen) -> bool {
    listen.host.ip().is_none_or(|ip| ip.is_unspecified())
}

/// Whether the host of `wide` includes that of `narrow`.
fn covers(wide: &Listen, narrow: &Listen) -> bool {
    let is_v4 = |listen: &Listen| listen.host.ip().as_ref().map(IpAddr::is_ipv4);
    wide.host == narrow.host
        || is_wildcard(wide) && (is_v4(wide).is_none() || is_v4(wide) == is_v4(narrow))
}

/// Drops repeated addresses, and writes the wildcards of both families on one port as one.
fn merge_wildcards(addresses: &mut Vec<Address>) {
    let mut first_at: HashMap<String, usize> = HashMap::new();
    let mut merged: Vec<Address> = Vec::new();
    for address in addresses.drain(..) {
        let both = address.fixed().filter(|it| is_wildcard(it)).map(|listen| {
            let text = listen.to_string();
            text.replace("0.0.0.0", "").replace("[::]", "")
        });
        let identity = both.unwrap_or_else(|| address.value().to_string());
        match first_at.get(&identity) {
            Some(&at) if merged[at] == address => {}
            Some(&at) => {
                merged[at] = parse_listen(&identity).map_or(address, Address::Fixed);
            }
            None => {
                first_at.insert(identity, merged.len());
                merged.push(address);
            }
        }
    }
    *addresses = merged;
}

/// Hands out names that Ringway accepts, each once.
#[derive(Default)]
pub(crate) struct Names {
    taken: HashSet<String>,
    repeats: HashMap<String, usize>,
}

impl Names {
    pub(crate) fn unique(&mut self, wanted: &str) -> String {
        const MAX_CHARS: usize = 240;
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.:".contains(c);
        let plain = wanted.chars().map(|c| if is_plain(c) { c } else { '_' });
        let stem = String::from_iter(plain.take(MAX_CHARS));
        let mut name = stem.clone();
        while name.is_empty() || !self.taken.insert(name.clone()) {
            let repeats = self.repeats.entry(stem.clone()).or_insert(1);
            *repeats += 1;
            name = format!("{stem}-{repeats}");
        }
        name
    }
}

/// Words a note on an option that the importer does not know.
pub(crate) fn unknown_option(option: &str) -> String {
    format!("the option {} has no counterpart here", quote(option))
}
