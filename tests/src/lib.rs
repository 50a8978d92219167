//! What the end-to-end tests are made of. Internal: it has no stable API.
//!
//! A test is a function of a [`Lab`], marked `#[apply(both_engines)]` or `#[apply(one_engine)]`.
//! Whatever is named `expect_*` waits for its condition, and panics if that does not come.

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

pub use harness::{run, skip};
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

/// Makes two tests of a function: `name::io_uring` and `name::epoll`.
#[macro_export]
macro_rules! both_engines {
    ($(#[$meta:meta])* fn $name:ident $($rest:tt)*) => {
        $(#[$meta])* fn $name $($rest)*

        mod $name {
            #[test]
            fn io_uring() {
                let name = concat!(module_path!(), "::io_uring");
                $crate::run(name, $crate::Engine::IoUring, super::$name);
            }

            #[test]
            fn epoll() {
                let name = concat!(module_path!(), "::epoll");
                $crate::run(name, $crate::Engine::Epoll, super::$name);
            }
        }
    };
}

/// Makes one test of a function whose subject does not depend on the engine.
#[macro_export]
macro_rules! one_engine {
    ($(#[$meta:meta])* fn $name:ident $($rest:tt)*) => {
        $(#[$meta])*
        #[test]
        fn $name() {
            fn body $($rest)*
            let name = concat!(module_path!(), "::", stringify!($name));
            $crate::run(name, $crate::Engine::Auto, body);
        }
    };
}
