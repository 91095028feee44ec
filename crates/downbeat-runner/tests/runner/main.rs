//! The runner, driven as the engine drives it, against a host of the tests' own.

mod calls;
mod durability;
mod examples;
mod refusals;
mod retries;
mod secrets;
mod tasks;
mod world;
