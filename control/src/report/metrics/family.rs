//! A short way to write whole-number series through `prometheus-client`'s encoder.

use std::{fmt, io};

use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;

pub(super) struct Families<'a>(pub(super) DescriptorEncoder<'a>);

pub(super) struct Family<'a> {
    encoder: MetricEncoder<'a>,
    is_counter: bool,
}

impl Families<'_> {
    /// A name that ends in `_total` makes a counter; any other, a gauge.
    pub(super) fn family<'a>(
        &'a mut self,
        name: &'a str,
        help: &str,
    ) -> Result<Family<'a>, fmt::Error> {
        let stem = name.strip_suffix("_total");
        let kind = if stem.is_some() {
            MetricType::Counter
        } else {
            MetricType::Gauge
        };
        let encoder = self
            .0
            .encode_descriptor(stem.unwrap_or(name), help, None, kind)?;
        Ok(Family {
            encoder,
            is_counter: stem.is_some(),
        })
    }
}

impl Family<'_> {
    pub(super) fn add(&mut self, labels: &[(&str, &str)], value: u64) -> fmt::Result {
        let write = |series: &mut MetricEncoder<'_>| match self.is_counter {
            true => series.encode_counter::<NoLabelSet, _, u64>(&value, None),
            false => series.encode_gauge(&(value as i64)),
        };
        if labels.is_empty() {
            write(&mut self.encoder)
        } else {
            write(&mut self.encoder.encode_family(&labels)?)
        }
    }

    /// Leaves out a zero that is not `expected`, which keeps large scrapes short.
    pub(super) fn add_if(
        &mut self,
        expected: bool,
        labels: &[(&str, &str)],
        value: u64,
    ) -> fmt::Result {
        if expected || value > 0 {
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
