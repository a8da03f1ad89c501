//! Events, and waiting for them.

use vramsim_core::device::{CaptureId, CaptureNode, DeviceError, DeviceResult, EventHandle};
use vramsim_core::{DeviceId, Stream};

use super::streams::{Mark, Work};
use super::world::World;

#[derive(Clone)]
pub(super) struct Event {
    device: DeviceId,
    record: Record,
}

/// Where an event was last recorded.
#[derive(Clone)]
enum Record {
    /// After all of these, which are none for an event that was never recorded.
    Queued(Vec<Mark>),
    Captured(CaptureId, Vec<CaptureNode>),
}

impl World {
    pub fn create_event(&mut self) -> DeviceResult<EventHandle> {
        let device = self.active_device()?;
        let handle = EventHandle(self.new_id());
        self.events.insert(handle, Event { device, record: Record::Queued(Vec::new()) });
        Ok(handle)
    }

    pub fn destroy_event(&mut self, handle: EventHandle) -> DeviceResult<()> {
        self.event(handle)?;
        self.events.remove(&handle);
        Ok(())
    }

    pub fn record_event(&mut self, handle: EventHandle, stream: Stream) -> DeviceResult<()> {
        let key = self.resolve(stream)?;
        if self.event(handle)?.device != key.device {
            return Err(DeviceError::InvalidHandle);
        }
        let record = match self.streams.capture_of(key) {
            Some(capture) => Record::Captured(capture, self.frontier_of(key)?.to_vec()),
            None => Record::Queued(vec![self.streams.end(key)]),
        };
        self.events.insert(handle, Event { device: key.device, record });
        Ok(())
    }

    pub fn record_device_event(&mut self, handle: EventHandle) -> DeviceResult<()> {
        let device = self.active_device()?;
        if self.event(handle)?.device != device {
            return Err(DeviceError::InvalidHandle);
        }
        self.forbid_captures_on(device)?;
        let busy = self.streams.busy().iter().filter(|key| key.device == device);
        let record = Record::Queued(busy.map(|&key| self.streams.end(key)).collect());
        self.events.insert(handle, Event { device, record });
        Ok(())
    }

    pub fn query_event(&mut self, handle: EventHandle) -> DeviceResult<bool> {
        Ok(self.marks_for_host(handle)?.into_iter().all(|mark| self.streams.has_passed(mark)))
    }

    pub fn synchronize_event(&mut self, handle: EventHandle) -> DeviceResult<()> {
        self.marks_for_host(handle)?.into_iter().for_each(|mark| self.run_until(mark));
        self.event(handle).map(drop)
    }

    pub fn stream_wait_event(&mut self, stream: Stream, handle: EventHandle) -> DeviceResult<()> {
        let key = self.resolve(stream)?;
        match self.event(handle)?.record.clone() {
            Record::Queued(marks) if marks.is_empty() => Ok(()),
            Record::Queued(marks) => {
                // A graph cannot depend on work outside it.
                self.forbid_in_capture(key)?;
                for mark in marks {
                    if !self.streams.has_passed(mark) {
                        self.streams.push(key, Work::Wait(mark));
                    }
                }
                Ok(())
            }
            Record::Captured(capture, _) if stream == Stream::DEFAULT => Err(self.spoil(capture)),
            Record::Captured(capture, nodes) => self.wait_in_capture(key, capture, &nodes),
        }
    }

    fn event(&self, handle: EventHandle) -> DeviceResult<&Event> {
        let event = self.events.get(&handle).ok_or(DeviceError::InvalidHandle)?;
        self.usable(event.device).map(|_| event)
    }

    /// The work that the host would wait for. A captured event stands for none that will run.
    fn marks_for_host(&mut self, handle: EventHandle) -> DeviceResult<Vec<Mark>> {
        match self.event(handle)?.record {
            Record::Queued(ref marks) => Ok(marks.clone()),
            Record::Captured(capture, _) => Err(self.spoil(capture)),
        }
    }
}
