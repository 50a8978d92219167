//! The `keys!` macro. One declaration gives a key its flag, environment variable, help text,
//! default and line in the output of `ringway check`.

use std::fmt::Write;

use ringway_lb::Protocol;

use super::error::{Mistakes, Origin, Result};
use super::file::parse_argument;
use super::parse::mention_off;
use super::show;
use super::value::{Table, Value};
use crate::text::{HIDDEN, quote, quote_unknown, suggest};

/// Declares a table of keys as a struct. Each field reads
///
/// ```text
/// /// Help text.
/// name("PLACEHOLDER") [Tag, Tag]: Type = "default" => parser,
/// ```
///
/// The placeholder makes the key a flag and a variable too; one that ends in `...` marks a flag
/// that may repeat. Each [`Tag`] says where the key applies. A key without a default is required.
/// Fields under `derived` are not keys: they start at their type's default.
macro_rules! keys {
    (
        $(#[$meta:meta])*
        struct $section:ident {
            $(
                $(#[doc = $help:literal])+
                $key:ident $(($placeholder:literal))? $([$($tag:ident),+])?:
                    $type:ty $(= $default:literal)? => $parse:expr,
            )+
        }
        $(derived { $($(#[$derived_meta:meta])* $derived:ident: $derived_type:ty,)+ })?
    ) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq)]
        pub struct $section {
            $($(#[doc = $help])+ pub $key: $type,)+
            $($($(#[$derived_meta])* pub $derived: $derived_type,)+)?
        }

        // The block keeps these imports out of the caller's module.
        const _: () = {
            use $crate::keys::section::{read, refuse_unknown};
            use $crate::keys::{Key, Mistakes, Result, Section, Table, show::Show};

            impl Section for $section {
                const KEYS: &[Key] = &[$(Key {
                    name: stringify!($key),
                    help: concat!($($help),+),
                    placeholder: keys!(@option $($placeholder)?),
                    default: keys!(@option $($default)?),
                    tags: &[$($($crate::keys::Tag::$tag),+)?],
                }),+];

                fn parse(table: &Table) -> Result<Self> {
                    let mut mistakes = Mistakes::default();
                    mistakes.note(refuse_unknown(table, &[$(stringify!($key)),+]));
                    let values = ($(
                        mistakes.note(read(table, stringify!($key), keys!(@option $($default)?), $parse)),
                    )+);
                    mistakes.or(match values {
                        ($(Some($key),)+) => Some(Self {
                            $($key,)+
                            $($($derived: Default::default(),)+)?
                        }),
                        _ => None,
                    })
                }

                fn show_keys(&self) -> Vec<(&'static str, String)> {
                    vec![$((stringify!($key), Show::show(&self.$key))),+]
                }

                fn differs_in(&self, other: &Self, key: &str) -> bool {
                    $(key == stringify!($key) && self.$key != other.$key)||+
                }
            }
        };
    };
    (@option) => { None };
    (@option $text:literal) => { Some($text) };
}
pub(crate) use keys;

/// A table of keys, declared with [`keys!`].
pub trait Section: Sized {
    const KEYS: &[Key];

    fn parse(table: &Table) -> Result<Self>;

    /// Lists each key with its value as TOML.
    fn show_keys(&self) -> Vec<(&'static str, String)>;

    /// Whether `other` has another value for `key`.
    fn differs_in(&self, other: &Self, key: &str) -> bool;

    fn has_key(name: &str) -> bool {
        let mut keys = Self::KEYS.iter();
        keys.any(|key| key.name.eq_ignore_ascii_case(name))
    }

    /// Lists the keys that have `tag`, in the order of their declaration.
    fn keys_with(tag: Tag) -> impl Iterator<Item = &'static str> {
        let tagged = Self::KEYS.iter().filter(move |key| key.tags.contains(&tag));
        tagged.map(|key| key.name)
    }

    /// Lists the keys that have no effect without a listener of this protocol.
    fn keys_of(protocol: Protocol) -> Vec<&'static str> {
        let tag = match protocol {
            Protocol::Tcp => Tag::Tcp,
            Protocol::Udp => Tag::Udp,
        };
        Self::keys_with(tag).collect()
    }

    /// Writes an inline table of the keys that are neither off nor in `omit`.
    fn show_inline(&self, omit: &[&str]) -> String {
        let mut keys = self.show_keys();
        keys.retain(|(name, value)| !omit.contains(name) && value != "\"off\"");
        let pairs = keys.iter().map(|(name, value)| format!("{name} = {value}"));
        format!("{{ {} }}", Vec::from_iter(pairs).join(", "))
    }

    /// Appends a line for each key but those in `omit`, with the origin of its value.
    fn explain(&self, table: &Table, omit: &[&str], out: &mut String) {
        for (name, value) in self.show_keys() {
            if !omit.contains(&name) {
                let origin = table.get(name).map_or(&Origin::Default, |it| &it.origin);
                let is_secret = table.get(name).is_some_and(Value::would_show_secret);
                let value = if is_secret {
                    show::string(HIDDEN)
                } else {
                    value
                };
                let line = format!("{name} = {value}");
                let _ = writeln!(out, "{line:<47} # {}", origin.describe());
            }
        }
    }
}

/// What [`keys!`] records of one key.
pub struct Key {
    pub name: &'static str,
    pub help: &'static str,
    /// The name of the flag's argument in the help, such as `DURATION`. With `None`, the key has no
    /// flag and can be set only in the file.
    pub placeholder: Option<&'static str>,
    pub default: Option<&'static str>,
    pub tags: &'static [Tag],
}

/// A property of a key, by which the loader and the Kubernetes roles select keys.
#[derive(Clone, Copy, PartialEq)]
pub enum Tag {
    /// A reload cannot change this setting.
    Restart,
    /// The key has no effect without a TCP listener.
    Tcp,
    /// The key has no effect without a UDP listener.
    Udp,
    /// Direct return (DSR) supports the key. That mode refuses all other listener and pool keys.
    Direct,
    /// A Service's annotation may set the key. Anyone who can edit a Service can annotate it, so
    /// the key must not name a file or an address of the host, or use up the host's descriptors.
    Service,
}

impl Key {
    pub fn flag(&self) -> String {
        self.name.replace('_', "-")
    }

    pub fn variable(&self) -> String {
        format!("RINGWAY_{}", self.name.to_ascii_uppercase())
    }
}

/// Refuses the entries of `table` that are not among `keys`, or that are there twice.
pub(crate) fn refuse_unknown(table: &Table, keys: &[&str]) -> Result<()> {
    let mut mistakes = Mistakes::default();
    let mut seen = vec![None; keys.len()];
    for (name, value) in &table.entries {
        if mistakes.is_full() {
            break;
        }
        let Some(index) = keys.iter().position(|key| key.eq_ignore_ascii_case(name)) else {
            let hint = suggest(name, keys.iter().copied());
            mistakes.add(value.error(format!("unknown key {}; {hint}", quote_unknown(name))));
            continue;
        };
        if let Some(first) = seen[index].replace(&value.origin) {
            let name = quote(name);
            mistakes.add(value.error(format!("duplicate key {name}, also at {first}; keep one")));
        }
    }
    mistakes.finish()
}

/// Parses the key `name` of `table`, or its default if it is absent.
pub(crate) fn read<T>(
    table: &Table,
    name: &str,
    default: Option<&str>,
    parse: impl Fn(&Value) -> Result<T>,
) -> Result<T> {
    let parsed = match (table.get(name), default) {
        (Some(value), _) => parse(value).map_err(|error| {
            let error = error.hiding(&value.secrets);
            let is_off_by_default = matches!(default, Some("off" | "none"));
            if is_off_by_default && parse(&Value::new("off", Origin::Default)).is_ok() {
                return mention_off(value, error);
            }
            error
        }),
        (None, Some(text)) => parse(&parse_argument(text, Origin::Default)),
        (None, None) => return Err(table.error(name, "this key is required")),
    };
    parsed.map_err(|error| error.within(name))
}
