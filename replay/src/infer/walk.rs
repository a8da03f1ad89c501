//! A walk runs the allocator along the whole history, to see how far it agrees under a guess.

use vramsim_core::{Action, Result, SegmentInfo, Stats};
use vramsim_traces::TraceEvent;

use super::ambiguous::{AmbiguousSpan, Explained};
use super::builder::Hypothesis;
use super::evidence::Evidence;
use super::execution::{Execution, NO_LIMIT, Transcript};
use super::guess::Guess;
use super::spans::{Kind, Span};
use super::start::Start;
use crate::compare::{Divergence, compare_final_state};
use crate::interpreter::DEVICE;
use crate::simulated::Simulation;

/// How far a guess got.
pub(super) struct Walk {
    /// The ambiguous spans that were reached, in order.
    pub ambiguous_spans: Vec<Explained>,
    /// The least limit that the other spans allow.
    pub floor_bytes: u64,
    pub scopes: usize,
    pub failure: Option<Divergence>,
    /// The allocator's segments just after the failure.
    pub segments: Vec<SegmentInfo>,
    /// If the walk was exact and met no ambiguous span, its program and the statistics at its end.
    pub whole: Option<(Transcript, Box<Stats>)>,
}

impl Evidence<'_> {
    /// No request polls for finished frees inside a pool's scope, so one that completes there
    /// needs another explanation.
    fn completes_in_scope(&self, guess: &Guess, span: &Span) -> bool {
        let Kind::Work { request: Some(request), .. } = span.kind else { return false };
        self.recording.events[span.events.start].action == Action::FreeCompleted
            && guess.pool_of(self, request).is_private()
    }

    pub(super) fn walk(&self, start: &Start, guess: &Guess) -> Result<Walk> {
        let settings = self.settings.clone().with_torch_version(guess.version);
        let simulation =
            Simulation::resume(&start.program(self, guess), settings, self.device_bytes, None)?;
        let mut execution = Execution::new(simulation, self.recording.events.len())?;
        let (mut ambiguous_spans, mut floor_bytes, mut failure) = (Vec::new(), 0, None);
        let floor_of = |execution: &Execution| {
            execution.simulation.allocator.equivalent_limits(DEVICE).map(|limits| *limits.start())
        };
        let events = &*self.recording.events;
        for span in self.spans() {
            if span.is_ambiguous(events) || self.completes_in_scope(guess, &span) {
                floor_bytes = floor_bytes.max(floor_of(&execution)?);
                let has_releases = events[span.events.clone()].iter().any(TraceEvent::is_release);
                let ambiguous =
                    AmbiguousSpan { evidence: self, guess, span: &span, floor_bytes, has_releases };
                let explained;
                execution.transcript = None;
                (execution, explained, failure) = ambiguous.explain(execution)?;
                execution.simulation.allocator.set_limit(DEVICE, Some(NO_LIMIT))?;
                ambiguous_spans.push(explained);
            } else {
                failure = execution.play(self, guess, &span, Hypothesis::default(), None)?;
            }
            if failure.is_some() {
                break;
            }
        }
        let segments = execution.simulation.allocator.segments(DEVICE)?;
        failure = failure.or_else(|| compare_final_state(self.recording, &segments).err());
        // What the allocator did past a failure says nothing about the limit.
        let floor_bytes =
            if failure.is_none() { floor_bytes.max(floor_of(&execution)?) } else { floor_bytes };
        let stats = Box::new(execution.simulation.allocator.stats(DEVICE)?);
        let whole =
            execution.transcript.filter(|_| failure.is_none()).map(|played| (played, stats));
        Ok(Walk {
            ambiguous_spans,
            floor_bytes,
            scopes: execution.builder.scopes,
            failure,
            segments,
            whole,
        })
    }
}
