//! Patterns in a history: steps, growth from one to the next, and workspace spikes.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use serde::Serialize;
use vramsim_replay::Replay;
use vramsim_traces::{Recording, Timeline, TraceEvent};

use crate::moment::{Holder, Moment};
use crate::sites::{Site, Sites};

/// A history with no marked steps is cut into this many parts.
const PARTS: usize = 10;
const LEAST_GROWTH_BYTES: u64 = 8 << 20;
const LEAST_SPIKE_BYTES: u64 = 64 << 20;
const LISTED: usize = 10;

/// One training step, which ends with the optimizer's.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TrainingStep {
    /// Its last event.
    pub event: usize,
    /// The least that tensors held during it.
    pub least_live: u64,
    /// The most.
    pub peak_live: u64,
    /// The most that was reserved.
    pub peak_reserved: u64,
}

/// Tensors that pile up, as in a leak: the least live memory rises from step to step.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Growth {
    /// The first and last of the low points that were compared.
    pub events: [usize; 2],
    /// The steps between them, or `None` if the recording marks none.
    pub steps: Option<usize>,
    /// How much more tensors held at the last.
    pub bytes: u64,
    /// What each site gained, largest first.
    pub holders: Vec<Holder>,
}

/// A large block that was freed before anything else was asked for: a kernel's scratch memory.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Spike {
    /// The request of the site's largest such block.
    pub event: usize,
    /// Its size.
    pub bytes: u64,
    /// Where it was made.
    pub site: Site,
    /// How many such blocks the site made.
    pub count: usize,
    /// Whether the cache was emptied right after it, as `cudnn.benchmark` does after its search.
    pub benchmark: bool,
}

/// The events of each step.
pub(super) fn step_ranges(history: &[TraceEvent], ends_us: &[u64]) -> Vec<Range<usize>> {
    let mut start = 0;
    let range = |&end_us: &u64| {
        let end = start + history[start..].partition_point(|event| event.time_us <= end_us);
        std::mem::replace(&mut start, end)..end
    };
    ends_us.iter().map(range).filter(|range| !range.is_empty()).collect()
}

impl TrainingStep {
    pub(super) fn new(events: Range<usize>, timeline: &Timeline) -> Self {
        let live = || timeline.live[events.clone()].iter().copied();
        Self {
            event: events.end - 1,
            least_live: live().min().unwrap_or(0),
            peak_live: live().max().unwrap_or(0),
            peak_reserved: timeline.reserved[events.clone()].iter().copied().max().unwrap_or(0),
        }
    }
}

impl Growth {
    pub(super) fn find(steps: &[Range<usize>], timeline: &Timeline) -> Option<Self> {
        let (live, is_marked) = (&timeline.live, !steps.is_empty());
        let parts: Vec<_> =
            (0..PARTS).map(|at| at * live.len() / PARTS..(at + 1) * live.len() / PARTS).collect();
        // The first step builds the model and the optimizer's state, and the last part tears down.
        let periods = if is_marked { steps.get(1..)? } else { &parts[2..PARTS - 1] };
        let low_point = |events: &Range<usize>| events.clone().min_by_key(|&event| live[event]);
        let lows: Vec<_> = periods.iter().filter_map(low_point).collect();
        let (&first, &last, intervals) = (lows.first()?, lows.last()?, lows.len() - 1);
        let rises = lows.windows(2).filter(|pair| live[pair[1]] > live[pair[0]]).count();
        let bytes = live[last].checked_sub(live[first])?;
        // With no steps marked, one long forward pass looks like growth too. Unlike repeated steps,
        // it has no earlier peak above its last low point.
        let falls_back =
            |events: &Range<usize>| live[events.clone()].iter().any(|&high| high > live[last]);
        let is_steady = intervals >= 3
            && rises * 5 >= intervals * 4
            && (is_marked || periods.iter().take(intervals - 1).any(falls_back));
        let steps = is_marked.then_some(intervals);
        // Unmarked parts cut across steps, so their low points also vary by chance.
        let scale = if is_marked { live[last] / 100 } else { live.iter().max()? / 20 };
        let is_notable = bytes >= LEAST_GROWTH_BYTES.max(scale);
        (is_steady && is_notable).then_some(Self {
            events: [first, last],
            steps,
            bytes,
            holders: Vec::new(),
        })
    }

    pub(super) fn name_holders(&mut self, first: &Moment, last: &Moment) {
        let before: BTreeMap<_, _> = (first.layout.holders().into_iter())
            .map(|holder| (holder.site, (holder.bytes, holder.blocks)))
            .collect();
        self.holders = last.layout.holders();
        for holder in &mut self.holders {
            let (bytes, blocks) = before.get(&holder.site).copied().unwrap_or_default();
            holder.bytes = holder.bytes.saturating_sub(bytes);
            holder.blocks = holder.blocks.saturating_sub(blocks);
        }
        self.holders.retain(|holder| holder.bytes > 0);
        self.holders.sort_by_key(|holder| Reverse(holder.bytes));
        self.holders.truncate(LISTED);
    }
}

/// The largest spikes, one for each site.
pub(super) fn spikes(
    recording: &Recording<'_>,
    replay: &Replay,
    peak_live: u64,
    sites: &mut Sites<'_>,
) -> Vec<Spike> {
    let least_bytes = LEAST_SPIKE_BYTES.max(peak_live / 5);
    let mut by_site: BTreeMap<Site, Spike> = BTreeMap::new();
    for block in recording.scratch_blocks(least_bytes) {
        let (event, bytes) = (block.event, block.size_bytes);
        // Under `compact`, most unmaps only move pages.
        let was_released =
            block.is_released && (!replay.is_of_compact() || replay.empties_cache_after(&block));
        let site = sites.of_event(event);
        let could_convolve = !site.has_lines() || format!("{site}").to_lowercase().contains("conv");
        let benchmark = was_released && (could_convolve || site.probable_workspace);
        let mut spike = Spike { event, bytes, site: site.clone(), count: 0, benchmark };
        let known = by_site.entry(site).or_insert_with(|| spike.clone());
        known.count += 1;
        if bytes > known.bytes {
            spike.count = known.count;
            *known = spike;
        }
    }
    let mut spikes: Vec<_> = by_site.into_values().collect();
    spikes.sort_by_key(|spike| Reverse(spike.bytes));
    spikes.truncate(LISTED);
    spikes
}
