//! `ringway-bench` as its users run it: the real binary, against proxies with known faults.

mod compare;
mod faulty;
mod load;
mod report;
mod soak;
mod support;

fn main() -> std::process::ExitCode {
    ringway_tests::main()
}
