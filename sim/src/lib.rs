//! A deterministic simulated GPU, and the tools that drive the allocator on it.
//!
//! | To | Start at |
//! |---|---|
//! | Run an allocator with no GPU | [`SimDevice`] |
//! | Read a scenario, and run it under the checker | [`scenario::Scenario`], [`run::run`] |
//! | Search seeded programs for bugs | [`simulate::simulate`] |
//! | Check another allocator, or plant a bug in ours | [`subject::Subject`], [`subject::tampered`] |

mod check;
mod command;
mod device;
mod digest;
mod named;
pub mod run;
pub mod scenario;
pub mod simulate;
pub mod subject;

pub use check::{Path, Paths, Rule, Violation, Watched};
pub use device::{
    Call, Fault, FaultPause, ILLEGAL_ADDRESS, Progress, Resources, SimDevice, SimDeviceBuilder,
};
