//! The capability to allocate from the driver's own pools, in stream order.

use super::DeviceResult;
use crate::Stream;

/// A pool that the driver manages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DriverPool(pub u64);

/// What a driver pool holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DriverPoolUsage {
    /// Memory taken from the device.
    pub reserved_bytes: u64,
    /// The part of it that is allocated.
    pub used_bytes: u64,
}

/// Stream-ordered allocation, as `cudaMallocAsync` does it.
pub trait StreamOrderedPools {
    /// Creates a pool on the current device that keeps freed memory until it is trimmed.
    fn create_pool(&self) -> DeviceResult<DriverPool>;

    /// Destroys a pool. Its memory returns to the device once its last allocation is freed.
    fn destroy_pool(&self, pool: DriverPool) -> DeviceResult;

    /// Allocates memory that work queued on `stream` from now on may use.
    fn allocate_async(
        &self,
        pool: DriverPool,
        size_bytes: u64,
        stream: Stream,
    ) -> DeviceResult<u64>;

    /// Frees memory once the work already queued on `stream` has finished.
    fn free_async(&self, address: u64, stream: Stream) -> DeviceResult;

    /// Returns idle memory to the device until the pool holds no more than `keep_bytes`.
    fn trim_pool(&self, pool: DriverPool, keep_bytes: u64) -> DeviceResult;

    /// What the pool holds now.
    fn pool_usage(&self, pool: DriverPool) -> DeviceResult<DriverPoolUsage>;
}
