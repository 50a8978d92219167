//! Keeps an instance's programs on the tc hooks of the host's devices: those of offload, or those
//! of `ringway backend`.
//!
//! They are `clsact` filters, which outlive the process that added them on every kernel. They hand
//! each packet that is not theirs to the next filter.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_core::NetlinkBuffer;
use netlink_sys::protocols::NETLINK_ROUTE;
use netlink_sys::{Socket, SocketAddr};
use ringway_offload::{LAYOUT_VERSION, Program, Programs};

use crate::netlink::{Filter, Hook, Place};
use crate::{Error, Instance, Link, Rtnetlink};

const LOOPBACK_INDEX: u32 = 1;
/// The last priority to try. One that has another kind of filter cannot take ours.
const MAX_PRIORITY: u16 = 16;
/// Ends the name of a filter whose qdisc a Ringway added, and must therefore remove.
const OWNS_QDISC: &str = "+qdisc";
/// Stands for `ringway backend` in the names of its filters.
const BACKEND: &str = "backend";

/// Tells of changes to the host's network. Its descriptor is readable while there are some.
pub struct Monitor(Socket);

#[derive(Clone, Copy, Default)]
pub struct Changes {
    /// A device or a filter has changed.
    pub devices: bool,
    pub routes: bool,
}

/// An ingress program that some process has attached.
pub struct Attached {
    pub program_id: u32,
    pub has_our_layout: bool,
}

/// Attaches the programs wherever they are missing. With `replace`, they also take the place of
/// those of the instance's other processes. Returns an error for each device that refuses them.
pub fn attach(
    instance: &Instance,
    programs: &Programs,
    replace: bool,
) -> Result<Vec<Error>, Error> {
    let choose =
        |link: &Link| needs_programs(link).then_some([&programs.ingress, &programs.egress]);
    let refusals = attach_chosen(instance, &filter_name(instance), replace, choose)?;
    Ok(refusals.into_iter().map(|(_, error)| error).collect())
}

/// Like [`attach`] for `ringway backend`, whose programs differ by device. `choose` returns those
/// for a device's ingress and egress.
pub fn attach_for_backend<'a>(
    instance: &Instance,
    choose: impl Fn(&Link) -> Option<[&'a Program; 2]>,
) -> Result<Vec<(Link, Error)>, Error> {
    attach_chosen(instance, &instance.table(BACKEND), true, choose)
}

fn attach_chosen<'a>(
    instance: &Instance,
    name: &str,
    replace: bool,
    choose: impl Fn(&Link) -> Option<[&'a Program; 2]>,
) -> Result<Vec<(Link, Error)>, Error> {
    let rtnetlink = Rtnetlink::open()?;
    let mut refusals = Vec::new();
    for link in rtnetlink.links()? {
        let filters = rtnetlink.filters(link.index)?;
        let result = match choose(&link) {
            Some(programs) => attach_to(
                &rtnetlink, link.index, &filters, instance, name, programs, replace,
            ),
            None => detach_from(&rtnetlink, link.index, &filters, instance),
        };
        if let Err(error) = ignore_gone(result) {
            let error = Error::system(format!("attach to {}", link.name), error);
            refusals.push((link, error));
        }
    }
    Ok(refusals)
}

/// Removes an instance's programs from every device.
pub fn detach(instance: &Instance) -> Result<(), Error> {
    let rtnetlink = Rtnetlink::open()?;
    for link in rtnetlink.links()? {
        let filters = rtnetlink.filters(link.index)?;
        ignore_gone(detach_from(&rtnetlink, link.index, &filters, instance))
            .map_err(|error| Error::system(format!("detach from {}", link.name), error))?;
    }
    Ok(())
}

/// Lists the instances that have offload's programs on some device.
pub fn instances() -> Result<BTreeSet<Instance>, Error> {
    owners_of(|filter| !is_of_backend(filter))
}

/// Lists the instances that have the programs of `ringway backend` on some device.
pub fn backend_instances() -> Result<BTreeSet<Instance>, Error> {
    owners_of(is_of_backend)
}

fn owners_of(is_wanted: fn(&Filter) -> bool) -> Result<BTreeSet<Instance>, Error> {
    let rtnetlink = Rtnetlink::open()?;
    let mut found = BTreeSet::new();
    for link in rtnetlink.links()? {
        let filters = rtnetlink.filters(link.index)?.into_iter();
        found.extend(filters.filter(is_wanted).filter_map(|it| owner(&it)));
    }
    Ok(found)
}

/// Returns what an instance has on the loopback device, which gets the programs before any other.
pub fn attached(instance: &Instance) -> Option<Attached> {
    let filters = Rtnetlink::open().ok()?.filters(LOOPBACK_INDEX).ok()?;
    let is_it =
        |it: &Filter| it.place.hook == Hook::Ingress && owner(it).as_ref() == Some(instance);
    let (name, program_id) = filters.into_iter().find(is_it)?.program?;
    Some(Attached {
        program_id,
        has_our_layout: name.trim_end_matches(OWNS_QDISC) == filter_name(instance),
    })
}

impl Monitor {
    pub fn open() -> Result<Self, Error> {
        let routes = libc::RTMGRP_IPV4_ROUTE | libc::RTMGRP_IPV6_ROUTE;
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_TC | routes;
        let open = || {
            let mut socket = Socket::new(NETLINK_ROUTE)?;
            socket.bind(&SocketAddr::new(0, groups as u32))?;
            socket.set_non_blocking(true)?;
            Ok(Self(socket))
        };
        open().map_err(|error| Error::system("watch the host's devices", error))
    }

    /// Adds the pending changes to `changes`.
    pub fn read(&self, changes: &mut Changes) {
        /// The most messages that one call reads, since a routing daemon may never pause.
        const MAX_MESSAGES: usize = 256;
        for _ in 0..MAX_MESSAGES {
            let mut header = [0; 16];
            let received = self.0.recv(&mut &mut header[..], 0);
            match received.map(|_| NetlinkBuffer::new(&header).message_type()) {
                Ok(libc::RTM_NEWROUTE | libc::RTM_DELROUTE) => changes.routes = true,
                Ok(libc::RTM_NEWQDISC..=libc::RTM_DELTFILTER) => changes.devices = true,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                // A device takes its routes with it unannounced. An error means lost messages.
                _ => (changes.devices, changes.routes) = (true, true),
            }
        }
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Returns the instance that added a filter, if one did.
pub(crate) fn owner(filter: &Filter) -> Option<Instance> {
    let (name, _) = filter.program.as_ref()?;
    Instance::of_table(name.trim_end_matches(OWNS_QDISC))
}

fn is_of_backend(filter: &Filter) -> bool {
    let named = filter.program.as_ref().zip(owner(filter));
    named.is_some_and(|((name, _), owner)| name.starts_with(&owner.table(BACKEND)))
}

fn filter_name(instance: &Instance) -> String {
    instance.table(&format!("offload_v{LAYOUT_VERSION}"))
}

/// The programs read Ethernet frames. They see those of a bridge's or a bond's port on that device.
pub fn needs_programs(link: &Link) -> bool {
    let is_ethernet = link.mac.is_some() || link.index == LOOPBACK_INDEX;
    is_ethernet && link.controller.is_none() && !link.is_ours
}

fn attach_to(
    rtnetlink: &Rtnetlink,
    device: u32,
    filters: &[Filter],
    instance: &Instance,
    name: &str,
    [ingress, egress]: [&Program; 2],
    replace: bool,
) -> io::Result<()> {
    let has_ours = filters.iter().any(|filter| owner(filter).is_some());
    let is_new = !has_ours && rtnetlink.add_clsact(device)?;
    let mut name = name.to_owned();
    if is_new || filters.iter().any(owns_qdisc) {
        name += OWNS_QDISC;
    }
    // Ingress comes first, since a flow moves to a device once the egress program has seen it there.
    for (hook, program) in [(Hook::Ingress, ingress), (Hook::Egress, egress)] {
        let set = |place| rtnetlink.set_filter(place, &name, program.fd.as_fd());
        let is_it = |it: &&Filter| it.place.hook == hook && owner(it).as_ref() == Some(instance);
        let is_current = |it: &Filter| it.program.as_ref().is_some_and(|it| it.1 == program.id);
        match filters.iter().find(is_it) {
            Some(filter) if replace && !is_current(filter) => set(filter.place)?,
            Some(_) => {}
            None => {
                let at = |priority| Place {
                    device,
                    hook,
                    priority,
                    handle: instance.metric(),
                };
                let retry =
                    |result: io::Result<()>, priority| result.or_else(|_| set(at(priority)));
                (2..=MAX_PRIORITY).fold(set(at(1)), retry)?;
            }
        }
    }
    Ok(())
}

fn detach_from(
    rtnetlink: &Rtnetlink,
    device: u32,
    filters: &[Filter],
    instance: &Instance,
) -> io::Result<()> {
    let is_ours = |filter: &&Filter| owner(filter).as_ref() == Some(instance);
    if filters.iter().any(owns_qdisc) && filters.iter().all(|filter| is_ours(&filter)) {
        return rtnetlink.remove_clsact(device);
    }
    let mut ours = filters.iter().filter(is_ours);
    ours.try_for_each(|filter| rtnetlink.remove_filter(filter.place))
}

fn owns_qdisc(filter: &Filter) -> bool {
    let program = filter.program.as_ref();
    program.is_some_and(|(name, _)| name.ends_with(OWNS_QDISC))
}

/// A device may be removed at any time.
fn ignore_gone(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(()),
        other => other,
    }
}
