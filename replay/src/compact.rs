//! Reads a history that was recorded under `compact`, for its requests and its bounds.
//!
//! Nothing is compared. Where `compact` puts a block depends on the old mappings that it keeps and
//! on whether an unmap was a move or a release, and a snapshot records neither.

use std::collections::BTreeSet;

use vramsim_core::{Action, PoolId, Settings};
use vramsim_traces::{Blocks, Inconsistency, Recording, Segments, State, TraceEvent, Usage};

use crate::inferred::{Bound, BoundKind};
use crate::interpreter::DEVICE;
use crate::program::{Layout, Program, Slot, StartSegment, Step, Work};
use crate::steps::{self, Steps};

/// A request can need this much beyond its size, in the pages at its two ends.
const PAGE_SLACK_BYTES: u64 = 8 << 20;

/// A recording under `compact`, with its segments and blocks.
pub(crate) struct CompactRecording<'a> {
    recording: Recording<'a>,
    settings: &'a Settings,
    segments: Segments,
    blocks: Blocks,
}

impl<'a> CompactRecording<'a> {
    pub fn new(recording: Recording<'a>, settings: &'a Settings) -> Result<Self, Inconsistency> {
        let recording = recording.in_whole_pages(settings);
        let segments = Segments::new(&recording, settings)?;
        let mut blocks = Blocks::new(&recording, Some(&segments));
        blocks.inconsistency.take().map_or(Ok(Self { recording, settings, segments, blocks }), Err)
    }

    pub fn start(&self) -> Result<State<'_>, Inconsistency> {
        State::at_start(&self.recording, &self.segments, &self.blocks)
    }

    /// The pool that an event concerns.
    pub fn pool_of(&self, event: usize) -> PoolId {
        let stated = self.recording.snapshot.details.pool(self.recording.events[event].details);
        stated.or_else(|| self.segments.of_event(event)?.pool).unwrap_or_default()
    }

    pub fn peak_bytes(&self) -> u64 {
        self.segments.peak_bytes_from(0).max(self.segments.start_bytes())
    }

    /// An OOM with enough memory free shows a limit, and any other a capacity. The last of each counts.
    pub fn bounds(&self) -> Vec<Bound> {
        let (mut limit_bytes, mut capacity_bytes, peak_bytes) = (None, None, self.peak_bytes());
        let start = Usage { reserved_bytes: self.segments.start_bytes(), live_bytes: 0 };
        let events = self.recording.events.iter().zip(self.recording.usage(start));
        for (oom, usage) in events.filter(|(event, _)| event.action == Action::Oom) {
            let (free_bytes, needed_bytes) =
                (oom.address, oom.size_bytes.saturating_add(PAGE_SLACK_BYTES));
            let bound =
                if free_bytes >= needed_bytes { &mut limit_bytes } else { &mut capacity_bytes };
            *bound = Some(usage.reserved_bytes.saturating_add(free_bytes.min(needed_bytes)));
        }
        let bound = |kind, least_bytes: u64, most_bytes: u64| Bound {
            kind,
            bytes: least_bytes.max(peak_bytes).min(most_bytes)..=most_bytes,
            varied: most_bytes < peak_bytes,
        };
        let limit = limit_bytes.map(|most| bound(BoundKind::Limit, 0, most));
        let capacity = capacity_bytes
            .map(|most| bound(BoundKind::Capacity, most.saturating_sub(PAGE_SLACK_BYTES), most));
        limit.into_iter().chain(capacity).collect()
    }

    /// The program, once every event is found to be possible.
    pub fn program(&self) -> Result<Program, Inconsistency> {
        let mut state = self.start()?;
        let start = self.start_segments(&state);
        state.advance_through(usize::MAX)?;
        let mut initial: Vec<_> = self.blocks.initial.iter().collect();
        initial.sort_by_key(|block| block.address);
        let start_pending =
            steps::pending_at_start(&self.recording, &self.blocks, initial.into_iter());
        Ok(Program { start, start_pending, entries: self.steps().entries, ..Program::default() })
    }

    fn start_segments(&self, state: &State<'_>) -> Vec<StartSegment> {
        let mut blocks =
            state.blocks().map(|(block, it)| (Slot(it.slot), block.address)).peekable();
        let segments = state.segments(DEVICE, self.settings).into_iter().map(|run| {
            let (base, end) = (run.address, run.address + run.size_bytes);
            let blocks = std::iter::from_fn(|| blocks.next_if(|&(_, at)| at < end)).collect();
            StartSegment { base, layout: Layout { runs: vec![run], blocks } }
        });
        segments.collect()
    }

    fn steps(&self) -> Steps {
        let (recording, blocks) = (&self.recording, &self.blocks);
        let (mut steps, mut releases) = (Steps::default(), Releases::default());
        for (index, event) in recording.indexed_events() {
            let pool = self.pool_of(index);
            if event.is_request() {
                std::mem::take(&mut releases).write_call(&mut steps, Some((event, pool)));
                steps.set_scope(index, pool);
                steps.request(blocks, index, event);
            } else if recording.starts_free(event) {
                std::mem::take(&mut releases).write_call(&mut steps, None);
                let work = steps::work_after(recording, blocks, index);
                steps.free(blocks, index, Some(work).filter(|work| work.0 > index as u64 + 1));
            } else if let Some(block) = blocks.of_event(index) {
                if block.free_requested().is_none_or(|asked| asked + 1 < index) {
                    write_completion(&mut steps, index);
                }
            } else if event.action == Action::SegmentFree
                && self.settings.guards_blocks()
                && !pool.is_private()
            {
                // Guard mode releases each block's pages when it is freed, with no call.
            } else {
                releases.add(index, event, pool);
            }
        }
        releases.write_call(&mut steps, None);
        steps
    }
}

fn write_completion(steps: &mut Steps, event: usize) {
    // No request polls for finished frees inside a pool's scope, so leave the scope and poll.
    let was_in_scope = steps.open_pool.is_private();
    steps.set_scope(event, PoolId::DEFAULT);
    steps.push(event, Step::Finish(Work(event as u64)));
    if was_in_scope {
        steps.push(event, Step::PollFrees);
    }
}

/// The segment events since the last request or free.
#[derive(Default)]
struct Releases {
    first: Option<usize>,
    reserved_change: i128,
    private_pools: BTreeSet<PoolId>,
}

impl Releases {
    fn add(&mut self, index: usize, event: &TraceEvent, pool: PoolId) {
        self.reserved_change += event.reserved_change();
        if event.is_release() {
            self.first.get_or_insert(index);
            self.private_pools.extend(pool.is_private().then_some(pool));
        }
    }

    /// Writes an `empty_cache`, unless the request that follows explains the releases: one that
    /// moves pages maps as much as it unmaps, and one that fails empties the cache by itself.
    fn write_call(mut self, steps: &mut Steps, request: Option<(&TraceEvent, PoolId)>) {
        let Some(first) = self.first else { return };
        self.private_pools.retain(|&pool| request.is_none_or(|(_, own)| own != pool));
        let has_failed = request.is_some_and(|(request, _)| request.action == Action::Oom);
        if (self.reserved_change < 0 && !has_failed) || !self.private_pools.is_empty() {
            let event = steps.entries.last().map_or(first, |last| last.event.max(first));
            steps.set_scope(event, PoolId::DEFAULT);
            self.private_pools.into_iter().for_each(|it| steps.push(event, Step::ReleasePool(it)));
            steps.push(event, Step::EmptyCache);
        }
    }
}
