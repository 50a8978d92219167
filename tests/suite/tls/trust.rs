//! Which certificates are trusted and served, and for how long.
