//! Starts workflows on time or on events.
fn main() {}
