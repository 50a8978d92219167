//! The harness and the helpers of the end-to-end tests. Internal: it has no stable API.
//!
//! A test is a function of a [`Lab`], marked `#[apply(both_engines)]` or `#[apply(one_engine)]`.
//! Whatever is named `expect_*` waits for its condition, and panics if that does not come.

pub mod browser;
pub mod handover;
mod harness;
pub mod header;
pub mod http;
pub mod kube;
mod lab;
mod metrics;
mod net;
pub mod peers;
mod process;
pub mod quic;
mod relay;
mod ringway;
mod server;
mod service;
pub mod site;
mod sys;
mod tcp;
pub mod tls;
mod udp;
mod wait;
mod wire;

pub use harness::{Registration, main, skip};
#[doc(hidden)]
pub use inventory;
pub use lab::{Engine, Lab};
pub use macro_rules_attribute::apply;
pub use metrics::Metrics;
pub use net::{FRONT, FRONT6, HEALTH, Host, Link, METRICS, PORT, addr, ip, unused, unused6};
pub use process::{Outcome, Process, blocked_pipe};
pub use relay::Relay;
pub use ringway::{Launch, Ringway, assert_fields, binary};
pub use rustix::process::Signal;
pub use serde_json::{Value, json};
pub use server::{Backend, Server, greeted, greetings, tally};
pub use service::Service;
pub use sys::Refusal;
pub use tcp::{Conn, KIB, MIB, noise};
pub use udp::{Udp, UdpServer};
pub use wait::{TIMEOUT, eventually, eventually_eq, millis, secs, throughout, within};
pub use wire::{Faults, Wire};

/// Makes two tests of a function: `name::io_uring` and `name::epoll`.
///
/// With `#[scenarios(list)]` above the function, each name that `list()` returns is a test of its
/// own on each engine. See [`Lab::scenario`].
#[macro_export]
macro_rules! both_engines {
    ($($function:tt)*) => {
        $crate::register!([$crate::Engine::IoUring, $crate::Engine::Epoll] $($function)*);
    };
}

/// Makes one test of a function whose subject does not depend on the engine. It takes
/// `#[scenarios(list)]` as [`both_engines`] does.
#[macro_export]
macro_rules! one_engine {
    ($($function:tt)*) => {
        $crate::register!([$crate::Engine::Auto] $($function)*);
    };
}

/// Makes a test of a function that needs no [`Lab`] and no namespace. Use it in place of `#[test]`,
/// which only Rust's built-in harness finds.
#[macro_export]
macro_rules! plain {
    ($(#[$meta:meta])* fn $name:ident $($rest:tt)*) => {
        $(#[$meta])* fn $name $($rest)*

        $crate::inventory::submit!($crate::Registration {
            path: concat!(module_path!(), "::", stringify!($name)),
            body: |_| $name(),
            engines: &[$crate::Engine::Auto],
            is_end_to_end: false,
            scenarios: &[],
        });
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! register {
    (
        $engines:tt
        $(#[doc = $doc:literal])*
        $(#[scenarios($list:expr)])?
        fn $name:ident $($rest:tt)*
    ) => {
        $(#[doc = $doc])* fn $name $($rest)*

        $crate::inventory::submit!($crate::Registration {
            path: concat!(module_path!(), "::", stringify!($name)),
            body: $name,
            engines: &$engines,
            is_end_to_end: true,
            scenarios: &[$($list)?],
        });
    };
}
