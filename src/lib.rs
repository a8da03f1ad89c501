//! Answers about PyTorch memory snapshots, worked out with no GPU.
//!
//! Each answer is plain data, which serialises to the JSON that the `vramsim` command prints and
//! displays as its text.

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod commands;
pub mod config;
pub mod diff;
pub mod explain;
pub mod fit;
pub mod job;
pub mod replay;
pub mod report;
mod sites;
mod size;
mod text;
pub mod tune;
pub mod whatif;

pub use size::{ParseSizeError, parse_size};
pub use text::Printable;
