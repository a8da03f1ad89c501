//! The blocks that a library sizes by the memory on offer, as `cudnn.benchmark` does.

use std::collections::BTreeSet;

use vramsim_replay::Program;
use vramsim_replay::Step::{Allocate, EmptyCache, Free};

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
