//! The allocator's state when a history that begins mid-run begins.
//!
//! An old block that is freed within the history is known only by the size that was requested. In
//! a plain large segment it may be up to 1 MiB longer, having been too close a fit to split.

use std::collections::BTreeMap;
use std::ops::Range;

use vramsim_core::{Action, BlockInfo, BlockState, SegmentInfo, SizeClass};

use super::blocks::OldBlock;
use super::guess::Guess;
use super::{Contradiction, Evidence};
use crate::program::{Layout, Program, StartSegment};
use crate::runner::DEVICE;

const MAX_SLACK_BYTES: u64 = 1 << 20;

/// The old blocks by address, each with where it would end if the history showed nothing more.
pub(super) struct Start(BTreeMap<u64, (OldBlock, u64)>);

impl Start {
    pub fn new(evidence: &Evidence<'_>) -> (Self, Option<Contradiction>) {
        let mut old: Vec<_> =
            evidence.blocks.old.iter().filter(|block| block.home.is_some()).collect();
        old.sort_by_key(|block| (block.address, block.seen));
        let (mut start, mut contradiction, mut previous_end) = (BTreeMap::new(), None, 0);
        for &block in old {
            let rounded_bytes = evidence.settings.rounded_bytes(block.requested_bytes);
            let size_bytes = block.size_bytes.unwrap_or(rounded_bytes);
            let least_end = block.address + size_bytes.min(block.requested_bytes.max(1));
            if block.address < previous_end || run_of(evidence, &block).end < least_end {
                let problem = format!("the block at {:#x} overlaps another", block.address);
                contradiction.get_or_insert(Contradiction { event: block.seen, problem });
                continue;
            }
            previous_end = least_end;
            start.insert(block.address, (block, block.address + size_bytes));
        }
        let mut start = Self(start);
        start.stretch_to_later_blocks(evidence);
        (start, contradiction)
    }

    /// A request takes the low end of a free block, so one that lands just past an old block that
    /// is still in use shows where that block ends.
    fn stretch_to_later_blocks(&mut self, evidence: &Evidence<'_>) {
        let mut unsure: BTreeMap<u64, u64> = (self.0.values())
            .filter(|(block, _)| may_have_slack(evidence, block))
            .map(|&(block, end)| (block.address, end))
            .collect();
        for event in evidence.recording.events.iter().skip(evidence.first) {
            if unsure.is_empty() {
                break;
            }
            if event.action == Action::FreeCompleted {
                unsure.remove(&event.address);
            } else if event.action == Action::Alloc
                && let Some((&address, &end)) = unsure.range(..event.address).next_back()
                && (end..=end + MAX_SLACK_BYTES).contains(&event.address)
            {
                unsure.remove(&address);
                self.0.entry(address).and_modify(|(_, end)| *end = event.address);
            }
        }
    }

    /// The old block that could reach past `address`, and the furthest that it could reach.
    pub fn stretchable(&self, evidence: &Evidence<'_>, address: u64) -> Option<(u64, u64)> {
        let (_, (block, _)) = self.0.range(..address).next_back()?;
        let rounded_end = block.address + evidence.settings.rounded_bytes(block.requested_bytes);
        let furthest = rounded_end + MAX_SLACK_BYTES;
        let is_within_reach = (rounded_end..furthest).contains(&address);
        (is_within_reach && may_have_slack(evidence, block)).then_some((block.address, furthest))
    }

    /// A program that has this start and no steps yet.
    pub fn program(&self, evidence: &Evidence<'_>, guess: &Guess) -> Program {
        let lives = evidence.memory.lives.iter().zip(&guess.pools);
        let segments = lives.filter(|(life, _)| life.born.is_none()).map(|(life, &pool)| {
            let mut layout = Layout::default();
            for run in &life.start_runs {
                let mut segment =
                    SegmentInfo::new(DEVICE, run.start, run.end - run.start, life.class);
                (segment.stream, segment.pool) = (life.stream, pool);
                segment.is_expandable = life.is_expandable();
                segment.blocks = self.tile(evidence, guess, run);
                layout.runs.push(segment);
                layout
                    .blocks
                    .extend(self.0.range(run.clone()).map(|(&at, (old, _))| (old.slot, at)));
            }
            StartSegment { base: life.base, layout }
        });
        let pending = self.0.values().filter_map(|(block, _)| Some((block.slot, block.pending?)));
        Program {
            start: segments.collect(),
            start_pending: pending.collect(),
            no_split_pools: guess.no_split_pools.clone(),
            entries: Vec::new(),
        }
    }

    /// The old blocks of one run, with free blocks between them.
    fn tile(&self, evidence: &Evidence<'_>, guess: &Guess, run: &Range<u64>) -> Vec<BlockInfo> {
        let free = |gap: Range<u64>| {
            (!gap.is_empty())
                .then(|| BlockInfo::new(gap.start, gap.end - gap.start, BlockState::Free))
        };
        let (mut blocks, mut next) = (Vec::new(), run.start);
        let mut old = self.0.range(run.clone()).peekable();
        while let Some((&address, (block, end))) = old.next() {
            let ceiling = old.peek().map_or(run.end, |&(&above, _)| above);
            let end = guess
                .old_block_ends
                .get(&address)
                .map_or(*end, |guessed| *guessed.max(end))
                .min(ceiling);
            let is_unsplit =
                block.home.is_some_and(|home| guess.no_split_pools.contains(&guess.pools[home]));
            let has_slack = may_have_slack(evidence, block)
                && (ceiling - end <= MAX_SLACK_BYTES
                    || evidence.settings.is_oversize(end - address));
            let end = if is_unsplit || has_slack { ceiling } else { end };
            let mut info = BlockInfo::new(address, end - address, BlockState::Allocated);
            (info.requested_bytes, info.tag) =
                (block.requested_bytes.min(end - address), block.stack);
            blocks.extend(free(next..address).into_iter().chain([info]));
            next = end;
        }
        blocks.extend(free(next..run.end));
        blocks
    }
}

fn may_have_slack(evidence: &Evidence<'_>, block: &OldBlock) -> bool {
    let life = block.home.map(|home| &evidence.memory.lives[home]);
    block.size_bytes.is_none()
        && life.is_some_and(|life| life.class == SizeClass::Large && !life.is_expandable())
}

fn run_of(evidence: &Evidence<'_>, block: &OldBlock) -> Range<u64> {
    let runs = block.home.into_iter().flat_map(|home| &evidence.memory.lives[home].start_runs);
    runs.into_iter().find(|run| run.contains(&block.address)).cloned().unwrap_or_default()
}
