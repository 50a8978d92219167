//! Builds a `sockaddr_ll`, for which our dependencies have no safe constructor.
#![allow(unsafe_code)]

use socket2::{SockAddr, SockAddrStorage};

/// Returns the address at which a packet socket broadcasts frames of one EtherType on a device, and
/// binds to receive them.
pub(super) fn broadcast(device: u32, ether_type: u16) -> SockAddr {
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: `sockaddr_ll` is one of the kernel's socket addresses, and valid when zeroed.
    let address = unsafe { storage.view_as::<libc::sockaddr_ll>() };
    address.sll_family = libc::AF_PACKET as _;
    address.sll_protocol = ether_type.to_be();
    address.sll_ifindex = device as _;
    address.sll_halen = 6;
    address.sll_addr[..6].fill(0xff);
    // SAFETY: the storage holds a whole address of its family, and this is that address's length.
    unsafe { SockAddr::new(storage, size_of::<libc::sockaddr_ll>() as _) }
}
