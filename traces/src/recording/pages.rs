//! The address ranges of a history of `compact`, and the size of the pages in each.

use std::collections::BTreeMap;

use vramsim_core::{Action, Settings};

use super::Recording;

/// Larger pages than the settings name are believed once a range has this many different edges.
const CONVINCING_EDGES: usize = 8;

/// A snapshot names no ranges or pages. But a range fills from its start, and memory is mapped and
/// unmapped in whole pages, so a page divides the distance between any two edges in its range.
#[derive(Clone, Debug, Default)]
pub struct PageSizes {
    /// By the lowest address that each range is seen to have.
    ranges: BTreeMap<u64, u64>,
}

impl PageSizes {
    /// Reads a recording that was made under `settings`.
    pub fn new(recording: &Recording<'_>, settings: &Settings) -> Self {
        let usual_bytes = settings.compact_page_bytes();
        let changes = recording.events.iter();
        let changes =
            changes.filter(|it| matches!(it.action, Action::SegmentMap | Action::SegmentUnmap));
        let lasting = recording.final_segments().iter().filter(|it| it.is_expandable);
        let mut runs: Vec<_> = changes.map(|it| (it.address, it.size_bytes)).collect();
        runs.extend(lasting.map(|it| (it.address, it.size_bytes)));
        runs.sort_unstable();
        runs.dedup();

        let (mut ranges, mut end) = (Vec::<Vec<u64>>::new(), 0);
        for (address, size_bytes) in runs {
            let edges = [address, address.saturating_add(size_bytes)];
            match ranges.last_mut().filter(|_| address.saturating_sub(end) <= 2 * usual_bytes) {
                Some(range) => range.extend(edges),
                None => ranges.push(edges.into()),
            }
            end = end.max(edges[1]);
        }
        let with_page = |mut edges: Vec<u64>| {
            edges.sort_unstable();
            edges.dedup();
            let step_bytes = edges.iter().fold(0, |step, edge| gcd(step, edge - edges[0]));
            let may_be_chance = edges.len() < CONVINCING_EDGES;
            (edges[0], if may_be_chance { gcd(step_bytes, usual_bytes) } else { step_bytes })
        };
        Self { ranges: ranges.into_iter().map(with_page).collect() }
    }

    /// The size of the page at a mapped address.
    pub fn at(&self, address: u64) -> Option<u64> {
        self.ranges.range(..=address).next_back().map(|(_, &page_bytes)| page_bytes)
    }

    /// Each range's start and page size, in address order.
    pub fn ranges(&self) -> impl Iterator<Item = (u64, u64)> {
        self.ranges.iter().map(|(&start, &page_bytes)| (start, page_bytes))
    }
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}
