//! Which cached block serves a request, and whether it is split.

use crate::SizeClass;
use crate::heap::{AllocParams, BlockId, FreeIndex, Heap, PoolSlot, State};

/// A large block is split only if more than this would remain.
const LARGE_REMAINDER_BYTES: u64 = 1 << 20;

/// The smallest free block of `pool` that fits, unless `max_split_size_mb` keeps it from the request.
#[inline(always)]
pub fn best_fit(
    heap: &Heap,
    params: &AllocParams,
    pool: PoolSlot,
    expands: bool,
) -> Option<BlockId> {
    let index = &heap.arena_for(params, pool)?.free;
    let mut id = index.first_fit(&heap.blocks, params.rounded_bytes)?;
    if heap.blocks[id].is_expandable {
        id = match expands {
            true => prefer_interior(heap, index, id),
            false => first_plain(heap, index, params.rounded_bytes)?,
        };
    }
    let size_bytes = heap.blocks[id].size_bytes;
    let is_wasteful = if heap.settings.is_oversize(params.rounded_bytes) {
        size_bytes - params.rounded_bytes >= heap.settings.max_rounding_bytes()
    } else {
        heap.settings.is_oversize(size_bytes)
    };
    (!is_wasteful).then_some(id)
}

/// Whether a block of a plain segment is split.
#[inline(always)]
pub fn splits(heap: &Heap, params: &AllocParams, id: BlockId) -> bool {
    // The CPU cannot predict a request's class, so these operators do not short-circuit.
    (params.class == SizeClass::Small)
        | (!heap.settings.is_oversize(params.rounded_bytes)
            & (heap.blocks[id].size_bytes - params.rounded_bytes > LARGE_REMAINDER_BYTES))
}

#[cold]
fn first_plain(heap: &Heap, index: &FreeIndex, size_bytes: u64) -> Option<BlockId> {
    index.at_least(&heap.blocks, size_bytes).find(|&id| !heap.blocks[id].is_expandable)
}

/// Steps past blocks that could grow, so that holes fill before a segment's tail does.
fn prefer_interior(heap: &Heap, index: &FreeIndex, mut id: BlockId) -> BlockId {
    let blocks = &heap.blocks;
    let growth_bytes = |id: BlockId| {
        let unmapped = blocks.in_state(blocks[id].higher, State::Unmapped);
        unmapped.map_or(0, |unmapped| blocks[unmapped].size_bytes)
    };
    let grown_bytes = |id: BlockId| blocks[id].size_bytes + growth_bytes(id);
    while growth_bytes(id) > 0
        && let Some(next) = index.next(blocks, id)
        && grown_bytes(next) < grown_bytes(id)
    {
        id = next;
    }
    id
}
