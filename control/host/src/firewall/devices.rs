//! Finds the devices that filter pods' traffic outside netfilter, in BPF or in Open vSwitch.

use super::sys::has_tcx_program;
use crate::netlink::Filter;
use crate::{Error, Link, LinkKind, Rtnetlink, tc_programs};

/// Cilium's own device. It stands in for Cilium's tcx programs, which we may not be allowed to see.
const CILIUM_DEVICE: &str = "cilium_host";

/// Describes the first such device.
pub(super) fn find() -> Result<Option<String>, Error> {
    let rtnetlink = Rtnetlink::open()?;
    let links = rtnetlink.links()?;
    let is_open_vswitch = |index| {
        let mut links = links.iter();
        links.any(|link| link.index == index && link.kind == LinkKind::OpenVswitch)
    };
    for Link {
        index,
        name,
        kind,
        controller,
        ..
    } in &links
    {
        let what = match kind {
            _ if name == CILIUM_DEVICE => "Cilium",
            LinkKind::Netkit => "BPF",
            LinkKind::Veth if controller.is_some_and(is_open_vswitch) => "Open vSwitch",
            LinkKind::Veth if has_tcx_program(*index) => "BPF",
            LinkKind::Veth if rtnetlink.filters(*index)?.iter().any(may_drop) => "a tc filter",
            _ => continue,
        };
        return Ok(Some(format!("{what} on {name}")));
    }
    Ok(None)
}

/// The CNI plug-in `bandwidth` uses a `u32` filter only to shape traffic, and offload's filters
/// enforce no policy either.
fn may_drop(filter: &Filter) -> bool {
    filter.kind != "u32" && tc_programs::owner(filter).is_none()
}
