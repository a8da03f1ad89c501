//! Trims an exact guess. The search stops at the first one that works, which may have a segment in
//! the wrong pool and make up for it with scopes that the program never opened.

use std::collections::BTreeSet;

use vramsim_core::{Action, PoolId, Result};

use super::Evidence;
use super::guess::Guess;
use super::search::Budget;
use super::start::Start;
use super::walk::Walk;

/// Moves segments between pools for as long as that saves scopes or pools and stays exact.
pub(super) fn simplify(
    evidence: &Evidence<'_>,
    start: &Start,
    mut best: (Guess, Walk),
    budget: &mut Budget,
) -> Result<(Guess, Walk)> {
    if !best.0.pools.iter().any(|pool| pool.is_private()) {
        return Ok(best);
    }
    let events = evidence.recording.events.iter().enumerate();
    let allocs = events.filter(|(_, event)| event.action == Action::Alloc);
    let mut homes: Vec<_> = allocs.filter_map(|(index, _)| evidence.memory.home(index)).collect();
    homes.dedup();
    let mut tried = BTreeSet::new();
    'improved: loop {
        let assumed = assumptions(&best.0, &homes);
        let mut simpler: Vec<_> = moves(evidence, &best.0, &homes)
            .take_while(|_| budget.spend(homes.len() / SCAN_SPEEDUP))
            .map(|guess| (assumptions(&guess, &homes), guess))
            .filter(|&(count, _)| count < assumed)
            .collect();
        simpler.sort();
        for (_, guess) in simpler {
            if tried.insert(guess.clone()) && budget.spend_on_walk(evidence.recording.events.len())
            {
                let walk = evidence.walk(start, &guess)?;
                if walk.failure.is_none() && walk.least_cost() <= best.1.least_cost() {
                    best = (guess, walk);
                    continue 'improved;
                }
            }
        }
        return Ok(best);
    }
}

/// Counting a guess's scopes is about this much quicker, per event, than walking it.
const SCAN_SPEEDUP: usize = 32;

/// The scopes and unnamed pools that a guess needs, given the life that each request landed in.
fn assumptions(guess: &Guess, homes: &[usize]) -> usize {
    let scopes = homes.chunk_by(|&a, &b| guess.pools[a] == guess.pools[b]);
    scopes.filter(|run| guess.pools[run[0]].is_private()).count() + guess.unnamed_pools()
}

/// Each way to move the segment on one side of a scope's edge, or its like, to the other side.
fn moves<'a>(
    evidence: &'a Evidence<'a>,
    guess: &'a Guess,
    homes: &[usize],
) -> impl Iterator<Item = Guess> + use<'a> {
    let edges = homes.windows(2).flat_map(|pair| [(pair[0], pair[1]), (pair[1], pair[0])]);
    let is_movable = |&(home, pool): &(usize, PoolId)| {
        guess.pools[home] != pool && evidence.memory.lives[home].pool.is_none()
    };
    let edges: BTreeSet<_> =
        edges.map(|(home, other)| (home, guess.pools[other])).filter(is_movable).collect();
    edges.into_iter().flat_map(move |(home, pool)| {
        let own = guess.pools[home];
        let whole_pool =
            (0..guess.pools.len()).filter(|&other| own.is_private() && guess.pools[other] == own);
        let cohorts = evidence.cohorts(home).into_iter().chain([whole_pool.collect()]);
        cohorts.map(move |cohort| guess.moved(evidence, &cohort, pool))
    })
}
