//! Where a recording ends because a request failed.

use serde::Serialize;
use vramsim_core::BlockState;
use vramsim_replay::{Program, Step};

use crate::text::Mebibytes;

/// An error handler may allocate this much on its way out, and the job has still failed.
pub(super) const HANDLER_BYTES: u64 = 1 << 20;

/// The failed request that ended a recording. Nothing is known of the job beyond it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Cut {
    /// Its index in the device's recorded list.
    pub event: usize,
    /// The bytes in use there, with the request's own: what any allocator would need.
    pub needed: u64,
}

impl Cut {
    pub(crate) fn find(program: &Program) -> Option<Self> {
        let mut sizes = Vec::new();
        let mut replace = |slot: u32, size_bytes: u64| {
            sizes.resize(sizes.len().max(slot as usize + 1), 0);
            size_bytes.wrapping_sub(std::mem::replace(&mut sizes[slot as usize], size_bytes))
        };
        let (mut live_bytes, mut cut, mut since_bytes) = (0u64, None, 0);
        let mut changes = |changes: &mut dyn Iterator<Item = (u32, u64)>| {
            live_bytes =
                changes.fold(live_bytes, |sum, (slot, size)| sum.wrapping_add(replace(slot, size)));
            live_bytes
        };
        for segment in &program.start {
            changes(&mut blocks_of(&segment.layout));
        }
        changes(&mut program.start_pending.iter().map(|(slot, _)| (slot.0, 0)));
        for entry in &program.entries {
            match &entry.step {
                &Step::Allocate { block: Some(slot), size_bytes, .. } => {
                    since_bytes += size_bytes;
                    changes(&mut [(slot.0, size_bytes)].into_iter());
                }
                &Step::Allocate { block: None, size_bytes, .. } => {
                    let needed = changes(&mut [].into_iter()).saturating_add(size_bytes);
                    (cut, since_bytes) = (Some(Self { event: entry.event, needed }), 0);
                }
                Step::Free { block, .. } => drop(changes(&mut [(block.0, 0)].into_iter())),
                Step::Restore(layout) => drop(changes(&mut blocks_of(layout))),
                _ => {}
            }
        }
        cut.filter(|_| since_bytes < HANDLER_BYTES)
    }

    /// What getting past this point does and does not show, on a device with `bound_bytes`.
    pub(crate) fn caveat(self, bound_bytes: Option<u64>) -> String {
        let needed = Mebibytes(self.needed);
        let room = match bound_bytes.map(|bound_bytes| bound_bytes.checked_sub(self.needed)) {
            Some(Some(room_bytes)) => format!(", which leaves {} of room", Mebibytes(room_bytes)),
            Some(None) => ", which is more than there is".to_owned(),
            None => String::new(),
        };
        format!(
            "The recording ends in an OOM, so it shows only whether the job gets past that point.\n\
                 The blocks in use need {needed} there{room}. Later steps may need more."
        )
    }
}

/// Each named block's slot and requested size.
fn blocks_of(layout: &vramsim_replay::Layout) -> impl Iterator<Item = (u32, u64)> {
    let blocks = layout.runs.iter().flat_map(|run| &run.blocks);
    let in_use = blocks.filter(|block| block.state != BlockState::Free);
    layout.blocks.iter().zip(in_use).map(|((slot, _), block)| (slot.0, block.requested_bytes))
}
