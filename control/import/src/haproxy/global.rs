//! Turns `global`, and the frontends' logs, into settings.

use super::proxy::{Config, Proxy};
use super::words::{self, bracketed, split_address};
use crate::directive::{Directive, LIMIT};
use crate::plan;
use crate::report::{Class, is_listed};
use crate::value::{Keys, Value};

pub(super) fn settings(config: &Config<'_>, frontends: &[&Proxy<'_>]) -> Keys {
    let mut keys = Keys::default();
    if let Some(line) = config.global("maxconn") {
        let limit = line.args.first().filter(|word| ***word != *"0");
        let limit = limit.and_then(|word| line.number_value(word, LIMIT));
        keys.set_some("total_max_connections", limit);
    }
    for (name, key) in [
        ("grace", "drain_delay"),
        ("hard-stop-after", "drain_timeout"),
    ] {
        let line = config.global(name);
        keys.set_some(key, line.and_then(|it| words::time(it, it.args.first())));
    }
    logs(config, frontends, &mut keys);
    keys
}

/// Sets `log_to` from the first `log` of `global`, and `access_log` from the first that records
/// connections.
fn logs(config: &Config<'_>, frontends: &[&Proxy<'_>], keys: &mut Keys) {
    let global = config.all_global("log");
    let mut of_frontends = Vec::new();
    for frontend in frontends {
        let mut lines = Vec::new();
        for line in frontend.all("log, no") {
            match (&*line.name, line.arg(0)) {
                ("no", "log") => lines.clear(),
                ("no", _) => line.left_out("it is unknown to the importer"),
                (_, "global") => lines.extend(&global),
                _ => lines.push(line),
            }
        }
        // Connections are logged at `info`, which a higher level holds back.
        let is_quiet = |word: &str| is_listed(word, "emerg, alert, crit, err, warning, notice");
        let level = |line: &&Directive| {
            let mut words = line.args.iter().skip(1);
            words
                .find(|it| is_quiet(it) || is_listed(it, "info, debug"))
                .is_some_and(|it| is_quiet(it))
        };
        lines.retain(|line| !level(line));
        of_frontends.extend(lines);
    }
    let mut used = Vec::new();
    for (key, lines) in [("log_to", &global), ("access_log", &of_frontends)] {
        let first = lines
            .iter()
            .find_map(|line| Some((line, destination(line)?)));
        if let Some((line, value)) = first {
            let how = "Ringway logs there in its own format, and for every listener alike";
            line.approximated(how);
            used.push(line.place.order);
            if value != "stdout".into() || key == "access_log" {
                keys.set(key, value);
            }
        }
    }
    for line in global.iter().chain(&of_frontends) {
        line.take_args();
        if !used.contains(&line.place.order) {
            let reason = "each log has one destination: stdout, a file, or syslog by UDP or socket";
            line.note(Class::LeftOutHarmlessly, reason);
        }
    }
}

fn destination(line: &Directive) -> Option<Value> {
    let word = line.args.first()?;
    let template = word.as_template();
    let (family, address) = template.split_once('@').unwrap_or(("", &template));
    if is_listed(&template, "stdout, stderr, fd@1, fd@2") {
        return Some("stdout".into());
    }
    if is_listed(family, "unix,") && address.starts_with('/') {
        return Some(Value::template(&format!("syslog://{address}")));
    }
    let (host, port) = split_address(address);
    let port = if port.is_empty() { "514" } else { port };
    let address = format!("{}:{port}", bracketed(host));
    let is_valid = word.template.is_some() || plan::syslog_address(&address).is_some();
    let is_udp = is_listed(family, "udp, udp4, udp6, ipv4, ipv6,");
    (is_udp && is_valid).then(|| Value::template(&format!("syslog://{address}")))
}
