//! The changes to a guess that might get a walk past the point where it failed.

use vramsim_core::{Action, BlockState, PoolId};

use super::evidence::Evidence;
use super::guess::Guess;
use super::start::Start;
use super::walk::Walk;
use crate::compare::Difference;

impl Guess {
    /// Guesses that move a segment concerned in the failure to another pool, or stop its pool splitting.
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
            .filter_map(|address| evidence.segments.index_before(failure.event, address))
            .collect();
        suspects.dedup();
        for segment in suspects {
            if self.pools[segment].is_private() {
                let mut unsplit = self.clone();
                unsplit.no_split_pools.insert(self.pools[segment]);
                amendments.push(unsplit);
            }
            if evidence.segments[segment].pool.is_some() {
                continue;
            }
            let targets =
                self.private_pools().into_iter().chain([self.unused_pool(), PoolId::DEFAULT]);
            let groups = evidence.groups(segment);
            for pool in targets.filter(|&pool| pool != self.pools[segment]) {
                amendments.extend(groups.iter().map(|group| self.moved(evidence, group, pool)));
            }
        }
        amendments
    }

    /// If the allocator took a gap that follows an initial block, that block may be just long enough
    /// for the request not to have fitted there.
    pub fn with_longer_initial_block(
        &self,
        evidence: &Evidence<'_>,
        start: &Start,
        walk: &Walk,
    ) -> Option<Self> {
        let Difference::Event { computed: Some(computed), .. } = walk.failure?.difference else {
            return None;
        };
        let address = computed.address.filter(|_| computed.action == Action::Alloc)?;
        let (initial_block, furthest) = start.stretchable(evidence, address)?;
        let segment = walk.segments.iter().rfind(|segment| segment.address <= address)?;
        let mut gap = segment.blocks.iter().skip_while(|block| block.address != address);
        let taken = gap.next()?;
        let rest = gap.next().filter(|block| block.state == BlockState::Free);
        let gap_end = address + taken.size_bytes + rest.map_or(0, |block| block.size_bytes);
        let one_step_bytes = evidence.settings.rounded_bytes(1);
        let end = gap_end - evidence.settings.rounded_bytes(computed.size_bytes) + one_step_bytes;
        let mut guess = self.clone();
        let known_end = guess.initial_block_ends.insert(initial_block, end);
        (known_end < Some(end) && end <= furthest).then_some(guess)
    }
}
