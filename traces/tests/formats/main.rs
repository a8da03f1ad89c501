//! The reader and writer, through their public interface.
#![cfg(test)]

mod atomic_file;
mod limits;
mod opcodes;
mod python;
mod refusals;
mod round_trip;
mod settings;
mod shapes;
mod support;
mod wrappers;
