//! Writes the steps that would have produced a span, under one hypothesis.

use std::collections::BTreeSet;
use std::ops::Range;

use vramsim_core::{Action, BlockInfo, BlockState, PoolId, SegmentInfo};
use vramsim_traces::TraceEvent;

use super::evidence::Evidence;
use super::guess::Guess;
use super::spans::{Kind, RestoredRun, Span};
use crate::interpreter::DEVICE;
use crate::program::{Layout, Step, Work};
use crate::steps::{self, Steps};

/// The calls that the program made just before the span's request.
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

/// What the recording leaves open about a span.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Hypothesis {
    pub calls: Calls,
    /// A request first polls the pending frees, and waits for the rest only if it runs out of
    /// memory. This is how many of the completions that open the span came from that wait.
    pub waited: usize,
    /// Whether the opening free was delayed, and completed by the wait.
    pub delays_opening_free: bool,
    /// Whether a failed request was made inside the scope that was open before it.
    pub fails_in_scope: bool,
}

/// Builds the program, and remembers its state between spans.
#[derive(Clone)]
pub(super) struct ProgramBuilder<'a> {
    pub evidence: &'a Evidence<'a>,
    guess: &'a Guess,
    /// The private pools that were given up, and not entered since.
    released: BTreeSet<PoolId>,
    /// Whether expandable segments are on, if the program switches them.
    is_expandable: Option<bool>,
    pub scopes: usize,
    pub steps: Steps,
}

impl<'a> ProgramBuilder<'a> {
    pub fn new(evidence: &'a Evidence<'a>, guess: &'a Guess) -> Self {
        let (released, is_expandable, scopes, steps) = Default::default();
        Self { evidence, guess, released, is_expandable, scopes, steps }
    }

    pub fn write(&mut self, span: &Span, hypothesis: Hypothesis) {
        let (evidence, start) = (self.evidence, span.events.start);
        match &span.kind {
            Kind::Free { is_delayed } => {
                let after = is_delayed
                    .then(|| steps::work_after(evidence.recording, &evidence.blocks, start));
                self.steps.free(&evidence.blocks, start, after);
            }
            Kind::Restore(runs) => {
                self.set_scope(start, PoolId::DEFAULT);
                let layout = restored_layout(evidence, self.guess, runs);
                self.steps.push(start, Step::Restore(Box::new(layout)));
            }
            &Kind::Work { request, opens_with_free } => {
                let mut rest = span.events.clone();
                if opens_with_free {
                    let after = hypothesis.delays_opening_free.then_some(Work(start as u64 + 1));
                    self.steps.free(&evidence.blocks, start, after);
                    rest.start += if after.is_some() { 1 } else { 2 };
                }
                self.work(rest, request, hypothesis);
            }
        }
    }

    fn work(&mut self, range: Range<usize>, request: Option<usize>, hypothesis: Hypothesis) {
        let (evidence, events) = (self.evidence, &*self.evidence.recording.events);
        let is_completion = |&index: &usize| events[index].action == Action::FreeCompleted;
        let polled_end = match hypothesis.calls {
            Calls::None => {
                range.start + range.clone().take_while(is_completion).count() - hypothesis.waited
            }
            _ => range.end,
        };
        let pool = match request.map(|index| (index, events[index].action)) {
            Some((_, Action::Oom)) if hypothesis.fails_in_scope => self.steps.open_pool,
            Some((_, Action::Oom)) | None => PoolId::DEFAULT,
            Some((index, _)) => self.guess.pool_of(evidence, index),
        };
        if range.len() > 1 || request.is_none() {
            self.calls(&range, pool, hypothesis.calls);
        }
        for index in (range.start..polled_end).filter(is_completion) {
            self.steps.push(index, Step::Finish(Work(index as u64)));
        }
        if hypothesis.calls == Calls::Poll {
            self.steps.push(range.start, Step::PollFrees);
        }
        let Some(request) = request else { return };
        self.follow_kind_of_memory(&range, request);
        self.set_scope(range.start, pool);
        self.steps.request(&evidence.blocks, request, &events[request]);
        for index in (polled_end..range.end).filter(is_completion) {
            self.steps.push(index, Step::Finish(Work(index as u64)));
        }
    }

    fn calls(&mut self, range: &Range<usize>, request_pool: PoolId, calls: Calls) {
        let event = range.start;
        let mut pools = self.guess.released_pools(self.evidence, range.clone());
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
                self.steps.push(event, Step::EmptyCache);
                shared_call = None;
            }
            if pool.is_private() && self.released.insert(pool) {
                self.set_scope(event, PoolId::DEFAULT);
                self.steps.push(event, Step::ReleasePool(pool));
            }
            if empties_each && (shared_call.is_some() || !pool.is_private()) {
                shared_call = Some(pool);
            } else if empties_each {
                self.steps.push(event, Step::EmptyPool(pool));
            }
        }
        if calls == Calls::EmptyCache || shared_call.is_some() {
            self.steps.push(event, Step::EmptyCache);
        }
    }

    fn set_scope(&mut self, event: usize, pool: PoolId) {
        if self.steps.set_scope(event, pool) {
            self.released.remove(&pool);
            self.scopes += 1;
        }
    }

    /// A recording with both plain and expandable segments shows that the program switched the setting.
    fn follow_kind_of_memory(&mut self, range: &Range<usize>, request: usize) {
        let evidence = self.evidence;
        let segment = evidence.has_mixed_memory.then(|| evidence.segments.of_event(request));
        let Some(is_expandable) = segment.flatten().map(|it| it.is_expandable()) else { return };
        // With the setting on, a request can still take a cached plain block.
        let is_shown = is_expandable
            || evidence.recording.events[range.clone()].iter().any(TraceEvent::is_growth);
        if is_shown && self.is_expandable.replace(is_expandable) != Some(is_expandable) {
            self.steps.push(range.start, Step::SetExpandable(is_expandable));
        }
    }
}

fn restored_layout(evidence: &Evidence<'_>, guess: &Guess, runs: &[RestoredRun]) -> Layout {
    let events = &*evidence.recording.events;
    let mut layout = Layout::default();
    for run in runs {
        let (lifetime, first) = (&evidence.segments[run.segment], &events[run.allocs.start]);
        let mut segment = SegmentInfo::new(DEVICE, first.address, 0, lifetime.class);
        (segment.stream, segment.pool) = (lifetime.stream, guess.pools[run.segment]);
        let freed = &events[run.frees.clone()];
        for index in run.allocs.clone() {
            let event = &events[index];
            let mut block = BlockInfo::new(event.address, event.size_bytes, BlockState::Allocated);
            block.tag = event.stack;
            if freed.binary_search_by_key(&event.address, |free| free.address).is_ok() {
                block.state = BlockState::Free;
            } else {
                layout.blocks.push((steps::slot(&evidence.blocks, index), event.address));
            }
            segment.size_bytes += event.size_bytes;
            segment.blocks.push(block);
        }
        layout.runs.push(segment);
    }
    layout
}
