//! The metrics of TLS handshakes and certificates.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use ringway_config::schema::Credentials;
use ringway_lb::stats::Handshake;

use super::family::{Families, pairs};
use crate::views::{ListenerView, PoolView};

pub(super) fn write(
    out: &mut Families<'_>,
    listeners: &[Arc<ListenerView>],
    pools: &[Arc<PoolView>],
) -> fmt::Result {
    let help = "TLS handshakes finished with clients";
    let mut family = out.family("tls_handshakes_total", help)?;
    for (view, kind) in pairs(listeners.iter(), Handshake::ALL) {
        let listener = ("listener", view.state.name.as_str());
        let count = view.state.stats.handshakes[kind].get();
        if !view.spec.tls.is_empty() || count > 0 {
            family.add(&[listener, ("kind", kind.label())], count)?;
        }
    }

    let server = listeners.iter().flat_map(|view| &view.spec.tls);
    let client = pools.iter().flat_map(|view| &view.spec.tls);
    let expiries: BTreeMap<_, _> = server
        .flat_map(Credentials::validity)
        .chain(client.flat_map(Credentials::validity))
        .map(|validity| (validity.path.to_string_lossy(), validity.ends.as_second()))
        .collect();
    let help = "When a certificate in use expires, in Unix time";
    let mut family = out.family("tls_certificate_expiry_timestamp_seconds", help)?;
    for (file, expiry) in expiries {
        family.add(&[("file", &file)], expiry.max(0) as u64)?;
    }
    Ok(())
}
