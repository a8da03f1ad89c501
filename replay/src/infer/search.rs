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

/// The first release that records each event's pool. It alone breaks ties by the age of blocks.
const BY_BLOCK_AGE: TorchVersion = TorchVersion::new(2, 12);
/// The first release that breaks ties by the age of segments.
const BY_SEGMENT_AGE: TorchVersion = TorchVersion::new(2, 13);
/// How many guesses in a row may be amended without getting further.
const MAX_FRUITLESS_ROUNDS: usize = 6;
/// If no guess is exact, each assumed pool must explain this many more events to be believed.
const EVENTS_PER_POOL: usize = 30;
/// How many pools may have been emptied on their own just before an `empty_cache`.
const MAX_RUNS_BEFORE_DEFAULT: usize = 4;
/// The most pools to infer from the order of releases. Garbage collection and the release of
/// oversize blocks also disturb that order, and would suggest many more.
const MAX_POOLS_BY_ORDER: usize = 8;

/// Starts from the guess that assumes least. If no amendment of that is exact, it starts again
/// from guesses with more pools, and accepts those only if they end exact.
pub(super) fn best_walk(start: &Start<'_>, options: &Options) -> Result<Walk, ReplayError> {
    let (evidence, mut budget) = (start.evidence, Budget::FULL);
    let firsts = first_guesses(evidence, options);
    let best = amend(start, &firsts, &mut budget)?;
    for default_run in (0..MAX_RUNS_BEFORE_DEFAULT).filter(|_| !best.is_exact()) {
        let with_pools = firsts[0].with_pools_by_release_order(evidence, default_run);
        if with_pools != firsts[0]
            && with_pools.unnamed_pools() <= MAX_POOLS_BY_ORDER
            && budget.spend_on_walk(best.reach())
        {
            let found = amend(start, &[with_pools], &mut budget)?;
            if found.is_exact() {
                return Ok(found);
            }
        }
    }
    Ok(best)
}

/// A best-first search: the guess that got furthest is amended next.
fn amend(start: &Start<'_>, firsts: &[Guess], budget: &mut Budget) -> Result<Walk, ReplayError> {
    let priority = |it: &Walk| {
        (it.reach(), Reverse((it.scopes, it.guess.unnamed_pools(), it.guess.no_split_pools.len())))
    };
    let mut open = Vec::new();
    for guess in firsts {
        match Walk::new(start, guess.clone())? {
            walk if walk.is_exact() => return Ok(simplify(start, walk, budget)?),
            walk => open.push(walk),
        }
    }
    let mut seen: BTreeSet<_> = firsts.iter().cloned().collect();
    let (mut amended, mut furthest, mut fruitless) = (Vec::new(), 0, 0);
    while let Some(best) = (0..open.len()).rev().max_by_key(|&index| priority(&open[index])) {
        let walk = open.remove(best);
        if walk.is_exact() {
            return Ok(simplify(start, walk, budget)?);
        }
        fruitless = if walk.reach() > furthest { 0 } else { fruitless + 1 };
        furthest = furthest.max(walk.reach());
        // Longer initial blocks assume no call, so pools are considered only where they do not help.
        if let Some(lengthened) = lengthen_initial_blocks(start, &walk, budget)? {
            open.push(lengthened);
        } else if fruitless <= MAX_FRUITLESS_ROUNDS {
            for guess in walk.pool_amendments(start.evidence) {
                if seen.insert(guess.clone()) && budget.spend_on_walk(walk.reach()) {
                    let tried = Walk::new(start, guess)?;
                    open.extend((tried.reach() >= walk.reach()).then_some(tried));
                }
            }
        }
        amended.push(walk);
    }
    let score = |it: &Walk| it.reach() as i64 - (EVENTS_PER_POOL * it.guess.unnamed_pools()) as i64;
    let best = amended.into_iter().rev().max_by_key(score);
    best.ok_or_else(|| ReplayError::Inconsistent("no PyTorch release was tried".to_owned()))
}

/// Lengthens initial blocks until the walk gets further. A gap that shrinks can become the best fit
/// of an earlier request, so this may take several tries, and some of them fail earlier.
fn lengthen_initial_blocks(
    start: &Start<'_>,
    walk: &Walk,
    budget: &mut Budget,
) -> Result<Option<Walk>, ReplayError> {
    let mut next = walk.guess_with_longer_initial_block(start);
    while let Some(guess) = next.filter(|_| budget.spend_on_walk(walk.reach())) {
        let tried = Walk::new(start, guess)?;
        if tried.reach() > walk.reach() {
            return Ok(Some(tried));
        }
        next = tried.guess_with_longer_initial_block(start);
    }
    Ok(None)
}

/// PyTorch's own files do not name their release, so each way of breaking ties is tried.
fn first_guesses(evidence: &Evidence<'_>, options: &Options) -> Vec<Guess> {
    let (events, details) = (&evidence.recording.events, &evidence.recording.snapshot.details);
    let names_pools = events.iter().any(|event| details.pool(event.details).is_some());
    let versions = match options.torch_version {
        Some(version) => vec![version],
        None if names_pools => vec![BY_SEGMENT_AGE, BY_BLOCK_AGE, TorchVersion::DEFAULT],
        None => vec![TorchVersion::DEFAULT, BY_SEGMENT_AGE],
    };
    versions.into_iter().map(|version| Guess::first(evidence, version)).collect()
}
