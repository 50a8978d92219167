//! The metrics of TLS.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use ringway_config::schema::Credentials;
use ringway_lb::stats::Handshake;

use super::family::Families;
use crate::views::{ListenerView, PoolView};

pub(super) fn write(
    out: &mut Families<'_>,
    listeners: &[Arc<ListenerView>],
    pools: &[Arc<PoolView>],
) -> fmt::Result {
    let mut family = out.family(
        "tls_handshakes_total",
        "TLS handshakes finished with clients",
    )?;
    for (view, kind) in super::pairs(listeners.iter(), Handshake::ALL) {
        let labels = [
            ("listener", view.state.name.as_str()),
            ("kind", kind.label()),
        ];
        family.add_if(
            !view.spec.tls.is_empty(),
            &labels,
            view.state.stats.handshakes[kind].get(),
        )?;
    }

    let served = listeners
        .iter()
        .flat_map(|view| &view.spec.tls)
        .map(Credentials::validity);
    let shown = pools
        .iter()
        .flat_map(|view| &view.spec.tls)
        .map(Credentials::validity);
    let ends: BTreeMap<_, _> = (served.chain(shown).flatten())
        .map(|validity| (validity.path.to_string_lossy(), validity.ends.as_second()))
        .collect();
    let help = "When a certificate in use expires, in Unix time";
    let mut family = out.family("tls_certificate_expiry_timestamp_seconds", help)?;
    (ends.iter()).try_for_each(|(file, &end)| family.add(&[("file", file)], end.max(0) as u64))
}
