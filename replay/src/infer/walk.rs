//! A walk runs the allocator along the whole history, to see how far it agrees under a guess.

use vramsim_core::{Action, Result, SegmentInfo, Stats};

use super::ambiguous::{AmbiguousSpan, Explained};
use super::builder::Hypothesis;
use super::execution::{Execution, NO_LIMIT, Transcript};
use super::guess::Guess;
use super::spans::Kind;
use super::start::Start;
use crate::compare::{Divergence, compare_final_state};
use crate::interpreter::DEVICE;

/// Each other explanation of a span takes a copy of the allocator. After this many ambiguous spans,
/// a failure gets only its plainest, so that the time does not grow with failures times blocks.
const FULLY_EXPLAINED_SPANS: usize = 64;

/// A guess, and how far it got.
pub(super) struct Walk {
    pub guess: Guess,
    /// The ambiguous spans that were reached, in order.
    pub ambiguous_spans: Vec<Explained>,
    /// The least limit that the other spans allow.
    pub floor_bytes: u64,
    /// How many pool scopes the program opened.
    pub scopes: usize,
    pub failure: Option<Divergence>,
    /// The allocator's segments just after the failure.
    pub segments: Vec<SegmentInfo>,
    /// If the walk was exact and met no ambiguous span, its program and the statistics at its end.
    pub whole: Option<(Transcript, Box<Stats>)>,
}

impl Walk {
    pub fn new(start: &Start<'_>, guess: Guess) -> Result<Self> {
        match Self::with_full_spans(start, guess, FULLY_EXPLAINED_SPANS)? {
            (walk, true) => Ok(Self::with_full_spans(start, walk.guess, usize::MAX)?.0),
            (walk, false) => Ok(walk),
        }
    }

    /// Also says whether it ended because the plainest explanation of a failure was wrong.
    fn with_full_spans(start: &Start<'_>, guess: Guess, count: usize) -> Result<(Self, bool)> {
        let (evidence, events) = (start.evidence, &*start.evidence.recording.events);
        let mut execution = Execution::new(start, &guess)?;
        let (mut ambiguous_spans, mut floor_bytes, mut failure) = (Vec::new(), 0, None);
        let mut was_too_plain = false;
        for span in evidence.spans() {
            // No request polls for finished frees inside a pool's scope, so a free that completes
            // there needs an explanation too.
            let completes_in_scope = events[span.events.start].action == Action::FreeCompleted
                && matches!(span.kind, Kind::Work { request: Some(request), .. }
                    if guess.pool_of(evidence, request).is_private());
            if completes_in_scope || span.is_ambiguous(events) {
                floor_bytes = floor_bytes.max(execution.least_limit_bytes()?);
                execution.transcript = None;
                let ambiguous = AmbiguousSpan::new(evidence, &guess, &span, floor_bytes);
                let is_late = ambiguous_spans.len() >= count;
                let plain = is_late.then(|| ambiguous.explain_plainly(&mut execution));
                let plain = plain.transpose()?.flatten();
                was_too_plain = matches!(plain, Some((_, Some(_))));
                let explanations;
                (explanations, failure) =
                    plain.map_or_else(|| ambiguous.explain(&mut execution), Ok)?;
                execution.set_limit(NO_LIMIT)?;
                ambiguous_spans.push(Explained { start: span.events.start, explanations });
            } else {
                failure = execution.play(&span, Hypothesis::default(), None)?;
            }
            if failure.is_some() {
                break;
            }
        }
        let segments = execution.simulation.allocator.segments(DEVICE)?;
        failure = failure.or_else(|| compare_final_state(evidence.recording, &segments).err());
        let (scopes, mut whole) = (execution.builder.scopes, None);
        // What the allocator did past a failure says nothing about the limit.
        if failure.is_none() {
            floor_bytes = floor_bytes.max(execution.least_limit_bytes()?);
            let stats = Box::new(execution.simulation.allocator.stats(DEVICE)?);
            whole = execution.transcript.map(|transcript| (transcript, stats));
        }
        let walk = Self { guess, ambiguous_spans, floor_bytes, scopes, failure, segments, whole };
        Ok((walk, was_too_plain))
    }

    pub fn is_exact(&self) -> bool {
        self.failure.is_none()
    }

    /// The event at which it failed.
    pub fn reach(&self) -> usize {
        self.failure.map_or(usize::MAX, |failure| failure.event)
    }
}
