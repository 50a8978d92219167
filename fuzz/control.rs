//! libFuzzer's entry, and the control plane's targets. Built as a module of `ringway`.

use std::sync::LazyLock;

use ringway_config::keys::{Origin, Value, parse};
use ringway_config::load::{Document, Sources};
use ringway_config::schema::{Listen, Target};
use ringway_import::fuzz as import;
use ringway_lb::fuzz as lb;

use crate::handover::SessionResolver;
use crate::protocol::handover::SenderMsg;
use crate::views::Views;

const TARGETS: &[(&str, fn(&[u8]))] = &[
    ("proxy", lb::proxy),
    ("hello", lb::hello),
    ("quic", lb::quic),
    ("records", lb::records),
    ("x509", lb::x509),
    ("packet", lb::packet),
    ("address", address),
    ("config", config),
    ("handover", handover),
    ("haproxy", import::haproxy),
    ("nginx", import::nginx),
    ("metallb", import::metallb),
];

/// A panic cannot leave this function, so it aborts, and libFuzzer keeps the input.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
extern "C" fn LLVMFuzzerTestOneInput(data: *const u8, len: usize) -> i32 {
    static TARGET: LazyLock<fn(&[u8])> = LazyLock::new(|| {
        let wanted = std::env::var("FUZZ_TARGET").unwrap_or_default();
        let found = TARGETS.iter().find(|(name, _)| *name == wanted);
        found.expect("a target that fuzz/README.md lists").1
    });
    // SAFETY: libFuzzer passes its own copy of the input, never null, which outlives the call.
    TARGET(unsafe { std::slice::from_raw_parts(data, len) });
    0
}

/// What is accepted is shown in a form that means the same.
fn address(data: &[u8]) {
    let value = |text: &str| Value::new(text, Origin::Default);
    let written = value(&String::from_utf8_lossy(data));
    if let Ok(listen) = Listen::parse(&written) {
        assert_eq!(Listen::parse(&value(&listen.to_string())).unwrap(), listen);
    }
    if let Ok(target) = Target::parse(&written) {
        assert_eq!(Target::parse(&value(&target.to_string())).unwrap(), target);
    }
    for network in parse::networks(&written).unwrap_or_default() {
        assert_eq!(
            ringway_config::text::cidr(&network.to_string()),
            Some(network)
        );
    }
    let _ = parse::duration(&written);
}

/// Whatever the file holds, each message is one plain line.
fn config(data: &[u8]) {
    let sources = Sources {
        document: Document::File("/nonexistent/ringway.toml".into()),
        ..Sources::default()
    };
    let messages = match sources.explain(&data.into()) {
        Ok((config, _)) => config.warnings.iter().map(ToString::to_string).collect(),
        Err(error) => error.lines(),
    };
    for message in messages {
        assert!(!message.contains(char::is_control), "{message:?}");
    }
}

/// What is read can be passed on unchanged, and each session gets its own sockets and bytes.
fn handover(data: &[u8]) {
    static UNSENT: [u8; 1 << 19] = [0; _];
    let Ok(offer) = serde_json::from_slice::<SenderMsg>(data) else {
        return;
    };
    let passed_on = serde_json::to_string(&offer).unwrap();
    let again: SenderMsg = serde_json::from_str(&passed_on).unwrap();
    assert_eq!(serde_json::to_string(&again).unwrap(), passed_on);

    let SenderMsg::Sessions(sessions) = offer else {
        return;
    };
    let owed = Vec::from_iter(sessions.iter().map(|session| session.unsent));
    let count = sessions.iter().map(|it| it.record.sockets()).sum();
    let detached_sessions = SessionResolver::new(2).resolve_sessions(
        &Views::default(),
        sessions,
        vec![(); count],
        &UNSENT,
    );
    for (parcel, owed) in detached_sessions.iter().flatten().zip(owed) {
        assert_eq!(parcel.sockets.len(), parcel.record.sockets());
        assert_eq!(parcel.unsent.each_ref().map(Vec::len), owed);
        lb::claim_of(&parcel.record);
    }
}
