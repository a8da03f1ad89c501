//! Memory over time, downsampled so that no peak or low point is lost.

use serde::Serialize;

use crate::explain::{Device, Oom};

#[derive(Clone, Debug, Serialize)]
pub(super) struct Chart {
    events: usize,
    events_per_point: usize,
    least_live_kib: Vec<u64>,
    most_live_kib: Vec<u64>,
    reserved_kib: Vec<u64>,
    step_ends: Vec<usize>,
    failures: Vec<usize>,
    /// The least and most that the limit can have been.
    limit: Option<[u64; 2]>,
}

impl Chart {
    pub fn new(device: &Device, ooms: &[Oom], most_points: usize) -> Self {
        let timeline = &device.timeline;
        let events_per_point = timeline.live.len().div_ceil(most_points.max(1)).max(1);
        let thinned = |series: &[u64], pick: fn(u64, u64) -> u64| {
            let point =
                |part: &[u64]| part.iter().copied().reduce(pick).unwrap_or(0).div_ceil(1024);
            series.chunks(events_per_point).map(point).collect()
        };
        let limit = |oom: &Oom| oom.limit_range.or(oom.figures.limit.map(|limit| [limit; 2]));
        Self {
            events: timeline.live.len(),
            events_per_point,
            least_live_kib: thinned(&timeline.live, u64::min),
            most_live_kib: thinned(&timeline.live, u64::max),
            reserved_kib: thinned(&timeline.reserved, u64::max),
            step_ends: device.steps.iter().map(|step| step.event).take(most_points).collect(),
            failures: ooms.iter().filter_map(|oom| oom.event).collect(),
            limit: ooms.iter().rev().find_map(limit),
        }
    }
}
