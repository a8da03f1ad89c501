//! Finds every way to explain an episode that releases memory or fails.
//!
//! The allocator is the judge: each reading is played on a copy of it, under every limit that
//! would make a difference, and with the driver refusing or not. Which explanation holds is settled
//! only once the whole history is seen, by [`super::pressure`].

use std::ops::RangeInclusive;

use vramsim_core::{Action, Result, SizeClass, Tag};
use vramsim_traces::TraceEvent;

use super::Evidence;
use super::calls::{Episode, Kind};
use super::guess::Guess;
use super::memory::{is_growth, is_release};
use super::scribe::{Calls, Reading};
use super::walk::{BOUNDLESS, World};
use crate::compare::Divergence;
use crate::runner::DEVICE;

/// What an explanation assumes, in units that make one unrecorded call cost [`CALL`].
pub(super) type Cost = i64;
pub(super) const CALL: Cost = 2;
/// For what happens, but is rarer than a refusal.
const UNUSUAL: Cost = 1;
/// For what only a lack of any other explanation justifies.
const FAR_FETCHED: Cost = 2 * CALL + 1;

/// Libraries take about this much of a device as they load, after the allocator has grown.
const LIBRARY_BYTES: u64 = 1 << 30;
/// The driver may refuse an allocation with this much to spare.
const DRIVER_SLACK_BYTES: u64 = 64 << 20;
/// A free that completes at once logs its two events closer together than this.
const PROMPT_FREE_MICROSECONDS: u64 = 4;
/// How many of an episode's first completions may lie on either side of the request's search.
const MAX_WAITED: usize = 8;

/// The capacities under which the driver refuses a request, and the cost of assuming them.
type Refusal = (RangeInclusive<u64>, Cost);

/// One way to explain an episode.
#[derive(Clone, Debug)]
pub(super) struct Explanation {
    pub reading: Reading,
    pub limits: RangeInclusive<u64>,
    /// The capacities under which the driver refuses as this needs; `None` if it does not refuse.
    pub capacities: Option<RangeInclusive<u64>>,
    pub cost: Cost,
}

/// An episode's explanations. If none fits, the one that came closest stands in.
#[derive(Clone, Debug)]
pub(super) struct Solved {
    pub start: usize,
    pub explanations: Vec<Explanation>,
}

pub(super) struct Puzzle<'a> {
    pub evidence: &'a Evidence<'a>,
    pub guess: &'a Guess,
    pub episode: &'a Episode,
    /// No lower limit is worth trying.
    pub floor_bytes: u64,
    pub has_releases: bool,
}

/// The trials so far, and the world after the best of them.
struct Trials {
    explanations: Vec<Explanation>,
    best: Option<(World, Explanation, Option<Divergence>)>,
}

impl Puzzle<'_> {
    pub fn solve(&self, mut world: World) -> Result<(World, Solved, Option<Divergence>)> {
        let reserved_bytes = world.runner.allocator.stats(DEVICE)?.reserved_bytes.all.current;
        let refusal = self.refusal(reserved_bytes);
        let readings = self.readings(&world, self.could_be_pressed(reserved_bytes, &refusal));
        // Copying the allocator is costly, and a program may empty its cache at every step.
        let (&[(reading, cost)], None) = (readings.as_slice(), self.failed_request()) else {
            return self.try_readings(&world, readings, refusal);
        };
        let failure = world.play(self.evidence, self.guess, self.episode, reading, None)?;
        let limits = *world.runner.allocator.equivalent_limits(DEVICE)?.start()..=BOUNDLESS;
        let explanations = vec![Explanation { reading, limits, capacities: None, cost }];
        Ok((world, Solved { start: self.episode.events.start, explanations }, failure))
    }

    /// Whether any bound that the rest of the history allows can have made the request release.
    fn could_be_pressed(&self, reserved_bytes: u64, refusal: &Option<Refusal>) -> bool {
        let passes_limit =
            |request| reserved_bytes + self.evidence.needed_bytes(request) > self.least_limit();
        self.evidence.settings.collection_threshold().is_some()
            || self.request().is_some_and(passes_limit)
            || refusal.is_some()
    }

    fn try_readings(
        &self,
        world: &World,
        readings: Vec<(Reading, Cost)>,
        refusal: Option<Refusal>,
    ) -> Result<(World, Solved, Option<Divergence>)> {
        let mut trials = Trials { explanations: Vec::new(), best: None };
        for (reading, cost) in readings.iter().copied() {
            // An explanation that holds under any limit cannot be bettered by a costlier one.
            let is_beaten = |known: &Explanation| {
                known.cost <= cost
                    && known.capacities.is_none()
                    && known.limits == (self.least_limit()..=BOUNDLESS)
            };
            if !trials.explanations.iter().any(is_beaten) {
                self.try_limits(world, reading, cost, None, &mut trials)?;
            }
        }
        if let Some((capacities, extra)) = refusal
            && (extra < FAR_FETCHED
                || trials.explanations.is_empty()
                || self.failed_request().is_some())
        {
            for (reading, cost) in readings {
                self.try_limits(
                    world,
                    reading,
                    cost + extra,
                    Some(capacities.clone()),
                    &mut trials,
                )?;
            }
        }
        let Trials { mut explanations, best } = trials;
        let (world, closest, failure) = match best {
            Some(best) => best,
            None => (world.duplicate()?, self.plain(), None),
        };
        if failure.is_some() {
            explanations.push(closest);
        }
        Ok((world, Solved { start: self.episode.events.start, explanations }, failure))
    }

    fn plain(&self) -> Explanation {
        Explanation {
            reading: Reading::default(),
            limits: 0..=BOUNDLESS,
            capacities: None,
            cost: 0,
        }
    }

    /// The allocator reached its peak, so a lower limit is ruled out; pages can pass it by one.
    fn least_limit(&self) -> u64 {
        let overshoot_bytes = self.evidence.settings.page_bytes(SizeClass::Large);
        self.floor_bytes.max(self.evidence.peak_bytes.saturating_sub(overshoot_bytes))
    }

    /// Plays a reading under ever lower limits, stepping over those that decide alike.
    fn try_limits(
        &self,
        world: &World,
        reading: Reading,
        cost: Cost,
        capacities: Option<RangeInclusive<u64>>,
        trials: &mut Trials,
    ) -> Result<()> {
        // Where only the limit can have failed a request, higher limits need no trial.
        let reserved_bytes = world.runner.allocator.stats(DEVICE)?.reserved_bytes.all.current;
        let failed = self.failed_request().filter(|_| capacities.is_none());
        let highest_bytes =
            failed.map(|request| reserved_bytes + self.evidence.needed_bytes(request) - 1);
        let is_settled = reading.calls == Calls::EmptyCache && self.failed_request().is_none();
        let mut limit_bytes = Some(highest_bytes.unwrap_or(BOUNDLESS).max(self.least_limit()));
        while let Some(tried_bytes) = limit_bytes.filter(|&bytes| bytes >= self.least_limit()) {
            let mut trial = world.duplicate()?;
            trial.runner.allocator.set_limit(DEVICE, Some(tried_bytes))?;
            let capacity_bytes = capacities.as_ref().map(|capacities| *capacities.start());
            let failure =
                trial.play(self.evidence, self.guess, self.episode, reading, capacity_bytes)?;
            let least_bytes = *trial.runner.allocator.equivalent_limits(DEVICE)?.start();
            let limits = least_bytes.max(self.least_limit())..=tried_bytes;
            // After `empty_cache` a request has nothing to release, so a lower limit just fails it.
            limit_bytes = least_bytes.checked_sub(1).filter(|_| !is_settled);
            let blames_limit = capacities.is_none() && self.driver_was_short() == Some(true);
            let cost = cost + if blames_limit { UNUSUAL } else { 0 };
            let explanation = Explanation { reading, limits, capacities: capacities.clone(), cost };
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
        &self.evidence.recording.events[self.episode.events.clone()]
    }

    fn request(&self) -> Option<&TraceEvent> {
        let Kind::Work { request, .. } = self.episode.kind else { return None };
        request.map(|index| &self.evidence.recording.events[index])
    }

    fn failed_request(&self) -> Option<&TraceEvent> {
        self.request().filter(|request| request.action == Action::Oom)
    }

    fn driver_was_short(&self) -> Option<bool> {
        self.evidence.driver_was_short(self.request()?)
    }

    fn refusal(&self, mut level_bytes: u64) -> Option<Refusal> {
        let request = self.request()?;
        let (mut grown_bytes, mut refused_level_bytes) = (None, None);
        for event in self.events() {
            if is_release(event) {
                refused_level_bytes.get_or_insert(level_bytes);
                level_bytes -= event.size_bytes.min(level_bytes);
            } else if is_growth(event) {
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
        let later_peak_bytes = evidence.peak_after(self.episode.events.end);
        let cost = match self.driver_was_short() {
            Some(true) => 0,
            // A bound may tighten, but only the driver's own count shows one that eased again.
            _ if most_bytes < later_peak_bytes => return None,
            None if most_bytes >= evidence.peak_bytes => 0,
            None if most_bytes + LIBRARY_BYTES >= evidence.peak_bytes => UNUSUAL,
            _ => FAR_FETCHED,
        };
        Some((least_bytes..=most_bytes.max(least_bytes), cost))
    }

    /// The readings worth playing, with their costs, cheapest first.
    fn readings(&self, world: &World, could_be_pressed: bool) -> Vec<(Reading, Cost)> {
        let mut readings = self.readings_with_calls();
        if self.failed_request().is_some()
            || (could_be_pressed && self.has_releases && self.events().iter().any(is_growth))
        {
            readings.extend(self.readings_within_request());
        }
        if let (Some(_), Some(open)) = (self.failed_request(), world.scribe.open_pool()) {
            let events = &self.evidence.recording.events;
            let next = (self.episode.events.end..events.len())
                .find(|&index| events[index].action == Action::Alloc);
            let stays = next.is_none_or(|next| self.guess.pool_of(self.evidence, next) == open);
            let in_scope = |&(reading, cost): &(Reading, Cost)| {
                (
                    Reading { fails_in_scope: true, ..reading },
                    cost + if stays { 0 } else { UNUSUAL },
                )
            };
            let in_scope: Vec<_> = readings.iter().map(in_scope).collect();
            readings.splice(0..0, in_scope);
        }
        readings.sort_by_key(|&(_, cost)| cost);
        readings
    }

    fn readings_with_calls(&self) -> Vec<(Reading, Cost)> {
        let with = |calls, cost| (Reading { calls, ..Reading::default() }, cost);
        let mut readings = vec![with(Calls::EmptyCache, CALL)];
        let pools = self.guess.released_pools(self.evidence, self.episode.events.clone());
        if pools.iter().any(|pool| pool.is_private()) {
            let cost = CALL * pools.len() as Cost;
            readings.extend([
                with(Calls::EmptyPools, cost),
                with(Calls::EmptyPoolsAndCache, cost + CALL),
            ]);
        }
        if !self.has_releases && self.failed_request().is_none() {
            let is_expected = self.evidence.settings.reuse_during_capture();
            readings.push(with(Calls::Poll, if is_expected { 0 } else { FAR_FETCHED }));
        }
        readings
    }

    /// The readings under which the request itself released the memory.
    fn readings_within_request(&self) -> Vec<(Reading, Cost)> {
        let opens_with_free = matches!(self.episode.kind, Kind::Work { opens_with_free: true, .. });
        let rest = &self.events()[if opens_with_free { 2 } else { 0 }..];
        let completions =
            rest.iter().take_while(|event| event.action == Action::FreeCompleted).count();
        // A release within a request carries that request's stack.
        let stack = self.request().map_or(Tag::NONE, |request| request.stack);
        let is_elsewhere = stack != Tag::NONE
            && rest.iter().any(|event| is_release(event) && event.stack != stack);
        let cost = if is_elsewhere { CALL + UNUSUAL } else { 0 };
        let waits = (0..completions.min(MAX_WAITED)).chain([completions]);
        let mut readings: Vec<_> =
            waits.map(|waited| (Reading { waited, ..Reading::default() }, cost)).collect();
        if let (true, [freed, completed, ..]) = (opens_with_free, self.events()) {
            let took_long =
                completed.time_us.saturating_sub(freed.time_us) >= PROMPT_FREE_MICROSECONDS;
            let is_likely =
                self.evidence.blocks.has_delayed_frees() && (took_long || freed.time_us == 0);
            let reading = Reading {
                waited: completions + 1,
                delays_opening_free: true,
                ..Reading::default()
            };
            readings.push((reading, cost + if is_likely { UNUSUAL } else { CALL + UNUSUAL }));
        }
        readings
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
