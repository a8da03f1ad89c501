//! PyTorch's two ways to release part of the cache: by age, and by size.

use crate::SizeClass;
use crate::backend::Policy;
use crate::device::DeviceResult;
use crate::driver::Driver;
use crate::heap::{AllocParams, BlockId, Heap, PoolSlot};

/// Releases the older idle segments of the default large pool, in rounds, while reserved memory is
/// above `garbage_collection_threshold`.
pub fn collect_garbage(
    backend: &mut impl Policy,
    heap: &mut Heap,
    driver: &Driver,
) -> DeviceResult {
    let threshold = heap.collection_threshold().filter(|_| !heap.pools.is_capturing());
    let Some(threshold) = threshold else { return Ok(()) };
    let mut idle = heap.free_blocks(PoolSlot::DEFAULT, SizeClass::Large);
    idle.retain(|&id| heap.blocks[id].is_whole_segment());
    loop {
        let age = |id: BlockId| f64::from(heap.clock.wrapping_sub(heap.blocks[id].stamp));
        let mean_age = idle.iter().map(|&id| age(id)).sum::<f64>() / idle.len() as f64;
        let is_old = |id: &mut BlockId| heap.blocks[*id].is_releasable() && age(*id) >= mean_age;
        let old: Vec<_> = idle.extract_if(.., is_old).collect();
        if old.is_empty() || heap.limit.share_allows(threshold, heap.reserved_bytes()) {
            return Ok(());
        }
        driver.allow_waits();
        backend.release(heap, driver, &old)?;
    }
}

/// Releases oversize blocks of the request's own pool and stream, and says whether they add up to
/// its size.
pub fn release_oversize(
    backend: &mut impl Policy,
    heap: &mut Heap,
    driver: &Driver,
    params: &AllocParams,
) -> DeviceResult<bool> {
    let may_release = !heap.pools[params.pool].serves_graphs && !heap.pools.is_capturing();
    let arena = heap.arena_for(params, params.pool).filter(|_| may_release);
    let (Some(max_split_bytes), Some(arena)) = (heap.settings.max_split_bytes, arena) else {
        return Ok(false);
    };
    let needed_bytes = params.rounded_bytes.max(max_split_bytes);
    let mut oversize: Vec<_> = arena.free.at_least(&heap.blocks, max_split_bytes).collect();
    // The first block that is enough on its own is tried first, then the smaller ones.
    oversize
        .truncate(1 + oversize.partition_point(|&id| heap.blocks[id].size_bytes < needed_bytes));
    oversize.retain(|&id| heap.blocks[id].is_releasable());
    let mut released_bytes = 0;
    while released_bytes < needed_bytes
        && let Some(id) = oversize.pop()
    {
        released_bytes += heap.blocks[id].size_bytes;
        backend.release(heap, driver, &[id])?;
    }
    Ok(released_bytes >= needed_bytes)
}
