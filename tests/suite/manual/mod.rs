//! Checks the manual against the product. The tables of keys are tested beside the keys themselves.

mod cli;
mod links;
mod metrics;
mod page;

use std::collections::BTreeSet;

#[track_caller]
fn assert_same(what: &str, manual: BTreeSet<String>, product: BTreeSet<String>) {
    let missing = Vec::from_iter(product.difference(&manual));
    let stale = Vec::from_iter(manual.difference(&product));
    assert!(
        missing.is_empty() && stale.is_empty(),
        "{what}: the manual lacks {missing:?}, and the product lacks {stale:?}"
    );
}
