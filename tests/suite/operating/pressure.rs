//! The process stays usable when threads, readers, files or `nft` fail it.
