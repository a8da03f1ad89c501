//! Streams and typed buffers for code that is generic over the device.
//!
//! The same function runs on [`Cuda`], and with no GPU under [`check`], which looks for a forgotten
//! [`Buffer::record_stream`], a missing wait between streams, and a use after a drop.
//!
//! ```
//! use vramsim_portable::{Device, Result, check};
//!
//! fn copy_without_waiting(gpu: &impl Device) -> Result {
//!     let (main, side) = (gpu.new_stream()?, gpu.new_stream()?);
//!     let input = main.clone_htod(&[1u32, 2, 3])?;
//!     side.clone_dtod(&input).map(drop)
//! }
//!
//! let failure = check(copy_without_waiting).unwrap_err();
//! assert!(failure.to_string().contains("a wait between two streams is missing"));
//! ```

mod buffer;
mod check;
mod cuda;
mod device;
mod error;
mod event;
mod failure;
mod simulated;
mod stream;

pub use buffer::{Buffer, Use};
pub use bytemuck::Pod;
pub use check::{Check, check};
pub use cuda::Cuda;
pub use device::Device;
pub use error::{Error, Result};
pub use event::Event;
pub use failure::{Cause, Failure, Operation};
pub use simulated::Simulated;
pub use stream::Stream;
pub use vramsim_gpu::cudarc;
