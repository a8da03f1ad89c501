//! Frees that must wait because another stream may still use the block.
//!
//! The free records an event on each such stream, and completes when the last one finishes. While
//! a scope is open, or after the driver failed to record one, the block is parked instead. A
//! failure here can delay a block's reuse but never hasten it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rustc_hash::FxHashMap;

use super::blocks::{BlockId, Marks, State};
use super::pools::PoolSlot;
use super::returns::Resource;
use super::{DeviceCache, Driver};
use crate::device::{CaptureNode, DeviceError, DeviceResult, EventHandle};
use crate::{DeviceApi, DeviceId, DeviceStream, Result, Stream};

#[derive(Clone, Debug, Default)]
struct Uses {
    /// The streams that have no event yet, each with whether a capture holds all its work there.
    unfenced: BTreeMap<DeviceStream, bool>,
    unfinished_events: usize,
    /// Where each stream's capture stood at the free, if the block may be reused within it.
    capture_frontier: Option<Vec<CaptureNode>>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct StreamUses {
    /// Never iterated, so hash order decides nothing.
    by_block: FxHashMap<BlockId, Uses>,
    /// Events finish in order on a stream. No queue is empty.
    queues: BTreeMap<DeviceStream, VecDeque<(EventHandle, BlockId)>>,
    /// Freed blocks that still lack an event, oldest first.
    parked: Vec<BlockId>,
    spare_events: Vec<(DeviceId, EventHandle)>,
}

impl StreamUses {
    #[inline]
    pub fn has_pending(&self) -> bool {
        !self.queues.is_empty() || !self.parked.is_empty()
    }

    fn of(&mut self, id: BlockId) -> &mut Uses {
        self.by_block.entry(id).or_default()
    }

    /// Keeps an event for later use.
    pub fn spare(&mut self, device: DeviceId, event: EventHandle) {
        self.spare_events.push((device, event));
    }

    fn record(&mut self, driver: &mut Driver<'_>, on: DeviceStream) -> DeviceResult<EventHandle> {
        self.record_with(driver, on.device, |api, event| api.record_event(event, on.stream))
    }

    /// An event after all work that may use the memory that is free on a stream of this device.
    pub fn record_after_users(
        &mut self,
        driver: &mut Driver<'_>,
        stream: Stream,
    ) -> DeviceResult<EventHandle> {
        self.record_with(driver, driver.home_id(), |api, event| {
            api.record_after_users(event, stream)
        })
    }

    fn record_with(
        &mut self,
        driver: &mut Driver<'_>,
        device: DeviceId,
        record: impl FnOnce(&dyn DeviceApi, EventHandle) -> DeviceResult<()>,
    ) -> DeviceResult<EventHandle> {
        let api = driver.on(device)?;
        let event = match self.spare_events.iter().rposition(|&(other, _)| other == device) {
            Some(position) => self.spare_events.swap_remove(position).1,
            None => api.create_event()?,
        };
        record(api, event).map(|()| event).inspect_err(|_| self.spare(device, event))
    }

    /// Fails if the stream is gone, even if one on another device now has its handle. Only
    /// recording an event tells that.
    pub fn check_home(&mut self, driver: &mut Driver<'_>, stream: Stream) -> DeviceResult<()> {
        if stream != Stream::DEFAULT {
            let event = self.record(driver, driver.home_id().stream(stream))?;
            self.spare(driver.home_id(), event);
        }
        Ok(())
    }

    /// Makes a stream's later work, or else the host, wait for the users of another's free memory.
    pub fn order(
        &mut self,
        driver: &mut Driver<'_>,
        first: Stream,
        then: Option<Stream>,
    ) -> DeviceResult<()> {
        let event = self.record_after_users(driver, first)?;
        self.spare(driver.home_id(), event);
        match then {
            Some(stream) => driver.home()?.stream_wait_event(stream, event),
            None => driver.home()?.synchronize_event(event),
        }
    }

    /// Records an event for the block on one stream.
    fn fence(
        &mut self,
        driver: &mut Driver<'_>,
        id: BlockId,
        on: DeviceStream,
    ) -> DeviceResult<()> {
        let event = self.record(driver, on)?;
        self.queues.entry(on).or_default().push_back((event, id));
        self.of(id).unfinished_events += 1;
        Ok(())
    }
}

impl DeviceCache {
    /// Notes that `user` uses the held block that covers `address`.
    pub fn record_stream(
        &mut self,
        driver: &mut Driver<'_>,
        address: u64,
        serial: Option<u32>,
        user: DeviceStream,
    ) -> Result<()> {
        let id = self.held.find(&self.blocks, address).or_else(|| self.block_covering(address));
        let id =
            self.blocks.in_state(id, State::Allocated).filter(|&id| self.has_serial(id, serial));
        let id = id.ok_or_else(|| self.not_held(address, serial))?;
        if user == self.own_stream(id) {
            return Ok(());
        }
        // When the driver cannot say, treating the use as real work is the safe reading.
        let is_captured = self.pools.is_capturing()
            && matches!(
                driver.on(user.device).and_then(|api| api.capture_status(user.stream)),
                Ok(Some(_))
            );
        *self.uses.of(id).unfenced.entry(user).or_insert(true) &= is_captured;
        self.blocks[id].marks.set(Marks::STREAM_USES, true);
        Ok(())
    }

    /// Completes the frees whose events have finished, unless a scope is open.
    pub fn poll_pending(&mut self, driver: &mut Driver<'_>) -> DeviceResult<()> {
        if self.pools.is_routing() {
            return Ok(());
        }
        let mut result = self.fence_parked(driver);
        let mut queues = std::mem::take(&mut self.uses.queues);
        queues.retain(|on, queue| {
            while let Some(&(event, id)) = queue.front() {
                let is_finished = driver.on(on.device).and_then(|api| api.query_event(event));
                result = result.and(is_finished.map(drop));
                if is_finished != Ok(true) {
                    return true;
                }
                queue.pop_front();
                self.event_finished(driver, on.device, event, id);
            }
            false
        });
        self.uses.queues = queues;
        result
    }

    /// Gives the parked frees their events, or completes them, unless a graph is being captured.
    pub fn settle_parked(&mut self, driver: &mut Driver<'_>) -> DeviceResult<()> {
        if self.pools.is_capturing() { Ok(()) } else { self.fence_parked(driver) }
    }

    pub(super) fn poll_before_request(&mut self, driver: &mut Driver<'_>, stream: Stream) {
        if self.pools.is_capturing() && self.settings.reuse_during_capture() {
            self.complete_joined(driver, stream);
        }
        // The request may not need those blocks. If it does, the flush reports the failure.
        let _ = self.poll_pending(driver);
    }

    /// Waits for every pending free, or for those of one pool.
    pub(super) fn wait_for_pending(
        &mut self,
        driver: &mut Driver<'_>,
        only: Option<PoolSlot>,
    ) -> DeviceResult<()> {
        self.ledger.stats.num_sync_all_streams += 1;
        let mut result = self.fence_parked(driver);
        let mut queues = std::mem::take(&mut self.uses.queues);
        queues.retain(|on, queue| {
            queue.retain(|&(event, id)| {
                if only.is_some_and(|pool| pool != self.pools[self.blocks[id].arena].pool) {
                    return true;
                }
                let waited = driver.on(on.device).and_then(|api| api.synchronize_event(event));
                result = result.and(waited);
                waited.map(|()| self.event_finished(driver, on.device, event, id)).is_err()
            });
            !queue.is_empty()
        });
        self.uses.queues = queues;
        result
    }

    #[cold]
    pub(super) fn defer_free(&mut self, driver: &mut Driver<'_>, id: BlockId) {
        if self.pools.is_routing() {
            self.uses.of(id).capture_frontier = self.capture_frontier(driver, id);
            self.uses.parked.push(id);
        } else {
            // The caller's free has succeeded whatever happens: a failure parks the block.
            let _ = self.fence_or_park(driver, id);
        }
    }

    pub(super) fn return_spare_events(&mut self) {
        self.forget_epoch_ends();
        for (device, event) in self.uses.spare_events.drain(..) {
            self.returns.push(Resource::Event(device, event));
        }
    }

    /// Gives up on the frees that could not be waited for, and returns their streams' devices.
    pub(super) fn abandon_pending(&mut self) -> BTreeSet<DeviceId> {
        let mut devices = BTreeSet::new();
        for id in std::mem::take(&mut self.uses.parked) {
            devices.extend(self.uses.of(id).unfenced.keys().map(|on| on.device));
        }
        for (on, queue) in std::mem::take(&mut self.uses.queues) {
            devices.insert(on.device);
            self.uses.spare_events.extend(queue.into_iter().map(|(event, _)| (on.device, event)));
        }
        devices
    }

    fn own_stream(&self, id: BlockId) -> DeviceStream {
        self.device.stream(self.pools[self.blocks[id].arena].stream)
    }

    fn fence_parked(&mut self, driver: &mut Driver<'_>) -> DeviceResult<()> {
        let mut result = Ok(());
        for id in std::mem::take(&mut self.uses.parked) {
            // Captured work runs when its graph is launched, so an event would not cover it.
            self.uses.of(id).unfenced.retain(|_, is_captured| !*is_captured);
            result = result.and(self.fence_or_park(driver, id));
        }
        result
    }

    fn fence_or_park(&mut self, driver: &mut Driver<'_>, id: BlockId) -> DeviceResult<()> {
        while let Some((on, _)) = self.uses.of(id).unfenced.pop_first() {
            let fenced = match self.uses.fence(driver, id, on) {
                // The stream was destroyed, but its work may still run.
                Err(DeviceError::InvalidHandle) => {
                    driver.on(on.device).and_then(|api| api.synchronize_device())
                }
                other => other,
            };
            if fenced.is_err() {
                let uses = self.uses.of(id);
                uses.unfenced.insert(on, false);
                uses.capture_frontier = None;
                self.uses.parked.push(id);
                return fenced;
            }
        }
        self.complete_if_unused(driver, id);
        Ok(())
    }

    fn event_finished(
        &mut self,
        driver: &mut Driver<'_>,
        device: DeviceId,
        event: EventHandle,
        id: BlockId,
    ) {
        self.uses.spare(device, event);
        self.uses.of(id).unfinished_events -= 1;
        self.complete_if_unused(driver, id);
    }

    fn complete_if_unused(&mut self, driver: &mut Driver<'_>, id: BlockId) {
        let uses = self.uses.of(id);
        if uses.unfinished_events == 0 && uses.unfenced.is_empty() {
            self.uses.by_block.remove(&id);
            self.blocks[id].marks.set(Marks::STREAM_USES, false);
            self.complete_free(driver, id);
        }
    }

    /// What a stream must follow, within the capture, before it may reuse the block.
    fn capture_frontier(
        &mut self,
        driver: &mut Driver<'_>,
        id: BlockId,
    ) -> Option<Vec<CaptureNode>> {
        if !self.settings.reuse_during_capture() {
            return None;
        }
        let own = self.own_stream(id);
        if driver.anywhere().may_have_vanished(own.stream) {
            return None;
        }
        let capture = driver.home().ok()?.capture_status(own.stream).ok()??;
        let mut nodes = Vec::new();
        for (&on, &is_captured) in self.uses.of(id).unfenced.iter().chain([(&own, &true)]) {
            let api = driver.on(on.device).ok()?;
            if !is_captured || api.capture_status(on.stream) != Ok(Some(capture)) {
                return None;
            }
            nodes.extend(api.capture_frontier(on.stream).ok()?);
        }
        // Like PyTorch, do not reuse a block that was freed before the capture had any work.
        Some(nodes).filter(|nodes| !nodes.is_empty())
    }

    /// Completes the parked blocks of `stream` whose other users the capture has joined to it.
    fn complete_joined(&mut self, driver: &mut Driver<'_>, stream: Stream) {
        if !matches!(driver.home().and_then(|api| api.capture_status(stream)), Ok(Some(_))) {
            return;
        }
        for id in std::mem::take(&mut self.uses.parked) {
            let is_own = self.own_stream(id).stream == stream;
            let uses = self.uses.of(id);
            let has_joined = |nodes: &Vec<CaptureNode>| {
                driver.home().and_then(|api| api.capture_follows(stream, nodes)) == Ok(true)
            };
            if is_own && uses.capture_frontier.as_ref().is_some_and(has_joined) {
                uses.unfenced.clear();
                self.complete_if_unused(driver, id);
            } else {
                self.uses.parked.push(id);
            }
        }
    }
}
