//! Allocating, copying and launching on one stream.

use std::panic::Location;
use std::sync::Arc;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use vramsim_core::{DeviceApi, DeviceStream};
use vramsim_gpu::cudarc::driver::{CudaStream, DriverError};

use crate::device::Work;
use crate::{Buffer, Device, Event, Result, Use};

/// A queue of work, which runs in order. Clones name the same queue.
#[derive(Clone, Debug)]
pub struct Stream<D: Device> {
    pub(crate) device: D,
    pub(crate) id: DeviceStream,
}

impl<D: Device> Stream<D> {
    pub(crate) fn new(device: &D) -> Result<Self> {
        Ok(Self { id: device.create_stream()?, device: device.clone() })
    }

    /// Allocates `len` elements, and queues the work that sets them to zero.
    #[track_caller]
    pub fn alloc_zeros<T: Pod>(&self, len: usize) -> Result<Buffer<T, D>> {
        let mut buffer = Buffer::new(self, len, Location::caller())?;
        self.submit(Work::Zero(buffer.write())).map(|()| buffer)
    }

    /// Allocates a copy of host memory.
    #[track_caller]
    pub fn clone_htod<T: Pod>(&self, source: &[T]) -> Result<Buffer<T, D>> {
        let mut buffer = Buffer::new(self, source.len(), Location::caller())?;
        self.memcpy_htod(source, &mut buffer).map(|()| buffer)
    }

    /// Allocates a copy of a buffer.
    #[track_caller]
    pub fn clone_dtod<T: Pod>(&self, source: &Buffer<T, D>) -> Result<Buffer<T, D>> {
        let mut buffer = Buffer::new(self, source.len(), Location::caller())?;
        self.memcpy_dtod(source, &mut buffer).map(|()| buffer)
    }

    /// Copies a buffer to the host, and waits for the stream.
    #[track_caller]
    pub fn clone_dtoh<T: Pod>(&self, source: &Buffer<T, D>) -> Result<Vec<T>> {
        let mut copy = vec![T::zeroed(); source.len()];
        self.submit(Work::Download(source.read(), cast_slice_mut(&mut copy))).map(|()| copy)
    }

    /// Queues a copy of host memory to the start of a buffer.
    #[track_caller]
    pub fn memcpy_htod<T: Pod>(&self, source: &[T], target: &mut Buffer<T, D>) -> Result {
        self.submit(Work::Upload(cast_slice(source), target.write().slice(0..source.len())?))
    }

    /// Queues a copy of one buffer to the start of another.
    #[track_caller]
    pub fn memcpy_dtod<T: Pod>(&self, source: &Buffer<T, D>, target: &mut Buffer<T, D>) -> Result {
        self.submit(Work::Copy(source.read(), target.write().slice(0..source.len())?))
    }

    /// Queues a kernel or a library's call that touches just `uses`.
    ///
    /// On CUDA, `launch` must queue it on the stream that it is given. On the simulator `launch` is
    /// not called: the uses are checked, and the buffers keep their values.
    #[track_caller]
    pub fn launch(
        &self,
        uses: &[Use],
        launch: impl FnOnce(&Arc<CudaStream>) -> Result<(), DriverError>,
    ) -> Result {
        self.submit(Work::Kernel(uses, Box::new(launch)))
    }

    /// An event after the work that is queued so far.
    pub fn record_event(&self) -> Result<Event<D>> {
        Event::after(self)
    }

    /// Makes later work wait for the event.
    pub fn wait_event(&self, event: &Event<D>) -> Result {
        Ok(self.device.driver()?.stream_wait_event(self.id.stream, event.handle)?)
    }

    /// Makes later work wait for all that `other` has queued so far.
    pub fn wait_stream(&self, other: &Self) -> Result {
        self.wait_event(&other.record_event()?)
    }

    /// Waits until the queued work has finished.
    pub fn synchronize(&self) -> Result {
        Ok(self.device.driver()?.synchronize_stream(self.id.stream)?)
    }

    #[track_caller]
    fn submit(&self, work: Work<'_>) -> Result {
        self.device.submit(self.id, work, Location::caller())
    }
}
