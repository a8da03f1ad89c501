//! What a back end can try when growing was refused.

use super::Policy;
use super::flush::{PRIVATE_ORDER, release_pool};
use super::growth::{Attempt, Growth};
use crate::device::DeviceResult;
use crate::driver::Driver;
use crate::heap::{AllocParams, Heap, PoolSlot};

/// In place of a refusal, a free block of a `use_on_oom` pool. Only the default pool borrows.
pub fn or_borrow(
    growth: Growth,
    backend: &impl Policy,
    heap: &Heap,
    params: &AllocParams,
) -> Growth {
    growth.or_else(|refused| {
        let lenders = heap.pools.private_where(|pool| {
            params.pool == PoolSlot::DEFAULT
                && pool.options.use_on_oom
                && !pool.is_retired
                && !pool.serves_graphs
        });
        lenders.into_iter().find_map(|pool| backend.find_free(heap, params, pool)).ok_or(refused)
    })
}

/// Grows, borrows, waits for pending frees and flushes, until one of them helps. Unlike PyTorch it
/// searches the cache again after each step, and an open pool scope stops none of them.
pub fn obtain<B: Policy>(
    backend: &mut B,
    heap: &mut Heap,
    driver: &Driver,
    params: &AllocParams,
    before_flush: impl FnOnce(&mut B, &Heap),
) -> Attempt {
    let find_or_grow = |backend: &mut B, heap: &mut Heap, driver: &Driver| {
        let found = backend.find_free(heap, params, params.pool);
        found.map_or_else(|| backend.grow(heap, driver, params), |id| Ok(Ok(id)))
    };
    let may_wait = !heap.pools.is_capturing();
    let mut growth = or_borrow(backend.grow(heap, driver, params)?, backend, heap, params);
    let mut flushed = Ok(());
    if growth.is_err() && may_wait && heap.uses.has_pending() {
        flushed = heap.wait_for_pending(driver, backend, None);
        growth = find_or_grow(backend, heap, driver)?;
    }
    if growth.is_err() {
        before_flush(backend, heap);
        if may_wait {
            flushed = flushed.and(backend.flush(heap, driver));
            if params.pool != PoolSlot::DEFAULT && !heap.pools[params.pool].serves_graphs {
                flushed =
                    flushed.and(release_pool(backend, heap, driver, params.pool, PRIVATE_ORDER));
            }
        }
        flushed = flushed.and(heap.flush_release_queue(driver));
        heap.accounting.stats.num_alloc_retries += 1;
        growth = find_or_grow(backend, heap, driver)?;
    }
    conclude(growth, flushed)
}

/// If the request is refused after a flush that failed, that failure is the cause to report.
pub fn conclude(growth: Growth, flushed: DeviceResult) -> Attempt {
    if growth.is_ok() { Ok(growth) } else { flushed.map(|()| growth) }
}
