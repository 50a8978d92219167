//! The TLS keys that HAProxy and nginx both take from OpenSSL.

use ringway_config::schema::{tls12_suites, tls13_suites};
use ringway_config::text::{bare_ip, quote};

use crate::directive::Directive;
use crate::names::Pattern;
use crate::value::{Keys, Value};

pub(crate) const NO_OLD_VERSIONS: &str = "Ringway speaks TLS 1.2 and 1.3 only";

/// One of OpenSSL's cipher lists, and the line that has it.
type List<'a> = Option<(&'a Directive, &'a str)>;

/// Sets `ciphers`, unless the lists allow all that Ringway has. It comes after `min_version`.
pub(crate) fn ciphers(tls12: List<'_>, tls13: List<'_>, keys: &mut Keys) {
    let (all_tls12, all_tls13) = (tls12_suites(), tls13_suites());
    let mut suites = allowed(tls13, &all_tls13);
    let mut most = all_tls13.len();
    if !keys.has("min_version") {
        suites.extend(allowed(tls12, &all_tls12));
        most += all_tls12.len();
    }
    if suites.len() < most {
        let suites = suites.into_iter().map(Value::from);
        keys.set("ciphers", Value::List(suites.collect()));
    }
}

/// Returns those of our suites that a list names. OpenSSL's groups and operators are not followed.
fn allowed<'a>(list: List<'a>, ours: &[&'a str]) -> Vec<&'a str> {
    let Some((line, list)) = list else {
        return ours.to_vec();
    };
    let names = Vec::from_iter(list.split([':', ',', ' ']).filter(|it| !it.is_empty()));
    let is_suite = |name: &&str| name.contains(['-', '_']) && !name.contains(['+', '=']);
    let added = names.iter().filter(|name| !name.starts_with(['!', '-']));
    let mut allowed = Vec::new();
    for name in added.clone().filter(|name| ours.contains(name)) {
        if !allowed.contains(name) {
            allowed.push(*name);
        }
    }
    if allowed.is_empty() || !added.clone().all(is_suite) {
        line.approximated("Ringway offers all its suites, which have forward secrecy and AEAD");
        return ours.to_vec();
    }
    if allowed.len() < names.len() {
        line.approximated("of these suites, Ringway has those with ECDHE and AES-GCM or ChaCha20");
    }
    allowed
}

pub(crate) fn server_name(line: &Directive, name: &str, keys: &mut Keys) {
    if Pattern::exact(name).is_some() || bare_ip(name).is_some() {
        keys.set("server_name", name);
    } else {
        line.left_out(format!(
            "`server_name` is one DNS name, not {}",
            quote(name)
        ));
    }
}
