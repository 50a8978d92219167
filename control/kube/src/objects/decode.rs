//! Reads the API server's JSON so that one odd object does not fail the list or watch that has it.

use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tracing::warn;

use super::Kind;

/// A parser's message quotes the value, which may be long.
const MAX_CAUSE_BYTES: usize = 200;

/// Parses JSON in which a null counts as absent, as it does in Go.
pub(crate) fn without_nulls<T: DeserializeOwned>(json: &[u8]) -> serde_json::Result<T> {
    serde_json::from_slice(json).or_else(|_| {
        let mut value = serde_json::from_slice(json)?;
        remove_nulls(&mut value);
        serde_json::from_value(value)
    })
}

/// Reads one object. One that cannot be read, as with a number in place of a list, is reduced to
/// its name, so that it replaces its earlier versions and is not served. Using the other fields
/// might serve a Service without its source ranges.
pub(crate) fn object<T: Kind>(raw: &RawValue) -> Option<T> {
    let cause = match without_nulls(raw.get().as_bytes()) {
        Ok(object) => return Some(object),
        Err(error) => error.to_string(),
    };
    let value: Value = serde_json::from_str(raw.get()).unwrap_or_default();
    let text = |field| value["metadata"][field].as_str();
    let (namespace, name) = (text("namespace").unwrap_or_default(), text("name"));
    let cause = &cause[..cause.floor_char_boundary(MAX_CAUSE_BYTES)];
    let resource = T::resource();
    warn!(
        resource,
        namespace, name, cause, "ignoring an object that cannot be read"
    );
    serde_json::from_value(json!({"metadata": {"namespace": namespace, "name": name?}})).ok()
}

fn remove_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(remove_nulls);
        }
        Value::Array(items) => {
            items.retain(|item| !item.is_null());
            items.iter_mut().for_each(remove_nulls);
        }
        _ => {}
    }
}
