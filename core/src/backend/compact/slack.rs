//! Slack: new pages that are made although idle ones could move, to spare later moves.
//!
//! A job whose sizes repeat soon stops moving pages, and gets almost none. One that keeps
//! remapping earns slack, up to `slack_fraction` of the most that it has needed.

use crate::heap::{AllocParams, Heap};

const DEFAULT_FRACTION: f64 = 0.02;
const REMAPPED_BYTES_PER_SLACK_BYTE: u64 = 128;

/// Both counts start again at each flush.
#[derive(Clone, Debug, Default)]
pub struct Slack {
    /// The most that was needed at any miss: the pages that could not move, and the request.
    peak_demand_bytes: u64,
    /// The pages that moved and needed a new mapping.
    remapped_bytes: u64,
}

impl Slack {
    pub fn count_remapped(&mut self, size_bytes: u64) {
        self.remapped_bytes += size_bytes;
    }

    /// Notes the demand of a miss, and returns how much slack it may take.
    pub fn allowance(
        &mut self,
        heap: &Heap,
        params: &AllocParams,
        idle_bytes: u64,
        bound_bytes: u64,
    ) -> u64 {
        let committed_bytes = heap.committed_bytes();
        let demand_bytes = committed_bytes - idle_bytes + params.rounded_bytes;
        self.peak_demand_bytes = self.peak_demand_bytes.max(demand_bytes);
        let share_bytes = |share: f64| (self.peak_demand_bytes as f64 * share) as u64;
        let fraction = heap.settings.slack.unwrap_or(DEFAULT_FRACTION);
        // What a user asks for above the default need not be earned.
        let earned_bytes = share_bytes(fraction - DEFAULT_FRACTION)
            + self.remapped_bytes / REMAPPED_BYTES_PER_SLACK_BYTE;
        let slack_bytes = earned_bytes.min(share_bytes(fraction));
        let target_bytes = (self.peak_demand_bytes + slack_bytes).min(bound_bytes);
        // The demand is too high if the request starts in a partly used page. The last bound keeps
        // that error from adding pages to a job that has earned none.
        target_bytes.saturating_sub(committed_bytes).min(slack_bytes)
    }
}
