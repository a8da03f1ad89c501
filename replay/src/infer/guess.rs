//! What the snapshot does not state but the allocator's choices depend on, and how to amend it.
//!
//! The pool of a released segment is recorded nowhere. Every guess starts with such segments in
//! the default pool, and moves some only where the allocator then disagrees with the recording.

use std::collections::{BTreeMap, BTreeSet};

use vramsim_core::{Action, BlockState, PoolId, SizeClass, TorchVersion};

use super::Evidence;
use super::calls::Kind;
use super::start::Start;
use super::walk::Walk;
use crate::compare::Difference;

/// Pools that the file does not name get ids from here on, far above any that PyTorch issues.
const FIRST_UNNAMED_POOL: u64 = 1 << 32;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Guess {
    pub version: TorchVersion,
    /// The pool of each life.
    pub pools: Vec<PoolId>,
    pub no_split_pools: BTreeSet<PoolId>,
    /// The least end of each old block that must be longer than its request, by its address.
    pub old_block_ends: BTreeMap<u64, u64>,
}

impl Guess {
    pub fn first(evidence: &Evidence<'_>, version: TorchVersion) -> Self {
        let pools =
            evidence.memory.lives.iter().map(|life| life.pool.unwrap_or_default()).collect();
        let mut guess = Self {
            version,
            pools,
            no_split_pools: BTreeSet::new(),
            old_block_ends: BTreeMap::new(),
        };
        // The segments of one restore share a private pool.
        let has_restores =
            evidence.has_unmarked_restores || evidence.recording.has_restore_stacks();
        for episode in evidence.episodes().take_while(|_| has_restores) {
            let Kind::Restore(runs) = episode.kind else { continue };
            let homes: Vec<_> = runs.iter().map(|run| run.home).collect();
            let known = homes.iter().map(|&home| guess.pools[home]).find(|pool| pool.is_private());
            guess = guess.moved(evidence, &homes, known.unwrap_or_else(|| guess.unused_pool()));
        }
        guess
    }

    /// The pool of the memory that an event concerns.
    pub fn pool_of(&self, evidence: &Evidence<'_>, event: usize) -> PoolId {
        evidence.memory.home(event).map_or(PoolId::DEFAULT, |home| self.pools[home])
    }

    /// How many pools this guess adds to those that the file names.
    pub fn unnamed_pools(&self) -> usize {
        self.private_pools().iter().filter(|pool| pool.0 == FIRST_UNNAMED_POOL).count()
    }

    fn private_pools(&self) -> BTreeSet<PoolId> {
        self.pools.iter().copied().filter(|pool| pool.is_private()).collect()
    }

    fn unused_pool(&self) -> PoolId {
        let last =
            self.pools.iter().filter(|pool| pool.0 == FIRST_UNNAMED_POOL).map(|pool| pool.1).max();
        PoolId(FIRST_UNNAMED_POOL, last.unwrap_or(0).wrapping_add(1))
    }

    /// This guess with some lives in another pool, except those whose pool the file states.
    pub fn moved(&self, evidence: &Evidence<'_>, homes: &[usize], pool: PoolId) -> Self {
        let mut guess = self.clone();
        for &home in homes.iter().filter(|&&home| evidence.is_pool_open_to_guess(home)) {
            guess.pools[home] = pool;
        }
        guess
    }

    /// This guess with a pool for each run of releases that the default pool cannot account for.
    /// Where a call's releases form several runs, the default pool's is taken to be the given one.
    pub fn with_pools_by_release_order(&self, evidence: &Evidence<'_>, default_run: usize) -> Self {
        let mut guess = self.clone();
        for episode in evidence.episodes() {
            let runs = evidence.release_runs(episode.events);
            let is_small =
                |run: &Vec<usize>| evidence.memory.lives[run[0]].class == SizeClass::Small;
            // The default pool's small segments follow its large ones, and so start a second run.
            let default_runs = default_run
                ..=default_run + usize::from(runs.get(default_run + 1).is_some_and(is_small));
            for (index, run) in runs.iter().enumerate().filter(|_| runs.len() > 1) {
                if !default_runs.contains(&index) {
                    guess = guess.moved(evidence, run, guess.unused_pool());
                }
            }
        }
        guess
    }

    /// The changes of pool that might get past the point where this one failed.
    pub fn pool_amendments(&self, evidence: &Evidence<'_>, walk: &Walk) -> Vec<Self> {
        let Some(failure) = walk.failure else { return Vec::new() };
        let (recorded, computed) = match failure.difference {
            Difference::Event { recorded, computed } => {
                (recorded.and_then(|event| event.address), computed)
            }
            Difference::FinalState { recorded, .. } => (recorded.map(|block| block.address), None),
        };
        let mut amendments = Vec::new();
        let addresses = recorded.into_iter().chain(computed.and_then(|event| event.address));
        let mut suspects: Vec<_> = addresses
            .filter_map(|address| evidence.memory.home_before(failure.event, address))
            .collect();
        suspects.dedup();
        for home in suspects {
            if self.pools[home].is_private() {
                let mut unsplit = self.clone();
                unsplit.no_split_pools.insert(self.pools[home]);
                amendments.push(unsplit);
            }
            if evidence.memory.lives[home].pool.is_some() {
                continue;
            }
            let targets =
                self.private_pools().into_iter().chain([self.unused_pool(), PoolId::DEFAULT]);
            let cohorts = evidence.cohorts(home);
            for pool in targets.filter(|&pool| pool != self.pools[home]) {
                amendments.extend(cohorts.iter().map(|cohort| self.moved(evidence, cohort, pool)));
            }
        }
        amendments
    }

    /// If the allocator took a gap that follows an old block, that block may be just long enough
    /// for the request not to have fitted there.
    pub fn with_longer_old_block(
        &self,
        evidence: &Evidence<'_>,
        start: &Start,
        walk: &Walk,
    ) -> Option<Self> {
        let Difference::Event { computed: Some(computed), .. } = walk.failure?.difference else {
            return None;
        };
        let address = computed.address.filter(|_| computed.action == Action::Alloc)?;
        let (old_block, furthest) = start.stretchable(evidence, address)?;
        let segment = walk.segments.iter().rfind(|segment| segment.address <= address)?;
        let mut gap = segment.blocks.iter().skip_while(|block| block.address != address);
        let taken = gap.next()?;
        let rest = gap.next().filter(|block| block.state == BlockState::Free);
        let gap_end = address + taken.size_bytes + rest.map_or(0, |block| block.size_bytes);
        let one_step_bytes = evidence.settings.rounded_bytes(1);
        let end = gap_end - evidence.settings.rounded_bytes(computed.size_bytes) + one_step_bytes;
        let mut guess = self.clone();
        let known_end = guess.old_block_ends.insert(old_block, end);
        (known_end < Some(end) && end <= furthest).then_some(guess)
    }
}
