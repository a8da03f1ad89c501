//! The program's own driver calls: streams, waits and the current device.

use vramsim_core::device::{CurrentDevice, DeviceResult, Workbench};
use vramsim_core::{DeviceApi, DeviceId, DeviceStream, Stream};

use super::{Runner, Stop};
use crate::check::Watched;
use crate::scenario::{Op, StreamName, StreamRef};

impl Runner<'_> {
    /// `None` if the operation is of another kind.
    pub(super) fn stream_op(&mut self, op: &Op) -> Option<Result<(), Stop>> {
        Some(match *op {
            Op::Stream { stream, device } => self.create_stream(stream, device),
            Op::DropStream { stream } => self.drop_stream(stream),
            Op::Borrow { stream } => self.names.streams.get(stream).map(|&stream| {
                self.controls.mark_as_borrowed(stream.stream);
                self.device.checker().mark_as_borrowed(stream);
            }),
            Op::Wait { stream, other } => self.wait(stream, other),
            Op::Sync { stream } => self.call_on(stream, Watched::synchronize_stream),
            Op::Hold { stream } => self.call_on(stream, Watched::hold_stream),
            Op::Release { stream } => self.call_on(stream, Watched::release_stream),
            Op::Finish { stream } => self.finish(stream),
            Op::SyncDevice { device } => {
                self.on_device(device, Watched::synchronize_device).map_err(Stop::from)
            }
            Op::SetDevice { device } => {
                let current = device.map_or(CurrentDevice::None, CurrentDevice::Device);
                self.exempt(|device| device.set_current_device(current)).map_err(Stop::from)
            }
            Op::ForeignContext => {
                let foreign = CurrentDevice::Foreign(1);
                self.exempt(|device| device.set_current_device(foreign)).map_err(Stop::from)
            }
            _ => return None,
        })
    }

    fn create_stream(&mut self, name: StreamName, device: DeviceId) -> Result<(), Stop> {
        let created = self.on_device(device, Watched::create_stream).map(|new| device.stream(new));
        self.names.streams.set(name, created.ok());
        self.held.streams.push(created?);
        Ok(())
    }

    fn drop_stream(&mut self, name: StreamName) -> Result<(), Stop> {
        let stream = *self.names.streams.get(name)?;
        self.on_stream(stream, |device| device.destroy_stream(stream.stream))?;
        self.names.streams.set(name, None);
        self.held.streams.retain(|&held| held != stream);
        Ok(())
    }

    fn wait(&mut self, stream: StreamRef, other: StreamRef) -> Result<(), Stop> {
        let (waiter, other) = (self.names.stream(stream)?, self.names.stream(other)?);
        let event = self.on_device(other.device, Watched::create_event)?;
        let waited = self
            .on_stream(other, |device| device.record_event(event, other.stream))
            .and_then(|()| self.on_stream(waiter, |d| d.stream_wait_event(waiter.stream, event)));
        Ok(waited.and(self.exempt(|device| device.destroy_event(event)))?)
    }

    fn finish(&mut self, stream: StreamRef) -> Result<(), Stop> {
        if self.device.checker().capture_of(self.names.stream(stream)?).is_some() {
            return Err(Stop::Impossible("a stream cannot finish while it is being captured"));
        }
        if self.device.checker().is_blocked(self.names.stream(stream)?) {
            return Err(Stop::Impossible("the stream waits for work that is not yet queued"));
        }
        self.call_on(stream, |device, stream| device.unwatched().synchronize_stream(stream))
    }

    fn call_on(
        &self,
        stream: StreamRef,
        call: impl FnOnce(&Watched, Stream) -> DeviceResult<()>,
    ) -> Result<(), Stop> {
        let stream = self.names.stream(stream)?;
        Ok(self.on_stream(stream, |device| call(device, stream.stream))?)
    }

    /// Makes a call that names a stream. Only a default stream needs its device to be current.
    pub(super) fn on_stream<T>(
        &self,
        stream: DeviceStream,
        call: impl FnOnce(&Watched) -> DeviceResult<T>,
    ) -> DeviceResult<T> {
        match stream.stream == Stream::DEFAULT || stream.stream.is_of_a_thread() {
            true => self.on_device(stream.device, call),
            false => self.exempt(call),
        }
    }

    /// Makes a call with a device current, and puts the thread's own back.
    pub(super) fn on_device<T>(
        &self,
        device: DeviceId,
        call: impl FnOnce(&Watched) -> DeviceResult<T>,
    ) -> DeviceResult<T> {
        let (own, wanted) = (self.device.checker().current_device(), CurrentDevice::Device(device));
        self.exempt(|device| {
            if own == wanted {
                return call(device);
            }
            device.set_current_device(wanted)?;
            let result = call(device);
            device.set_current_device(own).and(result)
        })
    }

    /// Makes calls that no fault applies to, or counts.
    pub(super) fn exempt<T>(&self, call: impl FnOnce(&Watched) -> T) -> T {
        if !self.has_faults {
            return call(&self.device);
        }
        self.controls.exempt_from_faults(true);
        let result = call(&self.device);
        self.controls.exempt_from_faults(false);
        result
    }
}
