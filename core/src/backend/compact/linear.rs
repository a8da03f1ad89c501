//! Placing requests with no new aliases, once there are as many as there may be.
//!
//! Under PyTorch only a flush or a refused request ends an alias, so a long job whose sizes never
//! repeat reaches that bound. Its misses then extend the end of a new range, as an expandable segment
//! does. Idle pages move there from the older ranges, and never move again.

use std::collections::BTreeSet;
use std::ops::Range;

use super::aliases::Aliases;
use crate::heap::{AllocParams, BlockId, Heap, State};

/// The start of each such range.
#[derive(Clone, Debug, Default)]
pub struct LinearRanges(BTreeSet<u64>);

impl LinearRanges {
    /// Whether misses go to these ranges. That lasts until most aliases are gone.
    pub fn are_needed(&mut self, heap: &Heap, aliases: &Aliases) -> bool {
        if !aliases.has_surplus(heap) {
            self.0.clear();
        }
        !self.0.is_empty() || aliases.is_full(heap)
    }

    pub fn add(&mut self, base: u64) {
        self.0.insert(base);
    }

    pub fn hold(&self, heap: &Heap, id: BlockId) -> bool {
        self.0.contains(&heap.range_of(id).0)
    }

    /// The lowest slots in them that hold the request, and of which none is an alias.
    pub fn window(
        &self,
        heap: &Heap,
        aliases: &Aliases,
        params: &AllocParams,
        page_bytes: u64,
    ) -> Option<Range<u64>> {
        let (blocks, unmapped) = (&heap.blocks, &heap.arena_for(params, params.pool)?.unmapped);
        self.0.iter().find_map(|&base| {
            let ids = unmapped.range(base..).map(|(_, &id)| id);
            ids.take_while(|&id| heap.range_of(id) == (base, page_bytes)).find_map(|id| {
                let first = blocks.in_state(blocks[id].lower, State::Free).unwrap_or(id);
                let start = blocks[first].address - base;
                let end = (start + params.rounded_bytes).next_multiple_of(page_bytes);
                let window = base + start - start % page_bytes..base + end;
                let has_alias = aliases.by_address.range(window.clone()).next().is_some();
                let is_inside = (blocks[id].address + 1..=blocks[id].end()).contains(&window.end);
                (is_inside && !has_alias).then_some(window)
            })
        })
    }
}
