//! A point in a stream's work.

use vramsim_core::DeviceApi;
use vramsim_core::device::EventHandle;

use crate::{Device, Result, Stream};

/// Finishes when the work that was queued before [`Stream::record_event`] has.
#[derive(Debug)]
pub struct Event<D: Device> {
    device: D,
    pub(crate) handle: EventHandle,
}

impl<D: Device> Event<D> {
    pub(crate) fn after(stream: &Stream<D>) -> Result<Self> {
        let driver = stream.device.driver()?;
        let event = Self { device: stream.device.clone(), handle: driver.create_event()? };
        driver.record_event(event.handle, stream.id.stream)?;
        Ok(event)
    }

    /// Whether it has finished.
    pub fn is_finished(&self) -> Result<bool> {
        let is_finished = self.device.driver()?.query_event(self.handle)?;
        if !is_finished {
            self.device.after_query();
        }
        Ok(is_finished)
    }

    /// Waits until it has finished.
    pub fn synchronize(&self) -> Result {
        Ok(self.device.driver()?.synchronize_event(self.handle)?)
    }
}

impl<D: Device> Drop for Event<D> {
    fn drop(&mut self) {
        // This fails only on a device that will run no more work.
        let _ = self.device.allocator().0.driver().destroy_event(self.handle);
    }
}
