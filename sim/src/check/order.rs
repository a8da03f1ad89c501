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

/// The latest point on each of some timelines, in their order. It is also a vector clock, whose
/// size follows the streams that have met and not all that there are.
#[derive(Clone, Debug, Default)]
pub(super) struct Stamps(SmallVec<[Stamp; 2]>);

impl Stamps {
    fn position(&self, timeline: u32) -> Result<usize, usize> {
        self.0.binary_search_by_key(&timeline, |known| known.timeline)
    }

    fn at(&self, timeline: u32) -> Stamp {
        self.position(timeline).map_or(Stamp { timeline, tick: 0 }, |index| self.0[index])
    }

    pub fn covers(&self, stamp: Stamp) -> bool {
        self.at(stamp.timeline).tick >= stamp.tick
    }

    pub fn add(&mut self, stamp: Stamp) {
        match self.position(stamp.timeline) {
            Ok(index) => self.0[index].tick = self.0[index].tick.max(stamp.tick),
            Err(index) => self.0.insert(index, stamp),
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

/// The tick up to which each timeline is known to have finished.
#[derive(Default)]
struct Finished(Vec<u32>);

impl Finished {
    fn covers(&self, stamp: Stamp) -> bool {
        self.0[stamp.timeline as usize] >= stamp.tick
    }

    fn join(&mut self, clock: &Stamps) {
        for Stamp { timeline, tick } in clock.iter() {
            self.0[timeline as usize] = tick.max(self.0[timeline as usize]);
        }
    }
}

pub(super) struct Queue {
    pub stream: DeviceStream,
    pub capture: Option<CaptureId>,
    pub is_destroyed: bool,
    /// Whether a destroyed stream had the same handle.
    pub reuses_handle: bool,
    /// Its owner may destroy it without the driver's knowledge.
    pub is_borrowed: bool,
    /// Whether a block was ever recorded on its handle.
    pub is_recorded: bool,
    /// The unrecorded uses of its freed blocks, which the program will make it wait for.
    pub promised: Stamps,
    pub queued: Stamps,
    captured: Stamps,
    is_busy: bool,
}

#[derive(Default)]
struct Marker {
    clock: Stamps,
    capture: Option<CaptureId>,
}

#[derive(Default)]
pub(super) struct Order {
    pub queues: Vec<Queue>,
    by_handle: FxHashMap<(Option<DeviceId>, Stream), QueueId>,
    events: FxHashMap<EventHandle, Marker>,
    finished: Finished,
    /// The queues that have had work since their device was last known idle.
    busy: Vec<QueueId>,
}

/// Only a default stream's handle means something else on each device.
fn handle(stream: DeviceStream) -> (Option<DeviceId>, Stream) {
    let is_default = stream.stream == Stream::DEFAULT || stream.stream.is_of_a_thread();
    (is_default.then_some(stream.device), stream.stream)
}

impl Order {
    pub fn add_queue(&mut self, stream: DeviceStream) -> QueueId {
        // A stream that inherits a handle comes after the last one that had it.
        let earlier = self.find(stream).map(|earlier| &self.queues[earlier]);
        let reuses_handle = earlier.is_some();
        self.queues.push(Queue {
            stream,
            capture: None,
            is_destroyed: false,
            reuses_handle,
            is_borrowed: false,
            is_recorded: earlier.is_some_and(|earlier| earlier.is_recorded),
            promised: earlier.map(|earlier| earlier.promised.clone()).unwrap_or_default(),
            queued: earlier.map(|earlier| earlier.queued.clone()).unwrap_or_default(),
            captured: Stamps::default(),
            is_busy: false,
        });
        self.finished.0.extend([0, 0]);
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
        clock.add(stamp);
        if !std::mem::replace(&mut queue.is_busy, true) {
            self.busy.push(id);
        }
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

    /// The point after all that a device has queued.
    pub fn device_end(&self, device: DeviceId) -> Stamps {
        let mut clock = Stamps::default();
        let busy = self.busy.iter().map(|&id| &self.queues[id]);
        let busy = busy.filter(|queue| queue.stream.device == device);
        clock.extend(busy.flat_map(|queue| queue.queued.iter()));
        clock
    }

    pub fn record_for_device(&mut self, event: EventHandle, device: DeviceId) {
        self.events.insert(event, Marker { clock: self.device_end(device), capture: None });
    }

    /// The work that an event follows.
    pub fn before_event(&self, event: EventHandle) -> Stamps {
        self.events.get(&event).map(|marker| marker.clock.clone()).unwrap_or_default()
    }

    pub fn forget(&mut self, event: EventHandle) {
        self.events.remove(&event);
    }

    pub fn wait(&mut self, id: QueueId, event: EventHandle) {
        let Some(marker) = self.events.get(&event) else { return };
        let queue = &mut self.queues[id];
        if marker.capture.is_some() {
            queue.capture = marker.capture;
            queue.captured.extend(marker.clock.iter());
        } else {
            queue.queued.extend(marker.clock.iter().filter(|&s| !self.finished.covers(s)));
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
        self.busy.retain(|&id| {
            let queue = &mut self.queues[id];
            queue.is_busy = queue.stream.device != device;
            if !queue.is_busy {
                self.finished.join(&queue.queued);
            }
            queue.is_busy
        });
    }

    /// A device that has faulted runs nothing more, so none of its work can touch memory.
    pub fn abandon_device(&mut self, device: DeviceId) {
        for id in (0..self.queues.len()).filter(|&id| self.queues[id].stream.device == device) {
            self.finished.0[2 * id] = u32::MAX;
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
        let work = if stamp.is_captured() { "captured work" } else { "work" };
        format!("{work} on {}", self.name(stamp.queue()))
    }

    pub fn name(&self, queue: QueueId) -> String {
        let DeviceStream { device, stream } = self.queues[queue].stream;
        format!("stream {stream} of device {device}")
    }
}
