//! Where a recording ends because a request failed.

use std::collections::HashMap;

use serde::Serialize;
use vramsim_replay::{Program, Step};
use vramsim_traces::Recording;

/// The failed request that ended a recording. Nothing is known of the job beyond it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct FatalOom {
    /// Its index in the device's recorded list.
    pub event: usize,
    /// The bytes in use there, with the request's own: what any allocator would need.
    pub needed: u64,
}

impl FatalOom {
    /// It reads the program and not the recording, since a question may have changed the sizes.
    pub(crate) fn find(program: &Program) -> Option<Self> {
        let mut later_bytes = 0u64;
        let index = program.entries.iter().rposition(|entry| {
            let Step::Allocate { block, size_bytes, .. } = entry.step else { return false };
            later_bytes = later_bytes.saturating_add(block.map_or(0, |_| size_bytes));
            block.is_none()
        });
        let index = index.filter(|_| later_bytes < Recording::ERROR_HANDLER_BYTES)?;
        let start = program.start.iter().flat_map(|segment| segment.layout.requested_sizes());
        let mut live: HashMap<_, _> = start.collect();
        live.extend(program.start_pending.iter().map(|&(slot, _)| (slot, 0)));
        for entry in &program.entries[..index] {
            match &entry.step {
                Step::Allocate { block, size_bytes, .. } => {
                    live.extend(block.zip(Some(*size_bytes)))
                }
                Step::Free { block, .. } => drop(live.remove(block)),
                Step::Restore(layout) => live.extend(layout.requested_sizes()),
                _ => {}
            }
        }
        let failed = &program.entries[index];
        let Step::Allocate { size_bytes, .. } = failed.step else { return None };
        Some(Self {
            event: failed.event,
            needed: live.into_values().fold(size_bytes, u64::saturating_add),
        })
    }
}
