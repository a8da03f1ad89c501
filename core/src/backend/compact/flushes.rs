//! Larger pages for a job that keeps emptying the cache.
//!
//! The driver takes about 70 µs to make, map, unmap and release a page of any size. A job that pays
//! that for most of its memory in every step is better off with larger pages, which waste more.

use crate::heap::Heap;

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

#[derive(Clone, Debug, Default)]
pub struct Flushes {
    /// The heap's count of requests at the last flush that ended a step.
    requests: u32,
    steps: usize,
    pub page_bytes: u64,
}

impl Flushes {
    /// Notes a flush, before which `peak_bytes` was reserved, out of `bound_bytes` at most.
    pub fn note(&mut self, heap: &Heap, peak_bytes: u64, bound_bytes: u64) {
        let requests = heap.request_count().wrapping_sub(self.requests);
        let released_bytes = peak_bytes.saturating_sub(heap.reserved_bytes());
        if requests < LEAST_REQUESTS || released_bytes < peak_bytes / LEAST_RELEASED_PARTS {
            return;
        }
        let cheap_bytes = released_bytes / u64::from(requests) * REQUESTS_PER_PAGE;
        // Pages of two sizes cannot stand in for each other, so the size falls only for want of room.
        let wanted_bytes = cheap_bytes.next_power_of_two().min(peak_bytes / PARTS[self.steps]);
        let room_bytes = bound_bytes.saturating_sub(peak_bytes) / ROOM_PARTS;
        let page_bytes = wanted_bytes.max(self.page_bytes).min(room_bytes);
        self.page_bytes = 1 << page_bytes.clamp(1, LARGEST_PAGE_BYTES).ilog2();
        (self.requests, self.steps) = (heap.request_count(), (self.steps + 1).min(PARTS.len() - 1));
    }
}
