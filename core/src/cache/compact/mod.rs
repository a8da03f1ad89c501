//! The `compact` back end: addresses are free, so only physical pages count.
//!
//! A request that hits the cache is served as under expandable segments. One that misses gets a
//! window of addresses, and idle pages from anywhere in the default pool are moved under it.
//!
//! ```text
//!  before   │ live │ A  B │ live │ C │ live │ ·  ·  · │     A, B, C: idle pages
//!  after    │ live │ a  b │ live │ c │ live │ A  B  C │     a, b, c: their aliases
//! ```
//!
//! A page that moves stays mapped where it was, as an *alias*. So nothing waits for an unmap, and
//! moving the page back is bookkeeping alone: a step that repeats soon makes no driver call. A page
//! is in the books at one address only, and everywhere else its slot counts as unmapped.

mod aliases;
mod frugal;
mod guard;
mod idle;
mod moves;
mod window;

use std::collections::{BTreeMap, VecDeque};

use aliases::{Alias, Epochs};
pub(super) use guard::Guarded;

use super::blocks::BlockId;
use super::native::{Growth, PRIVATE_ORDER};
use super::pools::PoolSlot;
use super::returns::Resource;
use super::{DeviceCache, Driver, Supply, Want};
use crate::device::DeviceResult;
use crate::{Error, Result, Settings};

/// The driver charges for each page whatever its size, and each run of live blocks wastes about one.
const USUAL_PAGE_BYTES: u64 = 4 << 20;
/// Within a bound under this, pages are as small as the device allows.
const ROOMY_BYTES: u64 = 8 << 30;
const DEFAULT_SLACK: f64 = 0.02;
/// Slack is earned: a byte of it for this many that had to be mapped anew.
const MOVED_BYTES_PER_SLACK_BYTE: u64 = 128;

#[derive(Clone, Copy, Debug)]
struct DeviceFacts {
    granularity_bytes: u64,
    total_bytes: u64,
}

#[derive(Clone, Debug, Default)]
pub(super) struct CompactBooks {
    /// Asked for once, so that a move needs no driver call.
    facts: Option<DeviceFacts>,
    /// By address. Each lies in an unmapped block.
    aliases: BTreeMap<u64, Alias>,
    /// A request that smaller pages might have saved was refused, so pages are small from now on.
    has_met_pressure: bool,
    /// Each size that pages have had, as a bit.
    page_sizes: u64,
    /// The most that any miss could not have done without, and what has been mapped anew, since the last flush.
    peak_demand_bytes: u64,
    moved_bytes: u64,
    /// What we held and the device had free together, when we last held more than ever. The
    /// device's size overstates it by the context and by other processes.
    reach_bytes: Option<u64>,
    reach_measured_at_bytes: u64,
    epochs: Epochs,
    /// Once this much is active, requests are placed [frugally](frugal).
    frugal_from_bytes: Option<u64>,
    /// The addresses of freed guarded blocks, oldest first, kept so that nothing is mapped there.
    quarantine: VecDeque<Resource>,
}

impl CompactBooks {
    pub fn largest_page_bytes(&self, settings: &Settings) -> u64 {
        let page_bytes = settings.compact_page_bytes.unwrap_or(USUAL_PAGE_BYTES);
        page_bytes.next_multiple_of(self.facts.map_or(1, |facts| facts.granularity_bytes))
    }

    pub fn forget_demand(&mut self) {
        (self.peak_demand_bytes, self.moved_bytes) = (0, 0);
    }

    fn facts(&mut self, driver: &mut Driver<'_>) -> DeviceResult<DeviceFacts> {
        if let Some(facts) = self.facts {
            return Ok(facts);
        }
        let granularity_bytes = driver.virtual_memory()?.granularity_bytes()?.max(1);
        let total_bytes = driver.home()?.memory_info()?.total_bytes;
        Ok(*self.facts.insert(DeviceFacts { granularity_bytes, total_bytes }))
    }
}

impl DeviceCache {
    pub(super) fn is_compact(&self) -> bool {
        matches!(self.supply, Supply::MovedPages | Supply::Guarded)
    }

    /// Like `native`'s steps, but it searches again after each, and an open scope stops none.
    pub(super) fn obtain_compact(
        &mut self,
        driver: &mut Driver<'_>,
        want: &Want,
    ) -> Result<(BlockId, bool)> {
        let mut growth = self.grow(driver, want)?;
        growth = growth.or_else(|refusal| self.borrow(want).ok_or(refusal));
        let mut flushed = Ok(());
        if growth.is_err() && !self.pools.is_capturing() && self.uses.has_pending() {
            flushed = self.wait_for_pending(driver, None);
            growth = self.search_or_grow(driver, want)?;
        }
        if growth.is_err() {
            let needed_bytes = self.ledger.active_bytes() + want.rounded_bytes;
            self.compact.has_met_pressure |= needed_bytes <= self.bound_bytes();
            flushed = flushed.and(self.release_for(driver, want)).and(self.flush_returns(driver));
            self.ledger.stats.num_alloc_retries += 1;
            growth = self.search_or_grow(driver, want)?;
        }
        match growth {
            Ok(id) => {
                let is_default = self.pools[self.blocks[id].arena].pool == PoolSlot::DEFAULT;
                Ok((id, want.supply == Supply::Guarded && is_default))
            }
            Err(refusal) => {
                Err(flushed.map_or_else(Error::Device, |()| self.fail(driver, want, refusal)))
            }
        }
    }

    fn search_or_grow(&mut self, driver: &mut Driver<'_>, want: &Want) -> DeviceResult<Growth> {
        self.best_fit(want).map_or_else(|| self.grow(driver, want), |id| Ok(Ok(id)))
    }

    /// Releases all that a flush does, and the idle memory of the request's own pool.
    fn release_for(&mut self, driver: &mut Driver<'_>, want: &Want) -> DeviceResult<()> {
        let released = self.release_all(driver);
        if want.pool == PoolSlot::DEFAULT
            || self.pools[want.pool].serves_graphs
            || self.pools.is_capturing()
        {
            return released;
        }
        released.and(self.release_pool(driver, want.pool, PRIVATE_ORDER))
    }

    fn bound_bytes(&self) -> u64 {
        let total_bytes = self.compact.facts.map_or(u64::MAX, |facts| facts.total_bytes);
        self.limit.bytes().unwrap_or(u64::MAX).min(total_bytes)
    }

    /// A job's growth takes a few dozen readings. One that fails is left for the next time.
    fn measure_reach(&mut self, driver: &mut Driver<'_>) {
        let (committed_bytes, books) = (self.committed_bytes(), &mut self.compact);
        if committed_bytes > books.reach_measured_at_bytes + books.reach_measured_at_bytes / 16
            && let Ok(memory) = driver.home().and_then(|api| api.memory_info())
        {
            books.reach_bytes = Some(committed_bytes + memory.free_bytes);
            books.reach_measured_at_bytes = committed_bytes;
        }
    }

    fn page_bytes(&self, facts: DeviceFacts) -> u64 {
        let is_cramped =
            self.bound_bytes() < ROOMY_BYTES && self.settings.compact_page_bytes.is_none();
        if self.compact.has_met_pressure || is_cramped {
            (USUAL_PAGE_BYTES / 2).next_multiple_of(facts.granularity_bytes)
        } else {
            self.compact.largest_page_bytes(&self.settings)
        }
    }

    /// Idle pages of a size that is no longer used cannot move, so they go back to the driver.
    fn release_misfits(&mut self, driver: &mut Driver<'_>, page_bytes: u64) -> DeviceResult<()> {
        let is_misfit =
            |&id: &BlockId| self.range_of(id).1 != page_bytes && self.whole_pages(id).is_some();
        let misfits: Vec<_> = self.roomy_blocks(page_bytes / 2).filter(is_misfit).collect();
        if misfits.is_empty() || self.pools.is_capturing() {
            return Ok(());
        }
        self.release_blocks(driver, &misfits).and(self.flush_returns(driver))
    }

    /// How much may be taken from the driver for this request while idle pages would do.
    fn slack_bytes(&mut self, want: &Want, idle_bytes: u64) -> u64 {
        let (committed_bytes, bound_bytes) = (self.committed_bytes(), self.bound_bytes());
        let books = &mut self.compact;
        let demand_bytes = committed_bytes - idle_bytes + want.rounded_bytes;
        books.peak_demand_bytes = books.peak_demand_bytes.max(demand_bytes);
        let share_bytes = |share: f64| (books.peak_demand_bytes as f64 * share) as u64;
        let share = self.settings.slack.unwrap_or(DEFAULT_SLACK);
        // A user who asks for more than the default wants it at once.
        let earned_bytes =
            share_bytes(share - DEFAULT_SLACK) + books.moved_bytes / MOVED_BYTES_PER_SLACK_BYTE;
        let slack_bytes = earned_bytes.min(share_bytes(share));
        let room_bytes = (books.peak_demand_bytes + slack_bytes)
            .min(bound_bytes)
            .saturating_sub(committed_bytes);
        // Demand overstates a request that starts in a page which is there, so it alone grows nothing.
        if books.has_met_pressure { 0 } else { room_bytes.min(slack_bytes) }
    }
}
