//! Moving pages under a window. A [`Plan`] says which page goes to each slot. Executing it makes
//! the driver calls, which can fail, and only then changes the heap.

use std::collections::BTreeSet;
use std::ops::Range;

use super::aliases::Aliases;
use super::idle::IdlePages;
use crate::backend::growth::{GrowError, check_limit};
use crate::device::{DeviceError, DeviceResult, PhysicalHandle};
use crate::driver::Driver;
use crate::heap::{AllocParams, BlockId, Heap, PoolSlot, Resource};

/// How one slot, which is a page's worth of addresses, gets its page.
#[derive(Clone, Copy, Debug)]
struct Move {
    slot: u64,
    /// The page's present address. `None` for a new one.
    from: Option<u64>,
    /// Whether the slot is an alias of that page already.
    is_mapped: bool,
}

pub enum MoveError {
    /// A stream that would have to wait, or be waited for, is being captured.
    CannotWait,
    Grow(GrowError),
}

impl From<DeviceError> for MoveError {
    fn from(error: DeviceError) -> Self {
        Self::Grow(error.into())
    }
}

pub struct Plan {
    idle: IdlePages,
    /// By slot.
    moves: Vec<Move>,
}

impl Plan {
    /// Gives each slot of the window a page. Up to `slack_bytes` are new though idle ones would do.
    pub fn fill(
        heap: &Heap,
        aliases: &Aliases,
        params: &AllocParams,
        window: Range<u64>,
        idle: IdlePages,
        slack_bytes: u64,
    ) -> Self {
        let page_bytes = idle.page_bytes;
        let slots = (0..(window.end - window.start) / page_bytes)
            .map(|slot| window.start + slot * page_bytes);
        let moves = slots.filter(|slot| !heap.pages.contains_key(slot)).map(|slot| {
            let page = aliases.by_address.get(&slot).and_then(|alias| idle.locate(alias.handle));
            Move { slot, from: page.map(|(address, _)| address), is_mapped: page.is_some() }
        });
        let mut moves: Vec<_> = moves.collect();
        let taken: BTreeSet<_> = moves.iter().filter_map(|step| step.from).collect();
        let spare = idle.in_order_for(params.stream);
        let spare = spare.filter(|page| !window.contains(page) && !taken.contains(page));
        let unfilled = moves.iter_mut().filter(|step| step.from.is_none());
        for (step, page) in unfilled.skip((slack_bytes / page_bytes) as usize).zip(spare) {
            step.from = Some(page);
        }
        Self { idle, moves }
    }

    /// Takes back all the pages that the request's stream lost to others and that are idle there.
    /// That maps nothing, and one wait then serves many requests.
    pub fn reclaim(heap: &Heap, aliases: &Aliases, params: &AllocParams, idle: IdlePages) -> Self {
        let (mut moves, mut taken, mut base) = (Vec::new(), BTreeSet::new(), None);
        let arena = heap.arena_for(params, params.pool);
        for &id in arena.iter().flat_map(|arena| arena.unmapped.values()) {
            let block = &heap.blocks[id];
            for (&slot, alias) in aliases.by_address.range(block.address..block.end()) {
                // All the slots of a plan lie in one segment.
                if let Some((from, stream)) = idle.locate(alias.handle)
                    && stream != params.stream
                    && *base.get_or_insert(heap.range_of(id).0) == heap.range_of(id).0
                    && taken.insert(from)
                {
                    moves.push(Move { slot, from: Some(from), is_mapped: true });
                }
            }
        }
        Self { idle, moves }
    }

    /// Returns the free block that the last slot became part of, if the plan has any slots.
    pub fn execute(
        &self,
        heap: &mut Heap,
        driver: &Driver,
        aliases: &mut Aliases,
        params: &AllocParams,
    ) -> Result<Option<BlockId>, MoveError> {
        let new_bytes = self.bytes_where(|step| step.from.is_none());
        if new_bytes > 0 {
            check_limit(heap, new_bytes).map_err(MoveError::Grow)?;
        }
        self.wait_for_owners(heap, driver, params)?;
        let handles = self.map(heap, driver)?;
        Ok(self.update_heap(heap, aliases, params, handles))
    }

    /// The pages that move and need a new mapping.
    pub fn remapped_bytes(&self) -> u64 {
        self.bytes_where(|step| step.from.is_some() && !step.is_mapped)
    }

    fn bytes_where(&self, counts: impl Fn(&Move) -> bool) -> u64 {
        self.moves.iter().filter(|step| counts(step)).count() as u64 * self.idle.page_bytes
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

    /// Makes the request's stream wait for the streams that lose pages. A private pool's graph may
    /// be launched on any stream, so for one of those the host waits.
    fn wait_for_owners(
        &self,
        heap: &mut Heap,
        driver: &Driver,
        params: &AllocParams,
    ) -> Result<(), MoveError> {
        let is_private = params.pool != PoolSlot::DEFAULT;
        let sources = self.moves.iter().filter_map(|step| self.idle.run_at(step.from?));
        let owners: BTreeSet<_> = sources.map(|run| run.stream).collect();
        for owner in owners.into_iter().filter(|&owner| is_private || owner != params.stream) {
            let api = driver.device()?;
            if api.capture_status(params.stream)?.is_some() {
                return Err(MoveError::CannotWait);
            }
            let waited = match api.capture_status(owner) {
                // An event recorded there would become part of the graph.
                Ok(Some(_)) => return Err(MoveError::CannotWait),
                Ok(None) => heap.events.record_after_users(driver, owner).and_then(|event| {
                    heap.events.put_back(heap.device, event);
                    match is_private {
                        true => driver.device()?.synchronize_event(event),
                        false => driver.device()?.stream_wait_event(params.stream, event),
                    }
                }),
                Err(error) => Err(error),
            };
            match waited {
                // The stream was destroyed, but its work may still run.
                Err(DeviceError::InvalidHandle) => api.synchronize_device()?,
                other => other?,
            }
        }
        Ok(())
    }

    /// Returns each move's page, mapped at its slot. A failure undoes the calls that succeeded.
    fn map(&self, heap: &mut Heap, driver: &Driver) -> DeviceResult<Vec<PhysicalHandle>> {
        let size_bytes = self.idle.page_bytes;
        let (mut handles, mut mapped) = (Vec::with_capacity(self.moves.len()), Vec::new());
        let mut calls = || {
            for step in &self.moves {
                handles.push(match step.from.and_then(|from| heap.pages.get(&from)) {
                    Some(&handle) => handle,
                    None => driver.virtual_memory()?.create_physical(size_bytes)?,
                });
            }
            for (step, &handle) in self.moves.iter().zip(&handles).filter(|it| !it.0.is_mapped) {
                driver.virtual_memory()?.map(step.slot, size_bytes, handle)?;
                mapped.push(step.slot);
            }
            let grant = |run: Range<u64>| {
                driver.virtual_memory()?.grant_access(run.start, run.end - run.start)
            };
            self.runs(mapped.iter().copied()).into_iter().try_for_each(grant)
        };
        if let Err(error) = calls() {
            for address in mapped {
                heap.release_queue.push(Resource::Mapping { address, size_bytes });
            }
            for (_, handle) in self.moves.iter().zip(handles).filter(|it| it.0.from.is_none()) {
                heap.release_queue.push(Resource::Physical { handle, size_bytes });
            }
            heap.try_flush_release_queue(driver);
            return Err(error);
        }
        heap.accounting.stats.num_device_alloc += u64::from(!mapped.is_empty());
        Ok(handles)
    }

    fn update_heap(
        &self,
        heap: &mut Heap,
        aliases: &mut Aliases,
        params: &AllocParams,
        handles: Vec<PhysicalHandle>,
    ) -> Option<BlockId> {
        for (step, handle) in self.moves.iter().zip(handles) {
            heap.pages.insert(step.slot, handle);
            if let Some(from) = step.from {
                heap.pages.remove(&from);
                aliases.page_moved(from, step.slot, handle, self.idle.page_bytes);
            }
        }
        let sources: BTreeSet<_> = self.moves.iter().filter_map(|step| step.from).collect();
        // From the top down, since a block that is split keeps its id for its lower part.
        for mut run in self.runs(sources.into_iter()).into_iter().rev() {
            // Where two segments touch, one run of pages can span two free blocks.
            while !run.is_empty() {
                let idle = self.idle.run_at(run.end - 1)?;
                let pages = run.start.max(idle.pages.start)..run.end;
                heap.mark_unmapped(idle.block, &pages);
                run.end = pages.start;
            }
        }
        let mut merged = None;
        for run in self.runs(self.moves.iter().map(|step| step.slot)) {
            let arena = heap.arena_for(params, params.pool)?;
            let (_, &unmapped) = arena.unmapped.range(..=run.start).next_back()?;
            merged = Some(heap.mark_mapped(unmapped, &run, params.tag));
        }
        merged
    }
}
