//! The `native` back end: PyTorch's placement and out-of-memory decisions.

mod expandable;
mod release;
mod search;
mod segments;

pub(super) use release::PRIVATE_ORDER;

use super::blocks::BlockId;
use super::pools::PoolSlot;
use super::{DeviceCache, Driver, Supply, Want};
use crate::device::{DeviceError, DeviceResult};
use crate::settings::{ALIGNMENT_BYTES, MAX_REQUEST_BYTES};
use crate::{Action, Error, Event, Purpose, Refusal, Request, Result, SizeClass, Stream};

/// A free block that fits, or what refused to supply one.
pub(super) type Growth = Result<BlockId, Refusal>;

impl DeviceCache {
    /// Finds a block for a request that the cache missed, taking ever more costly steps. The flag
    /// says that its memory is to go back to the driver after use.
    #[cold]
    pub(super) fn obtain(
        &mut self,
        driver: &mut Driver<'_>,
        want: &Want,
    ) -> Result<(BlockId, bool)> {
        let want =
            &match self.limit.resolve(driver).and_then(|_| self.uses_driver_pool(driver, want)) {
                Ok(true) => Want { supply: Supply::DriverPool, ..*want },
                Ok(false) => *want,
                Err(DeviceError::OutOfMemory) => {
                    return Err(self.fail(driver, want, Refusal::Driver));
                }
                Err(error) => return Err(error.into()),
            };
        if want.purpose == Purpose::Workspace {
            let before_bytes = self.ledger.stats.reserved_bytes.all.current;
            let id =
                self.grow(driver, want)?.map_err(|refusal| self.fail(driver, want, refusal))?;
            let has_added = self.ledger.stats.reserved_bytes.all.current > before_bytes;
            return Ok((id, has_added && want.pool == PoolSlot::DEFAULT));
        }
        if self.is_compact() {
            return self.obtain_compact(driver, want);
        }
        self.collect_garbage();
        let mut growth = self.grow(driver, want)?;
        if self.rules.borrows_before_flushing {
            growth = growth.or_else(|refusal| self.borrow(want).ok_or(refusal));
        }
        if growth.is_err() && self.release_oversize(want) {
            growth = self.grow(driver, want)?;
        }
        let mut flushed = Ok(());
        if growth.is_err() && !self.pools.is_routing() {
            flushed = self.release_all(driver).and(self.flush_returns(driver));
            self.ledger.stats.num_alloc_retries += 1;
            // Like PyTorch, do not search again, though the flush may have freed a block that fits.
            growth = self.grow(driver, want)?;
        }
        if !self.rules.borrows_before_flushing {
            growth = growth.or_else(|refusal| self.borrow(want).ok_or(refusal));
        }
        let flushed = flushed.and(self.flush_returns(driver));
        match growth {
            Ok(id) => {
                let is_lent = self.pools[self.blocks[id].arena].pool != want.pool;
                Ok((id, want.supply == Supply::DriverPool && !is_lent))
            }
            // After a failed flush, lack of memory is not the cause that the caller needs to see.
            Err(refusal) => {
                Err(flushed.map_or_else(Error::Device, |()| self.fail(driver, want, refusal)))
            }
        }
    }

    /// The largest workspace that this stream can get without releasing anything.
    pub fn workspace_offer(&mut self, driver: &mut Driver<'_>, request: &Request) -> Result<u64> {
        let pool = self.route(driver, request)?;
        let free_bytes = driver.home()?.memory_info()?.free_bytes;
        let mut room_bytes = free_bytes.saturating_sub(self.settings.workspace_headroom_bytes);
        if let Some(limit_bytes) = self.limit.resolve(driver)? {
            room_bytes = room_bytes.min(limit_bytes.saturating_sub(self.committed_bytes()));
        }
        let bound_bytes = self.settings.max_workspace_bytes.min(MAX_REQUEST_BYTES);
        let want = |size_bytes: u64| {
            let size_bytes = size_bytes.min(bound_bytes);
            let size_bytes =
                size_bytes - size_bytes % self.settings.rounding_step_bytes(size_bytes);
            self.want(&Request { size_bytes, ..*request }, pool)
        };
        // Sizes cost the most just above a step, so try each step that lies under the room.
        let steps =
            [SizeClass::Large, SizeClass::Small].map(|class| self.settings.page_bytes(class));
        let fresh = steps.map(|step| room_bytes - room_bytes % step).into_iter().chain([1 << 20]);
        let fresh = fresh.map(want).filter(|want| self.most_growth_bytes(want) <= room_bytes);
        let cached = self.largest_free_bytes(pool, request.stream.stream).map(want);
        // A pending free can complete before the request, and lead the search to an unfit block.
        let cached =
            cached.filter(|want| !self.uses.has_pending() && self.best_fit(want).is_some());
        Ok(fresh.chain(cached).map(|want| want.requested_bytes).max().unwrap_or(0))
    }

    fn largest_free_bytes(&self, pool: PoolSlot, stream: Stream) -> impl Iterator<Item = u64> {
        let arena = self.pools[pool].arena(SizeClass::Large, stream);
        let largest = arena.and_then(|id| self.pools[id].free.at_least(&self.blocks, 0).last());
        largest.map(|id| self.blocks[id].size_bytes.max(ALIGNMENT_BYTES)).into_iter()
    }

    fn most_growth_bytes(&self, want: &Want) -> u64 {
        if let Supply::MovedPages | Supply::Guarded = want.supply {
            return want
                .rounded_bytes
                .next_multiple_of(self.compact.largest_page_bytes(&self.settings));
        }
        let segment_bytes = self.settings.segment_bytes(want.rounded_bytes);
        let page_bytes =
            if want.is_expandable() { self.settings.page_bytes(want.class) } else { 1 };
        segment_bytes.max(want.rounded_bytes.div_ceil(page_bytes).saturating_mul(page_bytes))
    }

    /// What counts against the limit. As in PyTorch, idle memory in the driver's pool does not.
    pub(super) fn committed_bytes(&self) -> u64 {
        let reserved_bytes = self.ledger.stats.reserved_bytes.all.current;
        reserved_bytes - self.driver_pool.idle_bytes() + self.returns.memory_bytes()
    }

    pub(super) fn segment_bytes(&self, want: &Want) -> u64 {
        match want.supply {
            Supply::DriverPool | Supply::MovedPages | Supply::Guarded => want.rounded_bytes,
            Supply::Segment | Supply::Pages => self.settings.segment_bytes(want.rounded_bytes),
        }
    }

    pub(super) fn grow(&mut self, driver: &mut Driver<'_>, want: &Want) -> DeviceResult<Growth> {
        // Pages cannot be mapped over ones that failed to unmap; other leftovers only take room.
        let returned = self.flush_returns(driver);
        if matches!(want.supply, Supply::Pages | Supply::MovedPages) && self.returns.has_mappings()
        {
            returned?;
        }
        // Like PyTorch, test the size of a plain segment even when pages will be mapped instead.
        let segment_bytes = self.segment_bytes(want);
        let grown = match want.supply {
            Supply::MovedPages => self.move_pages(driver, want),
            Supply::Guarded => self.add_guarded_segment(driver, want),
            _ if !self.has_room_for(segment_bytes) => Ok(Err(Refusal::Limit)),
            Supply::Segment => self.add_plain_segment(driver, want, segment_bytes).map(Ok),
            Supply::Pages => self.grow_expandable(driver, want).map(Ok),
            Supply::DriverPool => self.add_driver_pool_segment(driver, want).map(Ok),
        };
        match grown {
            Err(DeviceError::OutOfMemory) => Ok(Err(Refusal::Driver)),
            other => other,
        }
    }

    pub(super) fn has_room_for(&mut self, size_bytes: u64) -> bool {
        self.limit.allows(self.committed_bytes().saturating_add(size_bytes))
    }

    /// The error for a refused request. Only an ordinary one is counted and recorded.
    pub(super) fn fail(&mut self, driver: &mut Driver<'_>, want: &Want, refusal: Refusal) -> Error {
        let memory = match driver.home() {
            // Other processes have left no room even for a context.
            Err(DeviceError::OutOfMemory) if self.segments_made == 0 => None,
            entered => match entered.and_then(|api| api.memory_info()) {
                Ok(memory) => Some(memory),
                Err(error) => return error.into(),
            },
        };
        if want.purpose == Purpose::Ordinary {
            self.ledger.stats.num_ooms += 1;
            self.ledger.record(Event {
                action: Action::Oom,
                address: memory.map_or(0, |memory| memory.free_bytes),
                size_bytes: want.rounded_bytes,
                stream: want.stream,
                pool: self.pools[want.pool].id,
                tag: want.tag,
            });
        }
        self.out_of_memory(want, refusal, memory)
    }
}
