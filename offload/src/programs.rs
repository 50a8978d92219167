//! Loads the checked-in object into the kernel.

use std::fs;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use aya::maps::{Map, MapData, MapInfo, RingBuf};
use aya::programs::{SchedClassifier, loaded_programs};
use aya::util::KernelVersion;
use aya::{Ebpf, EbpfLoader};
use rustix::thread::{CapabilitySet, capabilities};

use crate::error::Error;
use crate::pins::Pins;
use crate::table::Table;

static OBJECT: &[u8] = aya::include_bytes_aligned!("../bpf/offload.o");

/// The name of each map that is pinned, and the entries that it has for each flow.
const PINNED_MAPS: [(&str, u32); 4] = [("flows", 1), ("locks", 1), ("keys", 2), ("notes", 1)];

/// The programs for a device's two tc hooks.
pub struct Programs {
    pub ingress: Program,
    pub egress: Program,
}

pub struct Program {
    pub fd: OwnedFd,
    pub id: u32,
}

/// The queue of events from these [`Programs`]. Its descriptor is readable while it has some.
pub struct Events(RingBuf<MapData>);

/// Loads the programs on the maps in `pins`. Maps that are not there yet are made, with room for
/// `capacity` flows.
pub fn load(pins: &Pins, capacity: u32) -> Result<(Table, Programs, Events), Error> {
    // The maps must have one size, also if a process was killed while it made them.
    let pinned = MapData::from_pin(pins.path_of("flows")).and_then(|map| map.info());
    let capacity = pinned.map_or(capacity, |info| info.max_entries());
    let mut loader = EbpfLoader::new();
    // The programs use only the kernel's stable interface, so they need no relocation.
    loader.btf(None);
    for (map, per_flow) in PINNED_MAPS {
        loader.map_max_entries(map, per_flow * capacity);
        loader.map_pin_path(map, pins.path_of(map));
    }
    let mut object = loader.load(OBJECT).map_err(Error::load)?;
    let programs = Programs {
        ingress: Program::load(&mut object, "ringway_ingress")?,
        egress: Program::load(&mut object, "ringway_egress")?,
    };
    let mut take = |name| object.take_map(name).expect("the object has this map");
    let Map::Array(flows) = take("flows") else {
        unreachable!("the object declares an array");
    };
    let table = Table::new(&flows, ["keys", "notes", "omissions"].map(&mut take))?;
    let events = RingBuf::try_from(take("events")).map_err(Error::load)?;
    Ok((table, programs, Events(events)))
}

/// Pins the maps of a program that another process has attached, unless they are pinned already.
/// That process may have had a BPF file system of its own, as under `ip netns exec`. It takes
/// `CAP_SYS_ADMIN` to reach the maps in this way.
pub fn pin_maps_of(program_id: u32, pins: &Pins) -> Option<()> {
    let mut programs = loaded_programs().filter_map(Result::ok);
    let program = programs.find(|program| program.id() == program_id)?;
    for id in program.map_ids().ok()?? {
        let map = MapData::from_id(id).ok()?;
        let info = map.info().ok()?;
        let is_it = |(name, _): &&(&str, u32)| info.name_as_str() == Some(name);
        let Some((name, _)) = PINNED_MAPS.iter().find(is_it) else {
            continue;
        };
        let path = pins.path_of(name);
        if !MapInfo::from_pin(&path).is_ok_and(|pinned| pinned.id() == id) {
            let _ = fs::remove_file(&path);
            map.pin(path).ok()?;
        }
    }
    Some(())
}

impl Programs {
    /// Fails if this process or kernel plainly cannot have the programs.
    pub fn check_support() -> Result<(), Error> {
        if !has_capabilities() {
            return Err(Error::NoCapability);
        }
        match KernelVersion::current() {
            Ok(version) if version < KernelVersion::new(6, 1, 0) => Err(Error::OldKernel),
            _ => Ok(()),
        }
    }
}

/// Whether this process may load tc programs.
pub(crate) fn has_capabilities() -> bool {
    let needed = CapabilitySet::BPF | CapabilitySet::NET_ADMIN | CapabilitySet::PERFMON;
    capabilities(None).is_ok_and(|sets| sets.effective.contains(needed))
}

impl Program {
    pub(crate) fn load(object: &mut Ebpf, name: &str) -> Result<Self, Error> {
        let program = object.program_mut(name);
        let program = program.expect("the object has this program");
        let program: &mut SchedClassifier = program.try_into().map_err(Error::load)?;
        program.load().map_err(Error::load)?;
        let fd = program.fd().map_err(Error::load)?.as_fd();
        Ok(Self {
            fd: fd.try_clone_to_owned().map_err(Error::load)?,
            id: program.info().map_err(Error::load)?.id(),
        })
    }
}

impl Events {
    /// Returns the [owner](crate::Offer::owner) of the next flow that needs attention.
    pub fn next_owner(&mut self) -> Option<u64> {
        let event = self.0.next()?;
        event.first_chunk().copied().map(u64::from_ne_bytes)
    }
}

impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
