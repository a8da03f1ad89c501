//! The allocator's state when a history that begins mid-run begins.
//!
//! An initial block that is freed within the history is known only by the size that was requested. In
//! a plain large segment it may be up to 1 MiB longer, having been too close a fit to split.

use std::collections::BTreeMap;
use std::ops::Range;

use vramsim_core::{Action, BlockInfo, BlockState, SegmentInfo, SizeClass};
use vramsim_traces::{Inconsistency, InitialBlock, with_free_gaps};

use super::evidence::Evidence;
use super::guess::Guess;
use crate::interpreter::DEVICE;
use crate::program::{Layout, Program, Slot, StartSegment};
use crate::steps;

const MAX_SLACK_BYTES: u64 = 1 << 20;

/// The initial blocks by address, each with where it would end if the history showed nothing more.
pub(super) struct Start(BTreeMap<u64, (InitialBlock, u64)>);

impl Start {
    pub fn new(evidence: &Evidence<'_>) -> (Self, Option<Inconsistency>) {
        let mut old: Vec<_> =
            evidence.blocks.initial.iter().filter(|block| block.segment.is_some()).collect();
        old.sort_by_key(|block| (block.address, block.seen));
        let (mut start, mut inconsistency, mut previous_end) = (BTreeMap::new(), None, 0);
        for &block in old {
            let rounded_bytes = evidence.settings.rounded_bytes(block.requested_bytes);
            let size_bytes = block.size_bytes.unwrap_or(rounded_bytes);
            let least_end = block.address + size_bytes.min(block.requested_bytes.max(1));
            if block.address < previous_end || run_of(evidence, &block).end < least_end {
                let problem = format!("the block at {:#x} overlaps another", block.address);
                inconsistency.get_or_insert(Inconsistency { event: block.seen, problem });
                continue;
            }
            previous_end = least_end;
            start.insert(block.address, (block, block.address + size_bytes));
        }
        let mut start = Self(start);
        start.stretch_to_later_blocks(evidence);
        (start, inconsistency)
    }

    /// A request takes the low end of a free block, so one that lands just past an initial block that
    /// is still in use shows where that block ends.
    fn stretch_to_later_blocks(&mut self, evidence: &Evidence<'_>) {
        let mut unsure: BTreeMap<u64, u64> = (self.0.values())
            .filter(|(block, _)| may_have_slack(evidence, block))
            .map(|&(block, end)| (block.address, end))
            .collect();
        for event in &evidence.recording.events[evidence.recording.first..] {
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

    /// The initial block that could reach past `address`, and the furthest that it could reach.
    pub fn stretchable(&self, evidence: &Evidence<'_>, address: u64) -> Option<(u64, u64)> {
        let (_, (block, _)) = self.0.range(..address).next_back()?;
        let rounded_end = block.address + evidence.settings.rounded_bytes(block.requested_bytes);
        let furthest = rounded_end + MAX_SLACK_BYTES;
        let is_within_reach = (rounded_end..furthest).contains(&address);
        (is_within_reach && may_have_slack(evidence, block)).then_some((block.address, furthest))
    }

    /// A program that has this start and no steps yet.
    pub fn program(&self, evidence: &Evidence<'_>, guess: &Guess) -> Program {
        let segments = evidence.segments.iter().zip(&guess.pools);
        let segments =
            segments.filter(|(lifetime, _)| lifetime.created.is_none()).map(|(lifetime, &pool)| {
                let mut layout = Layout::default();
                for run in &lifetime.start_runs {
                    let mut segment =
                        SegmentInfo::new(DEVICE, run.start, run.end - run.start, lifetime.class);
                    (segment.stream, segment.pool) = (lifetime.stream, pool);
                    segment.is_expandable = lifetime.is_expandable();
                    segment.blocks = self.tile(evidence, guess, run);
                    layout.runs.push(segment);
                    let slot =
                        |block: &InitialBlock| Slot(evidence.blocks.lifetimes[block.lifetime].slot);
                    layout
                        .blocks
                        .extend(self.0.range(run.clone()).map(|(&at, (it, _))| (slot(it), at)));
                }
                StartSegment { base: lifetime.base, layout }
            });
        let blocks = self.0.values().map(|(block, _)| block);
        Program {
            start: segments.collect(),
            start_pending: steps::pending_at_start(evidence.recording, &evidence.blocks, blocks),
            no_split_pools: guess.no_split_pools.clone(),
            entries: Vec::new(),
        }
    }

    /// The initial blocks of one run, with free blocks between them.
    fn tile(&self, evidence: &Evidence<'_>, guess: &Guess, run: &Range<u64>) -> Vec<BlockInfo> {
        let mut blocks = Vec::new();
        let mut old = self.0.range(run.clone()).peekable();
        while let Some((&address, (block, end))) = old.next() {
            let ceiling = old.peek().map_or(run.end, |&(&above, _)| above);
            let end = guess
                .initial_block_ends
                .get(&address)
                .map_or(*end, |guessed| *guessed.max(end))
                .min(ceiling);
            let is_unsplit = block
                .segment
                .is_some_and(|segment| guess.no_split_pools.contains(&guess.pools[segment]));
            let has_slack = may_have_slack(evidence, block)
                && (ceiling - end <= MAX_SLACK_BYTES
                    || evidence.settings.is_oversize(end - address));
            let end = if is_unsplit || has_slack { ceiling } else { end };
            let mut info = BlockInfo::new(address, end - address, BlockState::Allocated);
            (info.requested_bytes, info.tag) =
                (block.requested_bytes.min(end - address), block.stack);
            blocks.push(info);
        }
        with_free_gaps(run, blocks)
    }
}

fn may_have_slack(evidence: &Evidence<'_>, block: &InitialBlock) -> bool {
    let lifetime = block.segment.map(|segment| &evidence.segments[segment]);
    block.size_bytes.is_none()
        && lifetime
            .is_some_and(|lifetime| lifetime.class == SizeClass::Large && !lifetime.is_expandable())
}

fn run_of(evidence: &Evidence<'_>, block: &InitialBlock) -> Range<u64> {
    let runs = block.segment.into_iter().flat_map(|segment| &evidence.segments[segment].start_runs);
    runs.into_iter().find(|run| run.contains(&block.address)).cloned().unwrap_or_default()
}
