//! What changed between two recordings, by call site.

mod holdings;
mod pairs;
mod render;

use std::cmp::Reverse;

use serde::Serialize;
use vramsim_core::{Action, DeviceId};
use vramsim_replay::recorded_conf;
use vramsim_traces::Snapshot;

use crate::job::{Job, JobError, Place, Rank, RequestLog};
use crate::sites::Site;

/// The answer of `vramsim diff`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The devices, with the greatest change first.
    pub devices: Vec<DeviceReport>,
}

/// How one device changed.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DeviceReport {
    /// Which device it is in the second recording.
    #[serde(flatten)]
    pub place: Place,
    /// Whether `sites` are ranked by the end, which they are if the peaks are equal or missing.
    pub ranked_by_end: bool,
    /// The first recording.
    pub before: Totals,
    /// The second.
    pub after: Totals,
    /// The sites that changed, the greatest change first.
    pub sites: Vec<SiteChange>,
    /// What limits the comparison, in sentences.
    pub caveats: Vec<String>,
}

/// One recording of a device. Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Totals {
    /// The sum over all sites.
    #[serde(flatten)]
    pub usage: Usage,
    /// The peak of reserved memory.
    pub peak_reserved: u64,
    /// Reserved memory at the dump.
    pub final_reserved: u64,
    /// Whether any block has a stack.
    pub has_stacks: bool,
}

/// What a site held and asked for, in requested bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Usage {
    /// Held when the device's blocks were at their peak.
    pub at_peak: u64,
    /// Held at the dump.
    pub at_end: u64,
    /// The number of its requests in the history.
    pub requests: u64,
    /// Their sum.
    pub requested: u64,
}

/// One call site in both recordings.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SiteChange {
    /// The site, with its lines as the second recording has them, if it does.
    pub site: Site,
    /// In the first recording.
    pub before: Usage,
    /// In the second.
    pub after: Usage,
    /// The change in what it held at the peak.
    pub peak_change: i64,
    /// The change in what it held at the dump.
    pub end_change: i64,
}

impl Usage {
    fn add(&mut self, other: Self) {
        self.at_peak = self.at_peak.saturating_add(other.at_peak);
        self.at_end = self.at_end.saturating_add(other.at_end);
        self.requests += other.requests;
        self.requested = self.requested.saturating_add(other.requested);
    }
}

fn change(before: u64, after: u64) -> i64 {
    let size = i64::try_from(before.abs_diff(after)).unwrap_or(i64::MAX);
    if after < before { -size } else { size }
}

impl SiteChange {
    fn new(site: Site, before: Usage, after: Usage) -> Self {
        let peak_change = change(before.at_peak, after.at_peak);
        Self { site, before, after, peak_change, end_change: change(before.at_end, after.at_end) }
    }

    /// The change that it is ranked by, and then the other.
    fn changes(&self, by_end: bool) -> [i64; 2] {
        if by_end {
            [self.end_change, self.peak_change]
        } else {
            [self.peak_change, self.end_change]
        }
    }
}

#[derive(Clone, Copy)]
struct Side<'a> {
    rank: &'a Rank,
    snapshot: &'a Snapshot,
    device: DeviceId,
}

fn sides(job: &Job, only: Option<DeviceId>) -> Vec<Side<'_>> {
    let sides = job.ranks().iter().flat_map(|it| {
        let side = |device| Side { rank: it, snapshot: &it.snapshot, device };
        it.snapshot.devices().into_iter().map(side)
    });
    sides.filter(|side| only.is_none_or(|only| only == side.device)).collect()
}

impl Report {
    /// Compares each device of one job with the one in its position in the other.
    pub fn new(before: &Job, after: &Job, only: Option<DeviceId>) -> Result<Self, JobError> {
        let mut left_out = before.caveats();
        left_out.extend(after.caveats().into_iter().filter(|it| !before.caveats().contains(it)));
        let (before, after) = (sides(before, only), sides(after, only));
        if before.len() != after.len() || before.is_empty() {
            let (first, second) = (before.len(), after.len());
            return Err(JobError::BadQuestion(format!(
                "devices with data to compare: {first} in the first recording and {second} in the \
                 second; name one file for each, and with --device one device that both have"
            )));
        }
        let mut devices: Vec<_> = before.into_iter().zip(after).map(DeviceReport::new).collect();
        devices.sort_by_key(|device| Reverse(device.held_change().unsigned_abs()));
        devices[0].caveats.extend(left_out.iter().map(ToString::to_string));
        Ok(Self { devices })
    }
}

impl DeviceReport {
    fn new((first, second): (Side<'_>, Side<'_>)) -> Self {
        let (before, first_sites) = holdings::of(first.snapshot, first.device);
        let (after, second_sites) = holdings::of(second.snapshot, second.device);
        // Against a recording with no stacks, every site would look new or gone.
        let are_comparable = before.has_stacks == after.has_stacks;
        let mut sites =
            if are_comparable { pairs::pair([first_sites, second_sites]) } else { vec![] };
        sites.retain(|site| site.before != site.after);
        let has_peaks = before.usage.requests > 0 && after.usage.requests > 0;
        let ranked_by_end = !has_peaks
            || before.usage.at_peak == after.usage.at_peak
                && before.usage.at_end != after.usage.at_end;
        sites.sort_by_key(|site| Reverse(site.changes(ranked_by_end).map(i64::unsigned_abs)));
        let place = second.rank.place(second.device);
        let caveats = caveats([first, second], [before, after]);
        Self { place, ranked_by_end, before, after, sites, caveats }
    }

    fn held_change(&self) -> i64 {
        let held = |totals: Totals| {
            if self.ranked_by_end { totals.usage.at_end } else { totals.usage.at_peak }
        };
        change(held(self.before), held(self.after))
    }
}

fn caveats(sides: [Side<'_>; 2], totals: [Totals; 2]) -> Vec<String> {
    let mut caveats = Vec::new();
    let confs = sides.map(|side| recorded_conf(side.snapshot));
    if confs[0] != confs[1] {
        let [first, second] =
            confs.map(|conf| if conf.is_empty() { "none".to_owned() } else { conf });
        caveats.push(format!("The settings differ: {first}, and then {second}."));
    }
    for ((name, side), totals) in ["first", "second"].into_iter().zip(sides).zip(totals) {
        let has_failed =
            side.snapshot.history(side.device).iter().any(|it| it.action == Action::Oom);
        let facts = [
            (!totals.has_stacks, "has no stacks, so its blocks cannot be told apart by site"),
            (totals.usage.requests == 0, "has no history, so its peak is its state at the dump"),
            (has_failed, "has a failed request, so its peak may be less than the job needs"),
            (
                RequestLog::of(side.snapshot).is_some(),
                "is an RMM log, so its reserved memory is what PyTorch's allocator would take",
            ),
        ];
        let facts = facts.into_iter().filter(|&(holds, _)| holds);
        caveats.extend(facts.map(|(_, fact)| format!("The {name} recording {fact}.")));
    }
    caveats
}
