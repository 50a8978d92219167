//! Imports HAProxy's `mode tcp`.
//!
//! `words` and `syntax` parse the files, and `proxy` applies `defaults`. `acl`, `rules` and `policy`
//! find out whom a frontend serves, and with what. `frontend`, `backend`, `check` and `global` write
//! the keys, and `leftovers` judges the directives that none of them took.

mod acl;
mod backend;
mod check;
mod frontend;
mod global;
mod leftovers;
mod policy;
mod proxy;
mod rules;
mod script;
mod syntax;
mod words;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use ringway_config::keys::Result;

use self::proxy::{Config, Proxy};
use crate::directive::Directive;
use crate::plan::Plan;
use crate::report::{Note, is_listed};
use crate::source::{Reader, origin};

pub(crate) fn import(paths: &[PathBuf], reader: &mut Reader<'_>) -> Result<(Plan, Vec<Note>)> {
    let sections = syntax::parse(paths, reader)?;
    let first = paths.first().map_or(Path::new(""), PathBuf::as_path);
    let config = Config::new(&sections, first.parent().unwrap_or(first))?;

    let mut plan = Plan::default();
    let (frontends, others): (Vec<_>, Vec<_>) = config.proxies.iter().partition(|proxy| {
        proxy.mode() == "tcp"
            && !proxy.is_disabled()
            && !serves_only_stats(&config, proxy)
            && frontend::has_address(proxy)
    });
    for frontend in &frontends {
        frontend::import(&config, frontend, reader, &mut plan);
    }
    plan.settings = global::settings(&config, &frontends);
    for line in sections.iter().flat_map(Directive::children) {
        for word in line.lost_variables() {
            words::fixed(line, word);
        }
    }

    let mut used: HashSet<usize> = plan.pools.iter().map(|pool| pool.section).collect();
    let mut layers = frontends.iter().flat_map(|frontend| &frontend.layers);
    let defaults = layers.find(|layer| layer.name == "defaults");
    plan.defaults_section = defaults.map_or(0, |defaults| defaults.place.section);
    for proxy in others {
        if !proxy.is_disabled() {
            frontend::reserve(proxy, &mut plan);
        }
        if !used.contains(&proxy.section.place.section) {
            skip(&config, proxy);
        }
    }
    used.extend(frontends.iter().map(|it| it.section.place.section));
    let imported = config.proxies.iter();
    let imported = imported.filter(|it| used.contains(&it.section.place.section));
    let layers = imported.flat_map(|proxy| &proxy.layers);
    let inherited: HashSet<usize> = layers.map(|layer| layer.place.section).collect();

    let mut notes = Vec::new();
    for section in &sections {
        if section.name == "defaults" && !inherited.contains(&section.place.section) {
            let reason = "no imported section inherits from it";
            section.take_whole().not_needed(reason);
        }
        section.report(&|it| leftovers::judge(section, it), &mut notes);
    }
    plan.check(&origin(first, 0), &mut notes);
    Ok((plan, notes))
}

/// Reports a section that gives neither a listener nor a pool.
fn skip(config: &Config<'_>, proxy: &Proxy<'_>) {
    let section = proxy.section.take_whole();
    if proxy.is_disabled() {
        section.not_needed("it is disabled");
    } else if serves_only_stats(config, proxy) {
        section.not_needed(
            "it serves only stats, metrics or health; see `metrics_bind_address` and \
             `healthz_bind_address`",
        );
    } else if proxy.mode() != "tcp" {
        let mode = proxy.mode().to_uppercase();
        section.left_out(format!("it is in {mode} mode, and Ringway is for TCP"));
    } else if section.name == "frontend" {
        section.not_needed("it has no `bind`");
    } else {
        section.not_needed("no imported listener sends clients to its servers");
    }
}

fn serves_only_stats(config: &Config<'_>, proxy: &Proxy<'_>) -> bool {
    let is_page = |line: &Directive| {
        is_listed(&line.name, "stats *, monitor-uri")
            || line.name == "http-request" && line.arg(1) == "prometheus-exporter"
    };
    let backends = policy::named_backends(config, proxy).into_iter();
    let mut family = backends.map(|it| &config.proxies[it]).chain([proxy]);
    let goes_elsewhere = |proxy: &Proxy<'_>| {
        let mut lines = proxy.section.children().iter();
        proxy.has_servers()
            || lines.any(|line| match &*line.name {
                "use_backend" | "default_backend" => config.backend(line.arg(0)).is_none(),
                "redirect" => true,
                "http-request" => line.arg(0) == "redirect",
                _ => false,
            })
    };
    let own = || family.clone().flat_map(|it| it.section.children());
    // A page from `defaults` does not show what a section with answers of its own is for.
    let has_page = own().any(is_page)
        || family.clone().flat_map(Proxy::directives).any(is_page)
            && !own().any(|line| is_listed(&line.name, "http-re*, errorfile*, errorloc*"));
    proxy.mode() == "health" || has_page && !family.any(goes_elsewhere)
}
