//! Finds the searches of `cudnn.benchmark` in a history. Their requests follow the memory that is on
//! offer, so they must not be repeated as they were.

use std::collections::BTreeMap;

use vramsim_core::Action;
use vramsim_traces::{Recording, ScratchBlock, Snapshot};

use crate::outcome::Replay;
use crate::program::{Entry, Program, Step};

impl Replay {
    /// The program with a [`Step::SearchWorkspace`] for each search, or `None` if it has none.
    pub fn with_workspace_searches(&self, snapshot: &Snapshot) -> Option<Program> {
        let recording = self.recording(snapshot);
        let searches = self.searches(&recording);
        searches.first_key_value()?;
        let replace = |entry: &Entry| {
            let search = searches.range(..=entry.event).next_back();
            let Some((&first, block)) = search.filter(|(_, block)| entry.event <= block.end) else {
                return Some(entry.clone());
            };
            match entry.step {
                Step::Allocate { size_bytes, stream, stack, .. } if entry.event == first => {
                    let step = Step::SearchWorkspace { size_bytes, stream, stack };
                    Some(Entry { event: first, step })
                }
                Step::Allocate { .. } | Step::Free { .. } if entry.event < block.end => None,
                Step::EmptyCache if entry.event == block.end => None,
                _ => Some(entry.clone()),
            }
        };
        let entries = self.program.entries.iter().filter_map(replace).collect();
        Some(Program { entries, ..self.program.clone() })
    }

    /// The block that each search got, by the event of its first request.
    fn searches(&self, recording: &Recording<'_>) -> BTreeMap<usize, ScratchBlock> {
        let events = &*recording.events;
        let first_request = |block: &ScratchBlock| {
            let earlier =
                (recording.first..block.event).rev().filter(|&at| events[at].is_request());
            let is_halved =
                |&at: &usize| events[at].action == Action::Oom && recording.is_workspace_search(at);
            earlier.take_while(is_halved).last().unwrap_or(block.event)
        };
        let blocks: Vec<_> = recording.scratch_blocks(1).collect();
        let (mut searches, mut possible) = (BTreeMap::new(), Vec::new());
        for (index, block) in blocks.iter().enumerate() {
            let (first, stack) = (first_request(block), events[block.event].stack);
            if first == block.event && !self.empties_cache_after(block) {
                continue;
            }
            let mut frames = recording.snapshot.stacks.frames(stack);
            let innermost = frames.find(|frame| frame.filename.ends_with(".py"));
            let is_convolution = innermost.is_some_and(|frame| frame.name == "_conv_forward");
            // The kernel that won runs next, in a workspace of its own that stays cached.
            let has_winner = blocks.get(index + 1).is_some_and(|next| {
                !events[block.end..next.event].iter().any(|it| it.is_request())
                    && events[next.event].stack == stack
                    && next.size_bytes < block.size_bytes
                    && !self.empties_cache_after(next)
            });
            let is_large = block.size_bytes > self.stats.requested_bytes.all.peak / 4;
            if first < block.event || is_convolution || has_winner && is_large {
                searches.insert(first, *block);
            } else if has_winner || innermost.is_none() {
                possible.push((first, *block));
            }
        }
        // A job that searches does so in its backward pass too, which has no Python stack.
        if !searches.is_empty() {
            searches.extend(possible);
        }
        searches
    }
}
