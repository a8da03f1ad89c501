//! Larger pages for a job that keeps emptying the cache.
//!
//! The driver takes about 70 µs to make, map, unmap and release a page of any size. A job that pays
//! that for most of its memory in every step is better off with larger pages, which waste more.

use crate::heap::Heap;

/// Flushes that are closer together than this many requests are a library's search, or a model's
/// loading, and not a job's steps.
const LEAST_REQUESTS: u32 = 256;
/// A page costs about as much as this many requests and the kernels that go with them.
const REQUESTS_PER_PAGE: u64 = 8;
const LARGEST_PAGE_BYTES: u64 = 128 << 20;
/// A page is at most this part of what the job reserves, and of the room that it leaves.
const PARTS: u64 = 64;

#[derive(Clone, Debug, Default)]
pub struct Flushes {
    /// The heap's count of requests at the last flush that ended a step.
    requests: u32,
    /// The page size that would have made each of the last two such flushes cheap.
    wanted_bytes: [u64; 2],
}

impl Flushes {
    /// Notes a flush, before which `peak_bytes` was reserved, out of `bound_bytes` at most.
    pub fn note(&mut self, heap: &Heap, peak_bytes: u64, bound_bytes: u64) {
        let requests = heap.request_count().wrapping_sub(self.requests);
        if requests >= LEAST_REQUESTS {
            let released_bytes = peak_bytes.saturating_sub(heap.reserved_bytes());
            let cheap_bytes =
                (released_bytes / u64::from(requests) * REQUESTS_PER_PAGE).next_power_of_two();
            let most_bytes = peak_bytes.min(bound_bytes.saturating_sub(peak_bytes)) / PARTS;
            let wanted_bytes = cheap_bytes.min(most_bytes).clamp(1, LARGEST_PAGE_BYTES);
            self.wanted_bytes = [self.wanted_bytes[1], 1 << wanted_bytes.ilog2()];
            self.requests = heap.request_count();
        }
    }

    /// One flush is no habit, so this is the lesser of the two.
    pub fn page_bytes(&self) -> u64 {
        self.wanted_bytes[0].min(self.wanted_bytes[1])
    }
}
