//! The result of inference: a program, and the conditions under which it repeats the recording.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use vramsim_core::{Action, Stats, TorchVersion};
use vramsim_traces::TraceEvent;

use super::builder::{Calls, Hypothesis, ProgramBuilder};
use super::execution::Transcript;
use super::pressure::Pressure;
use super::spans::Span;
use super::start::Start;
use super::walk::Walk;
use crate::compare::Divergence;
use crate::options::Options;
use crate::program::Program;
use crate::simulated::DriverAnswer;

impl Inference {
    /// Writes the program out, with each ambiguous span explained under the likeliest pressure.
    pub(super) fn new(start: &Start<'_>, mut walk: Walk, options: &Options) -> Self {
        let (whole, walk, evidence) = (walk.whole.take(), &walk, start.evidence);
        let mut pressure = Pressure::likeliest(walk);
        let only_capacity = Pressure { limit_bytes: None, driver_refuses: true };
        let could_be_capacity = only_capacity.cost(walk) <= pressure.cost(walk);
        let extra_calls_if_unbounded = pressure.extra_calls_if_unbounded(walk);
        // A size that the user gives is believed over a guess, unless it needs more assumed calls.
        let given = Pressure { limit_bytes: options.limit_bytes, ..pressure };
        if options.limit_bytes.is_some() && given.cost(walk) <= pressure.cost(walk) {
            pressure = given;
        }
        let (written, exact_stats) = whole.unzip();
        let Transcript { entries, mut answers } = written.unwrap_or_default();
        let (mut builder, mut capacities) =
            (ProgramBuilder::new(evidence, &walk.guess), Vec::new());
        builder.steps.entries = entries;
        let mut limit_moved = false;
        let mut ambiguous_spans = walk.ambiguous_spans.iter().peekable();
        for span in evidence.spans().take_while(|_| exact_stats.is_none()) {
            let explained =
                ambiguous_spans.next_if(|explained| explained.start == span.events.start);
            let picked = explained
                .and_then(|explained| pressure.pick(explained).or(explained.explanations.first()));
            let unchecked = || unchecked_hypothesis(&evidence.recording.events, &span);
            builder.write(&span, picked.map_or_else(unchecked, |picked| picked.hypothesis));
            let refused = picked.and_then(|picked| picked.capacities.clone());
            let capacity_bytes = refused.as_ref().map(|capacities| *capacities.start());
            capacities.extend(refused);
            let last = &evidence.recording.events[span.events.end - 1];
            limit_moved |=
                capacity_bytes.is_some() && evidence.driver_was_short(last) == Some(false);
            let answer = DriverAnswer { address: evidence.new_address(&span), capacity_bytes };
            if answer != DriverAnswer::default() {
                answers.insert(span.events.end - 1, answer);
            }
        }
        Self {
            program: Program { entries: builder.steps.entries, ..start.program(&walk.guess) },
            answers,
            first: evidence.recording.first,
            version: walk.guess.version,
            device_bytes: evidence.device_bytes,
            pressure,
            capacities,
            limit_moved,
            extra_calls_if_unbounded,
            could_be_capacity: could_be_capacity && !limit_moved,
            failure: walk.failure,
            exact_stats,
        }
    }
}

/// Past a divergence nothing can be checked. Releases are then put down to `empty_cache`, unless
/// the span also grows or fails, as a request that retries does.
fn unchecked_hypothesis(events: &[TraceEvent], span: &Span) -> Hypothesis {
    let is_miss = |event: &TraceEvent| event.is_growth() || event.action == Action::Oom;
    let is_call = span.is_ambiguous(events) && !events[span.events.clone()].iter().any(is_miss);
    let calls = if is_call { Calls::EmptyCache } else { Calls::None };
    Hypothesis { calls, ..Hypothesis::default() }
}

/// A program, and the conditions under which it would repeat the recording.
pub(crate) struct Inference {
    pub program: Program,
    /// What the driver answered, by the event of the request.
    pub answers: BTreeMap<usize, DriverAnswer>,
    /// The first event that the program accounts for.
    pub first: usize,
    pub version: TorchVersion,
    pub device_bytes: u64,
    pub pressure: Pressure,
    /// For each time that the driver refused, the capacities that would make it do so.
    pub capacities: Vec<RangeInclusive<u64>>,
    /// Whether those refusals stand in for a limit that was set or changed part-way.
    pub limit_moved: bool,
    /// How many more `empty_cache` calls would explain the history with no bound, if any would.
    pub extra_calls_if_unbounded: Option<usize>,
    /// Whether a small card explains the history as well as a limit does.
    pub could_be_capacity: bool,
    /// Where the allocator first differed while the program was inferred.
    pub failure: Option<Divergence>,
    /// The statistics of a run of this very program, with no bound, that matched the file as it is.
    pub exact_stats: Option<Box<Stats>>,
}
