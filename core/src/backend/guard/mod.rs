//! Guard mode: each block has pages of its own and ends against unmapped addresses, so that an
//! overrun faults. A block is unmapped when its free completes, so that a use after free does too.
//!
//! ```text
//!  │ mapped, unused ┊ the block │ never mapped │
//!  base                         base + mapped_bytes
//! ```
//!
//! A pool with a source of its own gets `native`'s segments.

use std::collections::{BTreeMap, VecDeque};

use super::growth::{self, Attempt, GrowError};
use super::native::Native;
use super::page_size::CachedSizes;
use super::retry::{Miss, Next, Retry};
use super::{Policy, flush, retry};
use crate::Backing;
use crate::device::{DeviceResult, PhysicalHandle};
use crate::driver::Driver;
use crate::heap::{AllocParams, BlockId, Flags, Heap, Origin, PoolSlot, Resource};

/// How many freed blocks keep their addresses, so that a use after free finds nothing there.
const QUARANTINED_BLOCKS: usize = 1024;
/// The unmapped range behind a block is as long as the block, up to this, since a strided overrun
/// could step over a single page.
const LARGEST_GUARD_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy, Debug)]
struct Mapping {
    handle: PhysicalHandle,
    base: u64,
    mapped_bytes: u64,
    range_bytes: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Guard {
    sizes: CachedSizes,
    /// By the address of the segment in it.
    mappings: BTreeMap<u64, Mapping>,
    /// The address ranges of freed blocks, oldest first, kept so that nothing is mapped there.
    quarantine: VecDeque<Resource>,
}

impl Guard {
    fn add_segment(
        &mut self,
        heap: &mut Heap,
        driver: &Driver,
        params: &AllocParams,
    ) -> Result<BlockId, GrowError> {
        let page_bytes = self.sizes.get(driver)?.granularity_bytes;
        let mapped_bytes = params.rounded_bytes.next_multiple_of(page_bytes);
        growth::check_limit(heap, driver, mapped_bytes)?;
        let range_bytes =
            mapped_bytes + mapped_bytes.min(LARGEST_GUARD_BYTES).next_multiple_of(page_bytes);
        let mut undo = Vec::new();
        let mut calls = || -> DeviceResult<_> {
            let memory = driver.virtual_memory()?;
            let handle = memory.create_physical(mapped_bytes)?;
            undo.push(Resource::Physical { handle, size_bytes: mapped_bytes });
            let base = memory.reserve_addresses(range_bytes)?;
            undo.push(Resource::Addresses { address: base, size_bytes: range_bytes });
            memory.map(base, mapped_bytes, handle)?;
            undo.push(Resource::Mapping { address: base, size_bytes: mapped_bytes });
            memory.grant_access(base, mapped_bytes)?;
            Ok(Mapping { handle, base, mapped_bytes, range_bytes })
        };
        let mapping = calls().inspect_err(|_| {
            undo.into_iter().rev().for_each(|resource| heap.release_queue.push(resource));
            heap.try_flush_release_queue(driver);
        })?;
        let address = mapping.base + mapped_bytes - params.rounded_bytes;
        self.mappings.insert(address, mapping);
        heap.accounting.stats.reserved_bytes.increase(params.class, mapped_bytes);
        let id = heap.add_segment(params, address, params.rounded_bytes, Origin::Backend);
        // A graph may address any block of a private pool, so those stay mapped.
        heap.blocks[id].flags.set(Flags::TRANSIENT, params.pool == PoolSlot::DEFAULT);
        Ok(id)
    }

    /// Queues the memory of the segment that starts with this block, if it is guarded. No work may
    /// still use it.
    fn queue_segment(&mut self, heap: &mut Heap, first: BlockId) {
        let block = heap.blocks[first];
        let Some(mapping) = self.mappings.remove(&block.address) else { return };
        let Mapping { handle, base: address, mapped_bytes: size_bytes, range_bytes } = mapping;
        heap.accounting.stats.reserved_bytes.decrease(block.class, size_bytes);
        heap.release_queue.push(Resource::Mapping { address, size_bytes });
        heap.release_queue.push(Resource::Physical { handle, size_bytes });
        self.quarantine.push_back(Resource::Addresses { address, size_bytes: range_bytes });
        self.shorten_quarantine(heap, QUARANTINED_BLOCKS);
    }

    fn shorten_quarantine(&mut self, heap: &mut Heap, keep: usize) {
        let surplus = self.quarantine.len().saturating_sub(keep);
        self.quarantine.drain(..surplus).for_each(|addresses| heap.release_queue.push(addresses));
    }
}

impl Policy for Guard {
    /// Only a private pool keeps freed blocks, and one can serve only a request that ends where
    /// it does.
    #[inline(never)]
    fn find_free(&self, heap: &Heap, params: &AllocParams, pool: PoolSlot) -> Option<BlockId> {
        if heap.has_custom_source(params) {
            return Native::PLAIN.find_free(heap, params, pool);
        }
        let arena = heap.arena_for(params, pool).filter(|_| pool != PoolSlot::DEFAULT)?;
        let id = arena.free.first_fit(&heap.blocks, params.rounded_bytes)?;
        (heap.blocks[id].size_bytes == params.rounded_bytes).then_some(id)
    }

    fn should_split(&self, heap: &Heap, params: &AllocParams, id: BlockId) -> bool {
        heap.has_custom_source(params) && Native::PLAIN.should_split(heap, params, id)
    }

    fn grow(&mut self, heap: &mut Heap, driver: &Driver, params: &AllocParams) -> Attempt {
        if heap.has_custom_source(params) {
            return { Native::PLAIN }.grow(heap, driver, params);
        }
        growth::make_room(heap, driver, false)?;
        growth::outcome(self.add_segment(heap, driver, params), params.rounded_bytes)
    }

    fn most_growth_bytes(&self, heap: &Heap, params: &AllocParams) -> u64 {
        if heap.has_custom_source(params) {
            return Native::PLAIN.most_growth_bytes(heap, params);
        }
        params.rounded_bytes.next_multiple_of(self.sizes.usual_page_bytes(&heap.settings))
    }

    fn take_step(&mut self, step: usize, miss: &mut Miss) -> DeviceResult<Option<Next>> {
        let steps: [Retry<Self>; 4] =
            [|_, _| Ok(Next::Grow), retry::borrow, retry::wait_for_frees, retry::flush];
        retry::take(&steps, step, self, miss)
    }

    fn release(&mut self, heap: &mut Heap, driver: &Driver, free: &[BlockId]) -> DeviceResult {
        if !free.is_empty() {
            // Unmapping does not wait for work.
            driver.device()?.synchronize_device()?;
        }
        let release_segment = |heap: &mut Heap, id| {
            self.queue_segment(heap, id);
            heap.release_segment(id);
        };
        heap.release_blocks(driver, free, release_segment, |_| {})
    }

    /// Blocks that were freed during a capture are still cached, and go with this one.
    fn release_uncached(&mut self, heap: &mut Heap, driver: &Driver, _id: BlockId) -> DeviceResult {
        driver.allow_waits();
        flush::release_pool(self, heap, driver, PoolSlot::DEFAULT, flush::PRIVATE_ORDER)
    }

    fn backing(&self, heap: &Heap, id: BlockId) -> Backing {
        let Some(it) = self.mappings.get(&heap.blocks[id].address) else { return heap.backing(id) };
        Backing { address: it.base, size_bytes: it.mapped_bytes, pages: vec![it.handle] }
    }

    fn flush(&mut self, heap: &mut Heap, driver: &Driver) -> DeviceResult {
        let released = flush::release_default_pool(self, heap, driver);
        released.and(flush::release_retired_pools(self, heap, driver))
    }

    fn release_spares(&mut self, heap: &mut Heap) {
        heap.release_spare_events();
        self.shorten_quarantine(heap, 0);
    }

    fn tear_down(&mut self, heap: &mut Heap, driver: &Driver) {
        let is_idle = heap.wait_for_teardown(driver, true);
        heap.release_all_segments(is_idle, |heap, first| self.queue_segment(heap, first));
        self.shorten_quarantine(heap, 0);
    }

    fn check_invariants(&self, heap: &Heap) {
        let ends = self.mappings.iter().map(|(&address, mapping)| {
            assert!(mapping.mapped_bytes < mapping.range_bytes, "no guard behind {address:#x}");
            (address, mapping.base + mapping.mapped_bytes - address)
        });
        assert!(heap.backend_segments().eq(ends), "a segment does not end with its mapping");
        assert!(self.quarantine.len() <= QUARANTINED_BLOCKS);
        heap.check_invariants(self.mappings.values().map(|mapping| mapping.mapped_bytes).sum());
    }
}
