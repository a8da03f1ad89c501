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

struct Plan {
    page_bytes: u64,
    idle: Idle,
    /// By slot.
    moves: Vec<Move>,
}

impl Plan {
    fn new_bytes(&self) -> u64 {
        self.moves.iter().filter(|step| step.from.is_none()).count() as u64 * self.page_bytes
    }

    /// The runs of consecutive pages among these, which are in ascending order.
    fn runs(&self, addresses: impl Iterator<Item = u64>) -> Vec<Range<u64>> {
        let mut runs: Vec<Range<u64>> = Vec::new();
        for address in addresses {
            match runs.last_mut().filter(|run| run.end == address) {
                Some(run) => run.end += self.page_bytes,
                None => runs.push(address..address + self.page_bytes),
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
        self.drop_surplus_aliases(driver)?;
        let page_bytes = self.page_bytes(facts);
        self.compact.page_sizes |= 1 << page_bytes.ilog2();
        if !self.compact.page_sizes.is_power_of_two() && want.purpose == Purpose::Ordinary {
            self.release_misfits(driver, page_bytes)?;
        }
        let mut took_slack = false;
        let grown = self.try_moving(driver, want, page_bytes, Some(&mut took_slack));
        // Slack is a luxury, which the device need not have room for.
        if took_slack && grown == Err(DeviceError::OutOfMemory) && !self.returns.has_mappings() {
            return self.try_moving(driver, want, page_bytes, None);
        }
        grown
    }

    /// Without `took_slack` to tell, it takes none.
    fn try_moving(
        &mut self,
        driver: &mut Driver<'_>,
        want: &Want,
        page_bytes: u64,
        mut took_slack: Option<&mut bool>,
    ) -> DeviceResult<Growth> {
        let mut new_range = None;
        let mut attempt = |cache: &mut Self, driver: &mut Driver<'_>| {
            let mut may_wait = !cache.pools.is_capturing();
            loop {
                let idle = cache.idle_pages(want, page_bytes, may_wait);
                let Some(window) = cache.cheapest_window(want, &idle) else {
                    if new_range.is_some() {
                        return Ok(Err(Refusal::Driver));
                    }
                    new_range = Some(cache.reserve_range(driver, want, page_bytes)?);
                    continue;
                };
                let slack_bytes = took_slack.as_deref_mut().map_or(0, |took_slack| {
                    let slack_bytes = cache.slack_bytes(want, idle.size_bytes());
                    *took_slack = slack_bytes >= page_bytes;
                    slack_bytes
                });
                let plan = cache.plan(
                    want,
                    window,
                    Plan { page_bytes, idle, moves: Vec::new() },
                    slack_bytes,
                );
                if plan.new_bytes() > 0 && !cache.has_room_for(plan.new_bytes()) {
                    return Ok(Err(Refusal::Limit));
                }
                if cache.order_after_owners(driver, want, &plan)? {
                    let handles = cache.map_all(driver, &plan)?;
                    return Ok(cache.enter(want, &plan, handles).ok_or(Refusal::Driver));
                }
                may_wait = false;
            }
        };
        let grown = attempt(self, driver);
        if !matches!(grown, Ok(Ok(_))) {
            new_range.inspect(|&range| self.return_range_if_unused(range));
            // Whatever the driver will not take back now stays queued.
            let _ = self.flush_returns(driver);
        }
        grown
    }

    fn plan(&self, want: &Want, window: Range<u64>, mut plan: Plan, slack_bytes: u64) -> Plan {
        let page_bytes = plan.page_bytes;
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
        for owner in plan.owners().into_iter().filter(|&owner| is_private || owner != want.stream) {
            let api = driver.home()?;
            if api.capture_status(want.stream)?.is_some() {
                return Ok(false);
            }
            let capture = match owner != want.stream && api.may_have_vanished(owner) {
                true => Err(DeviceError::InvalidHandle),
                false => api.capture_status(owner),
            };
            let ordered = capture.and_then(|capture| match capture {
                None if is_private => api.synchronize_stream(owner).map(|()| true),
                None => self.uses.order(driver, owner, want.stream).map(|()| true),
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
        let size_bytes = plan.page_bytes;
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
        let size_bytes = plan.page_bytes;
        for (step, handle) in plan.moves.iter().zip(handles) {
            self.pages.insert(step.slot, handle);
            let Some(from) = step.from else { continue };
            self.pages.remove(&from);
            self.compact.aliases.remove(&step.slot);
            self.compact.aliases.insert(from, Alias { handle, size_bytes });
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
