//! Ringway's behaviour, as seen from outside the binary.

mod api_server;
mod bench;
mod cost;
mod deploy;
mod edge;
mod examples;
mod footprint;
mod import;
mod kubernetes;
mod limits;
mod manual;
mod migrating;
mod modes;
mod offload;
mod peers;
mod quic;
mod soak;

mod tcp {
    mod dialling;
    mod endings;
    mod exhaustion;
    mod listeners;
    mod streams;
    mod timeouts;
}

mod udp {
    mod datagrams;
    mod flows;
    mod paths;
    mod reply_ports;
}

mod proxy_protocol {
    mod accepting;
    mod sending;
    mod udp;
}

mod tls {
    mod backends;
    mod ciphers;
    mod files;
    mod first_bytes;
    mod peers;
    mod routing;
    mod starttls;
    mod terminating;
    mod trust;
}

mod pools {
    mod agents;
    mod balancing;
    mod checks;
    mod failures;
    mod limits;
    mod names;
    mod passive;
    mod rates;
    mod reloads;
    mod removed;
    mod resolver;
    mod sticky;
    mod unix;
    mod waiting;
}

mod admin {
    mod access_log;
    mod commands;
    mod dry_run;
    mod incidents;
    mod pressure;
    mod reload;
    mod restarts;
    mod rotation;
    mod status_page;
    mod syslog;
    mod under_load;
    mod watching;
}

mod upgrading {
    mod command;
    mod counters;
    mod failing;
    mod format;
    mod moving;
    mod scale;
    mod stalled;
    mod state;
    mod tls;
}

mod process {
    mod health;
    mod hosts;
    mod metrics;
    mod signals;
}

mod config {
    mod bind_addresses;
    mod commands;
    mod file;
    mod hints;
    mod include;
    mod inheritance;
    mod precedence;
    mod secrets;
    mod warnings;
    mod zones;
}

fn main() -> std::process::ExitCode {
    ringway_tests::main()
}
