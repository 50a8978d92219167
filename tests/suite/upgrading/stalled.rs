//! What the old process keeps up while a successor hangs, and restores when it fails.
