//! The `cudaMallocAsync` back end: each block of the default pool is a segment of its own, which
//! comes from the driver's stream-ordered pool and goes back there when its free completes.
//!
//! Private pools, workspaces and streams that are being captured get `native`'s segments. A graph
//! needs fixed addresses, and the driver's pool would keep a workspace cached.

use std::collections::BTreeMap;

use super::Policy;
use super::growth::{self, Attempt, GrowError};
use super::native::{Native, flush_as_pytorch, steps_as_pytorch};
use super::retry::{self, Miss, Next};
use crate::device::{self, DeviceError, DeviceResult};
use crate::driver::Driver;
use crate::heap::{AllocParams, BlockId, Flags, Heap, Origin, PoolSlot, Resource};
use crate::{Purpose, SizeClass};

#[derive(Clone, Debug)]
pub struct DriverPool {
    native: Native,
    /// Created on first use.
    handle: Option<device::DriverPool>,
    /// The size of each segment that came from the pool, by address.
    segments: BTreeMap<u64, u64>,
    /// Their sum.
    used_bytes: u64,
    /// What the driver last said that the pool holds, and at least `used_bytes`.
    reserved_bytes: u64,
}

impl DriverPool {
    pub fn new(native: Native) -> Self {
        Self { native, handle: None, segments: BTreeMap::new(), used_bytes: 0, reserved_bytes: 0 }
    }

    fn add_segment(
        &mut self,
        heap: &mut Heap,
        driver: &Driver,
        params: &AllocParams,
    ) -> Result<BlockId, GrowError> {
        let size_bytes = params.rounded_bytes;
        growth::check_limit(heap, driver, size_bytes)?;
        let pools = driver.stream_ordered_pools()?;
        let pool = match self.handle {
            Some(pool) => pool,
            None => *self.handle.insert(pools.create_pool()?),
        };
        let address = pools.allocate_async(pool, size_bytes, params.stream)?;
        self.segments.insert(address, size_bytes);
        self.used_bytes += size_bytes;
        // The block is good whether or not the driver can say what its pool now holds.
        let usage = pools.pool_usage(pool);
        self.set_reserved(heap, usage.map_or(self.reserved_bytes, |usage| usage.reserved_bytes));
        let id = heap.add_segment(params, address, size_bytes, Origin::Backend);
        heap.blocks[id].flags.set(Flags::TRANSIENT, true);
        Ok(id)
    }

    /// Queues the segment that starts with this block, if it came from the pool.
    fn queue_segment(&mut self, heap: &mut Heap, first: BlockId) {
        let (address, stream) = (heap.blocks[first].address, heap.arena_of(first).stream);
        if let Some(size_bytes) = self.segments.remove(&address) {
            self.used_bytes -= size_bytes;
            self.set_reserved(heap, self.reserved_bytes);
            heap.release_queue.push(Resource::StreamOrdered { address, size_bytes, stream });
        }
    }

    /// The driver's pool gives up a block only once its queued free has run, so this waits first.
    fn trim(&mut self, heap: &mut Heap, driver: &Driver) -> DeviceResult {
        let Some(pool) = self.handle else { return Ok(()) };
        heap.flush_release_queue(driver)?;
        driver.device()?.synchronize_device()?;
        let pools = driver.stream_ordered_pools()?;
        pools.trim_pool(pool, 0)?;
        pools.pool_usage(pool).map(|usage| self.set_reserved(heap, usage.reserved_bytes))
    }

    fn set_reserved(&mut self, heap: &mut Heap, size_bytes: u64) {
        let size_bytes = size_bytes.max(self.used_bytes);
        let before_bytes = std::mem::replace(&mut self.reserved_bytes, size_bytes);
        heap.accounting.stats.reserved_bytes.replace(SizeClass::Large, before_bytes, size_bytes);
        // As in PyTorch, the limit is on what is used, and not on what the pool holds.
        heap.uncommitted_bytes = size_bytes - self.used_bytes;
    }
}

impl Policy for DriverPool {
    #[inline]
    fn find_free(&self, heap: &Heap, params: &AllocParams, pool: PoolSlot) -> Option<BlockId> {
        self.native.find_free(heap, params, pool)
    }

    #[inline]
    fn should_split(&self, heap: &Heap, params: &AllocParams, id: BlockId) -> bool {
        self.native.should_split(heap, params, id)
    }

    #[inline]
    fn count_search(&self, heap: &mut Heap, params: &AllocParams) {
        self.native.count_search(heap, params);
    }

    fn grow(&mut self, heap: &mut Heap, driver: &Driver, params: &AllocParams) -> Attempt {
        if (params.pool, params.purpose) != (PoolSlot::DEFAULT, Purpose::Ordinary) {
            return self.native.grow(heap, driver, params);
        }
        let attempt = match driver.device().and_then(|api| api.capture_status(params.stream)) {
            Ok(Some(_)) | Err(DeviceError::CaptureForbids) => {
                return self.native.grow(heap, driver, params);
            }
            Ok(None) => {
                growth::make_room(heap, driver, false)?;
                self.add_segment(heap, driver, params)
            }
            Err(error) => Err(error.into()),
        };
        growth::outcome(attempt, params.rounded_bytes)
    }

    fn most_growth_bytes(&self, heap: &Heap, params: &AllocParams) -> u64 {
        self.native.most_growth_bytes(heap, params)
    }

    fn take_step(&mut self, step: usize, miss: &mut Miss) -> DeviceResult<Option<Next>> {
        retry::take(&steps_as_pytorch(), step, self, miss)
    }

    /// The driver's pool takes a block back in stream order, so only a workspace needs a wait.
    fn release_uncached(&mut self, heap: &mut Heap, driver: &Driver, id: BlockId) -> DeviceResult {
        if !self.segments.contains_key(&heap.blocks[id].address) {
            driver.allow_waits();
        }
        self.release(heap, driver, &[id])
    }

    fn release(&mut self, heap: &mut Heap, driver: &Driver, free: &[BlockId]) -> DeviceResult {
        let release_segment = |heap: &mut Heap, id| {
            self.queue_segment(heap, id);
            heap.release_segment(id);
        };
        heap.release_blocks(driver, free, release_segment, |_| {})
    }

    fn flush(&mut self, heap: &mut Heap, driver: &Driver) -> DeviceResult {
        flush_as_pytorch(self, heap, driver).and(self.trim(heap, driver))
    }

    fn tear_down(&mut self, heap: &mut Heap, driver: &Driver) {
        let is_idle = heap.wait_for_teardown(driver, self.handle.is_some());
        heap.release_all_segments(is_idle, |heap, first| self.queue_segment(heap, first));
        if let Some(pool) = self.handle.take() {
            heap.release_queue.push(Resource::Pool(pool));
        }
    }

    fn check_invariants(&self, heap: &Heap) {
        let segments = self.segments.iter().map(|(&address, &size_bytes)| (address, size_bytes));
        assert!(heap.backend_segments().eq(segments), "the heap and the pool have other segments");
        assert_eq!(self.used_bytes, self.segments.values().sum());
        assert_eq!(self.reserved_bytes, self.used_bytes + heap.uncommitted_bytes);
        assert!(self.handle.is_some() || self.reserved_bytes == 0, "memory without a pool");
        heap.check_invariants(self.reserved_bytes);
    }
}
