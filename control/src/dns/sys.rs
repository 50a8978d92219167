//! The C library's DNS client, which no crate wraps.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::io;

const CLASS_IN: c_int = 1;
const MAX_MESSAGE_BYTES: usize = 65_535;

// The values of `h_errno`, from netdb.h.
const HOST_NOT_FOUND: c_int = 1;
const NO_DATA: c_int = 4;

#[link(name = "resolv")]
unsafe extern "C" {
    fn res_search(
        name: *const c_char,
        class: c_int,
        record_type: c_int,
        answer: *mut u8,
        answer_len: c_int,
    ) -> c_int;

    safe fn __h_errno_location() -> *mut c_int;
}

pub(super) enum SearchError {
    /// The name does not exist, or has no record of this type.
    NotFound,
    /// The last server answered with this error code.
    Response(u8),
    Io(io::Error),
}

/// Asks the servers of `resolv.conf` in order, with its search list and options, and returns the
/// response. It blocks, and over TCP it has no timeout.
pub(super) fn search(name: &CStr, record_type: u16) -> Result<Vec<u8>, SearchError> {
    let mut message = vec![0; MAX_MESSAGE_BYTES];
    // SAFETY: `name` ends in a NUL, and the buffer comes with its length. Neither is used after
    // the call, and the resolver's state belongs to this thread.
    let len = unsafe {
        res_search(
            name.as_ptr(),
            CLASS_IN,
            record_type.into(),
            message.as_mut_ptr(),
            MAX_MESSAGE_BYTES as c_int,
        )
    };
    if let Ok(len) = usize::try_from(len) {
        message.truncate(len);
        return Ok(message);
    }
    let error = io::Error::last_os_error();
    // SAFETY: the pointer is to this thread's `h_errno`, which lives as long as the thread.
    let h_errno = unsafe { *__h_errno_location() };
    // A response that was rejected stays in the buffer. Its fourth byte ends with the RCODE.
    Err(match (h_errno, message[3] & 0x0f) {
        (HOST_NOT_FOUND | NO_DATA, _) => SearchError::NotFound,
        (_, 0) => SearchError::Io(error),
        (_, code) => SearchError::Response(code),
    })
}
