//! The mappings that pages leave behind, and when they may be unmapped.
//!
//! Queued work may still use an alias, and unmapping does not wait for it. So time is cut into
//! epochs, and an alias may go once all the work of the epoch in which its page left has finished.

use std::collections::BTreeMap;

use crate::device::{DeviceError, DeviceResult, EventHandle, PhysicalHandle};
use crate::driver::Driver;
use crate::heap::{Heap, PoolSlot, Resource, State};
use crate::{SizeClass, Stream};

/// With this many aliases for each page, and a few more, the old ones are unmapped.
const SURPLUS_ALIASES_PER_PAGE: usize = 2;
/// With this many, a stream is holding that up, and the host waits for the device.
const MOST_ALIASES_PER_PAGE: usize = 3;
const FEW_ALIASES: usize = 64;

#[derive(Clone, Copy, Debug)]
pub struct Alias {
    pub handle: PhysicalHandle,
    size_bytes: u64,
    /// The epoch in which the page left.
    epoch: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Aliases {
    pub by_address: BTreeMap<u64, Alias>,
    epoch: u64,
    /// All the work of earlier epochs has finished.
    first_unfinished_epoch: u64,
    /// An event at the end of the last epoch on each stream, until it is known to have finished.
    epoch_ends: Vec<EventHandle>,
}

impl Aliases {
    /// Notes that a page has moved, and is still mapped at its old address.
    pub fn page_moved(&mut self, from: u64, to: u64, handle: PhysicalHandle, size_bytes: u64) {
        self.by_address.remove(&to);
        self.by_address.insert(from, Alias { handle, size_bytes, epoch: self.epoch });
    }

    pub fn may_be_in_use(&self, address: u64) -> bool {
        self.by_address.get(&address).is_some_and(|it| it.epoch >= self.first_unfinished_epoch)
    }

    /// Bounds the number of mappings. It prefers polling to waiting, since a kernel may itself be
    /// waiting for the host.
    pub fn unmap_surplus(
        &mut self,
        heap: &mut Heap,
        driver: &Driver,
        requesting: Stream,
    ) -> DeviceResult {
        let (count, pages) = (self.by_address.len(), heap.pages.len());
        let exceeds = |per_page: usize| count > per_page * pages + FEW_ALIASES;
        if !exceeds(SURPLUS_ALIASES_PER_PAGE) || heap.pools.is_capturing() {
            return Ok(());
        }
        if exceeds(MOST_ALIASES_PER_PAGE) {
            self.wait_for_device(heap, driver)?;
        } else {
            if self.epoch_ends.is_empty() {
                self.end_epoch(heap, driver, requesting)?;
            }
            if !self.poll_epoch(heap, driver)? {
                return Ok(());
            }
        }
        let addresses = self.by_address.keys().copied();
        let unused: Vec<_> = addresses.filter(|&address| !self.may_be_in_use(address)).collect();
        self.unmap(heap, driver, &unused)
    }

    /// Unmaps these aliases, after a wait for the device if work may use any of them.
    pub fn unmap(&mut self, heap: &mut Heap, driver: &Driver, addresses: &[u64]) -> DeviceResult {
        if addresses.iter().any(|&address| self.may_be_in_use(address)) {
            self.wait_for_device(heap, driver)?;
        }
        for &address in addresses {
            if let Some(Alias { size_bytes, .. }) = self.by_address.remove(&address) {
                heap.release_queue.push(Resource::Mapping { address, size_bytes });
            }
        }
        heap.flush_release_queue(driver)
    }

    /// Queues every alias for unmapping. The device must be idle.
    pub fn release_all(&mut self, heap: &mut Heap) {
        for (address, Alias { size_bytes, .. }) in std::mem::take(&mut self.by_address) {
            heap.release_queue.push(Resource::Mapping { address, size_bytes });
        }
    }

    /// Records an event on every stream that has pages, and starts a new epoch. It gives up if a
    /// stream is destroyed or being captured.
    fn end_epoch(&mut self, heap: &mut Heap, driver: &Driver, requesting: Stream) -> DeviceResult {
        let pool = &heap.pools[PoolSlot::DEFAULT];
        let arenas = pool.arenas(SizeClass::Small).chain(pool.arenas(SizeClass::Large));
        for stream in Vec::from_iter(arenas.map(|arena| heap.pools[arena].stream)) {
            let api = driver.device()?;
            let capture = match stream != requesting && api.may_have_vanished(stream) {
                true => Err(DeviceError::InvalidHandle),
                false => api.capture_status(stream),
            };
            let end = capture.and_then(|capture| match capture {
                None => heap.events.record_after_users(driver, stream),
                Some(_) => Err(DeviceError::CaptureForbids),
            });
            match end {
                Ok(event) => self.epoch_ends.push(event),
                Err(error) => {
                    self.put_back_events(heap);
                    let is_expected =
                        matches!(error, DeviceError::InvalidHandle | DeviceError::CaptureForbids);
                    return if is_expected { Ok(()) } else { Err(error) };
                }
            }
        }
        self.epoch += 1;
        Ok(())
    }

    /// Says whether the last epoch's work has just been found finished.
    fn poll_epoch(&mut self, heap: &mut Heap, driver: &Driver) -> DeviceResult<bool> {
        while let Some(&event) = self.epoch_ends.last()
            && driver.device()?.query_event(event)?
        {
            self.epoch_ends.pop();
            heap.events.put_back(heap.device, event);
            if self.epoch_ends.is_empty() {
                self.first_unfinished_epoch = self.epoch;
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn wait_for_device(&mut self, heap: &mut Heap, driver: &Driver) -> DeviceResult {
        heap.accounting.stats.num_sync_all_streams += 1;
        driver.device()?.synchronize_device()?;
        self.put_back_events(heap);
        self.epoch += 1;
        self.first_unfinished_epoch = self.epoch;
        Ok(())
    }

    pub fn put_back_events(&mut self, heap: &mut Heap) {
        self.epoch_ends.drain(..).for_each(|event| heap.events.put_back(heap.device, event));
    }

    /// Each alias lies in an unmapped block, and maps a page that the heap has elsewhere.
    pub fn check_invariants(&self, heap: &Heap) {
        assert!(self.first_unfinished_epoch <= self.epoch);
        if self.by_address.is_empty() {
            return;
        }
        let unmapped = heap.all_blocks().map(|id| &heap.blocks[id]);
        let inside = unmapped
            .filter(|block| block.state == State::Unmapped)
            .map(|block| self.by_address.range(block.address..block.end()).count());
        assert_eq!(inside.sum::<usize>(), self.by_address.len(), "an alias is in a mapped block");
        let handles: rustc_hash::FxHashSet<_> = heap.pages.values().collect();
        assert_eq!(handles.len(), heap.pages.len(), "the heap has one page at two addresses");
        let is_sound = |alias: &Alias| handles.contains(&alias.handle) && alias.epoch <= self.epoch;
        assert!(self.by_address.values().all(is_sound), "an alias outlived its page");
    }
}
