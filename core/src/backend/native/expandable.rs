//! Growing an expandable segment as PyTorch does: at the lowest address that has room.

use crate::device::{DeviceError, DeviceResult};
use crate::driver::Driver;
use crate::heap::{AllocParams, BlockId, Heap, State};

/// Maps pages until a free block fits. After a failure, earlier mappings stay.
pub fn grow(heap: &mut Heap, driver: &Driver, params: &AllocParams) -> DeviceResult<BlockId> {
    let mut id = match find_room(heap, params) {
        Some(id) => id,
        None => {
            let page_bytes = heap.settings.page_bytes(params.class);
            heap.reserve_range(driver, params, page_bytes, heap.settings.range_size)?
        }
    };
    if heap.blocks[id].is_whole_segment() && heap.blocks[id].size_bytes < params.rounded_bytes {
        // No later range would be larger, so the request never fits.
        heap.release_range_if_unused(id);
        heap.try_flush_release_queue(driver);
        return Err(DeviceError::OutOfMemory);
    }
    // Maps enough of an unmapped block's low end to cover a size, or all of it.
    let map = |heap: &mut Heap, id: BlockId, size_bytes: u64| {
        let (block, (_, page_bytes)) = (heap.blocks[id], heap.range_of(id));
        let size_bytes = size_bytes.min(block.size_bytes).next_multiple_of(page_bytes);
        heap.map_within(driver, id, block.address..block.address + size_bytes, params.tag)
    };
    if heap.blocks[id].state == State::Unmapped {
        id = map(heap, id, params.rounded_bytes)?;
    }
    while heap.blocks[id].size_bytes < params.rounded_bytes {
        let missing_bytes = params.rounded_bytes - heap.blocks[id].size_bytes;
        let unmapped = heap.blocks.in_state(heap.blocks[id].higher, State::Unmapped);
        id = map(heap, unmapped.ok_or(DeviceError::OutOfMemory)?, missing_bytes)?;
    }
    Ok(id)
}

/// The lowest run of free and unmapped blocks that is long enough.
fn find_room(heap: &Heap, params: &AllocParams) -> Option<BlockId> {
    let blocks = &heap.blocks;
    let start_of = |&id: &BlockId| blocks.in_state(blocks[id].lower, State::Free).unwrap_or(id);
    heap.arena_for(params, params.pool)?.unmapped.values().map(start_of).find(|&start| {
        blocks
            .upwards(start)
            .take_while(|&id| matches!(blocks[id].state, State::Free | State::Unmapped))
            .any(|id| blocks[id].end() - blocks[start].address >= params.rounded_bytes)
    })
}
