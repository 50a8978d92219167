//! Checks that imports point one way: no sibling modules of a product crate import each other,
//! directly or through other siblings.
//!
//! A module imports a sibling if a `use` in it, or in one of its descendants, names something inside
//! that sibling, directly or through re-exports. Imports between a parent and its children are free,
//! and so are those of `#[cfg(test)]` items.

mod circles;
mod modules;

use std::fs;
use std::path::{Path, PathBuf};

use self::modules::Crate;

#[test]
fn the_product_has_no_import_circle() {
    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let mut report = String::new();
    for folder in ["offload", "lb", "control", "bench"] {
        let roots = crate_roots(&repository.join(folder));
        assert!(!roots.is_empty(), "{folder} holds no crate");
        for root in roots {
            let name = root.strip_prefix(repository).unwrap().display();
            for circle in circles::find(&Crate::read(&root)) {
                report += &format!("{name}: {circle}");
            }
        }
    }
    assert!(
        report.is_empty(),
        "Move what these modules share into one that imports none of them:\n{report}"
    );
}

#[test]
fn a_circle_of_use_lines_is_found() {
    let circles = circles_in(&[
        ("lib.rs", "mod a; mod b; mod c; mod bystander;"),
        ("a.rs", "use crate::{b::B as Renamed};"),
        ("b/mod.rs", "mod inner; pub struct B;"),
        ("b/inner.rs", "fn f() { use super::super::c::*; }"),
        ("c.rs", "use super::a::{self};"),
        ("bystander.rs", "use crate::a;"),
    ]);
    let expected = "a circle of a, b, c\n    \
                    crate::a uses crate::b::B\n    \
                    crate::b::inner uses super::super::c::*\n    \
                    crate::c uses super::a\n";
    assert_eq!(circles, [expected]);
}

#[test]
fn a_circle_through_re_exports_is_found() {
    let circles = circles_in(&[
        ("lib.rs", "mod outer; pub use outer::{A, B};"),
        (
            "outer.rs",
            "mod a; mod b; pub use a::A; pub use self::b::*;",
        ),
        ("outer/a.rs", "use crate::B; pub struct A;"),
        ("outer/b.rs", "use crate::A; pub struct B;"),
    ]);
    let expected = "a circle of a, b\n    \
                    crate::outer::a uses crate::B\n    \
                    crate::outer::b uses crate::A\n";
    assert_eq!(circles, [expected]);
}

#[test]
fn layers_parents_and_unit_tests_make_no_circle() {
    let circles = circles_in(&[
        ("lib.rs", "mod high; mod low; pub use high::*; struct Root;"),
        ("high.rs", "use crate::{Root, low::Low}; pub struct High;"),
        (
            "low.rs",
            "use crate::Root; use other_crate::high; pub struct Low;
             #[cfg(test)] mod tests { use crate::High; }",
        ),
    ]);
    assert_eq!(circles, [""; 0]);
}

/// Lists the root files of the package in `folder`, and of the packages directly below it.
fn crate_roots(folder: &Path) -> Vec<PathBuf> {
    let children = fs::read_dir(folder).unwrap();
    let mut packages = Vec::from_iter(children.map(|entry| entry.unwrap().path()));
    packages.push(folder.into());
    packages.sort();
    let roots = |package: &PathBuf| ["src/lib.rs", "src/main.rs"].map(|root| package.join(root));
    let roots = packages.iter().flat_map(roots);
    roots.filter(|root| root.is_file()).collect()
}

/// Writes a crate of these files, and describes its circles.
fn circles_in(files: &[(&str, &str)]) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    for (name, source) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, source).unwrap();
    }
    circles::find(&Crate::read(&folder.path().join("lib.rs")))
}
