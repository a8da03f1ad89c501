//! The blocks that a library sizes by the memory on offer, as `cudnn.benchmark` does.

use std::collections::BTreeSet;

use vramsim_replay::Program;
use vramsim_replay::Step::{Allocate, EmptyCache, Free, SearchWorkspace};

/// The events of the requests that look like a search, though nothing else shows that they are one:
/// the block is freed at once and the cache is emptied. There are none unless one is large.
pub(super) fn possible_searches(program: &Program, peak_bytes: u64) -> BTreeSet<usize> {
    let searches = program.entries.windows(3).filter_map(|steps| {
        match (&steps[0].step, &steps[1].step, &steps[2].step) {
            (&Allocate { block: Some(made), size_bytes, .. }, &Free { block, .. }, EmptyCache) => {
                (made == block).then_some((steps[0].event, size_bytes))
            }
            _ => None,
        }
    });
    let has_large = searches.clone().any(|(_, size_bytes)| size_bytes > peak_bytes / 4);
    searches.filter(|_| has_large).map(|(event, _)| event).collect()
}

/// How much of a job's peak is a workspace search's. Such a peak follows the memory on offer, and
/// says nothing about settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SearchShare {
    /// No search wants enough to set the peak.
    None,
    /// One does, if it is offered that much.
    Some,
    /// In the recording, one took more than all that the job needs.
    Most,
}

impl SearchShare {
    /// `peak_bytes` is the most that was requested in the recording, with the searches' blocks.
    pub(super) fn of(program: &Program, peak_bytes: u64) -> Self {
        let (mut needed_bytes, mut wanted_bytes) = (0, 0);
        for (entry, held_bytes) in program.entries.iter().zip(program.needed_bytes()) {
            needed_bytes = held_bytes.max(needed_bytes);
            if let SearchWorkspace { size_bytes, .. } = entry.step {
                wanted_bytes = held_bytes.saturating_add(size_bytes).max(wanted_bytes);
            }
        }
        match wanted_bytes > needed_bytes {
            true if peak_bytes / 2 > needed_bytes => Self::Most,
            true => Self::Some,
            false => Self::None,
        }
    }
}
