//! One device's part of a snapshot.

use std::borrow::Cow;

use rustc_hash::FxHashSet;
use vramsim_core::{Action, BlockState, Bytes, DeviceId, SegmentInfo, Tag};
use vramsim_traces::{Snapshot, TraceEvent};

use super::ReplayError;

/// Well above any device, and small enough that the simulator can hold its pages.
pub(super) const MAX_DEVICE_BYTES: u64 = 4 << 40;
/// No driver hands out addresses this high, so sums of addresses and sizes cannot overflow.
const MAX_ADDRESS: u64 = 1 << 62;
const RESTORE_FRAME: &str = "apply_checkpoint_execution_state_in_allocator";

#[derive(Clone)]
pub(super) struct Recording<'a> {
    pub snapshot: &'a Snapshot,
    pub events: Cow<'a, [TraceEvent]>,
    /// The segments at dump time, in address order, if the file has them.
    pub final_state: Option<Vec<SegmentInfo>>,
    /// One of the two free events, if the program told PyTorch not to record it.
    pub skipped: Option<Action>,
    /// The stacks of checkpoint restores.
    restore_stacks: FxHashSet<Tag>,
}

impl<'a> Recording<'a> {
    /// Checks what can be checked without following the history.
    pub fn new(snapshot: &'a Snapshot, device: DeviceId) -> Result<Self, ReplayError> {
        let events = snapshot.history(device);
        let segments: Vec<_> = snapshot.segments_of(device).cloned().collect();
        check_segments(&segments)
            .and_then(|()| check_events(events))
            .map_err(ReplayError::Inconsistent)?;
        let has = |action| events.iter().any(|event| event.action == action);
        let bytes_of = |actions: [Action; 2]| -> u128 {
            let events = events.iter().filter(|event| actions.contains(&event.action));
            events.map(|event| u128::from(event.size_bytes)).sum()
        };
        let is_stripped = segments.is_empty()
            && bytes_of([Action::SegmentAlloc, Action::SegmentMap])
                > bytes_of([Action::SegmentFree, Action::SegmentUnmap]);
        let is_pending = |segment: &SegmentInfo| {
            segment.blocks.iter().any(|block| block.state == BlockState::PendingFree)
        };
        let skipped = match (has(Action::FreeRequested), has(Action::FreeCompleted)) {
            (false, true) => Some(Action::FreeRequested),
            (true, false) if !segments.iter().any(is_pending) => Some(Action::FreeCompleted),
            _ => None,
        };
        let is_restore =
            |&tag: &Tag| snapshot.stacks.frames(tag).any(|frame| frame.name == RESTORE_FRAME);
        Ok(Self {
            snapshot,
            events: Cow::Borrowed(events),
            final_state: (!snapshot.segments_missing && !is_stripped).then_some(segments),
            skipped,
            restore_stacks: snapshot.stacks.tags().filter(is_restore).collect(),
        })
    }

    pub fn final_segments(&self) -> &[SegmentInfo] {
        self.final_state.as_deref().unwrap_or_default()
    }

    pub fn has_restore_stacks(&self) -> bool {
        !self.restore_stacks.is_empty()
    }

    pub fn has_restore_stack(&self, event: &TraceEvent) -> bool {
        self.has_restore_stacks() && self.restore_stacks.contains(&event.stack)
    }
}

fn is_plausible(address: u64, size_bytes: u64) -> bool {
    (1..MAX_ADDRESS).contains(&address) && (1..=MAX_DEVICE_BYTES).contains(&size_bytes)
}

fn check_segments(segments: &[SegmentInfo]) -> Result<(), String> {
    let mut previous_end = 0;
    for segment in segments {
        let (address, size_bytes) = (segment.address, segment.size_bytes);
        let name = || format!("the segment at {address:#x} ({})", Bytes(size_bytes));
        if !is_plausible(address, size_bytes) {
            return Err(format!("no device has memory like {}", name()));
        }
        if address < std::mem::replace(&mut previous_end, address + size_bytes) {
            return Err(format!("{} overlaps the one before it", name()));
        }
        let mut next = address;
        for block in &segment.blocks {
            if block.address != next {
                return Err(format!(
                    "the blocks of {} do not tile it: one starts at {:#x} where {next:#x} was due",
                    name(),
                    block.address
                ));
            }
            next = next.saturating_add(block.size_bytes);
        }
        if next != previous_end {
            return Err(format!("the blocks of {} add up to {}", name(), Bytes(next - address)));
        }
    }
    Ok(())
}

fn check_events(events: &[TraceEvent]) -> Result<(), String> {
    let is_implausible = |event: &TraceEvent| match event.action {
        Action::Snapshot | Action::Oom => false,
        // A block's address is the allocator's decision, so a wrong one is a divergence.
        Action::Alloc => !is_plausible(1, event.size_bytes),
        _ => !is_plausible(event.address, event.size_bytes),
    };
    match events.iter().position(is_implausible) {
        None => Ok(()),
        Some(index) => {
            let TraceEvent { action, address, size_bytes, .. } = events[index];
            let size = Bytes(size_bytes);
            Err(format!(
                "event {index} ({action} of {size} at {address:#x}) names memory which no device has"
            ))
        }
    }
}
