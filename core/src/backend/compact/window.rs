//! Where a request that missed the cache goes: the run of slots that is cheapest to put pages under.
//!
//! A *slot* is one page's worth of addresses. A *gap* is a run of free and unmapped blocks. A
//! *stretch* is the part of a gap between two aliases that cannot be used.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::aliases::Aliases;
use super::idle::IdlePages;
use crate::heap::{AllocParams, Arena, BlockId, Heap, State};

/// What a slot costs, roughly in tenths of a microsecond. One that has its page costs nothing.
const MOVE_BACK_COST: u64 = 1;
const WAIT_COST: u64 = 100;
const MAP_COST: u64 = 260;

/// A stretch that has this many slots more than the request needs is trimmed before it is priced.
const LONG_STRETCH_SLOTS: u64 = 32;

/// A cost, a start and an end, so that the least is the cheapest and then the lowest.
type Window = (u64, u64, u64);

struct Search<'a> {
    heap: &'a Heap,
    aliases: &'a Aliases,
    params: &'a AllocParams,
    idle: &'a IdlePages,
}

/// The addresses of the cheapest whole slots that hold the request, if there are any.
pub fn cheapest(
    heap: &Heap,
    aliases: &Aliases,
    params: &AllocParams,
    idle: &IdlePages,
) -> Option<Range<u64>> {
    let search = Search { heap, aliases, params, idle };
    let gaps = unmapped_gaps(heap, heap.arena_for(params, params.pool)?);
    let long = gaps.filter(|(_, gap)| gap.end - gap.start >= params.rounded_bytes);
    let windows = long.filter_map(|(id, gap)| match heap.range_of(id) {
        (base, page_bytes) if page_bytes == idle.page_bytes => search.in_gap(gap, base),
        _ => None,
    });
    windows.min().map(|(_, start, end)| start..end)
}

/// The lowest slots that have neither a page nor an alias.
pub fn lowest_empty(
    heap: &Heap,
    aliases: &Aliases,
    params: &AllocParams,
    page_bytes: u64,
    slots: u64,
) -> Option<Range<u64>> {
    let unmapped = heap.arena_for(params, params.pool)?.unmapped.values();
    let fits = |&&id: &&BlockId| {
        heap.blocks[id].size_bytes >= slots * page_bytes && heap.range_of(id).1 == page_bytes
    };
    unmapped.filter(fits).find_map(|&id| {
        let (mut start, end) = (heap.blocks[id].address, heap.blocks[id].end());
        let mut taken = aliases.by_address.range(start..end).map(|(&at, _)| at).chain([end]);
        taken.find_map(|at| {
            let window = std::mem::replace(&mut start, at + page_bytes)..at;
            (window.end - window.start >= slots * page_bytes)
                .then(|| window.start..window.start + slots * page_bytes)
        })
    })
}

/// Each gap that has an unmapped block, with the first of those.
fn unmapped_gaps(heap: &Heap, arena: &Arena) -> impl Iterator<Item = (BlockId, Range<u64>)> {
    let (blocks, mut seen_to) = (&heap.blocks, 0);
    arena.unmapped.iter().filter_map(move |(&address, &id)| {
        if address < seen_to {
            return None;
        }
        let first = blocks.in_state(blocks[id].lower, State::Free).unwrap_or(id);
        let is_open = |&id: &BlockId| matches!(blocks[id].state, State::Free | State::Unmapped);
        seen_to = blocks[blocks.upwards(id).take_while(is_open).last().unwrap_or(id)].end();
        Some((id, blocks[first].address..seen_to))
    })
}

impl Search<'_> {
    /// An alias of a page that is in use cannot be unmapped now, so such aliases cut the gap up.
    fn in_gap(&self, gap: Range<u64>, base: u64) -> Option<Window> {
        let aliases = self.aliases.by_address.range(gap.clone());
        let blocked = aliases.filter(|(_, alias)| self.idle.locate(alias.handle).is_none());
        let ends = blocked.map(|(&address, _)| address).chain([gap.end]);
        let stretches = ends.scan(gap.start, |start, end| {
            Some(std::mem::replace(start, end + self.idle.page_bytes)..end)
        });
        let long =
            stretches.filter(|stretch| stretch.start + self.params.rounded_bytes <= stretch.end);
        long.filter_map(|stretch| self.in_stretch(stretch, base)).min()
    }

    fn in_stretch(&self, mut stretch: Range<u64>, base: u64) -> Option<Window> {
        let (pages, aliases) = (&self.heap.pages, &self.aliases.by_address);
        let (size_bytes, page_bytes) = (self.params.rounded_bytes, self.idle.page_bytes);
        let first = stretch.start - (stretch.start - base) % page_bytes;
        if stretch.end - stretch.start > size_bytes + LONG_STRETCH_SLOTS * page_bytes {
            // Past the last mapping all slots are alike, so one window's worth of them will do.
            let last_page =
                pages.range(first..stretch.end).next_back().map(|(&address, _)| address);
            let last_alias =
                aliases.range(stretch.clone()).next_back().map(|(&address, _)| address);
            let mapped_end =
                last_page.max(last_alias).map_or(first, |address| address + page_bytes);
            stretch.end = stretch.end.min(mapped_end + size_bytes.next_multiple_of(page_bytes));
        }

        let slot_of = |address: u64| ((address - first) / page_bytes) as usize;
        let address_of = |slot: usize| first + slot as u64 * page_bytes;
        let mut costs = vec![MAP_COST; slot_of(stretch.end - 1) + 1];
        for (&address, _) in pages.range(first..stretch.end) {
            costs[slot_of(address)] = 0;
        }
        // For each slot, where a window that reaches it may start without having one page twice.
        let (mut least_starts, mut last_slots) = (vec![0; costs.len()], FxHashMap::default());
        for (&address, alias) in aliases.range(stretch.clone()) {
            let (slot, (page, stream)) = (slot_of(address), self.idle.locate(alias.handle)?);
            costs[slot] = if stream == self.params.stream { MOVE_BACK_COST } else { WAIT_COST };
            let earlier = last_slots.insert(alias.handle, slot).into_iter();
            for other in earlier.chain((first..stretch.end).contains(&page).then(|| slot_of(page)))
            {
                let least = &mut least_starts[slot.max(other)];
                *least = (slot.min(other) + 1).max(*least);
            }
        }
        for slot in 1..costs.len() {
            costs[slot] += costs[slot - 1];
            least_starts[slot] = least_starts[slot].max(least_starts[slot - 1]);
        }
        let ends =
            (0..costs.len()).map(|low| (low, address_of(low).max(stretch.start) + size_bytes));
        let windows = ends.take_while(|&(_, end)| end <= stretch.end).filter_map(|(low, end)| {
            let (high, before) =
                (slot_of(end - 1), low.checked_sub(1).map_or(0, |slot| costs[slot]));
            (least_starts[high] <= low)
                .then(|| (costs[high] - before, address_of(low), address_of(high + 1)))
        });
        windows.min()
    }
}
