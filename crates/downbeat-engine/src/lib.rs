//! Downbeat's actors, event sources and targets.
