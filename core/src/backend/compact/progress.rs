//! What is known of the work that may still use freed memory.
//!
//! Memory is stamped with the heap's clock when it is freed. It is *finished* once all work that
//! was queued by then, and that may use it, is known to be over. Only finished memory may lose its
//! mapping, or go to another stream without a wait.
//!
//! Where every use is declared, polling the memory's own stream shows that. Under PyTorch it shows
//! nothing, and we learn only from the waits for the whole device that a refused request may make.

use std::collections::{BTreeMap, BTreeSet};

use crate::Stream;
use crate::device::{DeviceError, DeviceResult, EventHandle};
use crate::driver::Driver;
use crate::heap::Heap;

/// Where and when memory was freed.
#[derive(Clone, Copy, Debug)]
pub struct Freed {
    pub stream: Stream,
    pub stamp: u32,
}

#[derive(Clone, Debug, Default)]
struct Timeline {
    /// What was freed before this time is finished.
    finished: u32,
    /// An event, and what `finished` becomes with it.
    next: Option<(EventHandle, u32)>,
}

#[derive(Clone, Debug, Default)]
pub struct Progress {
    device: Timeline,
    streams: BTreeMap<Stream, Timeline>,
    /// The time up to which each stream has been made to wait for the whole device.
    waited: BTreeMap<Stream, u32>,
}

/// A time later than every stamp so far. A clock that has run out proves nothing finished.
fn tick(heap: &mut Heap) -> u32 {
    heap.clock = heap.clock.saturating_add(1);
    heap.clock
}

impl Timeline {
    fn poll(&mut self, heap: &mut Heap, driver: &Driver) {
        let is_over = |event| driver.device().and_then(|api| api.query_event(event)) == Ok(true);
        if let Some((event, time)) = self.next.take_if(|&mut (event, _)| is_over(event)) {
            heap.events.put_back(heap.device, event);
            self.finished = self.finished.max(time);
        }
    }
}

impl Progress {
    pub fn is_finished(&self, Freed { stream, stamp }: Freed) -> bool {
        stamp < self.device.finished
            || self.streams.get(&stream).is_some_and(|it| stamp < it.finished)
    }

    /// Whether work that `user` queues from now on runs after all that may use the memory.
    pub fn is_safe_for(&self, user: Stream, freed: Freed) -> bool {
        freed.stream == user
            || self.is_finished(freed)
            || self.waited.get(&user).is_some_and(|&time| freed.stamp < time)
    }

    /// Learns what it can about these streams without a wait. A call that fails teaches nothing.
    pub fn poll(
        &mut self,
        heap: &mut Heap,
        driver: &Driver,
        streams: &BTreeSet<Stream>,
        requesting: Stream,
    ) {
        self.device.poll(heap, driver);
        let can_name = |&&stream: &&Stream| {
            stream == requesting || !driver.any_device().may_have_vanished(stream)
        };
        for &stream in
            streams.iter().filter(|_| !driver.any_device().has_undeclared_uses()).filter(can_name)
        {
            let timeline = self.streams.entry(stream).or_default();
            timeline.poll(heap, driver);
            // A query would spoil a capture, which may be another library's.
            let api = driver.device().ok().filter(|api| api.capture_status(stream) == Ok(None));
            match api.map(|api| api.query_stream(stream)) {
                Some(Ok(true)) => timeline.finished = tick(heap),
                // A busy stream may never be found idle, so mark where it is now.
                Some(Ok(false)) if timeline.next.is_none() => {
                    let event = heap.events.record(driver, heap.device.stream(stream));
                    timeline.next = event.ok().map(|event| (event, tick(heap)));
                }
                _ => {}
            }
        }
    }

    /// Makes `user` wait for all that may use the memory of `owners`, by the cheapest safe means:
    /// an event on each, else one on the whole device, else a wait of the host.
    pub fn order_after(
        &mut self,
        heap: &mut Heap,
        driver: &Driver,
        user: Stream,
        owners: &BTreeSet<Stream>,
    ) -> DeviceResult {
        let api = driver.device()?;
        if api.capture_status(user)?.is_some() {
            return Err(DeviceError::CaptureForbids);
        }
        if !api.has_undeclared_uses() && !owners.iter().any(|&owner| api.may_have_vanished(owner)) {
            let waited = owners.iter().try_for_each(|&owner| {
                let event = heap.events.record(driver, heap.device.stream(owner))?;
                heap.events.put_back(heap.device, event);
                api.stream_wait_event(user, event)
            });
            // A stream that was destroyed can no longer be named, but its work may still run.
            if waited != Err(DeviceError::InvalidHandle) {
                return waited;
            }
        }
        let event = match heap.events.record_for_device(driver) {
            Err(DeviceError::Unsupported) => return self.wait_for_device(heap, driver),
            recorded => recorded?,
        };
        let time = tick(heap);
        // The oldest event is the one to keep: with the host ahead, the newest is never over.
        match self.device.next {
            Some(_) => heap.events.put_back(heap.device, event),
            None => self.device.next = Some((event, time)),
        }
        api.stream_wait_event(user, event).map(|()| _ = self.waited.insert(user, time))
    }

    pub fn wait_for_device(&mut self, heap: &mut Heap, driver: &Driver) -> DeviceResult {
        heap.accounting.stats.num_sync_all_streams += 1;
        driver.device()?.synchronize_device().map(|()| self.device_is_idle(heap))
    }

    pub fn device_is_idle(&mut self, heap: &mut Heap) {
        self.put_back_events(heap);
        *self = Self { device: Timeline { finished: tick(heap), next: None }, ..Self::default() };
    }

    pub fn put_back_events(&mut self, heap: &mut Heap) {
        let timelines = self.streams.values_mut().chain([&mut self.device]);
        for (event, _) in timelines.filter_map(|timeline| timeline.next.take()) {
            heap.events.put_back(heap.device, event);
        }
    }

    pub fn check_invariants(&self, heap: &Heap) {
        let finished = self.streams.values().chain([&self.device]).map(|it| it.finished);
        let mut times = finished.chain(self.waited.values().copied());
        assert!(times.all(|time| time <= heap.clock), "work that is not yet queued has finished");
    }
}
