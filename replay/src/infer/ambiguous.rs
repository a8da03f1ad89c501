//! Finds every way to explain a span that releases memory or fails.
//!
//! A snapshot does not say whether `empty_cache`, a limit or a full device caused a release. So each
//! hypothesis is played on a copy of the allocator, under every limit that would make a difference,
//! and with the driver refusing or not. [`super::pressure`] picks one once the whole history is seen.

use std::ops::RangeInclusive;

use vramsim_core::{Action, PoolId, Result, SizeClass, Tag};
use vramsim_traces::TraceEvent;

use super::builder::{Calls, Hypothesis};
use super::evidence::Evidence;
use super::execution::{Execution, NO_LIMIT};
use super::guess::Guess;
use super::spans::{Kind, Span};
use crate::compare::Divergence;
use crate::interpreter::DEVICE;

/// How unlikely an explanation is. Each call that it assumes costs [`CALL`].
pub(super) type Cost = i64;
pub(super) const CALL: Cost = 2;
/// The cost of assuming something that is rarer than a refusal by the driver.
const UNUSUAL: Cost = 1;
/// The cost of an assumption that is made only when nothing else explains the span.
const LAST_RESORT: Cost = 2 * CALL + 1;

/// Libraries take about this much of a device as they load, after the allocator has grown.
const LIBRARY_BYTES: u64 = 1 << 30;
/// A free that completes at once logs its two events closer together than this.
const PROMPT_FREE_MICROSECONDS: u64 = 4;
/// How many values of [`Hypothesis::waited`] are tried, besides the greatest.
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
    evidence: &'a Evidence<'a>,
    guess: &'a Guess,
    span: &'a Span,
    events: &'a [TraceEvent],
    request: Option<&'a TraceEvent>,
    /// The request, if it ended in an OOM.
    failed_request: Option<&'a TraceEvent>,
    /// For a failed request, whether the device's free memory explains the failure.
    driver_was_short: Option<bool>,
    has_releases: bool,
    /// No lower limit is worth trying.
    least_limit_bytes: u64,
}

/// The plays of a span so far.
#[derive(Default)]
struct Trials<'a> {
    /// Those that matched the recording.
    explanations: Vec<Explanation>,
    /// The one that got furthest, at the least cost.
    best: Option<(Execution<'a>, Explanation, Option<Divergence>)>,
}

impl<'a> AmbiguousSpan<'a> {
    /// `floor_bytes` is the least limit that the history allows up to the span.
    pub fn new(evidence: &'a Evidence, guess: &'a Guess, span: &'a Span, floor_bytes: u64) -> Self {
        let events = &evidence.recording.events[span.events.clone()];
        let request = events.last().filter(|last| last.is_request());
        // The limit allowed the peak, though expandable segments can pass it by one page.
        let overshoot_bytes = evidence.settings.page_bytes(SizeClass::Large);
        Self {
            evidence,
            guess,
            span,
            events,
            request,
            failed_request: request.filter(|request| request.action == Action::Oom),
            driver_was_short: request.and_then(|request| evidence.driver_was_short(request)),
            has_releases: events.iter().any(TraceEvent::is_release),
            least_limit_bytes: floor_bytes.max(evidence.peak_bytes.saturating_sub(overshoot_bytes)),
        }
    }

    /// Plays a failure under the one explanation that its event suggests, with no copy of the
    /// allocator. `None` if it suggests none, in which case nothing was played.
    pub fn explain_plainly(
        &self,
        execution: &mut Execution<'_>,
    ) -> Result<Option<(Vec<Explanation>, Option<Divergence>)>> {
        let reserved_bytes =
            execution.simulation.allocator.stats(DEVICE)?.reserved_bytes.all.current;
        let capacities = match (self.driver_was_short, self.refusal(reserved_bytes)) {
            _ if self.evidence.settings.collection_threshold().is_some() => return Ok(None),
            (Some(true), Some((capacities, _))) => Some(capacities),
            (Some(false), _) => None,
            _ => return Ok(None),
        };
        let (hypothesis, cost) = self.hypotheses(execution.builder.steps.open_pool, true)[0];
        let capacity_bytes = capacities.as_ref().map(|capacities| *capacities.start());
        execution.set_limit(capacity_bytes.map_or(self.least_limit_bytes, |_| NO_LIMIT))?;
        let failure = execution.play(self.span, hypothesis, capacity_bytes)?;
        let most_bytes = *execution.simulation.allocator.equivalent_limits(DEVICE)?.end();
        let limits = self.least_limit_bytes..=most_bytes;
        Ok(Some((vec![Explanation { hypothesis, limits, capacities, cost }], failure)))
    }

    /// Finds the explanations, and moves the execution past the span under the best of them.
    pub fn explain(
        &self,
        execution: &mut Execution<'_>,
    ) -> Result<(Vec<Explanation>, Option<Divergence>)> {
        let reserved_bytes =
            execution.simulation.allocator.stats(DEVICE)?.reserved_bytes.all.current;
        let refusal = self.refusal(reserved_bytes);
        let wanted_bytes = self.request.map(|it| reserved_bytes + self.evidence.needed_bytes(it));
        let could_hit_bound = self.evidence.settings.collection_threshold().is_some()
            || wanted_bytes > Some(self.least_limit_bytes)
            || refusal.is_some();
        let hypotheses = self.hypotheses(execution.builder.steps.open_pool, could_hit_bound);
        // Copying the allocator is costly, and a program may empty its cache at every step.
        if let (&[(hypothesis, cost)], None) = (hypotheses.as_slice(), self.failed_request) {
            let failure = execution.play(self.span, hypothesis, None)?;
            let limits = execution.least_limit_bytes()?..=NO_LIMIT;
            return Ok((vec![Explanation { hypothesis, limits, capacities: None, cost }], failure));
        }
        let mut trials = Trials::default();
        // If the request failed and the driver did not refuse, the limit is below what it wanted.
        let most_bytes = self.failed_request.and(wanted_bytes).map_or(NO_LIMIT, |bytes| bytes - 1);
        for &(hypothesis, cost) in &hypotheses {
            // An explanation that holds under any limit cannot be bettered by a costlier one.
            let is_better = |known: &Explanation| {
                known.cost <= cost && known.limits == (self.least_limit_bytes..=NO_LIMIT)
            };
            if !trials.explanations.iter().any(is_better) {
                let limits = 0..=most_bytes;
                let tried = Explanation { hypothesis, limits, capacities: None, cost };
                self.try_limits(execution, tried, &mut trials)?;
            }
        }
        let needs_refusal = trials.explanations.is_empty() || self.failed_request.is_some();
        if let Some((capacities, extra)) = refusal.filter(|it| it.1 < LAST_RESORT || needs_refusal)
        {
            for (hypothesis, cost) in hypotheses {
                let (limits, capacities) = (0..=NO_LIMIT, Some(capacities.clone()));
                let tried = Explanation { hypothesis, limits, capacities, cost: cost + extra };
                self.try_limits(execution, tried, &mut trials)?;
            }
        }
        let Trials { mut explanations, best } = trials;
        let Some((after, closest, failure)) = best else { return Ok((explanations, None)) };
        *execution = after;
        explanations.extend(failure.map(|_| closest));
        Ok((explanations, failure))
    }

    /// Plays `tried` under ever lower limits, skipping those under which the events are the same.
    fn try_limits<'e>(
        &self,
        execution: &Execution<'e>,
        mut tried: Explanation,
        trials: &mut Trials<'e>,
    ) -> Result<()> {
        if tried.capacities.is_none() && self.driver_was_short == Some(true) {
            tried.cost += UNUSUAL;
        }
        let capacity_bytes = tried.capacities.as_ref().map(|capacities| *capacities.start());
        // After `empty_cache` a request has nothing to release, so a lower limit would just fail it.
        let is_one_enough =
            tried.hypothesis.calls == Calls::EmptyCache && self.failed_request.is_none();
        let rank = |failure: Option<Divergence>, cost: Cost| {
            (failure.map_or(usize::MAX, |at| at.event), -cost)
        };
        let mut next_bytes = Some(self.least_limit_bytes.max(*tried.limits.end()));
        while let Some(limit_bytes) = next_bytes.filter(|&bytes| bytes >= self.least_limit_bytes) {
            let mut trial = execution.duplicate()?;
            trial.set_limit(limit_bytes)?;
            let failure = trial.play(self.span, tried.hypothesis, capacity_bytes)?;
            let least_bytes = trial.least_limit_bytes()?;
            tried.limits = least_bytes.max(self.least_limit_bytes)..=limit_bytes;
            next_bytes = least_bytes.checked_sub(1).filter(|_| !is_one_enough);
            trials.explanations.extend(failure.is_none().then(|| tried.clone()));
            let best_rank = trials.best.as_ref().map(|(_, best, at)| rank(*at, best.cost));
            if Some(rank(failure, tried.cost)) > best_rank {
                trials.best = Some((trial, tried.clone(), failure));
            }
        }
        Ok(())
    }

    /// The capacities at which the driver would have refused the request, given what was reserved.
    fn refusal(&self, mut level_bytes: u64) -> Option<Refusal> {
        let request = self.request?;
        let (mut grown_bytes, mut refused_level_bytes) = (None, None);
        for event in self.events {
            if event.is_release() {
                refused_level_bytes.get_or_insert(level_bytes);
                level_bytes -= event.size_bytes.min(level_bytes);
            } else if event.is_growth() {
                level_bytes += event.size_bytes;
                grown_bytes = grown_bytes.max(Some(level_bytes));
            }
        }
        let failed_level_bytes = self.failed_request.map(|_| level_bytes);
        let least_bytes = grown_bytes.max(failed_level_bytes)?;
        let mut most_bytes =
            failed_level_bytes.or(refused_level_bytes)? + self.evidence.needed_bytes(request) - 1;
        if let (Some(failed), Some(true)) = (self.failed_request, self.driver_was_short) {
            most_bytes = most_bytes.min(level_bytes + failed.address);
        }
        let evidence = self.evidence;
        let later_peak_bytes = evidence.segments.peak_bytes_from(self.span.events.end);
        let cost = match self.driver_was_short {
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
    fn hypotheses(&self, open: PoolId, could_hit_bound: bool) -> Vec<(Hypothesis, Cost)> {
        let mut hypotheses = self.hypotheses_with_calls();
        let could_be_retry = self.has_releases && self.events.iter().any(TraceEvent::is_growth);
        if self.failed_request.is_some() || (could_hit_bound && could_be_retry) {
            hypotheses.extend(self.hypotheses_within_request());
        }
        if self.failed_request.is_some() && open.is_private() {
            let events = &self.evidence.recording.events;
            let next = (self.span.events.end..events.len())
                .find(|&index| events[index].action == Action::Alloc);
            let stays = next.is_none_or(|next| self.guess.pool_of(self.evidence, next) == open);
            let extra = if stays { 0 } else { UNUSUAL };
            let in_scope = hypotheses.clone().into_iter().map(|(hypothesis, cost)| {
                (Hypothesis { fails_in_scope: true, ..hypothesis }, cost + extra)
            });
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
            hypotheses.push(with(Calls::EmptyPools, cost));
            hypotheses.push(with(Calls::EmptyPoolsAndCache, cost + CALL));
        }
        if !self.has_releases && self.failed_request.is_none() {
            let is_expected = self.evidence.settings.reuse_during_capture();
            hypotheses.push(with(Calls::Poll, if is_expected { 0 } else { LAST_RESORT }));
        }
        hypotheses
    }

    /// The hypotheses under which the request itself released the memory.
    fn hypotheses_within_request(&self) -> Vec<(Hypothesis, Cost)> {
        let opens_with_free = matches!(self.span.kind, Kind::Work { opens_with_free: true, .. });
        let rest = &self.events[if opens_with_free { 2 } else { 0 }..];
        let completions =
            rest.iter().take_while(|event| event.action == Action::FreeCompleted).count();
        // A release within a request carries that request's stack.
        let stack = self.request.map_or(Tag::NONE, |request| request.stack);
        let is_elsewhere = stack != Tag::NONE
            && rest.iter().any(|event| event.is_release() && event.stack != stack);
        let cost = if is_elsewhere { CALL + UNUSUAL } else { 0 };
        let waits = (0..completions.min(MAX_WAITED)).chain([completions]);
        let mut hypotheses: Vec<_> =
            waits.map(|waited| (Hypothesis { waited, ..Hypothesis::default() }, cost)).collect();
        if let (true, [freed, completed, ..]) = (opens_with_free, self.events) {
            let took_long =
                completed.time_us.saturating_sub(freed.time_us) >= PROMPT_FREE_MICROSECONDS;
            let is_likely =
                self.evidence.blocks.has_delayed_frees && (took_long || freed.time_us == 0);
            let (waited, delays_opening_free) = (completions + 1, true);
            let hypothesis = Hypothesis { waited, delays_opening_free, ..Hypothesis::default() };
            hypotheses.push((hypothesis, cost + if is_likely { UNUSUAL } else { CALL + UNUSUAL }));
        }
        hypotheses
    }
}
