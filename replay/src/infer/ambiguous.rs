//! Finds every way to explain a span that releases memory or fails.
//!
//! Each hypothesis is played on a copy of the allocator, under every limit that
//! would make a difference, and with the driver refusing or not. Which explanation holds is settled
//! only once the whole history is seen, by [`super::pressure`].

use std::ops::RangeInclusive;

use vramsim_core::{Action, Result, SizeClass, Tag};
use vramsim_traces::TraceEvent;

use super::builder::{Calls, Hypothesis};
use super::evidence::Evidence;
use super::execution::{Execution, NO_LIMIT};
use super::guess::Guess;
use super::spans::{Kind, Span};
use crate::compare::Divergence;
use crate::interpreter::DEVICE;

/// What an explanation assumes, in units that make one unrecorded call cost [`CALL`].
pub(super) type Cost = i64;
pub(super) const CALL: Cost = 2;
/// For what happens, but is rarer than a refusal.
const UNUSUAL: Cost = 1;
/// For what only a lack of any other explanation justifies.
const LAST_RESORT: Cost = 2 * CALL + 1;

/// Libraries take about this much of a device as they load, after the allocator has grown.
const LIBRARY_BYTES: u64 = 1 << 30;
/// The driver may refuse an allocation with this much to spare.
const DRIVER_SLACK_BYTES: u64 = 64 << 20;
/// A free that completes at once logs its two events closer together than this.
const PROMPT_FREE_MICROSECONDS: u64 = 4;
/// How many of a span's first completions may lie on either side of the request's search.
const MAX_WAITED: usize = 8;

/// The capacities under which the driver refuses a request, and the cost of assuming them.
type Refusal = (RangeInclusive<u64>, Cost);

/// One way to explain a span.
#[derive(Clone, Debug)]
pub(super) struct Explanation {
    pub hypothesis: Hypothesis,
    pub limits: RangeInclusive<u64>,
    /// The capacities under which the driver refuses as this needs; `None` if it does not refuse.
    pub capacities: Option<RangeInclusive<u64>>,
    pub cost: Cost,
}

/// A span's explanations. If none fits, it has the one that came closest.
#[derive(Clone, Debug)]
pub(super) struct Explained {
    pub start: usize,
    pub explanations: Vec<Explanation>,
}

pub(super) struct AmbiguousSpan<'a> {
    pub evidence: &'a Evidence<'a>,
    pub guess: &'a Guess,
    pub span: &'a Span,
    /// No lower limit is worth trying.
    pub floor_bytes: u64,
    pub has_releases: bool,
}

/// The trials so far, and the execution after the best of them.
struct Trials {
    explanations: Vec<Explanation>,
    best: Option<(Execution, Explanation, Option<Divergence>)>,
}

impl AmbiguousSpan<'_> {
    pub fn explain(
        &self,
        mut execution: Execution,
    ) -> Result<(Execution, Explained, Option<Divergence>)> {
        let reserved_bytes =
            execution.simulation.allocator.stats(DEVICE)?.reserved_bytes.all.current;
        let refusal = self.refusal(reserved_bytes);
        let hypotheses =
            self.hypotheses(&execution, self.could_hit_bound(reserved_bytes, &refusal));
        // Copying the allocator is costly, and a program may empty its cache at every step.
        let (&[(hypothesis, cost)], None) = (hypotheses.as_slice(), self.failed_request()) else {
            return self.try_hypotheses(&execution, hypotheses, refusal);
        };
        let failure = execution.play(self.evidence, self.guess, self.span, hypothesis, None)?;
        let limits = *execution.simulation.allocator.equivalent_limits(DEVICE)?.start()..=NO_LIMIT;
        let explanations = vec![Explanation { hypothesis, limits, capacities: None, cost }];
        Ok((execution, Explained { start: self.span.events.start, explanations }, failure))
    }

    /// Whether any bound that the rest of the history allows can have made the request release.
    fn could_hit_bound(&self, reserved_bytes: u64, refusal: &Option<Refusal>) -> bool {
        let passes_limit =
            |request| reserved_bytes + self.evidence.needed_bytes(request) > self.least_limit();
        self.evidence.settings.collection_threshold().is_some()
            || self.request().is_some_and(passes_limit)
            || refusal.is_some()
    }

    fn try_hypotheses(
        &self,
        execution: &Execution,
        hypotheses: Vec<(Hypothesis, Cost)>,
        refusal: Option<Refusal>,
    ) -> Result<(Execution, Explained, Option<Divergence>)> {
        let mut trials = Trials { explanations: Vec::new(), best: None };
        for (hypothesis, cost) in hypotheses.iter().copied() {
            // An explanation that holds under any limit cannot be bettered by a costlier one.
            let is_beaten = |known: &Explanation| {
                known.cost <= cost
                    && known.capacities.is_none()
                    && known.limits == (self.least_limit()..=NO_LIMIT)
            };
            if !trials.explanations.iter().any(is_beaten) {
                self.try_limits(execution, hypothesis, cost, None, &mut trials)?;
            }
        }
        if let Some((capacities, extra)) = refusal
            && (extra < LAST_RESORT
                || trials.explanations.is_empty()
                || self.failed_request().is_some())
        {
            for (hypothesis, cost) in hypotheses {
                self.try_limits(
                    execution,
                    hypothesis,
                    cost + extra,
                    Some(capacities.clone()),
                    &mut trials,
                )?;
            }
        }
        let (hypothesis, limits) = (Hypothesis::default(), 0..=NO_LIMIT);
        let plain = Explanation { hypothesis, limits, capacities: None, cost: 0 };
        let Trials { mut explanations, best } = trials;
        let (execution, closest, failure) = match best {
            Some(best) => best,
            None => (execution.duplicate()?, plain, None),
        };
        if failure.is_some() {
            explanations.push(closest);
        }
        Ok((execution, Explained { start: self.span.events.start, explanations }, failure))
    }

    /// The lowest limit under which the allocator can have reached its peak. Expandable segments
    /// can pass a limit by one page.
    fn least_limit(&self) -> u64 {
        let overshoot_bytes = self.evidence.settings.page_bytes(SizeClass::Large);
        self.floor_bytes.max(self.evidence.peak_bytes.saturating_sub(overshoot_bytes))
    }

    /// Plays a hypothesis under ever lower limits, skipping those under which the events are the same.
    fn try_limits(
        &self,
        execution: &Execution,
        hypothesis: Hypothesis,
        cost: Cost,
        capacities: Option<RangeInclusive<u64>>,
        trials: &mut Trials,
    ) -> Result<()> {
        // Where only the limit can have failed a request, higher limits need no trial.
        let reserved_bytes =
            execution.simulation.allocator.stats(DEVICE)?.reserved_bytes.all.current;
        let failed = self.failed_request().filter(|_| capacities.is_none());
        let highest_bytes =
            failed.map(|request| reserved_bytes + self.evidence.needed_bytes(request) - 1);
        let is_settled = hypothesis.calls == Calls::EmptyCache && self.failed_request().is_none();
        let mut limit_bytes = Some(highest_bytes.unwrap_or(NO_LIMIT).max(self.least_limit()));
        while let Some(tried_bytes) = limit_bytes.filter(|&bytes| bytes >= self.least_limit()) {
            let mut trial = execution.duplicate()?;
            trial.simulation.allocator.set_limit(DEVICE, Some(tried_bytes))?;
            let capacity_bytes = capacities.as_ref().map(|capacities| *capacities.start());
            let failure =
                trial.play(self.evidence, self.guess, self.span, hypothesis, capacity_bytes)?;
            let least_bytes = *trial.simulation.allocator.equivalent_limits(DEVICE)?.start();
            let limits = least_bytes.max(self.least_limit())..=tried_bytes;
            // After `empty_cache` a request has nothing to release, so a lower limit just fails it.
            limit_bytes = least_bytes.checked_sub(1).filter(|_| !is_settled);
            let blames_limit = capacities.is_none() && self.driver_was_short() == Some(true);
            let cost = cost + if blames_limit { UNUSUAL } else { 0 };
            let explanation =
                Explanation { hypothesis, limits, capacities: capacities.clone(), cost };
            let rank = |failure: Option<Divergence>, cost: Cost| {
                (failure.map_or(usize::MAX, |at| at.event), -cost)
            };
            if failure.is_none() {
                trials.explanations.push(explanation.clone());
            }
            if trials
                .best
                .as_ref()
                .is_none_or(|(_, best, at)| rank(failure, cost) > rank(*at, best.cost))
            {
                trials.best = Some((trial, explanation, failure));
            }
        }
        Ok(())
    }

    fn events(&self) -> &[TraceEvent] {
        &self.evidence.recording.events[self.span.events.clone()]
    }

    fn request(&self) -> Option<&TraceEvent> {
        let Kind::Work { request, .. } = self.span.kind else { return None };
        request.map(|index| &self.evidence.recording.events[index])
    }

    fn failed_request(&self) -> Option<&TraceEvent> {
        self.request().filter(|request| request.action == Action::Oom)
    }

    fn driver_was_short(&self) -> Option<bool> {
        self.evidence.driver_was_short(self.request()?)
    }

    /// The capacities at which the driver would have refused the request, given what was reserved.
    fn refusal(&self, mut level_bytes: u64) -> Option<Refusal> {
        let request = self.request()?;
        let (mut grown_bytes, mut refused_level_bytes) = (None, None);
        for event in self.events() {
            if event.is_release() {
                refused_level_bytes.get_or_insert(level_bytes);
                level_bytes -= event.size_bytes.min(level_bytes);
            } else if event.is_growth() {
                level_bytes += event.size_bytes;
                grown_bytes = grown_bytes.max(Some(level_bytes));
            }
        }
        let failed_level_bytes = self.failed_request().map(|_| level_bytes);
        let least_bytes = grown_bytes.max(failed_level_bytes)?;
        let mut most_bytes =
            failed_level_bytes.or(refused_level_bytes)? + self.evidence.needed_bytes(request) - 1;
        if let (Some(failed), Some(true)) = (self.failed_request(), self.driver_was_short()) {
            most_bytes = most_bytes.min(level_bytes + failed.address);
        }
        let evidence = self.evidence;
        let later_peak_bytes = evidence.segments.peak_bytes_from(self.span.events.end);
        let cost = match self.driver_was_short() {
            Some(true) => 0,
            // The allocator later grew past this capacity. That is believed only when an OOM
            // event records that the device was short.
            _ if most_bytes < later_peak_bytes => return None,
            None if most_bytes >= evidence.peak_bytes => 0,
            None if most_bytes + LIBRARY_BYTES >= evidence.peak_bytes => UNUSUAL,
            _ => LAST_RESORT,
        };
        Some((least_bytes..=most_bytes.max(least_bytes), cost))
    }

    /// The hypotheses worth playing, with their costs, cheapest first.
    fn hypotheses(&self, execution: &Execution, could_hit_bound: bool) -> Vec<(Hypothesis, Cost)> {
        let mut hypotheses = self.hypotheses_with_calls();
        if self.failed_request().is_some()
            || (could_hit_bound
                && self.has_releases
                && self.events().iter().any(TraceEvent::is_growth))
        {
            hypotheses.extend(self.hypotheses_within_request());
        }
        let open = execution.builder.steps.open_pool;
        if self.failed_request().is_some() && open.is_private() {
            let events = &self.evidence.recording.events;
            let next = (self.span.events.end..events.len())
                .find(|&index| events[index].action == Action::Alloc);
            let stays = next.is_none_or(|next| self.guess.pool_of(self.evidence, next) == open);
            let in_scope = |&(hypothesis, cost): &(Hypothesis, Cost)| {
                (
                    Hypothesis { fails_in_scope: true, ..hypothesis },
                    cost + if stays { 0 } else { UNUSUAL },
                )
            };
            let in_scope: Vec<_> = hypotheses.iter().map(in_scope).collect();
            hypotheses.splice(0..0, in_scope);
        }
        hypotheses.sort_by_key(|&(_, cost)| cost);
        hypotheses
    }

    fn hypotheses_with_calls(&self) -> Vec<(Hypothesis, Cost)> {
        let with = |calls, cost| (Hypothesis { calls, ..Hypothesis::default() }, cost);
        let mut hypotheses = vec![with(Calls::EmptyCache, CALL)];
        let pools = self.guess.released_pools(self.evidence, self.span.events.clone());
        if pools.iter().any(|pool| pool.is_private()) {
            let cost = CALL * pools.len() as Cost;
            hypotheses.extend([
                with(Calls::EmptyPools, cost),
                with(Calls::EmptyPoolsAndCache, cost + CALL),
            ]);
        }
        if !self.has_releases && self.failed_request().is_none() {
            let is_expected = self.evidence.settings.reuse_during_capture();
            hypotheses.push(with(Calls::Poll, if is_expected { 0 } else { LAST_RESORT }));
        }
        hypotheses
    }

    /// The hypotheses under which the request itself released the memory.
    fn hypotheses_within_request(&self) -> Vec<(Hypothesis, Cost)> {
        let opens_with_free = matches!(self.span.kind, Kind::Work { opens_with_free: true, .. });
        let rest = &self.events()[if opens_with_free { 2 } else { 0 }..];
        let completions =
            rest.iter().take_while(|event| event.action == Action::FreeCompleted).count();
        // A release within a request carries that request's stack.
        let stack = self.request().map_or(Tag::NONE, |request| request.stack);
        let is_elsewhere = stack != Tag::NONE
            && rest.iter().any(|event| event.is_release() && event.stack != stack);
        let cost = if is_elsewhere { CALL + UNUSUAL } else { 0 };
        let waits = (0..completions.min(MAX_WAITED)).chain([completions]);
        let mut hypotheses: Vec<_> =
            waits.map(|waited| (Hypothesis { waited, ..Hypothesis::default() }, cost)).collect();
        if let (true, [freed, completed, ..]) = (opens_with_free, self.events()) {
            let took_long =
                completed.time_us.saturating_sub(freed.time_us) >= PROMPT_FREE_MICROSECONDS;
            let is_likely =
                self.evidence.blocks.has_delayed_frees && (took_long || freed.time_us == 0);
            let hypothesis = Hypothesis {
                waited: completions + 1,
                delays_opening_free: true,
                ..Hypothesis::default()
            };
            hypotheses.push((hypothesis, cost + if is_likely { UNUSUAL } else { CALL + UNUSUAL }));
        }
        hypotheses
    }
}

impl Evidence<'_> {
    /// The most that a request can have needed from the driver.
    fn needed_bytes(&self, request: &TraceEvent) -> u64 {
        let segment_bytes = self.settings.segment_bytes(request.size_bytes);
        let page_bytes = self.settings.page_bytes(SizeClass::of(request.size_bytes));
        let step_bytes = if self.settings.expandable_segments() { page_bytes } else { 1 };
        segment_bytes.next_multiple_of(step_bytes)
    }

    /// For a failed request, whether the free memory that it recorded explains the failure.
    pub(super) fn driver_was_short(&self, request: &TraceEvent) -> Option<bool> {
        let enough_bytes = self.needed_bytes(request).saturating_add(DRIVER_SLACK_BYTES);
        (request.action == Action::Oom).then_some(request.address < enough_bytes)
    }
}
