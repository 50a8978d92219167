//! A rate limit as operators write it, such as `10/3s`.

use ringway_lb::Rate;

use crate::keys::show::{Show, string};
use crate::keys::{Result, Value, parse};
use crate::text::format_duration;

pub(super) fn rate(value: &Value) -> Result<Rate> {
    let Some((count, span)) = value.text()?.split_once('/') else {
        return Err(value.invalid("is not a number and a duration, such as \"10/3s\" or \"500/s\""));
    };
    // A bare unit, as in `500/s`, is one of it.
    let is_unit = span.trim().starts_with(char::is_alphabetic);
    let span = format!("{}{}", if is_unit { "1" } else { "" }, span.trim());
    let part = |text: &str| Value::new(text.trim(), value.origin.clone());
    Ok(Rate {
        count: parse::limit(&part(count))?,
        span: parse::timeout(&part(&span))?,
    })
}

impl Show for Rate {
    fn show(&self) -> String {
        string(format_args!(
            "{}/{}",
            self.count,
            format_duration(self.span)
        ))
    }
}
