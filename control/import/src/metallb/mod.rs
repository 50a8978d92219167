//! Imports MetalLB's resources, or the ConfigMap that it had before 0.13, as the edge role's file.
//!
//! `yaml` and `object` read the files. `pool` writes the address pools, and `bgp` the chart's values.

mod bgp;
mod object;
mod pool;
mod selector;
mod yaml;

use std::path::{Path, PathBuf};

use ringway_config::keys::{Error, Origin, Result, show};

use self::object::{Object, objects, unpack};
use self::selector::Selector;
use self::yaml::{field, items, text, texts};
use crate::directive::Directive;
use crate::placeholder;
use crate::plan::{Names, Plan, Table};
use crate::report::{Note, is_listed};
use crate::source::{Reader, origin};

/// A way to announce, and the pools that it applies to.
struct Advertisement<'a> {
    object: Object<'a>,
    /// The value of `announce`.
    method: &'static str,
    pools: Vec<&'a str>,
}

pub(crate) fn import(paths: &[PathBuf], reader: &mut Reader<'_>) -> Result<(Plan, Vec<Note>)> {
    let mut documents = Vec::new();
    for path in paths {
        let text = reader.read(path, &Origin::Default)?;
        for document in yaml::parse(&text, path, 0, reader)? {
            unpack(document, path, reader, &mut documents)?;
        }
    }
    let objects = Vec::from_iter(documents.iter().flat_map(objects));
    let first = origin(paths.first().map_or(Path::new(""), PathBuf::as_path), 0);
    if objects.is_empty() {
        let cause = "has none of MetalLB's resources, such as an IPAddressPool";
        return Err(Error::new(&first, cause));
    }
    for object in &objects {
        check_placeholders(object.root)?;
    }
    let of_kind = |kinds| {
        Vec::from_iter(
            objects
                .iter()
                .copied()
                .filter(|it| is_listed(it.kind, kinds)),
        )
    };
    let pools = of_kind("IPAddressPool, AddressPool");
    let advertisements = objects.iter().filter_map(|it| advertisement(it, &pools));
    let advertisements = Vec::from_iter(advertisements);

    let mut plan = Plan::default();
    plan.settings.set("kubernetes", "edge");
    // MetalLB serves the Services that name no class.
    plan.settings.set("claim_classless", true);
    let method = announce(&advertisements, &pools, &mut plan);
    let (mut names, mut taken) = (Names::default(), Vec::new());
    for pool in &pools {
        let (keys, mut is_commented_out) = pool::import(pool, &mut taken);
        let mut own = advertisements
            .iter()
            .filter(|it| it.pools.contains(&pool.name));
        if method.is_some() && !own.any(|it| Some(it.method) == method) {
            let reason = "the edge would announce it in a way that MetalLB does not, so it is \
                          commented out; give it to a second edge";
            pool.root.left_out(reason);
            is_commented_out = true;
        }
        plan.tables.push(Table {
            header: format!("address_pools.{}", show::key(&names.unique(pool.name))),
            section: pool.root.place.section,
            keys,
            is_commented_out,
        });
    }
    if pools.is_empty() {
        objects[0]
            .root
            .left_out("there is no pool; import it with the file that has them");
    }
    if method.is_none() {
        for pool in &pools {
            pool.root
                .approximated("nothing advertises it, so `announce` is off");
        }
    }
    let (peers, profiles) = (of_kind("BGPPeer"), of_kind("BFDProfile"));
    if method == Some("route") {
        for advertisement in of_kind("BGPAdvertisement") {
            let listed = texts(advertisement.spec, "peers");
            if !listed.is_empty() && !peers.iter().all(|peer| listed.contains(&peer.name)) {
                advertisement
                    .root
                    .left_out("`peers`: every peer gets every address");
            }
        }
        plan.appendix = bgp::values(&peers, &profiles, &plan.tables);
    } else {
        for object in peers.iter().chain(&profiles) {
            object
                .root
                .take_whole()
                .left_out("this edge does not announce by BGP");
        }
    }

    let mut notes = Vec::new();
    for document in &documents {
        document.report(&judge, &mut notes);
    }
    Ok((plan, notes))
}

/// Refuses the marks, and the `$` of `envsubst`, Flux or Kustomize, that no valid field has.
fn check_placeholders(field: &Directive) -> Result<()> {
    let (text, origin) = (field.arg(0), &field.place.origin);
    if text.contains('$') {
        return Err(placeholder::error(text, origin));
    }
    placeholder::check_word(text, origin)?;
    let fields = field.children().iter();
    let mut read = fields.filter(|it| !is_listed(&it.name, "metadata, status, password"));
    read.try_for_each(check_placeholders)
}

fn advertisement<'a>(object: &Object<'a>, all: &[Object<'a>]) -> Option<Advertisement<'a>> {
    let spec = object.spec;
    let method = match (object.kind, text(spec, "protocol")) {
        ("L2Advertisement", _) | ("AddressPool", "layer2") => "l2",
        ("BGPAdvertisement", _) | ("AddressPool", "bgp") => "route",
        _ => return None,
    };
    let mut pools = texts(spec, "ipAddressPools");
    let selectors = Selector::list(spec, "ipAddressPoolSelectors");
    match &selectors {
        _ if object.kind == "AddressPool" => pools.push(object.name),
        Ok(selectors) => {
            let is_for_all = pools.is_empty() && selectors.is_empty();
            let is_selected = |pool: &&Object<'_>| {
                is_for_all || selectors.iter().any(|selector| selector.matches(pool.root))
            };
            pools.extend(all.iter().filter(is_selected).map(|pool| pool.name));
        }
        Err(_) => {}
    }
    // It would announce more than MetalLB does.
    if let Some(services) = field(spec, "serviceSelectors") {
        services
            .take_whole()
            .left_out("the edge announces every Service of a pool");
        pools.clear();
    }
    for name in ["bgpAdvertisements", "bgp-advertisements"] {
        items(spec, name);
    }

    Some(Advertisement {
        object: *object,
        method,
        pools,
    })
}

/// Sets `announce` to the way that most pools have, and returns it.
fn announce(
    all: &[Advertisement<'_>],
    pools: &[Object<'_>],
    plan: &mut Plan,
) -> Option<&'static str> {
    let reach = |method: &&str| {
        let of_method = || all.iter().filter(|it| it.method == *method);
        let is_reached = |pool: &&Object<'_>| of_method().any(|it| it.pools.contains(&pool.name));
        pools.iter().filter(is_reached).count()
    };
    let method = all.iter().rev().map(|it| it.method).max_by_key(reach)?;
    plan.settings.set("announce", method);
    let (chosen, others): (Vec<_>, Vec<_>) = all.iter().partition(|it| it.method == method);
    for other in others {
        let reason = format!("an edge announces in one way, and this one has \"{method}\"");
        other.object.root.left_out(reason);
    }
    let interfaces = chosen.iter().map(|it| texts(it.object.spec, "interfaces"));
    let interfaces = Vec::from_iter(interfaces);
    match &interfaces[0][..] {
        [only] if interfaces.iter().all(|it| *it == interfaces[0]) => {
            plan.settings.set("announce_interface", *only);
        }
        _ => {
            for line in chosen
                .iter()
                .filter_map(|it| field(it.object.spec, "interfaces"))
            {
                line.approximated("each address is announced on the device of its subnet");
            }
        }
    }
    Some(method)
}

/// Notes what becomes of a field that went into no key.
fn judge(field: &Directive) {
    let is_default = matches!(
        (&*field.name, field.arg(0)),
        ("aggregationLength" | "aggregation-length", "32")
            | ("aggregationLengthV6" | "aggregation-length-v6", "128")
            | (_, "false" | "0")
    );
    if is_default || !field.has_text() {
        return;
    }
    match &*field.name {
        "nodeSelectors" | "node-selectors" => field.left_out(
            "every replica announces, and has every peer; place them with the chart's \
             `edge.nodeSelector`",
        ),
        "bgp-communities" => field.not_needed("it only gives names to communities"),
        _ => field.left_out("it has no counterpart here"),
    }
}
