//! The Prometheus metrics. Each scrape reads the counters afresh, so a series disappears with its
//! listener or backend.

mod family;
mod listeners;
mod pools;
mod process;
mod tls;

use std::sync::{Arc, mpsc};
use std::{fmt, io};

use prometheus_client::collector::Collector;
pub(crate) use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use prometheus_client::encoding::{DescriptorEncoder, prometheus_text};
use prometheus_client::registry::Registry;
use ringway_lb::stats::Counts;

use self::family::{Families, IoAdapter};
use crate::state::ProcessState;

pub(crate) fn write(process: Arc<ProcessState>, out: &mut dyn io::Write) -> io::Result<()> {
    process.collect_counts();
    Scrape(process, None).write(out)
}

/// Returns the counters of the process as a whole, with what it has inherited.
pub(crate) fn process_counts(process: Arc<ProcessState>) -> Counts {
    let (reply, counts) = mpsc::channel();
    let _ = Scrape(process, Some(reply)).write(&mut io::sink());
    counts.try_recv().unwrap_or_default()
}

/// With a channel, a scrape ends after the metrics of the process, and sends its counters there.
struct Scrape(Arc<ProcessState>, Option<mpsc::Sender<Counts>>);

impl Scrape {
    fn write(self, out: &mut dyn io::Write) -> io::Result<()> {
        let mut registry = Registry::default();
        registry
            .sub_registry_with_prefix("ringway")
            .register_collector(Box::new(self));
        prometheus_text::encode(&mut IoAdapter(out), &registry).map_err(io::Error::other)
    }
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let inherited = self.0.inherited_counts.lock().clone();
        let mut out = Families(encoder, Some(inherited));
        process::write(&mut out, &self.0)?;
        if let Some(cluster) = &self.0.cluster {
            process::write_kubernetes(&mut out, &cluster.read())?;
        }
        if self.0.cluster.is_some() || self.0.state_file.is_on() {
            process::write_state_file(&mut out, &self.0)?;
        }
        process::write_announcements(&mut out, &self.0)?;
        process::write_direct_return(&mut out, &self.0)?;
        // Listeners and backends hold what they have inherited, so that it goes when they do.
        let totals = out.1.take().unwrap_or_default();
        if let Some(reply) = &self.1 {
            return reply.send(totals).or(Err(fmt::Error));
        }

        let (listeners, pools) = self.0.views.lock().list_with_tproxy();
        pools::write_affinity(&mut out, &pools)?;
        listeners::write(&mut out, &listeners)?;
        tls::write(&mut out, &listeners, &pools)?;
        pools::write(&mut out, &pools)?;
        pools::write_backends(&mut out, &pools)
    }
}

impl fmt::Debug for Scrape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Scrape")
    }
}
