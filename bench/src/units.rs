//! Reading and writing sizes, durations and large numbers.

use std::time::Duration;

pub(crate) fn parse_duration(text: &str) -> Result<Duration, String> {
    const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
    text.parse::<jiff::SignedDuration>()
        .ok()
        .and_then(|duration| Duration::try_from(duration).ok())
        .filter(|duration| *duration <= YEAR)
        .ok_or_else(|| "expected a duration such as 250ms, 10s or 5m, of at most a year".into())
}

pub(crate) fn parse_nonzero_duration(text: &str) -> Result<Duration, String> {
    match parse_duration(text)? {
        Duration::ZERO => Err("must be longer than zero".into()),
        duration => Ok(duration),
    }
}

/// Reads `128`, `16KiB` or `1MiB`, and holds it to `MIN..=MAX`.
pub(crate) fn parse_size<const MIN: usize, const MAX: usize>(text: &str) -> Result<usize, String> {
    let digits = text.trim_end_matches(|c: char| !c.is_ascii_digit());
    let scale = match text[digits.len()..].trim() {
        "" | "B" => Some(1),
        "KiB" => Some(1 << 10),
        "MiB" => Some(1 << 20),
        _ => None,
    };
    scale
        .and_then(|scale| digits.parse::<usize>().ok()?.checked_mul(scale))
        .filter(|size| (MIN..=MAX).contains(size))
        .ok_or_else(|| format!("expected {MIN} to {MAX} bytes, written like 128, 16KiB or 1MiB"))
}

pub(crate) fn count(value: f64) -> String {
    scaled(value, 1000.0, &["", "k", "M", "G"])
}

pub(crate) fn bytes(value: f64) -> String {
    scaled(value, 1024.0, &[" B", " KiB", " MiB", " GiB", " TiB"])
}

pub(crate) fn micros(value: f64) -> String {
    scaled(value, 1000.0, &[" µs", " ms", " s"])
}

/// Formats a value with three significant digits, in the largest unit that fits.
fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= step - 0.5 && unit + 1 < units.len() {
        value /= step;
        unit += 1;
    }
    let decimals = match value {
        0.0 | 99.95.. => 0,
        9.995.. => 1,
        _ => 2,
    };
    format!("{value:.decimals$}{}", units[unit])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_with_units_and_bounds() {
        let parse = parse_size::<16, { 1 << 20 }>;
        assert_eq!(parse("128"), Ok(128));
        assert_eq!(parse("16KiB"), Ok(16384));
        for bad in ["", "8", "2MiB", "1kb", "é", "-20", "99999999999999999MiB"] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn figures_keep_three_digits() {
        assert_eq!(count(123_456.0), "123k");
        assert_eq!(count(999_900.0), "1.00M");
        assert_eq!(bytes(3482.0), "3.40 KiB");
        assert_eq!(micros(20_450.0), "20.4 ms");
    }
}
