//! QUIC: packets that a test writes itself, two real stacks, and a NAT to put in front of them.

pub mod aioquic;
mod nat;
mod packets;
pub mod quinn;

pub use self::nat::Nat;
pub use self::packets::{Version, hello, short};

/// The protocol of both stacks' peers: a server answers each stream with its name and the request.
const ALPN: &str = "echo";
