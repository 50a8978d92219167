//! Names resolve as they do for the C library.
