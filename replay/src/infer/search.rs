//! Searches for the guess under which the allocator repeats the recording.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use vramsim_core::TorchVersion;

use super::budget::Budget;
use super::evidence::Evidence;
use super::guess::Guess;
use super::simplify::simplify;
use super::start::Start;
use super::walk::Walk;
use crate::error::ReplayError;
use crate::options::Options;

/// The first release that breaks ties by the age of segments, and records each event's pool.
const AFTER_DEFAULT: TorchVersion = TorchVersion::new(2, 12);
/// How many guesses in a row may be amended without getting further.
const MAX_FRUITLESS_ROUNDS: usize = 6;
/// Short of an exact replay, an assumed pool must explain this many more events to be believed.
const EVENTS_PER_POOL: usize = 30;
/// How many pools may have been emptied on their own just before an `empty_cache`.
const MAX_RUNS_BEFORE_DEFAULT: usize = 4;
/// The most pools to infer from the order of releases. Garbage collection and the release of
/// oversize blocks also disturb that order, and would suggest many more.
const MAX_POOLS_BY_ORDER: usize = 8;

/// The event at which a walk failed.
fn reach(walk: &Walk) -> usize {
    walk.failure.map_or(usize::MAX, |failure| failure.event)
}

/// Lengthens initial blocks until the walk gets further. A gap that shrinks can become the best fit of
/// an earlier request, so this may take several steps, some of them backwards.
fn lengthen_initial_blocks(
    evidence: &Evidence<'_>,
    start: &Start,
    guess: &Guess,
    walk: &Walk,
    budget: &mut Budget,
) -> Result<Option<(Guess, Walk)>, ReplayError> {
    let mut next = guess.with_longer_initial_block(evidence, start, walk);
    while let Some(longer) = next.filter(|_| budget.spend_on_walk(reach(walk))) {
        let tried = evidence.walk(start, &longer)?;
        if reach(&tried) > reach(walk) {
            return Ok(Some((longer, tried)));
        }
        next = longer.with_longer_initial_block(evidence, start, &tried);
    }
    Ok(None)
}

/// Starts from the guess that assumes least. Only if no amendment of it is exact are bolder starts
/// tried, and those count only if they end exact.
pub(super) fn best_guess(
    evidence: &Evidence<'_>,
    start: &Start,
    options: &Options,
) -> Result<(Guess, Walk), ReplayError> {
    let mut budget = Budget::FULL;
    let firsts: Vec<_> = versions(evidence, options)
        .into_iter()
        .map(|version| Guess::first(evidence, version))
        .collect();
    let best = amend(evidence, start, &firsts, &mut budget)?;
    for default_run in (0..MAX_RUNS_BEFORE_DEFAULT).filter(|_| best.1.failure.is_some()) {
        let bolder = firsts[0].with_pools_by_release_order(evidence, default_run);
        if bolder != firsts[0]
            && bolder.unnamed_pools() <= MAX_POOLS_BY_ORDER
            && budget.spend_on_walk(reach(&best.1))
        {
            let found = amend(evidence, start, &[bolder], &mut budget)?;
            if found.1.failure.is_none() {
                return Ok(found);
            }
        }
    }
    Ok(best)
}

/// Best-first: the guess that got furthest is amended next.
fn amend(
    evidence: &Evidence<'_>,
    start: &Start,
    firsts: &[Guess],
    budget: &mut Budget,
) -> Result<(Guess, Walk), ReplayError> {
    let promise = |(guess, walk): &(Guess, Walk)| {
        (reach(walk), Reverse((walk.scopes, guess.unnamed_pools(), guess.no_split_pools.len())))
    };
    let mut open = Vec::new();
    for guess in firsts {
        let walk = evidence.walk(start, guess)?;
        if walk.failure.is_none() {
            return Ok(simplify(evidence, start, (guess.clone(), walk), budget)?);
        }
        open.push((guess.clone(), walk));
    }
    let mut seen: BTreeSet<_> = open.iter().map(|(guess, _)| guess.clone()).collect();
    let (mut amended, mut furthest, mut fruitless) = (Vec::new(), 0, 0);
    while let Some(best) = (0..open.len()).rev().max_by_key(|&index| promise(&open[index])) {
        let (guess, walk) = open.remove(best);
        if walk.failure.is_none() {
            return Ok(simplify(evidence, start, (guess, walk), budget)?);
        }
        fruitless = if reach(&walk) > furthest { 0 } else { fruitless + 1 };
        furthest = furthest.max(reach(&walk));
        // Longer initial blocks assume no call, so pools are considered only where they do not help.
        let lengthened = lengthen_initial_blocks(evidence, start, &guess, &walk, budget)?;
        let amendments =
            if lengthened.is_some() { Vec::new() } else { guess.pool_amendments(evidence, &walk) };
        open.extend(lengthened);
        for amendment in amendments {
            let is_wanted = fruitless <= MAX_FRUITLESS_ROUNDS && seen.insert(amendment.clone());
            if is_wanted && budget.spend_on_walk(reach(&walk)) {
                let tried = evidence.walk(start, &amendment)?;
                open.extend((reach(&tried) >= reach(&walk)).then_some((amendment, tried)));
            }
        }
        amended.push((guess, walk));
    }
    let credit = |(guess, walk): &(Guess, Walk)| {
        reach(walk) as i64 - (EVENTS_PER_POOL * guess.unnamed_pools()) as i64
    };
    let best = amended.into_iter().rev().max_by_key(credit);
    best.ok_or_else(|| ReplayError::Inconsistent("no PyTorch release was tried".to_owned()))
}

/// No file names its release, but the rules that placement depends on changed only once.
fn versions(evidence: &Evidence<'_>, options: &Options) -> Vec<TorchVersion> {
    let recording = evidence.recording;
    let names_pools = recording
        .events
        .iter()
        .any(|event| recording.snapshot.details.pool(event.details).is_some());
    match options.torch_version {
        Some(version) => vec![version],
        None if names_pools => vec![AFTER_DEFAULT, TorchVersion::DEFAULT],
        None => vec![TorchVersion::DEFAULT, AFTER_DEFAULT],
    }
}
