//! Which work comes before which, by vector clocks.
//!
//! Each stream is a `Queue` with two timelines: one for the work that it queues and one for the work
//! that it captures. Work counts as finished only once the host has been told so.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use vramsim_core::device::{CaptureId, EventHandle};
use vramsim_core::{DeviceId, DeviceStream, Stream};

/// A stream's identity. Unlike its handle, it is never used again.
pub(crate) type QueueId = usize;

/// A point on a timeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stamp {
    timeline: u32,
    tick: u32,
}

impl Stamp {
    pub fn queue(self) -> QueueId {
        self.timeline as usize / 2
    }

    pub fn is_captured(self) -> bool {
        self.timeline % 2 == 1
    }
}

/// The latest point on each of a few timelines.
#[derive(Clone, Debug, Default)]
pub(super) struct Stamps(SmallVec<[Stamp; 2]>);

impl Stamps {
    pub fn add(&mut self, stamp: Stamp) {
        match self.0.iter_mut().find(|known| known.timeline == stamp.timeline) {
            Some(known) => known.tick = known.tick.max(stamp.tick),
            None => self.0.push(stamp),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = Stamp> {
        self.0.iter().copied()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Extend<Stamp> for Stamps {
    fn extend<I: IntoIterator<Item = Stamp>>(&mut self, stamps: I) {
        stamps.into_iter().for_each(|stamp| self.add(stamp));
    }
}

#[derive(Clone, Default)]
struct Clock(SmallVec<[u32; 16]>);

impl Clock {
    fn at(&self, timeline: u32) -> Stamp {
        Stamp { timeline, tick: self.0.get(timeline as usize).copied().unwrap_or(0) }
    }

    fn covers(&self, stamp: Stamp) -> bool {
        self.at(stamp.timeline).tick >= stamp.tick
    }

    fn set(&mut self, stamp: Stamp) {
        let index = stamp.timeline as usize;
        self.0.resize(self.0.len().max(index + 1), 0);
        self.0[index] = stamp.tick;
    }

    fn join(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(own, &other)| *own = other.max(*own));
    }
}

pub(super) struct Queue {
    pub stream: DeviceStream,
    pub capture: Option<CaptureId>,
    pub is_destroyed: bool,
    /// Whether a destroyed stream had the same handle.
    pub reuses_handle: bool,
    queued: Clock,
    captured: Clock,
}

#[derive(Default)]
struct Marker {
    clock: Clock,
    capture: Option<CaptureId>,
}

#[derive(Default)]
pub(super) struct Order {
    pub queues: Vec<Queue>,
    by_handle: FxHashMap<(Option<DeviceId>, Stream), QueueId>,
    events: FxHashMap<EventHandle, Marker>,
    finished: Clock,
}

/// Only the default stream's handle means something else on each device.
fn handle(stream: DeviceStream) -> (Option<DeviceId>, Stream) {
    ((stream.stream == Stream::DEFAULT).then_some(stream.device), stream.stream)
}

impl Order {
    pub fn add_queue(&mut self, stream: DeviceStream) -> QueueId {
        // A stream that inherits a handle comes after the last one that had it.
        let earlier = self.find(stream).map(|earlier| self.queues[earlier].queued.clone());
        let (reuses_handle, queued, captured) =
            (earlier.is_some(), earlier.unwrap_or_default(), <_>::default());
        let (capture, is_destroyed) = (None, false);
        self.queues.push(Queue { stream, capture, is_destroyed, reuses_handle, queued, captured });
        let id = self.queues.len() - 1;
        self.by_handle.insert(handle(stream), id);
        if reuses_handle {
            self.submit(id);
        }
        id
    }

    pub fn find(&self, stream: DeviceStream) -> Option<QueueId> {
        self.by_handle.get(&handle(stream)).copied()
    }

    pub fn queue(&mut self, stream: DeviceStream) -> QueueId {
        self.find(stream).unwrap_or_else(|| self.add_queue(stream))
    }

    /// The point after all that the queue has queued.
    pub fn queue_end(&self, queue: QueueId) -> Stamp {
        self.queues[queue].queued.at(2 * queue as u32)
    }

    /// Adds a piece of work, queued or captured as the queue is now.
    pub fn submit(&mut self, id: QueueId) -> Stamp {
        let queue = &mut self.queues[id];
        let is_captured = queue.capture.is_some();
        let clock = if is_captured { &mut queue.captured } else { &mut queue.queued };
        let mut stamp = clock.at(2 * id as u32 + u32::from(is_captured));
        stamp.tick += 1;
        clock.set(stamp);
        stamp
    }

    pub fn is_finished(&self, stamp: Stamp) -> bool {
        self.finished.covers(stamp)
    }

    /// Whether the queue's next piece of work would come after the stamp.
    pub fn precedes(&self, stamp: Stamp, queue: QueueId) -> bool {
        let queue = &self.queues[queue];
        self.is_finished(stamp) || queue.queued.covers(stamp) || queue.captured.covers(stamp)
    }

    pub fn record(&mut self, event: EventHandle, queue: QueueId) {
        let Queue { capture, queued, captured, .. } = &self.queues[queue];
        let clock = if capture.is_some() { captured } else { queued }.clone();
        self.events.insert(event, Marker { clock, capture: *capture });
    }

    pub fn record_for_device(&mut self, event: EventHandle, device: DeviceId) {
        let mut clock = Clock::default();
        let queues = self.queues.iter().filter(|queue| queue.stream.device == device);
        queues.for_each(|queue| clock.join(&queue.queued));
        self.events.insert(event, Marker { clock, capture: None });
    }

    pub fn forget(&mut self, event: EventHandle) {
        self.events.remove(&event);
    }

    pub fn wait(&mut self, id: QueueId, event: EventHandle) {
        let Some(marker) = self.events.get(&event) else { return };
        let queue = &mut self.queues[id];
        if marker.capture.is_some() {
            queue.capture = marker.capture;
            queue.captured.join(&marker.clock);
        } else {
            queue.queued.join(&marker.clock);
            // The end of the queue must stand for what the queue waits for, too.
            self.submit(id);
        }
    }

    pub fn finish_event(&mut self, event: EventHandle) {
        if let Some(marker) = self.events.get(&event) {
            self.finished.join(&marker.clock);
        }
    }

    pub fn finish_queue(&mut self, queue: QueueId) {
        self.finished.join(&self.queues[queue].queued);
    }

    pub fn finish_device(&mut self, device: DeviceId) {
        for queue in self.queues.iter().filter(|queue| queue.stream.device == device) {
            self.finished.join(&queue.queued);
        }
    }

    /// A device that has faulted runs nothing more, so none of its work can touch memory.
    pub fn abandon_device(&mut self, device: DeviceId) {
        for id in (0..self.queues.len()).filter(|&id| self.queues[id].stream.device == device) {
            self.finished.set(Stamp { timeline: 2 * id as u32, tick: u32::MAX });
        }
    }

    /// The order inside a graph matters no more once nothing can be added to it.
    pub fn end_capture(&mut self, capture: CaptureId) {
        for queue in self.queues.iter_mut().filter(|queue| queue.capture == Some(capture)) {
            queue.capture = None;
            self.finished.join(&queue.captured);
        }
    }

    pub fn describe(&self, stamp: Stamp) -> String {
        let DeviceStream { device, stream } = self.queues[stamp.queue()].stream;
        let work = if stamp.is_captured() { "captured work" } else { "work" };
        format!("{work} on stream {stream} of device {device}")
    }
}
