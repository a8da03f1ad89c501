//! A deterministic simulated GPU, and the tools that drive the allocator on it.

pub mod check;
pub mod device;
mod digest;
mod named;
pub mod run;
pub mod scenario;
pub mod simulate;
pub mod subject;

pub use device::SimDevice;
