//! Reads YAML or JSON into directives. A field is a directive, and so is each item of a list.

use std::fmt;
use std::path::Path;

use ringway_config::keys::{Error, Origin, Result};
use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess};
use serde_saphyr::Spanned;

use crate::directive::Directive;
use crate::source::{Reader, origin};

/// Returns the documents of a text that starts after line `skipped` of its file. Each is a section,
/// and so is each of its `items`.
pub(super) fn parse(
    text: &str,
    path: &Path,
    skipped: usize,
    reader: &mut Reader<'_>,
) -> Result<Vec<Directive>> {
    let at = |line: u64| origin(path, skipped + line as usize);
    let documents: Vec<Spanned<Node>> = serde_saphyr::from_multiple(text).map_err(|error| {
        let origin = at(error.location().map_or(0, |location| location.line()));
        let error = error.to_string();
        let cause = error.lines().next().unwrap_or_default();
        let cause = cause.trim_start_matches("error: ");
        Error::new(&origin, format!("not valid YAML: {cause}"))
    })?;
    let directive = |document: Spanned<Node>| {
        let line = document.referenced.line();
        directive("", line, document.value, None, &at, reader)
    };
    documents.into_iter().map(directive).collect()
}

fn directive(
    name: &str,
    line: u64,
    node: Node,
    section: Option<usize>,
    at: &dyn Fn(u64) -> Origin,
    reader: &mut Reader<'_>,
) -> Result<Directive> {
    let place = reader.place(at(line), section)?;
    let section = Some(place.section);
    let mut parent = Directive::new(place, name.to_owned(), Vec::new());
    let mut children = Vec::new();
    match node {
        Node::Null => return Ok(parent),
        Node::Scalar(text) => {
            parent.args.push((*text).into());
            return Ok(parent);
        }
        Node::List(items) => {
            let section = section.filter(|_| !["items", "address-pools"].contains(&name));
            for item in items {
                let line = item.referenced.line();
                children.push(directive(name, line, item.value, section, at, reader)?);
            }
        }
        Node::Map(fields) => {
            for (key, value) in fields {
                let line = key.referenced.line();
                children.push(directive(&key.value, line, value, section, at, reader)?);
            }
        }
    }
    parent.block = Some(children);
    Ok(parent)
}

/// Takes a field that is neither null nor empty.
pub(super) fn field<'a>(parent: &'a Directive, name: &str) -> Option<&'a Directive> {
    let has_value = |it: &&Directive| !it.arg(0).is_empty() || !it.children().is_empty();
    parent.last(name).filter(has_value)
}

/// Takes a field's text, which is empty if there is none.
pub(super) fn text<'a>(parent: &'a Directive, name: &str) -> &'a str {
    parent.last(name).map_or("", |field| field.arg(0))
}

/// Takes the items of a list. A lone text counts as a list of one.
pub(super) fn items<'a>(parent: &'a Directive, name: &str) -> Vec<&'a Directive> {
    match field(parent, name) {
        Some(text) if text.block.is_none() => vec![text],
        Some(list) => list.children().iter().map(Directive::take).collect(),
        None => Vec::new(),
    }
}

/// Takes a list of texts.
pub(super) fn texts<'a>(parent: &'a Directive, name: &str) -> Vec<&'a str> {
    items(parent, name).iter().map(|it| it.arg(0)).collect()
}

enum Node {
    Null,
    Scalar(String),
    List(Vec<Spanned<Node>>),
    Map(Vec<(Spanned<String>, Node)>),
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Visitor)
    }
}

struct Visitor;

macro_rules! scalars {
    ($($method:ident: $type:ty),+) => {$(
        fn $method<E>(self, value: $type) -> Result<Node, E> {
            Ok(Node::Scalar(value.to_string()))
        }
    )+};
}

impl<'de> de::Visitor<'de> for Visitor {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a YAML value")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Node, E> {
        Ok(Node::Null)
    }

    fn visit_none<E>(self) -> Result<Node, E> {
        Ok(Node::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Node, A::Error> {
        let items = std::iter::from_fn(|| list.next_element().transpose());
        items.collect::<Result<_, _>>().map(Node::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Node, A::Error> {
        let fields = std::iter::from_fn(|| map.next_entry().transpose());
        fields.collect::<Result<_, _>>().map(Node::Map)
    }
}
