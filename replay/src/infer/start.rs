//! The allocator's state when a history that begins mid-run begins.
//!
//! An initial block that is freed within the history is known only by the size that was requested. In
//! a plain large segment it may be up to 1 MiB longer, since PyTorch does not split off less than that.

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

/// The blocks that the history begins with.
pub(super) struct Start<'a> {
    pub evidence: &'a Evidence<'a>,
    /// By address, each with where it ends unless a guess lengthens it.
    blocks: BTreeMap<u64, (InitialBlock, u64)>,
    /// The first contradiction in the block events, or else among the initial blocks.
    pub inconsistency: Option<Inconsistency>,
}

impl<'a> Start<'a> {
    pub fn new(evidence: &'a Evidence<'a>) -> Self {
        let mut old: Vec<_> =
            evidence.blocks.initial.iter().filter(|block| block.segment.is_some()).collect();
        old.sort_by_key(|block| (block.address, block.seen));
        let (mut blocks, mut previous_end) = (BTreeMap::new(), 0);
        let mut inconsistency = evidence.blocks.inconsistency.clone();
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
            blocks.insert(block.address, (block, block.address + size_bytes));
        }
        let mut start = Self { evidence, blocks, inconsistency };
        start.stretch_to_later_blocks();
        start
    }

    /// A request takes the low end of a free block, so one that lands just past an initial block that
    /// is still in use shows where that block ends.
    fn stretch_to_later_blocks(&mut self) {
        let evidence = self.evidence;
        let mut unsure: BTreeMap<u64, u64> = (self.blocks.values())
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
                self.blocks.entry(address).and_modify(|(_, end)| *end = event.address);
            }
        }
    }

    /// The initial block that could reach past `address`, and the furthest that it could reach.
    pub fn stretchable(&self, address: u64) -> Option<(u64, u64)> {
        let (_, (block, _)) = self.blocks.range(..address).next_back()?;
        let rounded_end =
            block.address + self.evidence.settings.rounded_bytes(block.requested_bytes);
        let furthest = rounded_end + MAX_SLACK_BYTES;
        let is_within_reach = (rounded_end..furthest).contains(&address);
        let can_stretch = is_within_reach && may_have_slack(self.evidence, block);
        can_stretch.then_some((block.address, furthest))
    }

    /// A program that has this start and no steps yet.
    pub fn program(&self, guess: &Guess) -> Program {
        let evidence = self.evidence;
        let slot = |block: &InitialBlock| Slot(evidence.blocks.lifetimes[block.lifetime].slot);
        let old = evidence.segments.iter().zip(&guess.pools).filter(|(it, _)| it.created.is_none());
        let segments = old.map(|(lifetime, &pool)| {
            let mut layout = Layout::default();
            for run in &lifetime.start_runs {
                let mut segment =
                    SegmentInfo::new(DEVICE, run.start, run.end - run.start, lifetime.class);
                (segment.stream, segment.pool) = (lifetime.stream, pool);
                segment.is_expandable = lifetime.is_expandable();
                segment.blocks = self.tile(guess, run);
                layout.runs.push(segment);
                let blocks = self.blocks.range(run.clone());
                layout.blocks.extend(blocks.map(|(&address, (block, _))| (slot(block), address)));
            }
            StartSegment { base: lifetime.base, layout }
        });
        let blocks = self.blocks.values().map(|(block, _)| block);
        Program {
            start: segments.collect(),
            start_pending: steps::pending_at_start(evidence.recording, &evidence.blocks, blocks),
            no_split_pools: guess.no_split_pools.clone(),
            entries: Vec::new(),
        }
    }

    /// The initial blocks of one run, with free blocks between them.
    fn tile(&self, guess: &Guess, run: &Range<u64>) -> Vec<BlockInfo> {
        let (evidence, mut blocks) = (self.evidence, Vec::new());
        let mut old = self.blocks.range(run.clone()).peekable();
        while let Some((&address, (block, end))) = old.next() {
            let ceiling = old.peek().map_or(run.end, |&(&above, _)| above);
            let guessed_end = guess.initial_block_ends.get(&address).unwrap_or(end);
            let end = ceiling.min(*guessed_end.max(end));
            let pool = block.segment.map(|segment| guess.pools[segment]);
            let is_unsplit = pool.is_some_and(|pool| guess.no_split_pools.contains(&pool));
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
