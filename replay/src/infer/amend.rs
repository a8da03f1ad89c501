//! The changes to a guess that might get a walk past the point where it failed.

use vramsim_core::{Action, BlockState, PoolId};

use super::evidence::Evidence;
use super::guess::Guess;
use super::start::Start;
use super::walk::Walk;
use crate::compare::Difference;

impl Walk {
    /// Guesses that move a segment concerned in the failure to another pool, or stop its pool splitting.
    pub fn pool_amendments(&self, evidence: &Evidence<'_>) -> Vec<Guess> {
        let (guess, Some(failure)) = (&self.guess, self.failure) else { return Vec::new() };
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
            if guess.pools[segment].is_private() {
                let mut unsplit = guess.clone();
                unsplit.no_split_pools.insert(guess.pools[segment]);
                amendments.push(unsplit);
            }
            if evidence.segments[segment].pool.is_some() {
                continue;
            }
            let targets =
                guess.private_pools().into_iter().chain([guess.unused_pool(), PoolId::DEFAULT]);
            let groups = evidence.groups(segment);
            for pool in targets.filter(|&pool| pool != guess.pools[segment]) {
                amendments.extend(groups.iter().map(|group| guess.moved(evidence, group, pool)));
            }
        }
        amendments
    }

    /// Our allocator may have used the gap after an initial block where PyTorch did not. This
    /// lengthens that block just enough for the request not to fit there.
    pub fn guess_with_longer_initial_block(&self, start: &Start<'_>) -> Option<Guess> {
        let Difference::Event { computed: Some(computed), .. } = self.failure?.difference else {
            return None;
        };
        let address = computed.address.filter(|_| computed.action == Action::Alloc)?;
        let (initial_block, furthest) = start.stretchable(address)?;
        let segment = self.segments.iter().rfind(|segment| segment.address <= address)?;
        let mut gap = segment.blocks.iter().skip_while(|block| block.address != address);
        let taken = gap.next()?;
        let rest = gap.next().filter(|block| block.state == BlockState::Free);
        let gap_end = address + taken.size_bytes + rest.map_or(0, |block| block.size_bytes);
        let rounded = |size_bytes| start.evidence.settings.rounded_bytes(size_bytes);
        let end = gap_end - rounded(computed.size_bytes) + rounded(1);
        let mut guess = self.guess.clone();
        let known_end = guess.initial_block_ends.insert(initial_block, end);
        (known_end < Some(end) && end <= furthest).then_some(guess)
    }
}
