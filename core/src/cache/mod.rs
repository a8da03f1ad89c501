//! Everything that the allocator knows about one device, behind that device's lock.
//!
//! ```text
//!  pool ─┬─ small ─ arena per stream
//!        └─ large ─ arena per stream ─┬─ free index: its free blocks, by size
//!                                     └─ segments:   [ held │ free │ pending │ held │ unmapped ]
//!
//!  a block:   Free ──allocate──▶ Allocated ──free──▶ Pending ──events finish──▶ Free
//!                                    └───────free, with no other stream involved──▲
//! ```
//!
//! [`transitions`] moves blocks between those states. Which block serves a request, and when memory
//! comes from the driver or goes back, is the back end's business: see [`native`],
//! [`driver_pool`] and [`compact`].

mod blocks;
mod checkpoint;
mod compact;
mod driver;
mod driver_pool;
mod free_index;
mod gauge;
mod held;
mod inspect;
mod ledger;
mod limit;
mod native;
mod pending;
mod pools;
mod ranges;
mod returns;
mod teardown;
mod transitions;
mod want;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use blocks::{BlockId, Blocks, Marks};
use compact::{CompactBooks, Guarded};
pub(crate) use driver::Driver;
use driver_pool::DriverPoolBooks;
use held::Held;
use ledger::Ledger;
use limit::Limit;
use pending::StreamUses;
use pools::{PoolSlot, Pools};
use returns::Returns;
use want::{Supply, Want};

use crate::device::{DeviceResult, PhysicalHandle};
use crate::settings::{MAX_REQUEST_BYTES, Rules};
use crate::{
    Allocation, DeviceId, Error, PoolId, PoolOptions, Refusal, Request, Result, Route,
    SegmentSource, Settings, SizeClass, Stream, Tag,
};

/// One driver allocation, or the reserved addresses of an expandable segment.
#[derive(Clone, Debug)]
struct Segment {
    first: BlockId,
    origin: Origin,
    counts_as_oversize: bool,
    tag: Tag,
}

/// Where a segment's memory came from, and so how it goes back.
#[derive(Clone, Debug)]
enum Origin {
    Plain,
    Custom(Arc<dyn SegmentSource>),
    /// An expandable segment, with pages of this size.
    Pages(u64),
    /// The driver's pool, in the order of this stream.
    DriverPool(Stream),
    Guarded(Guarded),
}

/// Aligned so that threads on different devices never share a cache line.
#[derive(Clone, Debug)]
#[repr(align(64))]
pub(crate) struct DeviceCache {
    device: DeviceId,
    settings: Settings,
    /// Always `settings.rules()`.
    rules: Rules,
    /// Always what `settings` and `has_virtual_memory` say.
    supply: Supply,
    has_virtual_memory: bool,
    blocks: Blocks,
    held: Held,
    /// By start address.
    segments: BTreeMap<u64, Segment>,
    /// The memory behind each mapped page, by the page's address.
    pages: BTreeMap<u64, PhysicalHandle>,
    compact: CompactBooks,
    driver_pool: DriverPoolBooks,
    pools: Pools,
    uses: StreamUses,
    limit: Limit,
    pub ledger: Ledger,
    returns: Returns,
    last_serial: u32,
    segments_made: u32,
    /// Counts searches of the default large pool while garbage collection is on.
    collector_clock: u32,
}

impl DeviceCache {
    pub fn new(device: DeviceId, settings: &Settings, has_virtual_memory: bool) -> Self {
        let mut cache = Self {
            device,
            settings: settings.clone(),
            rules: settings.rules(),
            supply: Supply::of(settings, has_virtual_memory),
            has_virtual_memory,
            blocks: Blocks::default(),
            held: Held::new(),
            segments: BTreeMap::new(),
            pages: BTreeMap::new(),
            compact: CompactBooks::default(),
            driver_pool: DriverPoolBooks::default(),
            pools: Pools::new(),
            uses: StreamUses::default(),
            limit: Limit::of_bytes(None),
            ledger: Ledger::default(),
            returns: Returns::default(),
            last_serial: 0,
            segments_made: 0,
            collector_clock: 0,
        };
        cache.ledger.stats.max_split_size = settings.max_split_bytes;
        if let Some(fraction) = settings.memory_fraction() {
            cache.set_fraction(fraction);
        }
        cache
    }

    /// Serves a request that needs nothing of the driver, or else changes nothing.
    pub fn allocate_warm(&mut self, request: &Request) -> Option<Allocation> {
        let is_usual = (1..=MAX_REQUEST_BYTES).contains(&request.size_bytes);
        if !is_usual || self.uses.has_pending() || self.pools.is_routing() {
            return None;
        }
        let want = self.want(request, PoolSlot::DEFAULT);
        let id = self.best_fit(&want).filter(|_| !self.is_near_bound(&want))?;
        self.count_search(&want);
        Some(self.hand_out(id, self.size_to_take(id, &want, false), want.requested_bytes, want.tag))
    }

    /// Frees a block if that needs nothing of the driver, and says whether it did.
    pub fn free_warm(&mut self, address: u64, serial: Option<u32>) -> bool {
        let id = self.held.find(&self.blocks, address).filter(|&id| self.has_serial(id, serial));
        let Some(id) = id.filter(|&id| !self.blocks[id].marks.has(Marks::NEEDS_DRIVER)) else {
            return false;
        };
        self.take_back(id);
        self.make_reusable(id);
        true
    }

    pub fn allocate(&mut self, driver: &mut Driver<'_>, request: &Request) -> Result<Allocation> {
        let stream = request.stream.stream;
        if request.size_bytes > MAX_REQUEST_BYTES {
            let want = self.want(request, PoolSlot::DEFAULT);
            return Err(self.out_of_memory(&want, Refusal::AbsurdSize, None));
        }
        if self.uses.has_pending() {
            self.poll_before_request(driver, stream);
        }
        let pool = self.route(driver, request)?;
        let want = self.want(request, pool);
        self.count_search(&want);
        let frugal =
            if self.is_near_bound(&want) { self.place_frugally(driver, &want)? } else { None };
        let (id, is_transient) = match frugal.or_else(|| self.best_fit(&want)) {
            Some(id) => (id, false),
            None => self.obtain(driver, &want)?,
        };
        let size_bytes = self.size_to_take(id, &want, is_transient);
        let allocation = self.hand_out(id, size_bytes, want.requested_bytes, want.tag);
        self.blocks[id].marks.set(Marks::TRANSIENT, is_transient);
        Ok(allocation)
    }

    /// Frees the block at `address`, provided that it has the given serial number.
    pub fn free(
        &mut self,
        driver: &mut Driver<'_>,
        address: u64,
        serial: Option<u32>,
    ) -> Result<()> {
        let id = self.held.find(&self.blocks, address).filter(|&id| self.has_serial(id, serial));
        let id = id.ok_or_else(|| self.not_held(address, serial))?;
        self.take_back(id);
        if self.blocks[id].marks.has(Marks::STREAM_USES) {
            self.defer_free(driver, id);
        } else {
            self.complete_free(driver, id);
        }
        Ok(())
    }

    /// Returns a block that no stream uses any more to the cache.
    fn complete_free(&mut self, driver: &mut Driver<'_>, id: BlockId) {
        let is_transient = self.blocks[id].marks.has(Marks::TRANSIENT);
        let merged = self.make_reusable(id);
        if is_transient {
            self.release_transient(driver, merged);
        }
    }

    /// Releases what it can: from one pool that nobody holds, or else from all.
    pub fn empty(&mut self, driver: &mut Driver<'_>, only: Option<PoolId>) -> DeviceResult<()> {
        let released = match only {
            // The call is then not about this device, which must stay untouched.
            Some(pool) if !self.pools.find(pool).is_some_and(|at| self.pools[at].is_retired) => {
                return Ok(());
            }
            Some(pool) => self.release_retired_pool(driver, pool),
            None => self.release_all(driver),
        };
        self.return_spare_events();
        self.end_quarantine(0);
        released.and(self.flush_returns(driver))
    }

    fn flush_returns(&mut self, driver: &mut Driver<'_>) -> DeviceResult<()> {
        self.returns.flush(driver, &mut self.uses, self.pools.is_capturing())
    }

    pub fn set_settings(&mut self, settings: &Settings) {
        (self.settings, self.rules) = (settings.clone(), settings.rules());
        self.supply = Supply::of(settings, self.has_virtual_memory);
    }

    pub fn set_limit(&mut self, limit_bytes: Option<u64>) {
        self.limit = Limit::of_bytes(limit_bytes);
    }

    pub fn set_fraction(&mut self, fraction: f64) {
        let is_limit = fraction < 1.0 || self.rules.whole_device_fraction_is_a_limit;
        self.limit = if is_limit { Limit::of_fraction(fraction) } else { Limit::of_bytes(None) };
    }

    pub fn limit_bytes(&mut self, driver: &mut Driver<'_>) -> DeviceResult<Option<u64>> {
        self.limit.resolve(driver)
    }

    pub fn equivalent_limits(&self) -> RangeInclusive<u64> {
        self.limit.equivalent()
    }

    pub fn check_no_scope(&self, pool: PoolId) -> Result<()> {
        if self.pools.has_scope(pool) {
            return Err(Error::ScopeAlreadyOpen { pool, device: self.device });
        }
        Ok(())
    }

    pub fn open_scope(&mut self, pool: PoolId, options: &PoolOptions, route: Route) -> Result<()> {
        self.check_no_scope(pool)?;
        let slot = self.pools.attach(pool, options);
        self.pools.open_scope(slot, route);
        Ok(())
    }

    pub fn close_scope(&mut self, pool: PoolId) -> Result<()> {
        if !self.pools.has_scope(pool) {
            return Err(Error::ScopeNotOpen { pool, device: self.device });
        }
        self.pools.close_scope(pool);
        Ok(())
    }

    /// Brings back what is left on this device of a pool whose id is in use again.
    pub fn revive_pool(&mut self, pool: PoolId, options: &PoolOptions) {
        if self.pools.find(pool).is_some() {
            self.pools.attach(pool, options);
        }
    }

    pub fn retire_pool(&mut self, pool: PoolId) {
        self.pools.retire(pool);
    }

    #[inline]
    fn route(&self, driver: &mut Driver<'_>, request: &Request) -> DeviceResult<PoolSlot> {
        if self.pools.is_routing() {
            self.pools.route(driver, request, self.rules.newest_scope_wins)
        } else {
            Ok(PoolSlot::DEFAULT)
        }
    }

    #[inline(always)]
    fn want(&self, request: &Request, pool: PoolSlot) -> Want {
        let rounded_bytes = self.settings.rounded_bytes(request.size_bytes);
        let needs_segments = pool != PoolSlot::DEFAULT && {
            // Free pages merge, so an unsplit block of them could be all that the pool has.
            let options = &self.pools[pool].options;
            options.source.is_some() || (options.no_split && self.supply == Supply::MovedPages)
        };
        Want {
            requested_bytes: request.size_bytes,
            rounded_bytes,
            class: SizeClass::of(rounded_bytes),
            stream: request.stream.stream,
            pool,
            supply: if needs_segments { Supply::Segment } else { self.supply },
            purpose: request.purpose,
            tag: request.tag,
        }
    }

    fn has_serial(&self, id: BlockId, serial: Option<u32>) -> bool {
        serial.is_none_or(|serial| self.blocks[id].stamp == serial)
    }

    #[cold]
    fn not_held(&self, address: u64, serial: Option<u32>) -> Error {
        match serial {
            Some(_) => Error::StaleBlock { address },
            None => Error::UnknownAddress { device: self.device, address },
        }
    }

    /// The block, in any state, that covers an address.
    fn block_covering(&self, address: u64) -> Option<BlockId> {
        let (_, segment) = self.segments.range(..=address).next_back()?;
        self.blocks.upwards(segment.first).find(|&id| address < self.blocks[id].end())
    }
}
