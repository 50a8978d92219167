//! The BPF programs that carry offloaded flows, and the maps through which a process drives them.
//! Internal: it has no stable API.
//!
//! [`load`] opens the maps in a [`Pins`] folder, and loads the programs of `bpf/`. The caller
//! attaches the [`Programs`] to every device, runs the [`self_test`], and passes on their
//! [`Events`]. It offers flows to the [`Table`], and follows each through its [`Entry`]. Which flows
//! to offer, and when to end them, is left to the caller.
//!
//! Wherever there is one of something for each leg of a flow, the client's comes first.
//!
//! [`backend`] has the programs of `ringway backend`, which share only the loader with offload.

pub mod backend;
mod entry;
mod error;
mod layout;
mod mirror;
mod pins;
mod programs;
mod self_test;
pub mod socket;
mod sys;
mod table;

pub use self::entry::{Entry, Offer, Orphan, Peer, State};
pub use self::error::{Error, Refusal};
pub use self::layout::{Endpoints, LAYOUT_VERSION, MAX_NOTE_LEN};
pub use self::mirror::Mirror;
pub use self::pins::{DEFAULT_ROOT, Pins};
pub use self::programs::{Events, Program, Programs, load, pin_maps_of};
pub use self::self_test::self_test;
pub use self::table::Table;
