//! Tests that the tables of keys in the manual match the declared keys.

use std::collections::BTreeSet;

use crate::keys::{Origin, Section, Table, Tag, Value};
use crate::schema::{
    AddressPool, Agent, Backend, BackendTls, Certificate, Check, Listener, Pool, Settings,
};

const CONFIGURATION: &str = include_str!("../../../../docs/configuration.md");
const TLS: &str = include_str!("../../../../docs/tls.md");

#[test]
fn each_table_has_its_keys_with_their_defaults_and_keywords() {
    compare::<Settings>(CONFIGURATION, "Settings", &[]);
    let addresses = [("addresses", "192.0.2.1")];
    compare::<AddressPool>(CONFIGURATION, "Address pools", &addresses);
    compare::<Listener>(CONFIGURATION, "Listeners", &[("listen", ":1")]);
    compare::<Pool>(CONFIGURATION, "Pools", &[("backends", "a:1")]);
    compare::<Backend>(CONFIGURATION, "Backends", &[("address", "a:1")]);
    compare::<Check>(CONFIGURATION, "Health checks", &[]);
    compare::<Agent>(CONFIGURATION, "Agents", &[("port", "1")]);
    compare::<Certificate>(TLS, "Terminate", &[("cert", "a.pem")]);
    compare::<BackendTls>(TLS, "Encrypt to the backends", &[]);
}

#[test]
fn the_settings_that_need_a_restart_are_marked() {
    let roles = rows(CONFIGURATION, "Settings")
        .into_iter()
        .skip_while(|row| row.key != "kubernetes");
    let marked = rows(CONFIGURATION, "Settings")
        .into_iter()
        .filter(|row| row.meaning.starts_with('†'));
    let documented = BTreeSet::from_iter(marked.chain(roles).map(|row| row.key));
    // A reload that changes the role is refused outright.
    let fixed = Settings::keys_with(Tag::Restart).chain(["kubernetes"]);
    assert_eq!(documented, fixed.collect());
}

struct Row {
    key: &'static str,
    default: &'static str,
    meaning: &'static str,
}

/// `required` has a good value for each key that has no default.
fn compare<S: Section>(page: &'static str, heading: &str, required: &[(&str, &str)]) {
    let rows = rows(page, heading);
    let documented = BTreeSet::from_iter(rows.iter().map(|row| row.key));
    let declared = BTreeSet::from_iter(S::KEYS.iter().map(|key| key.name));
    let unmatched = Vec::from_iter(documented.symmetric_difference(&declared));
    assert!(
        unmatched.is_empty(),
        "{heading}: on one side only: {unmatched:?}"
    );

    for key in S::KEYS {
        let row = rows.iter().find(|row| row.key == key.name).unwrap();
        let default = key.default.unwrap_or_default();
        let is_told = match row.default.strip_prefix('`') {
            Some(literal) => literal.strip_suffix('`') == Some(default),
            // The manual may describe these defaults in prose.
            None => ["", "auto", "none"].contains(&default),
        };
        assert!(is_told, "{heading}: {} defaults to {default:?}", key.name);
        for word in keywords::<S>(key.name, required) {
            let is_told = word == default || row.meaning.contains(&format!("`{word}`"));
            assert!(is_told, "{heading}: {} may also be {word}", key.name);
        }
    }
}

/// The rows of the tables of keys under a second-level heading.
fn rows(page: &'static str, heading: &str) -> Vec<Row> {
    let (_, rest) = page.split_once(&format!("\n## {heading}\n")).unwrap();
    let section = rest.split("\n## ").next().unwrap().trim();
    let tables = section.split("\n\n").filter(|it| it.starts_with("| Key |"));
    let mut rows = Vec::new();
    for line in tables.flat_map(|table| table.lines().skip(2)) {
        let [_, keys, default, meaning, _] = Vec::from_iter(line.split('|').map(str::trim))[..]
        else {
            panic!("not three cells: {line}");
        };
        rows.extend(keys.split(", ").map(|key| Row {
            key: key.trim_matches('`'),
            default,
            meaning,
        }));
    }
    rows
}

/// Returns the keywords that a key accepts, taken from the error message for an invalid value.
fn keywords<S: Section>(key: &str, required: &[(&str, &str)]) -> Vec<String> {
    let mut table = Table::default();
    for (key, text) in required.iter().chain(&[(key, "?")]) {
        table.set(key, Value::new(*text, Origin::Default));
    }
    let refusal = S::parse(&table).err().map(|error| error.to_string());
    let list = refusal.as_ref().and_then(|it| it.split_once("one of: "));
    let list = list.and_then(|(_, list)| list.split(" (").next());
    let words = list.into_iter().flat_map(|list| list.split(", "));
    words.map(str::to_owned).collect()
}
