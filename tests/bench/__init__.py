"""Benchmarks that drive Downbeat and its peers from outside, with fsync and history on."""
