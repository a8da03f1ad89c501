//! Releasing the idle memory of whole pools.
//!
//! Nothing is released while a graph is being captured, since releasing waits for the device.

use super::Policy;
use crate::SizeClass;
use crate::device::DeviceResult;
use crate::driver::Driver;
use crate::heap::{Heap, PoolSlot};

/// The orders in which PyTorch releases the two halves of a pool. A history shows them.
pub const DEFAULT_ORDER: [SizeClass; 2] = [SizeClass::Large, SizeClass::Small];
pub const PRIVATE_ORDER: [SizeClass; 2] = [SizeClass::Small, SizeClass::Large];

/// Waits for the pending frees, and releases the default pool's idle memory.
pub fn release_default_pool(
    backend: &mut impl Policy,
    heap: &mut Heap,
    driver: &Driver,
) -> DeviceResult {
    let waited = heap.wait_for_pending(driver, backend, None);
    waited.and(release_pool(backend, heap, driver, PoolSlot::DEFAULT, DEFAULT_ORDER))
}

/// Releases the idle memory of the pools that nobody holds.
pub fn release_retired_pools(
    backend: &mut impl Policy,
    heap: &mut Heap,
    driver: &Driver,
) -> DeviceResult {
    let retired = heap.pools.private_where(|pool| pool.is_retired).into_iter();
    let release = |pool| release_pool(backend, heap, driver, pool, PRIVATE_ORDER);
    retired.map(release).fold(Ok(()), Result::and)
}

/// The same for one of them, after its pending frees.
pub fn release_retired_pool(
    backend: &mut impl Policy,
    heap: &mut Heap,
    driver: &Driver,
    pool: PoolSlot,
) -> DeviceResult {
    let waited = match heap.acts_as_capturing() {
        true => Ok(()),
        false => heap.wait_for_pending(driver, backend, Some(pool)),
    };
    waited.and(release_pool(backend, heap, driver, pool, PRIVATE_ORDER))
}

pub fn release_pool(
    backend: &mut impl Policy,
    heap: &mut Heap,
    driver: &Driver,
    pool: PoolSlot,
    order: [SizeClass; 2],
) -> DeviceResult {
    // Both lists are made first, because a retired pool is forgotten with its last segment.
    let lists = order.map(|class| heap.free_blocks(pool, class));
    lists.iter().map(|free| backend.release(heap, driver, free)).fold(Ok(()), Result::and)
}
