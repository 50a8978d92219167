//! Finds MetalLB's objects in YAML documents.

use std::path::Path;

use ringway_config::keys::{Origin, Result};

use super::yaml::{self, field, items, text};
use crate::directive::Directive;
use crate::report::is_listed;
use crate::source::Reader;

/// A resource, or an entry of the ConfigMap.
#[derive(Clone, Copy)]
pub(super) struct Object<'a> {
    pub(super) root: &'a Directive,
    pub(super) spec: &'a Directive,
    pub(super) kind: &'a str,
    pub(super) name: &'a str,
}

impl<'a> Object<'a> {
    /// Takes a field by its name in a resource, or by that in the ConfigMap.
    pub(super) fn field(&self, name: &str, old_name: &str) -> Option<&'a Directive> {
        field(self.spec, name).or(field(self.spec, old_name))
    }
}

/// Adds a document to `documents`, or in its place the items of a list or the file in a ConfigMap.
pub(super) fn unpack(
    mut document: Directive,
    path: &Path,
    reader: &mut Reader<'_>,
    documents: &mut Vec<Directive>,
) -> Result<()> {
    let kind = text(&document, "kind").to_owned();
    let embedded = field(&document, "data").and_then(|data| field(data, "config"));
    if kind.ends_with("List") {
        let lists = document
            .block
            .into_iter()
            .flatten()
            .filter(|it| it.name == "items");
        for item in lists.flat_map(|list| list.block).flatten() {
            unpack(item, path, reader, documents)?;
        }
    } else if let Some(file) = embedded.filter(|it| it.arg(0).contains("address-pools")) {
        let Origin::File { line, .. } = file.place.origin else {
            return Ok(());
        };
        documents.extend(yaml::parse(file.arg(0), path, line, reader)?);
    } else if document.block.is_some() {
        let name = field(&document, "metadata").map_or("", |it| text(it, "name"));
        (document.args, document.name) = (vec![name.into()], kind);
        documents.push(document);
    }
    Ok(())
}

/// Lists what a document holds. One that is not for the importer gets its note.
pub(super) fn objects(document: &Directive) -> Vec<Object<'_>> {
    let kind = &*document.take().name;
    if kind.is_empty() {
        let mut objects = Vec::new();
        for (list, kind) in [
            ("address-pools", "AddressPool"),
            ("peers", "BGPPeer"),
            ("bfd-profiles", "BFDProfile"),
        ] {
            objects.extend(items(document, list).into_iter().map(|root| Object {
                root,
                spec: root,
                kind,
                name: text(root, "name"),
            }));
        }
        return objects;
    }
    let known =
        "IPAddressPool, AddressPool, L2Advertisement, BGPAdvertisement, BGPPeer, BFDProfile";
    if !text(document, "apiVersion").starts_with("metallb.io/") || !is_listed(kind, known) {
        document.take_whole();
        if kind == "FRRConfiguration" {
            document.left_out("it has no counterpart here");
        } else {
            document.not_needed("it is no pool, advertisement or peer");
        }
        return Vec::new();
    }
    for ignored in ["metadata", "status"] {
        document.last(ignored).map(Directive::take_whole);
    }
    vec![Object {
        root: document,
        spec: document.last("spec").unwrap_or(document),
        kind,
        name: document.arg(0),
    }]
}
