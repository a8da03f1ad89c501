//! What the recording itself shows of memory over time.

use vramsim_core::{Action, BlockState};
use vramsim_replay::Replay;
use vramsim_traces::TraceEvent;

/// The bytes in use after each event.
#[derive(Clone, Debug, Default)]
pub(crate) struct Timeline {
    /// What the program had asked for and not yet freed.
    pub live: Vec<u64>,
    pub reserved: Vec<u64>,
}

impl Timeline {
    pub fn new(history: &[TraceEvent], replay: &Replay) -> Self {
        let start = replay.inferred.start.unwrap_or_default();
        let has_free_requests = history.iter().any(|event| event.action == Action::FreeRequested);
        let free = if has_free_requests { Action::FreeRequested } else { Action::FreeCompleted };
        let runs = replay.program.start.iter().flat_map(|segment| &segment.layout.runs);
        let blocks =
            runs.flat_map(|run| &run.blocks).filter(|block| block.state != BlockState::Free);
        let mut live: u64 = blocks.map(|block| block.requested_bytes.min(block.size_bytes)).sum();
        let mut reserved = start.reserved_bytes;
        let after = |(index, event): (usize, &TraceEvent)| {
            let size_bytes = if index < start.cut_events { 0 } else { event.size_bytes };
            let segment_bytes = || size_bytes.next_multiple_of(replay.segment_step_bytes);
            match event.action {
                Action::Alloc => live = live.saturating_add(size_bytes),
                action if action == free => live = live.saturating_sub(size_bytes),
                Action::SegmentAlloc | Action::SegmentMap => {
                    reserved = reserved.saturating_add(segment_bytes())
                }
                Action::SegmentFree | Action::SegmentUnmap => {
                    reserved = reserved.saturating_sub(segment_bytes())
                }
                _ => {}
            }
            (live, reserved)
        };
        let (live, reserved) = history.iter().enumerate().map(after).unzip();
        Self { live, reserved }
    }

    /// The first event with the most live memory, of those with the most reserved.
    pub fn peak_of_reserved(&self) -> Option<usize> {
        (0..self.live.len()).rev().max_by_key(|&event| (self.reserved[event], self.live[event]))
    }

    /// The first event with the most live memory.
    pub fn peak_of_live(&self) -> Option<usize> {
        (0..self.live.len()).rev().max_by_key(|&event| self.live[event])
    }
}
