//! The Prometheus metrics. Each scrape reads the counters afresh, so a series disappears with its
//! listener or backend.

mod family;
mod listeners;
mod pools;
mod process;
mod tls;

use std::sync::Arc;
use std::{fmt, io};

use prometheus_client::collector::Collector;
pub(crate) use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use prometheus_client::encoding::{DescriptorEncoder, prometheus_text};
use prometheus_client::registry::Registry;

use self::family::{Families, IoAdapter};
use crate::state::ProcessState;

pub(crate) fn write(process: Arc<ProcessState>, out: &mut dyn io::Write) -> io::Result<()> {
    process.collect_counts();
    let mut registry = Registry::default();
    registry
        .sub_registry_with_prefix("ringway")
        .register_collector(Box::new(Scrape(process)));
    prometheus_text::encode(&mut IoAdapter(out), &registry).map_err(io::Error::other)
}

struct Scrape(Arc<ProcessState>);

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let mut out = Families(encoder);
        let (mut listeners, pools) = self.0.views.lock().list();
        listeners.extend(self.0.views.lock().tproxy.clone());
        process::write(&mut out, &self.0)?;
        if let Some(cluster) = &self.0.cluster {
            process::write_kubernetes(&mut out, &cluster.read())?;
        }
        if self.0.cluster.is_some() || self.0.state_file.is_on() {
            process::write_state_file(&mut out, &self.0)?;
        }
        pools::write_affinity(&mut out, &pools)?;
        process::write_announcements(&mut out, &self.0)?;
        listeners::write(&mut out, &listeners)?;
        tls::write(&mut out, &listeners, &pools)?;
        process::write_direct_return(&mut out, &self.0)?;
        pools::write(&mut out, &pools)?;
        pools::write_backends(&mut out, &pools)
    }
}

impl fmt::Debug for Scrape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Scrape")
    }
}
