//! Writes the steps that would have produced an episode, under one reading of it.

use std::collections::BTreeSet;

use vramsim_core::{Action, BlockInfo, BlockState, PoolId, SegmentInfo};

use super::Evidence;
use super::calls::{Episode, Kind, RestoredRun};
use super::guess::Guess;
use super::memory::{is_growth, is_release};
use crate::program::{Entry, Layout, Step, Work};
use crate::runner::DEVICE;

/// The calls that the program made just before the episode's request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Calls {
    #[default]
    None,
    Poll,
    EmptyCache,
    /// Each pool whose memory is released was emptied on its own.
    EmptyPools,
    /// Likewise, with one `empty_cache` where the default pool's memory is released.
    EmptyPoolsAndCache,
}

/// What the recording leaves open about an episode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Reading {
    pub calls: Calls,
    /// How many of the first completions were not seen by the request's poll, but waited for,
    /// counting back from the last of them.
    pub waited: usize,
    /// Whether the opening free was delayed, and completed by the wait.
    pub delays_opening_free: bool,
    /// Whether a failed request was made inside the scope that was open before it.
    pub fails_in_scope: bool,
}

/// The state of the program between episodes.
#[derive(Clone, Debug, Default)]
pub(super) struct Scribe {
    open: Option<PoolId>,
    released: BTreeSet<PoolId>,
    /// Whether expandable segments are on, if the program switches them.
    is_expandable: Option<bool>,
    pub scopes: usize,
    pub entries: Vec<Entry>,
}

impl Scribe {
    pub fn open_pool(&self) -> Option<PoolId> {
        self.open
    }

    pub fn write(
        &mut self,
        evidence: &Evidence<'_>,
        guess: &Guess,
        episode: &Episode,
        reading: Reading,
    ) {
        let start = episode.events.start;
        match &episode.kind {
            Kind::Free { is_delayed } => {
                self.free(evidence, start, is_delayed.then(|| evidence.blocks.work_after(start)));
            }
            Kind::Restore(runs) => {
                self.set_scope(start, PoolId::DEFAULT);
                self.push(start, Step::Restore(Box::new(restored_layout(evidence, guess, runs))));
            }
            &Kind::Work { request, opens_with_free } => {
                let mut rest = episode.events.clone();
                if opens_with_free {
                    let after = reading.delays_opening_free.then_some(Work(start as u64 + 1));
                    self.free(evidence, start, after);
                    rest.start += if after.is_some() { 1 } else { 2 };
                }
                self.work(evidence, guess, rest, request, reading);
            }
        }
    }

    fn push(&mut self, event: usize, step: Step) {
        self.entries.push(Entry { event, step });
    }

    fn free(&mut self, evidence: &Evidence<'_>, event: usize, after: Option<Work>) {
        self.push(event, Step::Free { block: evidence.blocks.slot(event), after });
    }

    fn work(
        &mut self,
        evidence: &Evidence<'_>,
        guess: &Guess,
        range: std::ops::Range<usize>,
        request: Option<usize>,
        reading: Reading,
    ) {
        let events = &*evidence.recording.events;
        let is_completion = |&index: &usize| events[index].action == Action::FreeCompleted;
        let polled_end = match reading.calls {
            Calls::None => {
                range.start + range.clone().take_while(is_completion).count() - reading.waited
            }
            _ => range.end,
        };
        let pool = match request.map(|index| (index, events[index].action)) {
            Some((_, Action::Oom)) => {
                self.open.filter(|_| reading.fails_in_scope).unwrap_or_default()
            }
            Some((index, _)) => guess.pool_of(evidence, index),
            None => PoolId::DEFAULT,
        };
        if range.len() > 1 || request.is_none() {
            self.calls(evidence, guess, &range, pool, reading.calls);
        }
        for index in (range.start..polled_end).filter(is_completion) {
            self.push(index, Step::Finish(Work(index as u64)));
        }
        if reading.calls == Calls::Poll {
            self.push(range.start, Step::PollFrees);
        }
        let Some(request) = request else { return };
        self.follow_kind_of_memory(evidence, &range, request);
        self.set_scope(range.start, pool);
        let event = &events[request];
        let block = (event.action == Action::Alloc).then(|| evidence.blocks.slot(request));
        let (size_bytes, stream, stack) = (event.size_bytes, event.stream, event.stack);
        self.push(request, Step::Allocate { block, size_bytes, stream, stack });
        for index in (polled_end..range.end).filter(is_completion) {
            self.push(index, Step::Finish(Work(index as u64)));
        }
    }

    fn calls(
        &mut self,
        evidence: &Evidence<'_>,
        guess: &Guess,
        range: &std::ops::Range<usize>,
        request_pool: PoolId,
        calls: Calls,
    ) {
        let event = range.start;
        let mut pools = guess.released_pools(evidence, range.clone());
        if calls == Calls::None {
            // A request can release its own pool's oversize blocks while the pool is held.
            pools.retain(|&pool| pool != request_pool);
        } else {
            self.set_scope(event, PoolId::DEFAULT);
        }
        if calls == Calls::EmptyPoolsAndCache && pools.iter().all(|pool| pool.is_private()) {
            pools.insert(0, PoolId::DEFAULT);
        }
        let empties_each = matches!(calls, Calls::EmptyPools | Calls::EmptyPoolsAndCache);
        // Pools that follow the default one in id order were emptied by the same call.
        let mut shared_call = None;
        for pool in pools {
            if shared_call.is_some_and(|last| pool < last) {
                self.push(event, Step::EmptyCache);
                shared_call = None;
            }
            if pool.is_private() && self.released.insert(pool) {
                self.set_scope(event, PoolId::DEFAULT);
                self.push(event, Step::ReleasePool(pool));
            }
            if empties_each && (shared_call.is_some() || !pool.is_private()) {
                shared_call = Some(pool);
            } else if empties_each {
                self.push(event, Step::EmptyPool(pool));
            }
        }
        if calls == Calls::EmptyCache || shared_call.is_some() {
            self.push(event, Step::EmptyCache);
        }
    }

    fn set_scope(&mut self, event: usize, pool: PoolId) {
        let wanted = pool.is_private().then_some(pool);
        if self.open == wanted {
            return;
        }
        if let Some(open) = std::mem::replace(&mut self.open, wanted) {
            self.push(event, Step::LeavePool(open));
        }
        if pool.is_private() {
            self.released.remove(&pool);
            self.scopes += 1;
            self.push(event, Step::EnterPool(pool));
        }
    }

    /// Where a recording has both kinds of memory, the program switched between them.
    fn follow_kind_of_memory(
        &mut self,
        evidence: &Evidence<'_>,
        range: &std::ops::Range<usize>,
        request: usize,
    ) {
        if !evidence.has_mixed_memory {
            return;
        }
        let Some(home) = evidence.memory.home(request) else { return };
        let is_expandable = evidence.memory.lives[home].is_expandable();
        // With the setting on, a request can still take a cached plain block.
        let is_shown =
            is_expandable || evidence.recording.events[range.clone()].iter().any(is_growth);
        if is_shown && self.is_expandable.replace(is_expandable) != Some(is_expandable) {
            self.push(range.start, Step::SetExpandable(is_expandable));
        }
    }
}

impl Guess {
    /// The pools whose memory these events release, in the order in which they first do.
    pub(super) fn released_pools(
        &self,
        evidence: &Evidence<'_>,
        range: std::ops::Range<usize>,
    ) -> Vec<PoolId> {
        let mut pools = Vec::new();
        for index in range.filter(|&index| is_release(&evidence.recording.events[index])) {
            let pool = self.pool_of(evidence, index);
            if !pools.contains(&pool) {
                pools.push(pool);
            }
        }
        pools
    }
}

fn restored_layout(evidence: &Evidence<'_>, guess: &Guess, runs: &[RestoredRun]) -> Layout {
    let events = &*evidence.recording.events;
    let mut layout = Layout::default();
    for run in runs {
        let (life, first) = (&evidence.memory.lives[run.home], &events[run.allocs.start]);
        let mut segment = SegmentInfo::new(DEVICE, first.address, 0, life.class);
        (segment.stream, segment.pool) = (life.stream, guess.pools[run.home]);
        let freed = &events[run.frees.clone()];
        for index in run.allocs.clone() {
            let event = &events[index];
            let mut block = BlockInfo::new(event.address, event.size_bytes, BlockState::Allocated);
            block.tag = event.stack;
            if freed.binary_search_by_key(&event.address, |free| free.address).is_ok() {
                block.state = BlockState::Free;
            } else {
                layout.blocks.push((evidence.blocks.slot(index), event.address));
            }
            segment.size_bytes += event.size_bytes;
            segment.blocks.push(block);
        }
        layout.runs.push(segment);
    }
    layout
}
