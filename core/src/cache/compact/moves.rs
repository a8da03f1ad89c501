//! Putting pages under a window: a plan, then the driver calls, which can fail, then the books.

use std::collections::BTreeSet;
use std::ops::Range;

use super::Alias;
use super::idle::Idle;
use crate::cache::blocks::BlockId;
use crate::cache::native::Growth;
use crate::cache::pools::PoolSlot;
use crate::cache::returns::Resource;
use crate::cache::{DeviceCache, Driver, Want};
use crate::device::{DeviceError, DeviceResult, PhysicalHandle};
use crate::{Purpose, Refusal, Stream};

/// How one slot of the window gets its page.
#[derive(Clone, Copy, Debug)]
struct Move {
    slot: u64,
    /// Where the page is in the books. `None` for a new one.
    from: Option<u64>,
    /// Whether the slot is an alias of that page already.
    is_mapped: bool,
}

pub(super) enum Filled {
    /// With the free block that the window became, unless it had all its pages.
    Done(Option<BlockId>),
    OverLimit,
    /// Pages would come from a stream that cannot be waited for now.
    MustNotWait,
}

struct Plan {
    idle: Idle,
    /// By slot.
    moves: Vec<Move>,
}

impl Plan {
    fn new_bytes(&self) -> u64 {
        self.moves.iter().filter(|step| step.from.is_none()).count() as u64 * self.idle.page_bytes
    }

    /// The runs of consecutive pages among these, which are in ascending order.
    fn runs(&self, addresses: impl Iterator<Item = u64>) -> Vec<Range<u64>> {
        let mut runs: Vec<Range<u64>> = Vec::new();
        for address in addresses {
            match runs.last_mut().filter(|run| run.end == address) {
                Some(run) => run.end += self.idle.page_bytes,
                None => runs.push(address..address + self.idle.page_bytes),
            }
        }
        runs
    }

    /// The streams that lose pages.
    fn owners(&self) -> BTreeSet<Stream> {
        let sources = self.moves.iter().filter_map(|step| self.idle.around(step.from?));
        sources.map(|run| run.stream).collect()
    }
}

impl DeviceCache {
    /// Makes a free block for the request out of idle pages, and new ones where they run out.
    pub(in crate::cache) fn move_pages(
        &mut self,
        driver: &mut Driver<'_>,
        want: &Want,
    ) -> DeviceResult<Growth> {
        let facts = self.compact.facts(driver)?;
        if want.rounded_bytes > facts.total_bytes {
            return Ok(Err(Refusal::Driver));
        }
        self.drop_surplus_aliases(driver, want)?;
        let page_bytes = self.page_bytes(facts);
        self.compact.page_sizes |= 1 << page_bytes.ilog2();
        if !self.compact.page_sizes.is_power_of_two() && want.purpose == Purpose::Ordinary {
            self.release_misfits(driver, page_bytes)?;
        }
        let mut new_range = None;
        let grown = self.find_and_fill(driver, want, page_bytes, &mut new_range);
        if !matches!(grown, Ok(Ok(_))) {
            new_range.inspect(|&range| self.return_range_if_unused(range));
            // Whatever the driver will not take back now stays queued.
            let _ = self.flush_returns(driver);
        }
        grown
    }

    /// Tries the cheapest window, and again with less each time that something is denied.
    fn find_and_fill(
        &mut self,
        driver: &mut Driver<'_>,
        want: &Want,
        page_bytes: u64,
        new_range: &mut Option<BlockId>,
    ) -> DeviceResult<Growth> {
        let (mut may_wait, mut may_take_slack) = (!self.pools.is_capturing(), true);
        let mut may_call_home = want.pool == PoolSlot::DEFAULT;
        loop {
            let idle = self.idle_pages(driver, want, page_bytes, may_wait);
            if std::mem::take(&mut may_call_home) && idle.must_borrow_for(want) {
                self.call_pages_home(driver, want, idle)?;
                match self.best_fit(want) {
                    Some(id) => return Ok(Ok(id)),
                    None => continue,
                }
            }
            let Some(window) = self.cheapest_window(want, &idle) else {
                if new_range.is_some() {
                    return Ok(Err(Refusal::Driver));
                }
                *new_range = Some(self.reserve_range(driver, want, page_bytes)?);
                continue;
            };
            if may_wait {
                self.review_bound(want, &idle);
            }
            let slack_bytes = self.slack_bytes(want, idle.size_bytes()) * u64::from(may_take_slack);
            match self.fill(driver, want, window, idle, slack_bytes) {
                Ok(Filled::Done(block)) => return Ok(block.ok_or(Refusal::Driver)),
                Ok(Filled::OverLimit) => return Ok(Err(Refusal::Limit)),
                Ok(Filled::MustNotWait) => may_wait = false,
                // Slack is a luxury, which the device need not have room for.
                Err(DeviceError::OutOfMemory)
                    if slack_bytes >= page_bytes && !self.returns.has_mappings() =>
                {
                    may_take_slack = false;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Takes back all the pages that the request's stream lost to others and that lie idle there.
    /// That maps nothing, and one wait then does for many requests.
    fn call_pages_home(
        &mut self,
        driver: &mut Driver<'_>,
        want: &Want,
        idle: Idle,
    ) -> DeviceResult<()> {
        let arena = self.pools[want.pool].arena(want.class, want.stream);
        let (mut moves, mut homes, mut base) = (Vec::new(), BTreeSet::new(), None);
        for &id in arena.iter().flat_map(|&arena| self.pools[arena].unmapped.values()) {
            let block = &self.blocks[id];
            for (&slot, alias) in self.compact.aliases.range(block.address..block.end()) {
                // A plan is for one range.
                if let Some((home, stream)) = idle.home_of(alias.handle)
                    && stream != want.stream
                    && *base.get_or_insert(self.range_of(id).0) == self.range_of(id).0
                    && homes.insert(home)
                {
                    moves.push(Move { slot, from: Some(home), is_mapped: true });
                }
            }
        }
        self.carry_out(driver, want, &Plan { idle, moves }).map(drop)
    }

    /// Gives each slot of the window a page. Up to `slack_bytes` are new though idle ones would do.
    pub(super) fn fill(
        &mut self,
        driver: &mut Driver<'_>,
        want: &Want,
        window: Range<u64>,
        idle: Idle,
        slack_bytes: u64,
    ) -> DeviceResult<Filled> {
        let plan = self.plan(want, window, idle, slack_bytes);
        self.carry_out(driver, want, &plan)
    }

    fn carry_out(
        &mut self,
        driver: &mut Driver<'_>,
        want: &Want,
        plan: &Plan,
    ) -> DeviceResult<Filled> {
        if plan.new_bytes() > 0 && !self.has_room_for(plan.new_bytes()) {
            return Ok(Filled::OverLimit);
        }
        if !self.order_after_owners(driver, want, plan)? {
            return Ok(Filled::MustNotWait);
        }
        let handles = self.map_all(driver, plan).inspect_err(|_| {
            // Whatever the driver will not take back now stays queued.
            let _ = self.flush_returns(driver);
        })?;
        let block = self.enter(want, plan, handles);
        self.measure_reach(driver);
        Ok(Filled::Done(block))
    }

    fn plan(&self, want: &Want, window: Range<u64>, idle: Idle, slack_bytes: u64) -> Plan {
        let page_bytes = idle.page_bytes;
        let mut plan = Plan { idle, moves: Vec::new() };
        let slots = (0..(window.end - window.start) / page_bytes)
            .map(|slot| window.start + slot * page_bytes);
        let moves = slots.filter(|slot| !self.pages.contains_key(slot)).map(|slot| {
            let alias = self.compact.aliases.get(&slot);
            let from =
                alias.and_then(|alias| plan.idle.home_of(alias.handle)).map(|(home, _)| home);
            Move { slot, from, is_mapped: from.is_some() }
        });
        plan.moves = moves.collect();
        let spoken_for: BTreeSet<_> = plan.moves.iter().filter_map(|step| step.from).collect();
        let spare = plan.idle.in_order_for(want.stream);
        let spare = spare.filter(|page| !window.contains(page) && !spoken_for.contains(page));
        let unfilled = plan.moves.iter_mut().filter(|step| step.from.is_none());
        for (step, page) in unfilled.skip((slack_bytes / page_bytes) as usize).zip(spare) {
            step.from = Some(page);
        }
        plan
    }

    /// Makes the request's stream wait for the streams that lose pages. Returns false if one of
    /// them is being captured, where an event would become part of the graph.
    fn order_after_owners(
        &mut self,
        driver: &mut Driver<'_>,
        want: &Want,
        plan: &Plan,
    ) -> DeviceResult<bool> {
        // A pool's graph may be launched on any stream, so for a pool the host waits instead.
        let is_private = want.pool != PoolSlot::DEFAULT;
        let waiter = Some(want.stream).filter(|_| !is_private);
        for owner in plan.owners().into_iter().filter(|&owner| is_private || owner != want.stream) {
            let api = driver.home()?;
            if api.capture_status(want.stream)?.is_some() {
                return Ok(false);
            }
            let ordered = api.capture_status(owner).and_then(|capture| match capture {
                None => self.uses.order(driver, owner, waiter).map(|()| true),
                Some(_) => Ok(false),
            });
            match ordered {
                Ok(true) => {}
                // The stream was destroyed, but its work may still run.
                Err(DeviceError::InvalidHandle) => api.synchronize_device()?,
                other => return other,
            }
        }
        Ok(true)
    }

    /// Returns each move's page, mapped at its slot. After a failure, all is queued for return.
    fn map_all(
        &mut self,
        driver: &mut Driver<'_>,
        plan: &Plan,
    ) -> DeviceResult<Vec<PhysicalHandle>> {
        let size_bytes = plan.idle.page_bytes;
        let (mut handles, mut mapped) = (Vec::with_capacity(plan.moves.len()), Vec::new());
        let mut calls = || {
            for step in &plan.moves {
                handles.push(match step.from.and_then(|from| self.pages.get(&from)) {
                    Some(&handle) => handle,
                    None => driver.virtual_memory()?.create_physical(size_bytes)?,
                });
            }
            for (step, &handle) in
                plan.moves.iter().zip(&handles).filter(|(step, _)| !step.is_mapped)
            {
                driver.virtual_memory()?.map(step.slot, size_bytes, handle)?;
                mapped.push(step.slot);
            }
            let grant = |run: Range<u64>| {
                driver.virtual_memory()?.grant_access(run.start, run.end - run.start)
            };
            plan.runs(mapped.iter().copied()).into_iter().try_for_each(grant)
        };
        if let Err(error) = calls() {
            for address in mapped {
                self.returns.push(Resource::Mapping { address, size_bytes });
            }
            for (_, handle) in
                plan.moves.iter().zip(handles).filter(|(step, _)| step.from.is_none())
            {
                self.returns.push(Resource::Physical { handle, size_bytes });
            }
            return Err(error);
        }
        self.ledger.stats.num_device_alloc += u64::from(!mapped.is_empty());
        Ok(handles)
    }

    /// Moves the pages in the books, and returns the free block that the window became.
    fn enter(&mut self, want: &Want, plan: &Plan, handles: Vec<PhysicalHandle>) -> Option<BlockId> {
        let size_bytes = plan.idle.page_bytes;
        for (step, handle) in plan.moves.iter().zip(handles) {
            self.pages.insert(step.slot, handle);
            let Some(from) = step.from else { continue };
            self.pages.remove(&from);
            self.compact.aliases.remove(&step.slot);
            self.compact
                .aliases
                .insert(from, Alias { handle, size_bytes, epoch: self.compact.epochs.current });
            self.compact.moved_bytes += if step.is_mapped { 0 } else { size_bytes };
        }
        let sources: BTreeSet<_> = plan.moves.iter().filter_map(|step| step.from).collect();
        // From the top down, since a block that is cut keeps its id for its lower part.
        for mut run in plan.runs(sources.into_iter()).into_iter().rev() {
            // Neighbouring ranges can make one run of two blocks' pages.
            while !run.is_empty() {
                let idle = plan.idle.around(run.end - 1)?;
                let pages = run.start.max(idle.pages.start)..run.end;
                self.vacate(idle.block, &pages);
                run.end = pages.start;
            }
        }
        let arena = self.pools[want.pool].arena(want.class, want.stream)?;
        let mut merged = None;
        for run in plan.runs(plan.moves.iter().map(|step| step.slot)) {
            let (_, &unmapped) = self.pools[arena].unmapped.range(..=run.start).next_back()?;
            merged = Some(self.occupy(unmapped, &run, want.tag));
        }
        merged
    }
}
