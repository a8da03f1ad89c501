//! Where a request that missed the cache goes: the slots that are cheapest to put pages under.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::idle::Idle;
use crate::cache::blocks::{BlockId, State};
use crate::cache::pools::Arena;
use crate::cache::{DeviceCache, Want};

/// What a slot costs, roughly in tenths of a microsecond. One that has its page costs nothing.
const MOVE_BACK_COST: u64 = 1;
const WAIT_COST: u64 = 100;
const MAP_COST: u64 = 260;

/// Pricing this many slots costs about as much as finding out that it is needless.
const LONG_STRETCH_SLOTS: u64 = 32;

/// A cost, a start and an end, so that the least is the cheapest and then the lowest.
type Window = (u64, u64, u64);

struct Search<'a> {
    cache: &'a DeviceCache,
    want: &'a Want,
    idle: &'a Idle,
}

impl DeviceCache {
    /// The addresses of the cheapest whole slots that hold the request, if there are any.
    pub(super) fn cheapest_window(&self, want: &Want, idle: &Idle) -> Option<Range<u64>> {
        let arena = &self.pools[self.pools[want.pool].arena(want.class, want.stream)?];
        let (search, mut best) = (Search { cache: self, want, idle }, None);
        for (id, gap) in self.unmapped_gaps(arena) {
            if gap.end - gap.start >= want.rounded_bytes
                && let (base, page_bytes) = self.range_of(id)
                && page_bytes == idle.page_bytes
            {
                best = best.into_iter().chain(search.in_gap(gap, base)).min();
            }
        }
        best.map(|(_, start, end)| start..end)
    }

    /// Each run of free and unmapped blocks that has an unmapped one, with the first of those.
    pub(super) fn unmapped_gaps(
        &self,
        arena: &Arena,
    ) -> impl Iterator<Item = (BlockId, Range<u64>)> {
        let mut seen_to = 0;
        arena.unmapped.iter().filter_map(move |(&address, &id)| {
            let gap = (address >= seen_to).then(|| self.gap_around(id))?;
            seen_to = gap.end;
            Some((id, gap))
        })
    }

    fn gap_around(&self, id: BlockId) -> Range<u64> {
        let blocks = &self.blocks;
        let first = blocks.in_state(blocks[id].lower, State::Free).unwrap_or(id);
        let is_open = |&id: &BlockId| matches!(blocks[id].state, State::Free | State::Unmapped);
        let last = blocks.upwards(id).take_while(is_open).last().unwrap_or(id);
        blocks[first].address..blocks[last].end()
    }
}

impl Search<'_> {
    /// An alias of a page that is in use cannot be unmapped now, so such aliases cut the gap up.
    fn in_gap(&self, gap: Range<u64>, base: u64) -> Option<Window> {
        let aliases = self.cache.compact.aliases.range(gap.clone());
        let blocked = aliases.filter(|(_, alias)| self.idle.home_of(alias.handle).is_none());
        let ends = blocked.map(|(&address, _)| address).chain([gap.end]);
        let stretches = ends.scan(gap.start, |start, end| {
            Some(std::mem::replace(start, end + self.idle.page_bytes)..end)
        });
        let long =
            stretches.filter(|stretch| stretch.start + self.want.rounded_bytes <= stretch.end);
        long.filter_map(|stretch| self.in_stretch(stretch, base)).min()
    }

    fn in_stretch(&self, mut stretch: Range<u64>, base: u64) -> Option<Window> {
        let (pages, aliases) = (&self.cache.pages, &self.cache.compact.aliases);
        let (size_bytes, page_bytes) = (self.want.rounded_bytes, self.idle.page_bytes);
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
            let (slot, (home, stream)) = (slot_of(address), self.idle.home_of(alias.handle)?);
            costs[slot] = if stream == self.want.stream { MOVE_BACK_COST } else { WAIT_COST };
            let twins = last_slots.insert(alias.handle, slot).into_iter();
            for twin in twins.chain((first..stretch.end).contains(&home).then(|| slot_of(home))) {
                let least = &mut least_starts[slot.max(twin)];
                *least = (slot.min(twin) + 1).max(*least);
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
