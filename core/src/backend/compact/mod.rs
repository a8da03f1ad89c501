//! The `compact` back end: addresses cost nothing, so it saves physical pages alone.
//!
//! A request that hits the cache is served by best fit. One that misses gets a window of addresses
//! ([`window`]), and idle pages from anywhere in the default pool ([`idle`]) are moved under it
//! ([`moves`]). New pages are made only when those run out, or as [`slack`].
//!
//! ```text
//!  before   │ live │ A  B │ live │ C │ live │ ·  ·  · │     A, B, C: idle pages
//!  after    │ live │ a  b │ live │ c │ live │ A  B  C │     a, b, c: their aliases
//! ```
//!
//! A page that moves stays mapped where it was, as an *alias* ([`aliases`]). So nothing waits for
//! an unmap, and moving the page back needs no driver call. The heap knows a page at one address
//! only, and counts the addresses of its aliases as unmapped.
//!
//! Close to the limit, blocks are placed to touch as few pages as possible ([`near_limit`]).

mod aliases;
mod idle;
mod moves;
mod near_limit;
mod slack;
mod window;

use aliases::Aliases;
use idle::IdlePages;
use moves::{MoveError, Plan};
use near_limit::NearLimit;
use slack::Slack;

use super::growth::{self, Attempt, GrowError};
use super::native::Native;
use super::page_size::{CachedSizes, DeviceSizes, USUAL_PAGE_BYTES};
use super::{Policy, flush, retry};
use crate::Purpose;
use crate::device::{DeviceError, DeviceResult};
use crate::driver::Driver;
use crate::heap::{AllocParams, BlockId, Heap, PoolSlot};

/// With less memory than this, pages are as small as the device allows.
const SMALL_DEVICE_BYTES: u64 = 8 << 30;

#[derive(Clone, Debug, Default)]
pub struct Compact {
    sizes: CachedSizes,
    aliases: Aliases,
    slack: Slack,
    near_limit: NearLimit,
    /// A request was refused although the live blocks left room for it. From then on pages are
    /// small and no slack is taken.
    has_met_pressure: bool,
}

/// Whether the request's pool gets `native`'s segments. Free pages merge, so under `no_split` one
/// request would take all that the pool has.
#[inline(always)]
fn is_plain(heap: &Heap, params: &AllocParams) -> bool {
    params.pool != PoolSlot::DEFAULT
        && (heap.has_custom_source(params) || heap.pools[params.pool].options.no_split)
}

impl Compact {
    /// The limit, or the device's size if that is less.
    fn bound_bytes(&self, heap: &Heap) -> u64 {
        let total_bytes = self.sizes.0.map_or(u64::MAX, |sizes| sizes.total_bytes);
        heap.limit.bytes().unwrap_or(u64::MAX).min(total_bytes)
    }

    fn page_bytes(&self, heap: &Heap, sizes: DeviceSizes) -> u64 {
        let is_small = self.bound_bytes(heap) < SMALL_DEVICE_BYTES
            && heap.settings.compact_page_bytes.is_none();
        if self.has_met_pressure || is_small {
            (USUAL_PAGE_BYTES / 2).next_multiple_of(sizes.granularity_bytes)
        } else {
            self.sizes.largest_page_bytes(&heap.settings)
        }
    }

    /// Makes a free block for the request out of idle pages, and new ones where those run out.
    fn make_block(
        &mut self,
        heap: &mut Heap,
        driver: &Driver,
        params: &AllocParams,
    ) -> Result<BlockId, GrowError> {
        let sizes = self.sizes.get(driver)?;
        if params.rounded_bytes > sizes.total_bytes {
            return Err(DeviceError::OutOfMemory.into());
        }
        self.aliases.unmap_surplus(heap, driver, params.stream)?;
        let page_bytes = self.page_bytes(heap, sizes);
        if heap.has_had_pages_other_than(page_bytes) && params.purpose == Purpose::Ordinary {
            self.release_other_sizes(heap, driver, page_bytes)?;
        }
        let mut new_range = None;
        self.fill_cheapest_window(heap, driver, params, page_bytes, &mut new_range).inspect_err(
            |_| {
                new_range.inspect(|&range| heap.release_range_if_unused(range));
                heap.try_flush_release_queue(driver);
            },
        )
    }

    /// Starts again without other streams' pages, or without slack, if either is denied.
    fn fill_cheapest_window(
        &mut self,
        heap: &mut Heap,
        driver: &Driver,
        params: &AllocParams,
        page_bytes: u64,
        new_range: &mut Option<BlockId>,
    ) -> Result<BlockId, GrowError> {
        let (mut may_wait, mut may_take_slack) = (!heap.pools.is_capturing(), true);
        let mut may_reclaim = params.pool == PoolSlot::DEFAULT;
        loop {
            let idle = IdlePages::find(heap, driver, &self.aliases, params, page_bytes, may_wait);
            if std::mem::take(&mut may_reclaim) && idle.needs_other_streams(params) {
                let plan = Plan::reclaim(heap, &self.aliases, params, idle);
                if let Err(MoveError::Grow(error)) = self.move_pages(heap, driver, params, &plan) {
                    return Err(error);
                }
                match self.find_free(heap, params, params.pool) {
                    Some(id) => return Ok(id),
                    None => continue,
                }
            }
            let Some(window) = window::cheapest(heap, &self.aliases, params, &idle) else {
                if new_range.is_some() {
                    return Err(DeviceError::OutOfMemory.into());
                }
                *new_range = Some(heap.reserve_range(driver, params, page_bytes)?);
                continue;
            };
            let bound_bytes = self.bound_bytes(heap);
            if may_wait {
                self.near_limit.update(heap, params, &idle, bound_bytes);
            }
            let slack_bytes = self.slack.allowance(heap, params, idle.size_bytes(), bound_bytes)
                * u64::from(may_take_slack && !self.has_met_pressure);
            let plan = Plan::fill(heap, &self.aliases, params, window, idle, slack_bytes);
            match self.move_pages(heap, driver, params, &plan) {
                Ok(block) => return Ok(block.ok_or(DeviceError::OutOfMemory)?),
                Err(MoveError::CannotWait) => may_wait = false,
                Err(MoveError::Grow(GrowError::Device(DeviceError::OutOfMemory)))
                    if slack_bytes >= page_bytes && !heap.release_queue.has_mappings() =>
                {
                    may_take_slack = false;
                }
                Err(MoveError::Grow(error)) => return Err(error),
            }
        }
    }

    fn move_pages(
        &mut self,
        heap: &mut Heap,
        driver: &Driver,
        params: &AllocParams,
        plan: &Plan,
    ) -> Result<Option<BlockId>, MoveError> {
        let block = plan.execute(heap, driver, &mut self.aliases, params)?;
        self.slack.count_remapped(plan.remapped_bytes());
        self.near_limit.measure_available(heap, driver);
        Ok(block)
    }

    /// Idle pages of a size that is no longer used cannot move, so they go back to the driver.
    fn release_other_sizes(
        &mut self,
        heap: &mut Heap,
        driver: &Driver,
        page_bytes: u64,
    ) -> DeviceResult {
        let is_other =
            |&id: &BlockId| heap.range_of(id).1 != page_bytes && heap.whole_pages(id).is_some();
        let others: Vec<_> = idle::free_blocks(heap, page_bytes / 2).filter(is_other).collect();
        if others.is_empty() || heap.pools.is_capturing() {
            return Ok(());
        }
        self.release(heap, driver, &others).and(heap.flush_release_queue(driver))
    }
}

impl Policy for Compact {
    #[inline(always)]
    fn find_free(&self, heap: &Heap, params: &AllocParams, pool: PoolSlot) -> Option<BlockId> {
        if is_plain(heap, params) {
            return Native::PLAIN.find_free(heap, params, pool);
        }
        heap.arena_for(params, pool)?.free.first_fit(&heap.blocks, params.rounded_bytes)
    }

    #[inline(always)]
    fn places(&self, heap: &Heap, params: &AllocParams) -> bool {
        self.near_limit.applies_to(heap, params)
    }

    /// A free block that starts where the request touches the fewest pages, if it can have them.
    fn place(
        &mut self,
        heap: &mut Heap,
        driver: &Driver,
        params: &AllocParams,
    ) -> DeviceResult<Option<BlockId>> {
        if !self.places(heap, params)
            || heap.pools.is_capturing()
            || heap.release_queue.has_mappings()
        {
            return Ok(None);
        }
        heap.limit.resolve(driver)?;
        self.aliases.unmap_surplus(heap, driver, params.stream)?;
        let sizes = self.sizes.get(driver)?;
        let page_bytes = self.page_bytes(heap, sizes);
        let idle = IdlePages::find(heap, driver, &self.aliases, params, page_bytes, true);
        self.near_limit.update(heap, params, &idle, self.bound_bytes(heap));
        let Some((address, window)) = near_limit::best_place(heap, &self.aliases, params, &idle)
        else {
            return Ok(None);
        };
        let in_the_way: Vec<_> = idle.aliases_in_the_way(&self.aliases, window.clone()).collect();
        self.aliases.unmap(heap, driver, &in_the_way)?;
        let plan = Plan::fill(heap, &self.aliases, params, window, idle, 0);
        match self.move_pages(heap, driver, params, &plan) {
            Ok(_) => Ok(heap.block_covering(address).map(|id| heap.split_free_at(id, address))),
            Err(MoveError::Grow(GrowError::Device(error))) if error != DeviceError::OutOfMemory => {
                Err(error)
            }
            Err(_) => Ok(None),
        }
    }

    #[inline(always)]
    fn should_split(&self, heap: &Heap, params: &AllocParams, id: BlockId) -> bool {
        !is_plain(heap, params) || Native::PLAIN.should_split(heap, params, id)
    }

    fn grow(&mut self, heap: &mut Heap, driver: &Driver, params: &AllocParams) -> Attempt {
        if is_plain(heap, params) {
            return { Native::PLAIN }.grow(heap, driver, params);
        }
        growth::make_room(heap, driver, true)?;
        growth::outcome(self.make_block(heap, driver, params), params.rounded_bytes)
    }

    fn most_growth_bytes(&self, heap: &Heap, params: &AllocParams) -> u64 {
        if is_plain(heap, params) {
            return Native::PLAIN.most_growth_bytes(heap, params);
        }
        params.rounded_bytes.next_multiple_of(self.sizes.largest_page_bytes(&heap.settings))
    }

    fn obtain(&mut self, heap: &mut Heap, driver: &Driver, params: &AllocParams) -> Attempt {
        retry::obtain(self, heap, driver, params, |compact, heap| {
            let needed_bytes = heap.accounting.active_bytes() + params.rounded_bytes;
            compact.has_met_pressure |= needed_bytes <= compact.bound_bytes(heap);
        })
    }

    fn release(&mut self, heap: &mut Heap, driver: &Driver, free: &[BlockId]) -> DeviceResult {
        // A page's memory returns to the device only once all its aliases are unmapped too.
        heap.release_blocks(driver, free, Heap::release_segment, |heap| {
            self.aliases.release_all(heap);
            heap.release_unused_ranges();
        })
    }

    fn flush(&mut self, heap: &mut Heap, driver: &Driver) -> DeviceResult {
        self.slack = Slack::default();
        let released = flush::release_default_pool(self, heap, driver);
        released.and(flush::release_retired_pools(self, heap, driver))
    }

    fn release_spares(&mut self, heap: &mut Heap) {
        self.aliases.put_back_events(heap);
        heap.release_spare_events();
    }

    fn tear_down(&mut self, heap: &mut Heap, driver: &Driver) {
        self.release_spares(heap);
        let is_idle = heap.wait_for_teardown(driver, false);
        if is_idle {
            self.aliases.release_all(heap);
        }
        heap.release_all_segments(is_idle, |_, _| {});
    }

    fn check_invariants(&self, heap: &Heap) {
        assert_eq!(heap.backend_segments().next(), None, "compact has only the heap's segments");
        self.aliases.check_invariants(heap);
        heap.check_invariants(0);
    }
}
