//! Placement for the last stretch before the bound, where slivers decide whether a job fits.
//!
//! A *sliver* is the free part of a page that a live block has. Near the bound a large request goes
//! against whichever live block lets it touch the fewest other pages, even if the cache has a block
//! for it elsewhere or aliases are in the way. That costs moves and waits, and uses slivers up.
//!
//! ```text
//!  pages      │       │       │       │       │       │
//!  best fit   │ live  │ request ██············│ live ··················    two more pages
//!  frugal     │ live  │·······················│ live request ██········    one more
//! ```

use std::collections::BTreeSet;
use std::ops::Range;

use super::Alias;
use super::idle::Idle;
use super::moves::Filled;
use crate::cache::blocks::{BlockId, State};
use crate::cache::pools::{Arena, PoolSlot};
use crate::cache::returns::Resource;
use crate::cache::{DeviceCache, Driver, Supply, Want};
use crate::device::{DeviceError, DeviceResult};
use crate::{Purpose, SizeClass};

/// A shorter stretch ends before the slivers are used up, and a longer one gains nothing.
const STRETCH_PAGES: u64 = 256;

/// Where a block could go. The least is the best.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Spot {
    /// The pages that no live block has yet.
    touched_bytes: u64,
    needs_wait: bool,
    gap_bytes: u64,
    address: u64,
    /// The slots that it covers.
    window: (u64, u64),
}

impl DeviceCache {
    #[inline]
    pub(in crate::cache) fn is_near_bound(&self, want: &Want) -> bool {
        self.compact.frugal_from_bytes.is_some_and(|from_bytes| {
            self.ledger.active_bytes() + want.rounded_bytes > from_bytes
                && (want.class, want.pool) == (SizeClass::Large, PoolSlot::DEFAULT)
                && want.supply == Supply::MovedPages
        })
    }

    /// Sets where the stretch begins. A job has none until twice its slivers would have failed it.
    pub(super) fn review_bound(&mut self, want: &Want, idle: &Idle) {
        let bound_bytes = self.bound_bytes().min(self.compact.reach_bytes.unwrap_or(u64::MAX));
        let pinned_bytes = self.committed_bytes() - idle.size_bytes();
        let is_at_risk = || {
            let arenas = self.pools[PoolSlot::DEFAULT].arenas(SizeClass::Large);
            let free = arenas.flat_map(|arena| self.pools[arena].free.at_least(&self.blocks, 0));
            let free_bytes: u64 = free.map(|id| self.blocks[id].size_bytes).sum();
            let sliver_bytes = free_bytes.saturating_sub(idle.size_bytes());
            pinned_bytes + want.rounded_bytes + sliver_bytes > bound_bytes
        };
        let has_stretch = self.compact.frugal_from_bytes.is_some();
        if has_stretch || (pinned_bytes > bound_bytes / 2 && is_at_risk()) {
            let unusable_bytes = pinned_bytes.saturating_sub(self.ledger.active_bytes());
            let stretch_bytes = unusable_bytes + STRETCH_PAGES * idle.page_bytes;
            self.compact.frugal_from_bytes = Some(bound_bytes.saturating_sub(stretch_bytes));
        }
    }

    /// A free block that starts at the best spot, if there is one and it can be given pages.
    #[cold]
    pub(in crate::cache) fn place_frugally(
        &mut self,
        driver: &mut Driver<'_>,
        want: &Want,
    ) -> DeviceResult<Option<BlockId>> {
        let is_ordinary = want.purpose == Purpose::Ordinary;
        if !is_ordinary || self.pools.is_capturing() || self.returns.has_mappings() {
            return Ok(None);
        }
        self.limit.resolve(driver)?;
        self.drop_surplus_aliases(driver, want)?;
        let facts = self.compact.facts(driver)?;
        let idle = self.idle_pages(driver, want, self.page_bytes(facts), true);
        self.review_bound(want, &idle);
        let Some(Spot { address, window: (start, end), .. }) = self.best_spot(want, &idle) else {
            return Ok(None);
        };
        self.clear_window(driver, start..end, &idle)?;
        match self.fill(driver, want, start..end, idle, 0) {
            Ok(Filled::Done(_)) => {
                Ok(self.block_covering(address).map(|id| self.split_free_at(id, address)))
            }
            Ok(_) | Err(DeviceError::OutOfMemory) => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn best_spot(&self, want: &Want, idle: &Idle) -> Option<Spot> {
        let arena = &self.pools[self.pools[want.pool].arena(want.class, want.stream)?];
        let size_bytes = want.rounded_bytes;
        let spots = self.gaps_for(arena, size_bytes).filter_map(|(id, gap)| {
            let (base, page_bytes) = self.range_of(id);
            let ends = [gap.start, gap.end - size_bytes].into_iter();
            let spot = |address| self.spot(address..address + size_bytes, &gap, base, idle);
            ends.filter(|_| page_bytes == idle.page_bytes).map(spot).min()
        });
        spots.min()
    }

    /// Each run of free and unmapped blocks that has room, with one of its blocks.
    fn gaps_for(
        &self,
        arena: &Arena,
        size_bytes: u64,
    ) -> impl Iterator<Item = (BlockId, Range<u64>)> {
        let blocks = &self.blocks;
        let is_unmapped = |side| blocks.in_state(side, State::Unmapped).is_some();
        let mapped = arena.free.at_least(blocks, size_bytes).filter_map(move |id| {
            let block = &blocks[id];
            let is_whole_gap = !is_unmapped(block.lower) && !is_unmapped(block.higher);
            (is_whole_gap && block.is_expandable).then(|| (id, block.address..block.end()))
        });
        self.unmapped_gaps(arena)
            .filter(move |(_, gap)| gap.end - gap.start >= size_bytes)
            .chain(mapped)
    }

    fn spot(&self, block: Range<u64>, gap: &Range<u64>, base: u64, idle: &Idle) -> Spot {
        let down = |address: u64| address - (address - base) % idle.page_bytes;
        let up = |address: u64| down(address + idle.page_bytes - 1);
        let (start, end) = (down(block.start), up(block.end));
        let mut in_the_way = self.aliases_in_the_way(start..end, idle);
        Spot {
            touched_bytes: end.min(down(gap.end)).saturating_sub(start.max(up(gap.start))),
            needs_wait: in_the_way.any(|(_, alias)| self.compact.epochs.may_be_in_use(&alias)),
            gap_bytes: gap.end - gap.start,
            address: block.start,
            window: (start, end),
        }
    }

    /// The aliases that the window cannot use: those of busy pages, and a page's second there.
    fn aliases_in_the_way(
        &self,
        window: Range<u64>,
        idle: &Idle,
    ) -> impl Iterator<Item = (u64, Alias)> {
        let mut homes = BTreeSet::new();
        let aliases = self.compact.aliases.range(window.clone());
        aliases.map(|(&address, &alias)| (address, alias)).filter(move |(_, alias)| {
            let home = idle.home_of(alias.handle);
            !home.is_some_and(|(home, _)| !window.contains(&home) && homes.insert(home))
        })
    }

    fn clear_window(
        &mut self,
        driver: &mut Driver<'_>,
        window: Range<u64>,
        idle: &Idle,
    ) -> DeviceResult<()> {
        let in_the_way: Vec<_> = self.aliases_in_the_way(window, idle).collect();
        if in_the_way.iter().any(|(_, alias)| self.compact.epochs.may_be_in_use(alias)) {
            self.finish_epoch(driver)?;
        }
        for (address, Alias { size_bytes, .. }) in in_the_way {
            self.compact.aliases.remove(&address);
            self.returns.push(Resource::Mapping { address, size_bytes });
        }
        self.flush_returns(driver)
    }
}
