//! The driver's events, which are kept for reuse because creating one is slow.

use crate::device::{DeviceError, DeviceResult, EventHandle};
use crate::driver::Driver;
use crate::{DeviceApi, DeviceId, DeviceStream, Stream};

#[derive(Clone, Debug, Default)]
pub struct EventCache {
    spare: Vec<(DeviceId, EventHandle)>,
}

impl EventCache {
    pub fn put_back(&mut self, device: DeviceId, event: EventHandle) {
        self.spare.push((device, event));
    }

    pub fn drain(&mut self) -> impl Iterator<Item = (DeviceId, EventHandle)> {
        self.spare.drain(..)
    }

    /// An event after the work that is queued on a stream. One that is being captured is refused,
    /// since the event would join its graph, and a query of it would then spoil the capture.
    pub fn record(&mut self, driver: &Driver, on: DeviceStream) -> DeviceResult<EventHandle> {
        self.record_with(driver, on.device, |api, event| match api.capture_status(on.stream)? {
            None => api.record_event(event, on.stream),
            Some(_) => Err(DeviceError::CaptureForbids),
        })
    }

    /// An event after all the work that is queued on the device.
    pub fn record_for_device(&mut self, driver: &Driver) -> DeviceResult<EventHandle> {
        self.record_with(driver, driver.device_id(), |api, event| api.record_device_event(event))
    }

    fn record_with(
        &mut self,
        driver: &Driver,
        device: DeviceId,
        record: impl FnOnce(&dyn DeviceApi, EventHandle) -> DeviceResult,
    ) -> DeviceResult<EventHandle> {
        let api = driver.on(device)?;
        let event = match self.spare.iter().rposition(|&(other, _)| other == device) {
            Some(position) => self.spare.swap_remove(position).1,
            None => api.create_event()?,
        };
        record(api, event).map(|()| event).inspect_err(|_| self.put_back(device, event))
    }

    /// Fails if the stream was destroyed, even if a stream of another device now has its handle.
    /// Recording an event is the only call that tells those apart.
    pub fn check_stream(&mut self, driver: &Driver, stream: Stream) -> DeviceResult {
        if stream != Stream::DEFAULT {
            let event = self.record(driver, driver.device_id().stream(stream))?;
            self.put_back(driver.device_id(), event);
        }
        Ok(())
    }
}
