//! Simplifies an exact guess. The search stops at the first one that works, which may have a segment in
//! the wrong pool and make up for it with scopes that the program never opened.

use std::collections::BTreeSet;

use vramsim_core::{Action, PoolId, Result};

use super::budget::Budget;
use super::evidence::Evidence;
use super::guess::Guess;
use super::start::Start;
use super::walk::Walk;

/// Moves segments between pools for as long as that saves scopes or pools and stays exact.
pub(super) fn simplify(start: &Start<'_>, mut best: Walk, budget: &mut Budget) -> Result<Walk> {
    if best.guess.private_pools().is_empty() {
        return Ok(best);
    }
    let evidence = start.evidence;
    let events = evidence.recording.events.iter().enumerate();
    let allocs = events.filter(|(_, event)| event.action == Action::Alloc);
    let mut segments: Vec<_> =
        allocs.filter_map(|(index, _)| evidence.segments.index_of(index)).collect();
    segments.dedup();
    let mut tried = BTreeSet::new();
    'improved: loop {
        let assumed = assumptions(&best.guess, &segments);
        let mut simpler: Vec<_> = moves(evidence, &best.guess, &segments)
            .take_while(|_| budget.spend(segments.len() / SCAN_SPEEDUP))
            .map(|guess| (assumptions(&guess, &segments), guess))
            .filter(|&(count, _)| count < assumed)
            .collect();
        simpler.sort();
        for (_, guess) in simpler {
            if tried.insert(guess.clone()) && budget.spend_on_walk(evidence.recording.events.len())
            {
                let walk = Walk::new(start, guess)?;
                if walk.is_exact() && walk.least_cost() <= best.least_cost() {
                    best = walk;
                    continue 'improved;
                }
            }
        }
        return Ok(best);
    }
}

/// Counting a guess's scopes is about this much quicker, per event, than walking it.
const SCAN_SPEEDUP: usize = 32;

/// The scopes and unnamed pools that a guess needs, given the segment that each request landed in.
fn assumptions(guess: &Guess, segments: &[usize]) -> usize {
    let scopes = segments.chunk_by(|&a, &b| guess.pools[a] == guess.pools[b]);
    scopes.filter(|run| guess.pools[run[0]].is_private()).count() + guess.unnamed_pools()
}

/// Each way to move a segment that was used just before or after a scope began or ended, alone or
/// with its group, into the pool on the other side.
fn moves<'a>(
    evidence: &'a Evidence<'a>,
    guess: &'a Guess,
    segments: &[usize],
) -> impl Iterator<Item = Guess> + use<'a> {
    let edges = segments.windows(2).flat_map(|pair| [(pair[0], pair[1]), (pair[1], pair[0])]);
    let is_movable = |&(segment, pool): &(usize, PoolId)| {
        guess.pools[segment] != pool && evidence.segments[segment].pool.is_none()
    };
    let edges: BTreeSet<_> =
        edges.map(|(segment, other)| (segment, guess.pools[other])).filter(is_movable).collect();
    edges.into_iter().flat_map(move |(segment, pool)| {
        let own = guess.pools[segment];
        let whole_pool =
            (0..guess.pools.len()).filter(|&other| own.is_private() && guess.pools[other] == own);
        let groups = evidence.groups(segment).into_iter().chain([whole_pool.collect()]);
        groups.map(move |group| guess.moved(evidence, &group, pool))
    })
}
