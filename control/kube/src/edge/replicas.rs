//! The Nodes that have a running replica, as the replicas note them in the Lease.
//!
//! BGP has no election. With this list, a replica on a node that does not fit a Service knows
//! whether another will announce it. Each replica renews its own entry, and the others time that by
//! their own clocks.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

const MIN_RENEW_INTERVAL: Duration = Duration::from_secs(3);
/// The replicas together renew no more often than this.
const MIN_GAP: Duration = Duration::from_millis(500);
const MISSED_RENEWALS: u32 = 3;

/// The end of an entry whose node's Service proxy does not answer.
const SILENT: &str = " silent";

/// The Nodes that have a replica, each with whether its Service proxy answers.
pub type LiveReplicas = BTreeMap<String, bool>;
/// Each Node's entry, which is a text that changes at each renewal.
pub(super) type Entries = BTreeMap<String, String>;

#[derive(Default)]
pub(super) struct Replicas {
    /// The entries, each with the time when we first saw it.
    seen: BTreeMap<String, (String, Instant)>,
}

impl Replicas {
    pub(super) fn note(&mut self, entries: Entries, now: Instant) {
        let timed = |(node, entry): (String, String)| {
            let known = self.seen.get(&node).filter(|(known, _)| *known == entry);
            let since = known.map_or(now, |&(_, since)| since);
            (node, (entry, since))
        };
        self.seen = entries.into_iter().map(timed).collect();
    }

    /// Starts the live entries' time anew, since nobody can renew while the API server is away.
    pub(super) fn excuse(&mut self, last_contact: Instant, now: Instant) {
        for (_, since) in self.seen.values_mut() {
            *since += now - last_contact.max(*since);
        }
    }

    /// Lists the live replicas whose keys end in `suffix`.
    pub(super) fn live(&self, suffix: &str, now: Instant) -> LiveReplicas {
        let read = |(key, entry): (String, String)| {
            Some((
                key.strip_suffix(suffix)?.to_owned(),
                !entry.ends_with(SILENT),
            ))
        };
        self.live_entries(now)
            .into_iter()
            .filter_map(read)
            .collect()
    }

    /// Returns the entries to write, if that of `node` must be renewed, added or removed.
    pub(super) fn renewal(
        &self,
        node: &str,
        is_serving: bool,
        has_service_proxy: bool,
        now: Instant,
    ) -> Option<Entries> {
        let is_due = match self.seen.get(node) {
            Some(&(_, since)) => !is_serving || now >= since + self.renew_interval(),
            None => is_serving,
        };
        is_due.then(|| {
            let mut entries = self.live_entries(now);
            entries.remove(node);
            let state = if has_service_proxy { "" } else { SILENT };
            let own = (
                node.to_owned(),
                format!("{:.3}{state}", jiff::Timestamp::now()),
            );
            entries.extend(is_serving.then_some(own));
            entries
        })
    }

    fn live_entries(&self, now: Instant) -> Entries {
        let timeout = self.renew_interval() * MISSED_RENEWALS;
        let live = self
            .seen
            .iter()
            .filter(|(_, (_, since))| now < *since + timeout);
        live.map(|(node, (entry, _))| (node.clone(), entry.clone()))
            .collect()
    }

    fn renew_interval(&self) -> Duration {
        MIN_RENEW_INTERVAL.max(MIN_GAP * self.seen.len() as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_expires_unless_it_is_renewed_or_the_api_server_is_away() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let entries = |b: &str| {
            [("a", "1"), ("b", b)]
                .map(|(k, v)| (k.into(), v.into()))
                .into()
        };
        let mut replicas = Replicas::default();
        replicas.note(entries("1"), at(0));
        assert_eq!(replicas.renewal("b", true, true, at(2)), None);
        assert_eq!(replicas.renewal("b", false, true, at(2)).unwrap().len(), 1);
        replicas.note(entries("2"), at(5));
        replicas.excuse(at(5), at(105));
        assert_eq!(replicas.live("", at(105)).len(), 2);
        assert_eq!(replicas.live("", at(110)), [("b".to_owned(), true)].into());
        assert_eq!(replicas.renewal("b", true, true, at(110)).unwrap().len(), 1);

        let entries = replicas.renewal("c/1", true, false, at(110)).unwrap();
        replicas.note(entries, at(110));
        assert_eq!(
            replicas.live("/1", at(110)),
            [("c".to_owned(), false)].into()
        );
    }
}
