//! The pages that could move now.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::cache::blocks::BlockId;
use crate::cache::pools::PoolSlot;
use crate::cache::{DeviceCache, Driver, Want};
use crate::device::PhysicalHandle;
use crate::{SizeClass, Stream};

/// The whole pages inside one free block.
#[derive(Clone, Debug)]
pub(super) struct IdleRun {
    pub pages: Range<u64>,
    pub block: BlockId,
    pub stream: Stream,
}

pub(super) struct Idle {
    pub page_bytes: u64,
    /// By address.
    runs: Vec<IdleRun>,
    /// Each page's address and stream, if there are aliases to ask about. Never iterated.
    homes: FxHashMap<PhysicalHandle, (u64, Stream)>,
}

impl Idle {
    pub fn around(&self, address: u64) -> Option<&IdleRun> {
        let after = self.runs.partition_point(|run| run.pages.start <= address);
        self.runs[..after].last().filter(|run| address < run.pages.end)
    }

    #[inline]
    pub fn home_of(&self, handle: PhysicalHandle) -> Option<(u64, Stream)> {
        self.homes.get(&handle).copied()
    }

    pub fn size_bytes(&self) -> u64 {
        self.runs.iter().map(|run| run.pages.end - run.pages.start).sum()
    }

    /// Whether the request's stream has too few, and others have some.
    pub fn must_borrow_for(&self, want: &Want) -> bool {
        let own = self.runs.iter().filter(|run| run.stream == want.stream);
        let own_bytes: u64 = own.map(|run| run.pages.end - run.pages.start).sum();
        own_bytes < want.rounded_bytes.min(self.size_bytes())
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
}

impl DeviceCache {
    /// The free blocks of the default pool that have pages and may hold a whole one of this size.
    /// Private pools keep their pages, since graphs and checkpoints know their addresses.
    pub(super) fn roomy_blocks(&self, page_bytes: u64) -> impl Iterator<Item = BlockId> {
        let pool = &self.pools[PoolSlot::DEFAULT];
        let arenas = pool.arenas(SizeClass::Small).chain(pool.arenas(SizeClass::Large));
        let free =
            arenas.flat_map(move |arena| self.pools[arena].free.at_least(&self.blocks, page_bytes));
        free.filter(|&id| self.blocks[id].is_expandable)
    }

    pub(super) fn idle_pages(
        &self,
        driver: &Driver<'_>,
        want: &Want,
        page_bytes: u64,
        may_wait: bool,
    ) -> Idle {
        let mut idle = Idle { page_bytes, runs: Vec::new(), homes: FxHashMap::default() };
        // A private pool takes a page only once its last work has finished.
        if want.pool != PoolSlot::DEFAULT && !may_wait {
            return idle;
        }
        idle.runs.extend(self.roomy_blocks(page_bytes).filter_map(|block| {
            let stream = self.pools[self.blocks[block].arena].stream;
            let has_size =
                self.compact.page_sizes.is_power_of_two() || self.range_of(block).1 == page_bytes;
            let can_move = has_size
                && (stream == want.stream
                    || (may_wait && !driver.anywhere().may_have_vanished(stream)));
            Some(IdleRun { pages: self.whole_pages(block).filter(|_| can_move)?, block, stream })
        }));
        idle.runs.sort_unstable_by_key(|run| run.pages.start);
        if !self.compact.aliases.is_empty() {
            idle.homes.reserve((idle.size_bytes() / page_bytes) as usize);
            for run in &idle.runs {
                let pages = self.pages.range(run.pages.clone());
                idle.homes.extend(pages.map(|(&address, &handle)| (handle, (address, run.stream))));
            }
        }
        idle
    }
}
