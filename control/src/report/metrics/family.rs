//! A short way to write whole-number series through `prometheus-client`'s encoder.

use std::{fmt, io};

use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;
use ringway_lb::stats::Counts;

/// The output of one scrape.
pub(super) struct Families<'a>(
    pub(super) DescriptorEncoder<'a>,
    /// While this is set, each counter is added to its count here, and the sum is written.
    pub(super) Option<Counts>,
);

/// One metric, to which its series are added.
pub(super) struct Family<'a> {
    encoder: MetricEncoder<'a>,
    kind: MetricType,
    name: &'a str,
    totals: Option<&'a mut Counts>,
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
        let is_counter = matches!(kind, MetricType::Counter);
        let totals = self.1.as_mut().filter(|_| is_counter);
        Ok(Family {
            encoder,
            kind,
            name,
            totals,
        })
    }

    /// Writes a metric that has no labels.
    pub(super) fn single(&mut self, name: &str, help: &str, value: u64) -> fmt::Result {
        self.family(name, help)?.add(&[], value)
    }
}

impl Family<'_> {
    pub(super) fn add(&mut self, labels: &[(&str, &str)], value: u64) -> fmt::Result {
        let value = self.total(labels, value);
        self.write(labels, value)
    }

    /// Leaves out a series whose value is zero, which keeps large scrapes short.
    pub(super) fn add_nonzero(&mut self, labels: &[(&str, &str)], value: u64) -> fmt::Result {
        match self.total(labels, value) {
            0 => Ok(()),
            value => self.write(labels, value),
        }
    }

    fn total(&mut self, labels: &[(&str, &str)], value: u64) -> u64 {
        let Some(totals) = &mut self.totals else {
            return value;
        };
        let labels = labels.iter().map(|&(_, label)| label);
        let series = Vec::from_iter([self.name].into_iter().chain(labels)).join(" ");
        let total = totals.entry(series).or_default();
        *total = total.wrapping_add(value);
        *total
    }

    fn write(&mut self, labels: &[(&str, &str)], value: u64) -> fmt::Result {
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
