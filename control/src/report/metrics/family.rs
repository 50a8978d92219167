//! A short way to write whole-number series through `prometheus-client`'s encoder.

use std::{fmt, io};

use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;

/// The output of one scrape.
pub(super) struct Families<'a>(pub(super) DescriptorEncoder<'a>);

/// One metric, to which its series are added.
pub(super) struct Family<'a> {
    encoder: MetricEncoder<'a>,
    kind: MetricType,
}

impl Families<'_> {
    /// Begins a metric. A name that ends in `_total` makes a counter, and any other a gauge.
    pub(super) fn family<'a>(
        &'a mut self,
        name: &'a str,
        help: &str,
    ) -> Result<Family<'a>, fmt::Error> {
        let (name, kind) = match name.strip_suffix("_total") {
            Some(stem) => (stem, MetricType::Counter),
            None => (name, MetricType::Gauge),
        };
        let encoder = self.0.encode_descriptor(name, help, None, kind)?;
        Ok(Family { encoder, kind })
    }

    /// Writes a metric that has no labels.
    pub(super) fn single(&mut self, name: &str, help: &str, value: u64) -> fmt::Result {
        self.family(name, help)?.add(&[], value)
    }
}

impl Family<'_> {
    pub(super) fn add(&mut self, labels: &[(&str, &str)], value: u64) -> fmt::Result {
        let write = |series: &mut MetricEncoder<'_>| match self.kind {
            MetricType::Counter => series.encode_counter::<NoLabelSet, _, u64>(&value, None),
            _ => series.encode_gauge(&(value as i64)),
        };
        if labels.is_empty() {
            write(&mut self.encoder)
        } else {
            write(&mut self.encoder.encode_family(&labels)?)
        }
    }

    /// Leaves out a series whose value is zero, which keeps large scrapes short.
    pub(super) fn add_nonzero(&mut self, labels: &[(&str, &str)], value: u64) -> fmt::Result {
        if value > 0 {
            self.add(labels, value)
        } else {
            Ok(())
        }
    }
}

/// Lets the encoder write to a stream of bytes.
pub(super) struct IoAdapter<'a>(pub(super) &'a mut dyn io::Write);

impl fmt::Write for IoAdapter<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.write_all(text.as_bytes()).map_err(|_| fmt::Error)
    }
}

/// Pairs each of `items` with each of `labels`.
pub(super) fn pairs<T: Copy, L: Copy, const N: usize>(
    items: impl Iterator<Item = T>,
    labels: [L; N],
) -> impl Iterator<Item = (T, L)> {
    items.flat_map(move |item| labels.map(|label| (item, label)))
}
