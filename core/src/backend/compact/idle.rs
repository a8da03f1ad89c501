//! The pages that could move now: those that lie wholly inside a free block of the default pool.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::aliases::Aliases;
use super::progress::{Freed, Progress};
use crate::backend::page_size::USUAL_PAGE_BYTES;
use crate::device::PhysicalHandle;
use crate::heap::{AllocParams, BlockId, Heap, PoolSlot};
use crate::{SizeClass, Stream};

/// The whole pages inside one free block.
#[derive(Clone, Debug)]
pub struct IdleRun {
    pub pages: Range<u64>,
    pub block: BlockId,
    pub freed: Freed,
    /// The request can have these pages only behind a wait.
    pub needs_wait: bool,
}

impl IdleRun {
    pub fn size_bytes(&self) -> u64 {
        self.pages.end - self.pages.start
    }
}

pub struct IdlePages {
    pub page_bytes: u64,
    /// By address.
    runs: Vec<IdleRun>,
    /// Each page's address and stream, if there are aliases to look up. Never iterated.
    by_handle: FxHashMap<PhysicalHandle, (u64, Stream)>,
    /// The runs that are left out, since they need a wait that is not allowed.
    pub withheld: Vec<IdleRun>,
}

/// The default pool's free blocks of at least this size that are made of pages.
fn free_blocks(heap: &Heap, size_bytes: u64) -> impl Iterator<Item = BlockId> {
    let pool = &heap.pools[PoolSlot::DEFAULT];
    let arenas = pool.arenas(SizeClass::Small).chain(pool.arenas(SizeClass::Large));
    let free = arenas.flat_map(move |id| heap.pools[id].free.at_least(&heap.blocks, size_bytes));
    free.filter(|&id| heap.blocks[id].is_expandable)
}

/// The runs of pages of this size, as a request on `stream` finds them.
pub fn runs(
    heap: &Heap,
    progress: &Progress,
    stream: Stream,
    page_bytes: u64,
) -> impl Iterator<Item = IdleRun> {
    let is_one_size = !heap.has_had_pages_other_than(page_bytes);
    let has_size = move |&block: &BlockId| is_one_size || heap.range_of(block).1 == page_bytes;
    free_blocks(heap, page_bytes).filter(has_size).filter_map(move |block| {
        let freed = Freed { stream: heap.arena_of(block).stream, stamp: heap.blocks[block].stamp };
        let needs_wait = !progress.is_safe_for(stream, freed);
        Some(IdleRun { pages: heap.whole_pages(block)?, block, freed, needs_wait })
    })
}

impl IdlePages {
    /// The pages of this size that the request may take.
    pub fn find(
        heap: &Heap,
        progress: &Progress,
        aliases: &Aliases,
        params: &AllocParams,
        page_bytes: u64,
        may_wait: bool,
    ) -> Self {
        let runs = runs(heap, progress, params.stream, page_bytes);
        let (runs, withheld) = runs.partition(|run| may_wait || !run.needs_wait);
        let mut idle = Self { page_bytes, runs, withheld, by_handle: FxHashMap::default() };
        idle.runs.sort_unstable_by_key(|run| run.pages.start);
        if !aliases.by_address.is_empty() {
            idle.by_handle.reserve((idle.size_bytes() / page_bytes) as usize);
            for run in &idle.runs {
                let pages = heap.pages.range(run.pages.clone());
                idle.by_handle.extend(pages.map(|(&at, &handle)| (handle, (at, run.freed.stream))));
            }
        }
        idle
    }

    /// Keeps the pages of these free blocks where they are.
    pub fn leave_out(&mut self, stays: impl Fn(BlockId) -> bool) {
        self.runs.retain(|run| !stays(run.block));
    }

    pub fn run_at(&self, address: u64) -> Option<&IdleRun> {
        let after = self.runs.partition_point(|run| run.pages.start <= address);
        self.runs[..after].last().filter(|run| address < run.pages.end)
    }

    /// The address and stream of a page, if it is idle.
    #[inline]
    pub fn locate(&self, handle: PhysicalHandle) -> Option<(u64, Stream)> {
        self.by_handle.get(&handle).copied()
    }

    pub fn size_bytes(&self) -> u64 {
        self.runs.iter().map(IdleRun::size_bytes).sum()
    }

    /// The same with those that are withheld, and those of other sizes.
    pub fn movable_bytes(&self, heap: &Heap) -> u64 {
        if !heap.has_had_pages_other_than(self.page_bytes) {
            return self.runs.iter().chain(&self.withheld).map(IdleRun::size_bytes).sum();
        }
        let runs = free_blocks(heap, USUAL_PAGE_BYTES / 2).filter_map(|id| heap.whole_pages(id));
        runs.map(|pages| pages.end - pages.start).sum()
    }

    /// Each page's address, in the order in which to take them: the stream's own first, those that
    /// need a wait last, and short runs before long ones, which may yet serve a request where they are.
    pub fn in_order_for(&self, stream: Stream) -> impl Iterator<Item = u64> {
        let (mut runs, page_bytes): (Vec<_>, _) = (self.runs.iter().collect(), self.page_bytes);
        runs.sort_by_key(|run| (run.needs_wait, run.freed.stream != stream, run.size_bytes()));
        runs.into_iter().flat_map(move |run| {
            let count = run.size_bytes() / page_bytes;
            (1..=count).map(move |page| run.pages.end - page * page_bytes)
        })
    }
}
