//! Larger pages for a job that keeps emptying the cache.
//!
//! The driver takes about 70 µs to make, map, unmap and release a page of any size. A job that pays
//! that for most of its memory in every step is better off with larger pages, which waste more.

use crate::SizeClass;
use crate::heap::{AllocParams, BlockId, FreeIndex, Heap, PoolSlot};

/// A flush ends a step if it follows this many requests and releases this part of the memory. The
/// flushes of a library's search, or of a model's loading, do not.
const LEAST_REQUESTS: u32 = 128;
const LEAST_RELEASED_PARTS: u64 = 8;
/// Pages may cost about 4 µs for each request, which is less than the launch of its kernel.
const REQUESTS_PER_PAGE: u64 = 16;
const LARGEST_PAGE_BYTES: u64 = 128 << 20;
/// A page is at most this part of what the job reserves, after its first, second and later flushes.
/// One flush may be the only one, and must cost next to no memory.
const PARTS: [u64; 3] = [1024, 256, 64];
/// It is also at most this part of the room that the job leaves.
const ROOM_PARTS: u64 = 64;
/// A block that outlives a flush keeps its page, so it must be at least this part of one.
const BLOCK_PARTS: u64 = 32;
/// Pages shrink for good if such blocks keep more than this part of what the job reserves.
const KEPT_PARTS: u64 = 8;

/// Whether the request may go in pages that have grown to this size. Small blocks' pages never grow.
#[inline(always)]
pub fn suits(page_bytes: u64, params: &AllocParams) -> bool {
    params.rounded_bytes >= page_bytes / BLOCK_PARTS || params.class == SizeClass::Small
}

#[cold]
pub fn first_in_small_pages(
    heap: &Heap,
    free: &FreeIndex,
    params: &AllocParams,
) -> Option<BlockId> {
    let is_suited =
        |&id: &BlockId| !heap.blocks[id].is_expandable || suits(heap.range_of(id).1, params);
    free.at_least(&heap.blocks, params.rounded_bytes).find(is_suited)
}

#[derive(Clone, Debug, Default)]
pub struct Flushes {
    /// The heap's count of requests at the last flush that ended a step.
    requests: u32,
    steps: usize,
    pub page_bytes: u64,
    pub largest_page_bytes: u64,
    /// What pages may grow to, once a flush has kept too much.
    most_page_bytes: Option<u64>,
}

impl Flushes {
    /// Whether no flush has shown that pages of this size keep too much.
    pub fn allows(&self, page_bytes: u64) -> bool {
        self.most_page_bytes.is_none_or(|most_bytes| page_bytes <= most_bytes)
    }

    /// Notes a flush, before which `peak_bytes` was reserved, out of `bound_bytes` at most.
    pub fn note(&mut self, heap: &Heap, peak_bytes: u64, bound_bytes: u64) {
        let requests = heap.request_count().wrapping_sub(self.requests);
        let released_bytes = peak_bytes.saturating_sub(heap.reserved_bytes());
        let free = heap.free_blocks(PoolSlot::DEFAULT, SizeClass::Large).into_iter();
        let kept = free.filter(|&id| heap.range_of(id).1 == self.page_bytes);
        let kept_bytes: u64 = kept.map(|id| heap.blocks[id].size_bytes).sum();
        if kept_bytes > (peak_bytes / KEPT_PARTS).max(BLOCK_PARTS * self.page_bytes) {
            self.page_bytes /= (kept_bytes * KEPT_PARTS).div_ceil(peak_bytes).next_power_of_two();
            self.most_page_bytes = Some(self.page_bytes.max(1));
        }
        if requests < LEAST_REQUESTS || released_bytes < peak_bytes / LEAST_RELEASED_PARTS {
            return;
        }
        let cheap_bytes = released_bytes / u64::from(requests) * REQUESTS_PER_PAGE;
        // Pages of two sizes cannot stand in for each other, so the size falls only for want of room.
        let wanted_bytes = cheap_bytes.next_power_of_two().min(peak_bytes / PARTS[self.steps]);
        let room_bytes = bound_bytes.saturating_sub(peak_bytes) / ROOM_PARTS;
        let page_bytes = wanted_bytes.max(self.page_bytes).min(room_bytes);
        self.page_bytes =
            1 << page_bytes.clamp(1, self.most_page_bytes.unwrap_or(LARGEST_PAGE_BYTES)).ilog2();
        self.largest_page_bytes = self.largest_page_bytes.max(self.page_bytes);
        (self.requests, self.steps) = (heap.request_count(), (self.steps + 1).min(PARTS.len() - 1));
    }
}
