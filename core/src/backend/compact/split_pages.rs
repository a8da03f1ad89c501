//! Using the free ends of partly used pages, which cannot move.
//!
//! Such a page is mapped a second time, at one end of a new window. Its live part stays at the old
//! address and its free part serves at the new one, so the request needs fewer whole pages.
//!
//! ```text
//!  before   │ live ·A │   │ ·B live │
//!  after    │ live ░░ │   │ ░░ live │   │ ░░░░ A │ request │ B ░░░░ │     ░ at the other address
//! ```
//!
//! Once either part is wholly free the page is joined again, and that address becomes an alias.

use std::ops::Range;

use rustc_hash::FxHashSet;

use super::aliases::{Alias, Aliases};
use super::idle::IdlePages;
use super::moves::Plan;
use super::progress::Freed;
use crate::heap::{AllocParams, BlockId, Heap, Resource, State};

/// A page at two addresses: its low part is used at the first, and its high part at the second.
#[derive(Clone, Copy, Debug)]
struct Split {
    addresses: [u64; 2],
    /// At each address, the block that stands for the other part.
    absent: [BlockId; 2],
}

#[derive(Clone, Debug, Default)]
pub struct SplitPages(Vec<Split>);

/// The free end of a partly used page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct End {
    pub size_bytes: u64,
    pub page: u64,
}

/// How a request is made up: the high end of one page, whole pages, and the low end of another.
#[derive(Clone, Copy, Debug)]
pub struct Ends {
    pub first: Option<End>,
    pub whole_pages: u64,
    pub last: Option<End>,
    /// All that there was to choose from.
    pub stranded_bytes: u64,
}

impl Ends {
    pub fn slots(&self) -> u64 {
        self.whole_pages + u64::from(self.first.is_some()) + u64::from(self.last.is_some())
    }

    /// The window's slots for whole pages.
    fn whole(&self, window: &Range<u64>, page_bytes: u64) -> Range<u64> {
        let start = window.start + self.first.map_or(0, |_| page_bytes);
        start..start + self.whole_pages * page_bytes
    }

    pub fn block_address(&self, window: &Range<u64>, page_bytes: u64) -> u64 {
        self.whole(window, page_bytes).start - self.first.map_or(0, |end| end.size_bytes)
    }

    /// Fills the window as [`Plan::fill`] does, between second mappings of the ends' pages.
    pub fn plan(
        &self,
        heap: &Heap,
        aliases: &Aliases,
        params: &AllocParams,
        window: &Range<u64>,
        idle: IdlePages,
        new_bytes: u64,
    ) -> Plan {
        let whole = self.whole(window, idle.page_bytes);
        let mut plan = Plan::fill(heap, aliases, params, whole.clone(), idle, new_bytes);
        self.first.inspect(|end| plan.also_map(end.page, window.start));
        self.last.inspect(|end| plan.also_map(end.page, whole.end));
        plan
    }
}

/// Whether a free block would hold fewer than `size_bytes` once the pages at its ends are joined.
pub fn needs_ends(heap: &Heap, id: BlockId, size_bytes: u64) -> bool {
    let block = &heap.blocks[id];
    let absent = [block.lower, block.higher].map(|side| heap.blocks.in_state(side, State::Absent));
    let lost =
        absent.into_iter().flatten().map(|it| heap.range_of(it).1 - heap.blocks[it].size_bytes);
    block.size_bytes.saturating_sub(lost.sum()) < size_bytes
}

impl SplitPages {
    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// The smallest ends with which the request needs the fewest whole pages.
    pub fn choose(&self, heap: &Heap, params: &AllocParams, page_bytes: u64) -> Option<Ends> {
        let taken: FxHashSet<_> = self.0.iter().flat_map(|split| split.addresses).collect();
        let (mut highs, mut lows) = (vec![None], vec![None]);
        for id in heap.arena_for(params, params.pool)?.free.at_least(&heap.blocks, 0) {
            let (block, (base, range_page_bytes)) = (&heap.blocks[id], heap.range_of(id));
            let [low_page, high_page] =
                [block.address, block.end()].map(|at| at - (at - base) % page_bytes);
            if block.is_expandable && range_page_bytes == page_bytes && low_page < high_page {
                let high = End {
                    size_bytes: (low_page + page_bytes - block.address) % page_bytes,
                    page: low_page,
                };
                highs.push(Some(high));
            }
            if block.is_expandable && range_page_bytes == page_bytes && block.address <= high_page {
                lows.push(Some(End { size_bytes: block.end() - high_page, page: high_page }));
            }
        }
        let size = |end: &Option<End>| end.map_or(0, |end| end.size_bytes);
        for ends in [&mut highs, &mut lows] {
            ends.retain(|end| {
                end.is_none_or(|end| end.size_bytes > 0 && !taken.contains(&end.page))
            });
            ends.sort_unstable();
        }
        let most_bytes = size(highs.last()?) + size(lows.last()?);
        let whole_pages = params.rounded_bytes.saturating_sub(most_bytes).div_ceil(page_bytes);
        let needed_bytes = params.rounded_bytes.saturating_sub(whole_pages * page_bytes);
        let pairs = highs.iter().filter_map(|first| {
            let enough = lows.partition_point(|last| size(first) + size(last) < needed_bytes);
            let is_apart =
                |last: &&Option<End>| first.zip(**last).is_none_or(|(a, b)| a.page != b.page);
            lows[enough..].iter().find(is_apart).map(|last| (*first, *last))
        });
        let (first, last) = pairs.min_by_key(|(first, last)| size(first) + size(last))?;
        let stranded_bytes = highs.iter().chain(&lows).map(size).sum();
        Some(Ends { first, whole_pages, last, stranded_bytes })
    }

    /// Moves the ends to the window, whose end slots have been mapped to their pages.
    pub fn split(
        &mut self,
        heap: &mut Heap,
        ends: &Ends,
        window: &Range<u64>,
        page_bytes: u64,
        params: &AllocParams,
    ) -> Option<()> {
        let first =
            ends.first.map(|end| ([end.page, window.start], page_bytes - end.size_bytes, 0));
        let last = ends.last.map(|end| ([window.end - page_bytes, end.page], end.size_bytes, 1));
        for (addresses, cut, old) in first.into_iter().chain(last) {
            let absent_parts =
                [addresses[0] + cut..addresses[0] + page_bytes, addresses[1]..addresses[1] + cut];
            let new = 1 - old;
            heap.pages.insert(addresses[new], *heap.pages.get(&addresses[old])?);
            let mut absent = [heap
                .mark_absent(heap.block_covering(absent_parts[old].start)?, &absent_parts[old]);
                2];
            let slot = addresses[new]..addresses[new] + page_bytes;
            absent[new] = heap.mark_partly_mapped(
                heap.block_covering(slot.start)?,
                &slot,
                &absent_parts[new],
                params.tag,
            );
            self.0.push(Split { addresses, absent });
        }
        Some(())
    }

    /// Joins each page of which one part is free.
    pub fn join_free(&mut self, heap: &mut Heap, aliases: &mut Aliases) {
        self.0.retain(|&Split { addresses, absent }| {
            let [above_low, below_high] = absent.map(|id| heap.blocks[id]);
            let size_bytes = above_low.size_bytes + below_high.size_bytes;
            let free = |side| heap.blocks.in_state(side, State::Free);
            let low = free(above_low.lower).filter(|&id| heap.blocks[id].address <= addresses[0]);
            let high = free(below_high.higher)
                .filter(|&id| heap.blocks[id].end() >= addresses[1] + size_bytes);
            let Some((left, id)) = high.map(|id| (1, id)).or(low.map(|id| (0, id))) else {
                return true;
            };
            let (address, freed) =
                (addresses[left], Freed { stream: heap.arena_of(id).stream, stamp: heap.clock });
            heap.mark_rest_unmapped(id, absent[left], &(address..address + size_bytes));
            heap.mark_present(absent[1 - left], crate::Tag::NONE);
            if let Some(handle) = heap.pages.remove(&address) {
                aliases.by_address.insert(address, Alias { handle, size_bytes, freed });
            }
            false
        });
    }

    /// Queues one mapping of each page, so that teardown finds the page only once.
    pub fn release_all(&mut self, heap: &mut Heap) {
        for Split { addresses: [address, _], absent } in self.0.drain(..) {
            let size_bytes = absent.iter().map(|&id| heap.blocks[id].size_bytes).sum();
            heap.pages.remove(&address);
            heap.release_queue.push(Resource::Mapping { address, size_bytes });
        }
    }

    /// Each absent block is of a split page, and is just the part that the other address has.
    pub fn check_invariants(&self, heap: &Heap) {
        for &Split { addresses: [low, high], absent } in &self.0 {
            let [above_low, below_high] = absent.map(|id| heap.blocks[id]);
            assert_eq!(heap.pages.get(&low), heap.pages.get(&high), "the parts are of two pages");
            assert_eq!(
                (above_low.address - low, below_high.address),
                (below_high.size_bytes, high)
            );
            assert_eq!(above_low.end() - low, heap.range_of(absent[0]).1, "the parts are no page");
        }
        let absent = heap.all_blocks().filter(|&id| heap.blocks[id].state == State::Absent);
        assert_eq!(absent.count(), 2 * self.0.len(), "an absent block is of no split page");
    }
}
