//! Why a call failed.

use std::ops::Range;

use vramsim_core::device::DeviceError;
use vramsim_gpu::StartError;
use vramsim_gpu::cudarc::driver::DriverError;

/// The result of a call on a device, stream, event or buffer.
pub type Result<T = (), E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no GPU to run on.
    #[error(transparent)]
    Start(#[from] StartError),
    /// The allocator or the driver failed, as when memory runs out.
    #[error(transparent)]
    Allocator(#[from] vramsim_core::Error),
    /// A call through cudarc failed.
    #[error(transparent)]
    Driver(#[from] DriverError),
    /// The elements are not all in the buffer.
    #[error("the range {range:?} is not within {len} elements")]
    OutOfRange {
        /// The elements that were asked for.
        range: Range<usize>,
        /// How many there are.
        len: usize,
    },
}

impl From<DeviceError> for Error {
    fn from(error: DeviceError) -> Self {
        Self::Allocator(error.into())
    }
}
