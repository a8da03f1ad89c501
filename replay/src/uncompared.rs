//! Reads a history that was recorded under `compact`, for its requests and its own layouts.
//!
//! Nothing is compared. Where `compact` puts a block depends on the old mappings that it keeps and
//! on whether an unmap was a move or a release, and a snapshot records neither.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use vramsim_core::{Action, BlockState, PoolId, Settings};

use super::books::{Books, Change, segment_step_bytes};
use super::program::{Entry, Layout, Program, Slot, StartSegment, Step, Work};
use super::recording::Recording;
use super::{Bound, BoundKind, Inferred, Moment, Options, Replay, ReplayError, Source, Trial};

/// A request can need this much beyond its size, in the pages at its two ends.
const PAGE_SLACK_BYTES: u64 = 8 << 20;

/// The state when a history began, and its events.
#[derive(Clone, Debug)]
pub(super) struct History {
    start: Books,
    changes: Vec<Change>,
}

pub(super) fn read(
    recording: &Recording<'_>,
    settings: &Settings,
    options: &Options,
) -> Result<Replay, ReplayError> {
    let (start, changes) = Books::at_start(recording, settings);
    start.check()?;
    let history = History { start, changes };
    let (peak_bytes, bounds) = history.peak_and_bounds()?;
    let program = Writer::write(&history, recording.skipped);
    let least = |kind| bounds.iter().find(|it| it.kind == kind).map(|it| *it.bytes.start());
    let mut trial = Trial::new(options.settings.as_ref().unwrap_or(settings).clone());
    trial.capacity_bytes = options.capacity_bytes.or(least(BoundKind::Capacity));
    trial.limit_bytes = options.limit_bytes.or(least(BoundKind::Limit));
    trial.keeps_start_layout = false;
    Ok(Replay {
        events: history.changes.len(),
        is_compared: false,
        first_divergence: None,
        stats: trial.run(&program)?.stats,
        recorded_peak_bytes: peak_bytes,
        segment_step_bytes: segment_step_bytes(settings),
        inferred: Inferred { bounds, ..Inferred::of_program(&program, 0) },
        program,
        source: Source::Recorded(Box::new(history)),
    })
}

impl History {
    /// Checks every event. The last failure of each kind shows a bound.
    fn peak_and_bounds(&self) -> Result<(u64, Vec<Bound>), ReplayError> {
        let mut books = self.start.clone();
        let (mut peak_bytes, mut limit_bytes, mut capacity_bytes) =
            (books.reserved_bytes, None, None);
        for (index, change) in self.changes.iter().enumerate() {
            books.follow(index, change)?;
            peak_bytes = peak_bytes.max(books.reserved_bytes);
            if change.event.action == Action::Oom {
                let free_bytes = change.event.address;
                let needed_bytes = change.event.size_bytes.saturating_add(PAGE_SLACK_BYTES);
                let bound =
                    if free_bytes >= needed_bytes { &mut limit_bytes } else { &mut capacity_bytes };
                *bound = Some(books.reserved_bytes.saturating_add(free_bytes.min(needed_bytes)));
            }
        }
        let bound = |kind, least_bytes: u64, most_bytes: u64| Bound {
            kind,
            bytes: least_bytes.max(peak_bytes).min(most_bytes)..=most_bytes,
            varied: most_bytes < peak_bytes,
        };
        let limit = limit_bytes.map(|most| bound(BoundKind::Limit, 0, most));
        let capacity = capacity_bytes
            .map(|most| bound(BoundKind::Capacity, most.saturating_sub(PAGE_SLACK_BYTES), most));
        Ok((peak_bytes, limit.into_iter().chain(capacity).collect()))
    }

    pub fn visit(
        &self,
        events: &BTreeSet<usize>,
        mut visit: impl FnMut(Moment<'_>),
    ) -> Result<(), ReplayError> {
        let mut books = self.start.clone();
        let wanted = events.last().map_or(0, |last| last + 1);
        for (event, change) in self.changes.iter().enumerate().take(wanted) {
            books.follow(event, change)?;
            if events.contains(&event) {
                let made = books.blocks.iter().filter_map(|(&at, it)| Some((at, it.request?)));
                visit(Moment {
                    event,
                    segments: books.segments(),
                    pool: change.pool,
                    settings: books.settings.clone(),
                    requests: &made.collect(),
                });
            }
        }
        Ok(())
    }
}

/// Writes the program, event by event.
#[derive(Default)]
struct Writer {
    program: Program,
    /// By address.
    slots: FxHashMap<u64, Slot>,
    spare_slots: Vec<Slot>,
    /// The events that will complete the frees that are pending.
    awaited: BTreeSet<usize>,
    open: PoolId,
    /// Since the last request or free: the first release, and the bytes released less those mapped.
    first_release: Option<usize>,
    released_bytes: i128,
    released_pools: BTreeSet<PoolId>,
}

impl Writer {
    fn write(history: &History, skipped: Option<Action>) -> Program {
        let (changes, mut writer) = (&history.changes, Self::default());
        let (completions, mut unmatched) = completions(changes);
        writer.start(&history.start, &mut unmatched, changes.len());
        let is_guarded = history.start.settings.guards_blocks();
        for (index, &Change { event, pool }) in changes.iter().enumerate() {
            match event.action {
                Action::Alloc | Action::Oom => writer.request(index, &changes[index]),
                Action::FreeCompleted if skipped.is_none() => writer.complete(index, event.address),
                Action::FreeRequested if skipped.is_none() => {
                    let done = completions.get(&index).copied().unwrap_or(changes.len() + index);
                    writer.free(index, event.address, Some(done).filter(|&at| at != index + 1));
                }
                Action::FreeRequested | Action::FreeCompleted => {
                    writer.free(index, event.address, None);
                }
                Action::SegmentAlloc | Action::SegmentMap => {
                    writer.released_bytes -= i128::from(event.size_bytes);
                }
                // Guard mode releases each block by itself.
                Action::SegmentFree if is_guarded && !pool.is_private() => {}
                Action::SegmentFree | Action::SegmentUnmap => {
                    writer.first_release.get_or_insert(index);
                    writer.released_bytes += i128::from(event.size_bytes);
                    writer.released_pools.extend(pool.is_private().then_some(pool));
                }
                _ => {}
            }
        }
        writer.account_for_releases(None);
        writer.program
    }

    fn start(&mut self, books: &Books, completions: &mut FxHashMap<u64, usize>, events: usize) {
        for segment in books.segments() {
            let mut layout = Layout::default();
            for block in segment.blocks.iter().filter(|block| block.state != BlockState::Free) {
                let slot = self.name(block.address);
                layout.blocks.push((slot, block.address));
                if block.state == BlockState::PendingFree {
                    let never = 2 * events + slot.0 as usize;
                    let done = completions.remove(&block.address).unwrap_or(never);
                    self.awaited.insert(done);
                    self.program.start_pending.push((slot, Work(done as u64)));
                }
            }
            let base = segment.address;
            layout.runs.push(segment);
            self.program.start.push(StartSegment { base, layout });
        }
    }

    fn name(&mut self, address: u64) -> Slot {
        let slot = self.spare_slots.pop().unwrap_or(Slot(self.slots.len() as u32));
        self.slots.insert(address, slot);
        slot
    }

    fn push(&mut self, event: usize, step: Step) {
        let event = self.program.entries.last().map_or(event, |last| last.event.max(event));
        self.program.entries.push(Entry { event, step });
    }

    fn set_scope(&mut self, event: usize, pool: PoolId) {
        let open = std::mem::replace(&mut self.open, pool);
        if open != pool && open.is_private() {
            self.push(event, Step::LeavePool(open));
        }
        if open != pool && pool.is_private() {
            self.push(event, Step::EnterPool(pool));
        }
    }

    /// A move maps as much as it unmaps, and a failure flushes by itself. Other releases are calls.
    fn account_for_releases(&mut self, request: Option<&Change>) {
        let mut pools = std::mem::take(&mut self.released_pools);
        pools.retain(|&pool| request.is_none_or(|request| request.pool != pool));
        let has_failed = request.is_some_and(|request| request.event.action == Action::Oom);
        let is_call = std::mem::take(&mut self.released_bytes) > 0 && !has_failed;
        let Some(event) = self.first_release.take().filter(|_| is_call || !pools.is_empty()) else {
            return;
        };
        self.set_scope(event, PoolId::DEFAULT);
        pools.into_iter().for_each(|pool| self.push(event, Step::ReleasePool(pool)));
        self.push(event, Step::EmptyCache);
    }

    fn request(&mut self, index: usize, change: &Change) {
        self.account_for_releases(Some(change));
        self.set_scope(index, change.pool);
        let event = &change.event;
        let block = (event.action == Action::Alloc).then(|| self.name(event.address));
        let (size_bytes, stream, stack) = (event.size_bytes, event.stream, event.stack);
        self.push(index, Step::Allocate { block, size_bytes, stream, stack });
    }

    fn free(&mut self, index: usize, address: u64, completed_at: Option<usize>) {
        self.account_for_releases(None);
        let Some(&block) = self.slots.get(&address) else { return };
        self.push(index, Step::Free { block, after: completed_at.map(|at| Work(at as u64)) });
        match completed_at {
            Some(at) => drop(self.awaited.insert(at)),
            None => self.spare_slots.extend(self.slots.remove(&address)),
        }
    }

    fn complete(&mut self, index: usize, address: u64) {
        if !self.awaited.remove(&index) {
            return;
        }
        self.spare_slots.extend(self.slots.remove(&address));
        // Inside a scope no request polls, so reuse within a capture is played outside it.
        let was_in_scope = self.open.is_private();
        self.set_scope(index, PoolId::DEFAULT);
        self.push(index, Step::Finish(Work(index as u64)));
        if was_in_scope {
            self.push(index, Step::PollFrees);
        }
    }
}

/// The event that completes each free, by the event that asked for it; and by address, those of
/// the frees that were asked for before the history.
fn completions(changes: &[Change]) -> (FxHashMap<usize, usize>, FxHashMap<u64, usize>) {
    let (mut matched, mut unmatched) = (FxHashMap::default(), FxHashMap::default());
    for (index, Change { event, .. }) in changes.iter().enumerate().rev() {
        match event.action {
            Action::FreeCompleted => drop(unmatched.insert(event.address, index)),
            Action::FreeRequested => {
                matched.extend(unmatched.remove(&event.address).map(|done| (index, done)));
            }
            _ => {}
        }
    }
    (matched, unmatched)
}
