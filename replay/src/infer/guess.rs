//! What the snapshot does not state but the allocator's choices depend on.
//!
//! The pool of a released segment is recorded nowhere. Every guess starts with such segments in
//! the default pool, and moves some only where the allocator then disagrees with the recording.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use itertools::Itertools;
use vramsim_core::{PoolId, SizeClass, TorchVersion};

use super::evidence::Evidence;
use super::spans::Kind;

/// Pools that the file does not name get ids from here on, far above any that PyTorch issues.
const FIRST_UNNAMED_POOL: u64 = 1 << 32;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Guess {
    pub version: TorchVersion,
    /// The pool of each segment.
    pub pools: Vec<PoolId>,
    pub no_split_pools: BTreeSet<PoolId>,
    /// The least end of each initial block that must be longer than its request, by its address.
    pub initial_block_ends: BTreeMap<u64, u64>,
}

impl Guess {
    pub fn first(evidence: &Evidence<'_>, version: TorchVersion) -> Self {
        let pools = evidence.segments.iter().map(|it| it.pool.unwrap_or_default()).collect();
        let (no_split_pools, initial_block_ends) = Default::default();
        let mut guess = Self { version, pools, no_split_pools, initial_block_ends };
        // The segments of one restore share a private pool.
        for span in evidence.spans().take_while(|_| evidence.has_restores()) {
            let Kind::Restore(runs) = span.kind else { continue };
            let segments: Vec<_> = runs.iter().map(|run| run.segment).collect();
            let known =
                segments.iter().map(|&segment| guess.pools[segment]).find(|pool| pool.is_private());
            guess = guess.moved(evidence, &segments, known.unwrap_or_else(|| guess.unused_pool()));
        }
        guess
    }

    /// The pool of the memory that an event concerns.
    pub fn pool_of(&self, evidence: &Evidence<'_>, event: usize) -> PoolId {
        evidence.segments.index_of(event).map_or(PoolId::DEFAULT, |segment| self.pools[segment])
    }

    /// The pools whose memory these events release, in the order in which they first do.
    pub fn released_pools(&self, evidence: &Evidence<'_>, events: Range<usize>) -> Vec<PoolId> {
        let releases = events.filter(|&index| evidence.recording.events[index].is_release());
        releases.map(|index| self.pool_of(evidence, index)).unique().collect()
    }

    /// How many pools this guess adds to those that the file names.
    pub fn unnamed_pools(&self) -> usize {
        self.private_pools().iter().filter(|pool| pool.0 == FIRST_UNNAMED_POOL).count()
    }

    pub fn private_pools(&self) -> BTreeSet<PoolId> {
        self.pools.iter().copied().filter(|pool| pool.is_private()).collect()
    }

    pub fn unused_pool(&self) -> PoolId {
        let last =
            self.pools.iter().filter(|pool| pool.0 == FIRST_UNNAMED_POOL).map(|pool| pool.1).max();
        PoolId(FIRST_UNNAMED_POOL, last.unwrap_or(0).wrapping_add(1))
    }

    /// This guess with some segments in another pool, except those whose pool the file states.
    pub fn moved(&self, evidence: &Evidence<'_>, segments: &[usize], pool: PoolId) -> Self {
        let mut guess = self.clone();
        for &segment in segments.iter().filter(|&&segment| evidence.is_pool_open_to_guess(segment))
        {
            guess.pools[segment] = pool;
        }
        guess
    }

    /// `empty_cache` releases pool by pool, each in sorted order, so a break in the order starts
    /// another pool. This gives each sorted run a new pool, except for run number `default_run`.
    pub fn with_pools_by_release_order(&self, evidence: &Evidence<'_>, default_run: usize) -> Self {
        let mut guess = self.clone();
        for span in evidence.spans() {
            let runs = evidence.release_runs(span.events);
            let is_small = |run: &Vec<usize>| evidence.segments[run[0]].class == SizeClass::Small;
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
}
