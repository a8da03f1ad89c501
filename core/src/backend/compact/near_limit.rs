//! Placement close to the limit, where partly used pages decide whether a job fits.
//!
//! The free part of a page that also holds a live block cannot move. So close to the limit a large
//! request goes against whichever live block lets it touch the fewest other pages, even if the
//! cache has a block for it elsewhere. That costs moves, and fills the partly used pages.
//!
//! ```text
//!  pages        │       │       │       │       │       │
//!  best fit     │ live  │ request ██············│ live ··················    two more pages
//!  near limit   │ live  │·······················│ live request ██········    one more
//! ```

use std::ops::Range;

use super::aliases::Aliases;
use super::idle::IdlePages;
use super::window::unmapped_gaps;
use crate::driver::Driver;
use crate::heap::{AllocParams, Arena, BlockId, Heap, PoolSlot, State};
use crate::{Purpose, SizeClass};

/// How many pages short of the limit this placement starts. With fewer, a job reaches the limit
/// before its partly used pages are filled. More gain nothing.
const MARGIN_PAGES: u64 = 256;

#[derive(Clone, Debug, Default)]
pub struct NearLimit {
    /// This placement applies once so much is active.
    threshold_bytes: Option<u64>,
    /// What we held plus what the device had free. That is less than the device's size, by the
    /// context and by other processes.
    available_bytes: Option<u64>,
    /// What we held at that reading.
    measured_at_bytes: u64,
}

impl NearLimit {
    #[inline]
    pub fn applies_to(&self, heap: &Heap, params: &AllocParams) -> bool {
        self.threshold_bytes.is_some_and(|threshold_bytes| {
            heap.accounting.active_bytes() + params.rounded_bytes > threshold_bytes
                && (params.class, params.pool) == (SizeClass::Large, PoolSlot::DEFAULT)
                && params.purpose == Purpose::Ordinary
        })
    }

    /// Sets the threshold. A job gets one only once it is at risk: when this request would not fit
    /// if the free space in partly used pages doubled.
    pub fn update(
        &mut self,
        heap: &Heap,
        params: &AllocParams,
        idle: &IdlePages,
        bound_bytes: u64,
    ) {
        let bound_bytes = bound_bytes.min(self.available_bytes.unwrap_or(u64::MAX));
        let immovable_bytes = heap.committed_bytes() - idle.size_bytes();
        let is_at_risk = || {
            let arenas = heap.pools[PoolSlot::DEFAULT].arenas(SizeClass::Large);
            let free = arenas.flat_map(|arena| heap.pools[arena].free.at_least(&heap.blocks, 0));
            let free_bytes: u64 = free.map(|id| heap.blocks[id].size_bytes).sum();
            let partial_bytes = free_bytes.saturating_sub(idle.size_bytes());
            immovable_bytes + params.rounded_bytes + partial_bytes > bound_bytes
        };
        if self.threshold_bytes.is_some() || (immovable_bytes > bound_bytes / 2 && is_at_risk()) {
            let unusable_bytes = immovable_bytes.saturating_sub(heap.accounting.active_bytes());
            let margin_bytes = unusable_bytes + MARGIN_PAGES * idle.page_bytes;
            self.threshold_bytes = Some(bound_bytes.saturating_sub(margin_bytes));
        }
    }

    /// Asks the driver for its free memory each time that we have grown by a sixteenth, which is a
    /// few dozen times in a job. A reading that fails is tried again at the next move.
    pub fn measure_available(&mut self, heap: &Heap, driver: &Driver) {
        let committed_bytes = heap.committed_bytes();
        if committed_bytes > self.measured_at_bytes + self.measured_at_bytes / 16
            && let Ok(memory) = driver.device().and_then(|api| api.memory_info())
        {
            self.available_bytes = Some(committed_bytes + memory.free_bytes);
            self.measured_at_bytes = committed_bytes;
        }
    }
}

/// Where a block could go. The least is the best.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    /// The pages that it covers and that hold no live block yet.
    touched_bytes: u64,
    needs_wait: bool,
    gap_bytes: u64,
    address: u64,
    /// The start and end of all the pages that it covers.
    window: (u64, u64),
}

/// The best address for the request, and the whole pages around it.
pub fn best_place(
    heap: &Heap,
    aliases: &Aliases,
    params: &AllocParams,
    idle: &IdlePages,
) -> Option<(u64, Range<u64>)> {
    let (size_bytes, page_bytes) = (params.rounded_bytes, idle.page_bytes);
    let gaps = gaps_for(heap, heap.arena_for(params, params.pool)?, size_bytes);
    let candidates = gaps.filter_map(|(id, gap)| {
        let (base, range_page_bytes) = heap.range_of(id);
        let down = |address: u64| address - (address - base) % page_bytes;
        let up = |address: u64| down(address + page_bytes - 1);
        let candidate = |address| {
            let (start, end) = (down(address), up(address + size_bytes));
            let mut in_the_way = idle.aliases_in_the_way(aliases, start..end);
            Candidate {
                touched_bytes: end.min(down(gap.end)).saturating_sub(start.max(up(gap.start))),
                needs_wait: in_the_way.any(|address| aliases.may_be_in_use(address)),
                gap_bytes: gap.end - gap.start,
                address,
                window: (start, end),
            }
        };
        let ends = [gap.start, gap.end - size_bytes].into_iter();
        ends.filter(|_| range_page_bytes == page_bytes).map(candidate).min()
    });
    candidates.min().map(|Candidate { address, window: (start, end), .. }| (address, start..end))
}

/// Each run of free and unmapped blocks that has room, with one of its blocks.
fn gaps_for(
    heap: &Heap,
    arena: &Arena,
    size_bytes: u64,
) -> impl Iterator<Item = (BlockId, Range<u64>)> {
    let blocks = &heap.blocks;
    let is_unmapped = |side| blocks.in_state(side, State::Unmapped).is_some();
    let mapped = arena.free.at_least(blocks, size_bytes).filter_map(move |id| {
        let block = &blocks[id];
        let is_whole_gap = !is_unmapped(block.lower) && !is_unmapped(block.higher);
        (is_whole_gap && block.is_expandable).then(|| (id, block.address..block.end()))
    });
    unmapped_gaps(heap, arena)
        .filter(move |(_, gap)| gap.end - gap.start >= size_bytes)
        .chain(mapped)
}
