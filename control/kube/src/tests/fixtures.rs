//! Objects and views of a plan for the planners' tests.

use ringway_config::keys::{Origin, Section, Table, Value as Setting};
use ringway_config::load::Overrides;
use ringway_config::load::service_defaults::Defaults;
use ringway_config::schema::{Listener, Pool, Settings};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::objects::Slice;
use crate::translate::Resources;
use crate::warning::{EventReason, Warning};

/// The settings of a process on the node `here`.
pub(crate) fn settings(keys: &[(&str, &str)]) -> Settings {
    let mut table = Table::default();
    for (key, text) in [("node_name", "here")].iter().chain(keys) {
        table.set(key, Setting::new(*text, Origin::Default));
    }
    Settings::parse(&table).unwrap()
}

pub(crate) fn defaults() -> Defaults {
    Defaults::new(&Overrides::default()).unwrap()
}

/// The Service `ns/web` on 10.96.0.1:80, under a JSON merge patch.
pub(crate) fn service<T: DeserializeOwned>(patch: Value) -> T {
    let base = json!({
        "metadata": {"namespace": "ns", "name": "web"},
        "spec": {"clusterIPs": ["10.96.0.1"], "ports": [{"port": 80}]},
    });
    serde_json::from_value(merge(base, patch)).unwrap()
}

pub(crate) fn merge(base: Value, patch: Value) -> Value {
    match (base, patch) {
        (Value::Object(mut base), Value::Object(patch)) => {
            for (key, value) in patch {
                let old = base.remove(&key).unwrap_or_default();
                base.insert(key, merge(old, value));
            }
            base.into()
        }
        (_, patch) => patch,
    }
}

/// A slice whose endpoints listen on port 8080.
pub(crate) fn slice(endpoints: &[Value]) -> Slice {
    serde_json::from_value(json!({"ports": [{"port": 8080}], "endpoints": endpoints})).unwrap()
}

pub(crate) fn ready(ip: &str, node: &str) -> Value {
    json!({"addresses": [ip], "nodeName": node})
}

pub(crate) fn terminating(ip: &str, node: &str) -> Value {
    let conditions = json!({"ready": false, "serving": true, "terminating": true});
    merge(ready(ip, node), json!({"conditions": conditions}))
}

/// The listener called `ns/web:80` and `suffix`.
pub(crate) fn listener<'a>(resources: &'a Resources, suffix: &str) -> &'a Listener {
    &resources.listeners[&*format!("ns/web:80{suffix}")]
}

/// The pool called `ns/web:80` and `suffix`.
pub(crate) fn pool<'a>(resources: &'a Resources, suffix: &str) -> &'a Pool {
    &resources.pools[&*format!("ns/web:80{suffix}")]
}

/// A pool's backends, each as `address*weight`.
pub(crate) fn backends(resources: &Resources, suffix: &str) -> Vec<String> {
    let backends = pool(resources, suffix).backends.iter();
    backends
        .map(|it| format!("{}*{}", it.address, it.weight))
        .collect()
}

/// The addresses of all listeners, in order of the listeners' names.
pub(crate) fn addresses(resources: &Resources) -> Vec<String> {
    let listens = resources.listeners.values().flat_map(|it| &it.listen);
    listens.map(ToString::to_string).collect()
}

pub(crate) fn reasons(warnings: &[Warning]) -> Vec<EventReason> {
    warnings.iter().map(|warning| warning.reason).collect()
}
