//! What a function is generic over.

use std::panic::Location;
use std::sync::Arc;

use vramsim_core::device::CurrentDevice;
use vramsim_core::{Allocator, DeviceApi, DeviceId, DeviceStream, Stats};
use vramsim_gpu::cudarc::driver::{CudaStream, DriverError};

use crate::{Result, Stream, Use};

/// One GPU and its caching allocator: [`Cuda`](crate::Cuda) or [`Simulated`](crate::Simulated).
///
/// Clones share it, and so do its streams, events and buffers, so any drop order works.
pub trait Device: Backend {
    /// Creates a stream, which lasts as long as the device.
    fn new_stream(&self) -> Result<Stream<Self>> {
        Stream::new(self)
    }

    /// Waits for the work of every stream.
    fn synchronize(&self) -> Result {
        Ok(self.driver()?.synchronize_device()?)
    }

    /// Waits for pending frees, and returns idle memory to the driver.
    fn empty_cache(&self) -> Result {
        Ok(self.allocator().0.empty_cache()?)
    }

    /// Caps the reserved memory, or removes the cap.
    fn set_limit(&self, limit_bytes: Option<u64>) -> Result {
        let (allocator, device) = self.allocator();
        Ok(allocator.set_limit(device, limit_bytes)?)
    }

    /// The allocator's statistics, as in PyTorch's `memory_stats`.
    fn stats(&self) -> Result<Stats> {
        let (allocator, device) = self.allocator();
        Ok(allocator.stats(device)?)
    }
}

impl<D: Backend> Device for D {}

pub type Caller = &'static Location<'static>;
pub type Launch<'a> = Box<dyn FnOnce(&Arc<CudaStream>) -> Result<(), DriverError> + 'a>;

/// What a stream is given to do. Both sides of a copy have one size.
pub enum Work<'a> {
    Zero(Use),
    Upload(&'a [u8], Use),
    /// The host waits for it.
    Download(Use, &'a mut [u8]),
    Copy(Use, Use),
    Kernel(&'a [Use], Launch<'a>),
}

/// What differs between the devices.
pub trait Backend: Clone + Send + Sync + 'static {
    type Driver: DeviceApi;

    fn allocator(&self) -> (&Allocator<Self::Driver>, DeviceId);

    fn create_stream(&self) -> Result<DeviceStream>;

    fn submit(&self, stream: DeviceStream, work: Work<'_>, caller: Caller) -> Result;

    /// Told that a query found work unfinished.
    fn after_query(&self) {}

    /// Told of a buffer just before it is freed, with the streams that were recorded on it.
    fn before_free(&self, whole: Use, own: DeviceStream, recorded: &[DeviceStream]);

    /// The driver, with this device current.
    fn driver(&self) -> Result<&Self::Driver> {
        let (allocator, device) = self.allocator();
        allocator.driver().set_current_device(CurrentDevice::Device(device))?;
        Ok(allocator.driver())
    }
}
