//! Downbeat's model and decisions, as pure functions.
