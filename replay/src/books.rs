//! The allocator's state as a history itself states it, with no allocator run.
//!
//! That is enough under `compact`, where a block is never longer than its rounded request.

use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::RangeMap;
use vramsim_core::{
    Action, BlockInfo, BlockState, Bytes, PoolId, SegmentInfo, Settings, SizeClass,
};
use vramsim_core::{Stream, Tag};
use vramsim_traces::TraceEvent;

use super::ReplayError;
use super::recording::{MAX_DEVICE_BYTES, Recording};
use super::runner::DEVICE;

/// A guarded block has whole pages of this size, though its events name only the block.
const GUARD_PAGE_BYTES: u64 = 2 << 20;

/// The step that the memory behind a segment event is rounded up to.
pub(super) fn segment_step_bytes(settings: &Settings) -> u64 {
    if settings.guards_blocks() { GUARD_PAGE_BYTES } else { 1 }
}

/// An event, with its pool. A guarded block is taken to begin where its pages do.
#[derive(Clone, Copy, Debug)]
pub(super) struct Change {
    pub event: TraceEvent,
    pub pool: PoolId,
}

impl Change {
    fn extent(&self) -> Range<u64> {
        self.event.address..self.event.address.saturating_add(self.event.size_bytes)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Held {
    requested_bytes: u64,
    stack: Tag,
    pub is_pending: bool,
    /// The event that made it, unless it is older than the history.
    pub request: Option<usize>,
}

#[derive(Clone, Debug)]
pub(super) struct Books {
    pub settings: Settings,
    memory: RangeMap<u64, Stream>,
    /// The memory that is known to be a private pool's.
    pools: RangeMap<u64, PoolId>,
    pub blocks: BTreeMap<u64, Held>,
    pub reserved_bytes: u64,
    /// One of the two free events, if the history has none of it.
    skipped: Option<Action>,
}

impl Books {
    /// Undoes the history from its end. Returns the state at its start, and its events.
    pub fn at_start(recording: &Recording<'_>, settings: &Settings) -> (Self, Vec<Change>) {
        let mut books = Self {
            settings: settings.clone(),
            memory: RangeMap::new(),
            pools: RangeMap::new(),
            blocks: BTreeMap::new(),
            reserved_bytes: 0,
            skipped: recording.skipped,
        };
        recording.final_segments().iter().for_each(|segment| books.enter(segment));
        let undo = |event: &TraceEvent| {
            let mut change = books.change(*event, PoolId::DEFAULT);
            let lasting = books.later_pool_of(&change);
            change.pool = recording.snapshot.details_of(event).pool.or(lasting).unwrap_or_default();
            books.undo(&change);
            change
        };
        let mut changes: Vec<_> = recording.events.iter().rev().map(undo).collect();
        changes.reverse();
        books.reserved_bytes = books.memory.iter().map(|(run, _)| run.end - run.start).sum();
        (books, changes)
    }

    /// The pool that the memory has later on. Unmapped pages share a range with their neighbours.
    fn later_pool_of(&self, change: &Change) -> Option<PoolId> {
        let Range { start, end } = change.extent();
        match change.event.action {
            Action::Oom => None,
            Action::SegmentUnmap => self.pools.get(&start.wrapping_sub(1)).or(self.pools.get(&end)),
            _ => self.pools.get(&start),
        }
        .copied()
    }

    fn change(&self, mut event: TraceEvent, pool: PoolId) -> Change {
        let step_bytes = segment_step_bytes(&self.settings);
        if !matches!(event.action, Action::Oom | Action::Snapshot) {
            event.address -= event.address % step_bytes;
        }
        if matches!(event.action, Action::SegmentAlloc | Action::SegmentFree) {
            event.size_bytes = event.size_bytes.next_multiple_of(step_bytes);
        }
        Change { event, pool }
    }

    fn enter(&mut self, segment: &SegmentInfo) {
        let made = |action, address, size_bytes| {
            TraceEvent::new(action, address, size_bytes, segment.stream)
        };
        let whole = made(Action::SegmentAlloc, segment.address, segment.size_bytes);
        self.add_memory(&self.change(whole, segment.pool));
        for block in segment.blocks.iter().filter(|block| block.state != BlockState::Free) {
            let requested_bytes = block.requested_bytes.min(block.size_bytes).max(1);
            let mut event = made(Action::Alloc, block.address, requested_bytes);
            event.stack = block.tag;
            let is_pending = block.state == BlockState::PendingFree;
            self.add_block(&self.change(event, segment.pool).event, is_pending, None);
        }
    }

    fn add_memory(&mut self, change: &Change) {
        self.memory.insert(change.extent(), change.event.stream);
        if change.pool.is_private() {
            self.pools.insert(change.extent(), change.pool);
        }
    }

    fn remove_memory(&mut self, change: &Change) {
        self.memory.remove(change.extent());
        self.pools.remove(change.extent());
    }

    fn add_block(&mut self, event: &TraceEvent, is_pending: bool, request: Option<usize>) {
        let (requested_bytes, stack) = (event.size_bytes, event.stack);
        self.blocks.insert(event.address, Held { requested_bytes, stack, is_pending, request });
    }

    fn undo(&mut self, change: &Change) {
        let event = &change.event;
        match event.action {
            Action::Alloc => drop(self.blocks.remove(&event.address)),
            Action::FreeRequested => self.add_block(event, false, None),
            Action::FreeCompleted => self.add_block(event, self.skipped.is_none(), None),
            Action::SegmentAlloc | Action::SegmentMap => self.remove_memory(change),
            Action::SegmentFree | Action::SegmentUnmap => self.add_memory(change),
            _ => {}
        }
    }

    fn is_mapped(&self, extent: &Range<u64>) -> bool {
        self.memory.get_key_value(&extent.start).is_some_and(|(run, _)| extent.end <= run.end)
    }

    fn has_block_in(&self, extent: &Range<u64>) -> bool {
        let below = self.blocks.range(..extent.end).next_back();
        below.is_some_and(|(address, block)| address + block.requested_bytes > extent.start)
    }

    /// Checks that the blocks from before the history lie apart, and in memory.
    pub fn check(&self) -> Result<(), ReplayError> {
        let mut previous_end = 0;
        for (&address, block) in &self.blocks {
            let extent = address..address + block.requested_bytes;
            if address < std::mem::replace(&mut previous_end, extent.end)
                || !self.is_mapped(&extent)
            {
                let problem = format!("the block at {address:#x} was never allocated");
                return Err(ReplayError::Inconsistent(problem));
            }
        }
        if self.reserved_bytes > MAX_DEVICE_BYTES {
            let problem = format!("the segments add up to more than {}", Bytes(MAX_DEVICE_BYTES));
            return Err(ReplayError::Inconsistent(problem));
        }
        Ok(())
    }

    /// Takes in the event at `index`, unless no allocator can have produced it.
    pub fn follow(&mut self, index: usize, change: &Change) -> Result<(), ReplayError> {
        self.try_following(index, change).map_err(|problem| {
            let TraceEvent { action, address, size_bytes, .. } = change.event;
            let size = Bytes(size_bytes);
            ReplayError::Inconsistent(format!(
                "event {index} ({action} of {size} at {address:#x}) {problem}"
            ))
        })
    }

    fn try_following(&mut self, index: usize, change: &Change) -> Result<(), &'static str> {
        let (event, extent) = (&change.event, change.extent());
        let require = |holds: bool, problem| if holds { Ok(()) } else { Err(problem) };
        match event.action {
            Action::Alloc => {
                require(self.is_mapped(&extent), "lies in no segment")?;
                require(!self.has_block_in(&extent), "takes an address that is still in use")?;
                self.add_block(event, false, Some(index));
            }
            Action::FreeRequested | Action::FreeCompleted => {
                let block = self.blocks.get_mut(&event.address).ok_or("names no block in use")?;
                let is_request = event.action == Action::FreeRequested;
                if self.skipped.is_none() {
                    let was_pending = std::mem::replace(&mut block.is_pending, true);
                    require(was_pending != is_request, "is out of order")?;
                }
                if !is_request || self.skipped.is_some() {
                    self.blocks.remove(&event.address);
                }
            }
            Action::SegmentAlloc | Action::SegmentMap => {
                require(!self.memory.overlaps(&extent), "overlaps a segment that is still held")?;
                self.reserved_bytes += event.size_bytes;
                require(self.reserved_bytes <= MAX_DEVICE_BYTES, "is more than any device has")?;
                self.add_memory(change);
            }
            Action::SegmentFree | Action::SegmentUnmap => {
                require(self.is_mapped(&extent), "releases memory that is not held")?;
                require(!self.has_block_in(&extent), "releases memory that is in use")?;
                self.reserved_bytes -= event.size_bytes;
                self.remove_memory(change);
            }
            _ => {}
        }
        Ok(())
    }

    /// One for each run of mapped pages, in address order.
    pub fn segments(&self) -> Vec<SegmentInfo> {
        let describe = |(run, &stream): (&Range<u64>, &Stream)| {
            let first = self.blocks.range(run.clone()).next();
            let class = first.map_or(SizeClass::Large, |(_, it)| SizeClass::of(it.requested_bytes));
            let mut segment = SegmentInfo::new(DEVICE, run.start, run.end - run.start, class);
            segment.pool = self.pools.overlapping(run).next().map_or(PoolId::DEFAULT, |it| *it.1);
            (segment.stream, segment.is_expandable) = (stream, !self.settings.guards_blocks());
            segment.blocks = self.tile(run);
            segment
        };
        self.memory.iter().map(describe).collect()
    }

    fn tile(&self, run: &Range<u64>) -> Vec<BlockInfo> {
        let free = |gap: Range<u64>| {
            (!gap.is_empty())
                .then(|| BlockInfo::new(gap.start, gap.end - gap.start, BlockState::Free))
        };
        let (mut tiles, mut next) = (Vec::new(), run.start);
        let mut blocks = self.blocks.range(run.clone()).peekable();
        while let Some((&address, block)) = blocks.next() {
            let ceiling = blocks.peek().map_or(run.end, |&(&above, _)| above);
            let rounded_bytes = self.settings.rounded_bytes(block.requested_bytes);
            let size_bytes = rounded_bytes.next_multiple_of(segment_step_bytes(&self.settings));
            let state =
                if block.is_pending { BlockState::PendingFree } else { BlockState::Allocated };
            let mut tile = BlockInfo::new(address, size_bytes.min(ceiling - address), state);
            (tile.requested_bytes, tile.tag) = (block.requested_bytes, block.stack);
            tiles.extend(free(next..address).into_iter().chain([tile]));
            next = address + tile.size_bytes;
        }
        tiles.extend(free(next..run.end));
        tiles
    }
}
