//! The pages that could move now: those that lie wholly inside a free block of the default pool.
//!
//! Private pools keep their pages, since graphs and checkpoints know their addresses.

use std::collections::BTreeSet;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::aliases::Aliases;
use crate::device::PhysicalHandle;
use crate::driver::Driver;
use crate::heap::{AllocParams, BlockId, Heap, PoolSlot};
use crate::{SizeClass, Stream};

/// The whole pages inside one free block.
#[derive(Clone, Debug)]
pub struct IdleRun {
    pub pages: Range<u64>,
    pub block: BlockId,
    pub stream: Stream,
}

pub struct IdlePages {
    pub page_bytes: u64,
    /// By address.
    runs: Vec<IdleRun>,
    /// Each page's address and stream, if there are aliases to look up. Never iterated.
    by_handle: FxHashMap<PhysicalHandle, (u64, Stream)>,
}

/// The default pool's free blocks of at least this size that are made of pages.
pub fn free_blocks(heap: &Heap, size_bytes: u64) -> impl Iterator<Item = BlockId> {
    let pool = &heap.pools[PoolSlot::DEFAULT];
    let arenas = pool.arenas(SizeClass::Small).chain(pool.arenas(SizeClass::Large));
    let free = arenas.flat_map(move |id| heap.pools[id].free.at_least(&heap.blocks, size_bytes));
    free.filter(|&id| heap.blocks[id].is_expandable)
}

impl IdlePages {
    /// The pages of this size that the request may take. Those of other streams need a wait, and
    /// so does any page for a private pool.
    pub fn find(
        heap: &Heap,
        driver: &Driver,
        aliases: &Aliases,
        params: &AllocParams,
        page_bytes: u64,
        may_wait: bool,
    ) -> Self {
        let mut idle = Self { page_bytes, runs: Vec::new(), by_handle: FxHashMap::default() };
        if params.pool != PoolSlot::DEFAULT && !may_wait {
            return idle;
        }
        let is_one_size = !heap.has_had_pages_other_than(page_bytes);
        idle.runs.extend(free_blocks(heap, page_bytes).filter_map(|block| {
            let stream = heap.arena_of(block).stream;
            let can_move = (is_one_size || heap.range_of(block).1 == page_bytes)
                && (stream == params.stream
                    || (may_wait && !driver.any_device().may_have_vanished(stream)));
            Some(IdleRun { pages: heap.whole_pages(block).filter(|_| can_move)?, block, stream })
        }));
        idle.runs.sort_unstable_by_key(|run| run.pages.start);
        if !aliases.by_address.is_empty() {
            idle.by_handle.reserve((idle.size_bytes() / page_bytes) as usize);
            for run in &idle.runs {
                let pages = heap.pages.range(run.pages.clone());
                idle.by_handle.extend(pages.map(|(&at, &handle)| (handle, (at, run.stream))));
            }
        }
        idle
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
        self.runs.iter().map(|run| run.pages.end - run.pages.start).sum()
    }

    /// Whether the request's stream has too few idle pages, and other streams have some.
    pub fn needs_other_streams(&self, params: &AllocParams) -> bool {
        let own = self.runs.iter().filter(|run| run.stream == params.stream);
        let own_bytes: u64 = own.map(|run| run.pages.end - run.pages.start).sum();
        own_bytes < params.rounded_bytes.min(self.size_bytes())
    }

    /// Each page's address, in the order in which to take them: the stream's own before those that
    /// need a wait, and short runs before long ones, which may yet serve a request where they are.
    pub fn in_order_for(&self, stream: Stream) -> impl Iterator<Item = u64> {
        let (mut runs, page_bytes): (Vec<_>, _) = (self.runs.iter().collect(), self.page_bytes);
        runs.sort_by_key(|run| (run.stream != stream, run.pages.end - run.pages.start));
        runs.into_iter().flat_map(move |run| {
            let count = (run.pages.end - run.pages.start) / page_bytes;
            (1..=count).map(move |page| run.pages.end - page * page_bytes)
        })
    }

    /// The aliases that must be unmapped before the window can be filled: those whose page is not
    /// idle, and those whose page the window already has at another address.
    pub fn aliases_in_the_way(
        &self,
        aliases: &Aliases,
        window: Range<u64>,
    ) -> impl Iterator<Item = u64> {
        let mut seen = BTreeSet::new();
        aliases.by_address.range(window.clone()).filter_map(move |(&address, alias)| {
            let page = self.locate(alias.handle);
            let is_usable = page.is_some_and(|(at, _)| !window.contains(&at) && seen.insert(at));
            (!is_usable).then_some(address)
        })
    }
}
