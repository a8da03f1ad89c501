//! The files of a job: which rank each is, which belong together, and which cannot be read.

use std::collections::BTreeSet;
use std::time::SystemTime;

use vramsim_core::DeviceId;
use vramsim_traces::{Note, Snapshot};

use super::request_log::with_segments;
use super::{Place, RecordedMetadata};

/// One process's recording.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Rank {
    /// Its file's name, if the job has several.
    pub name: Option<String>,
    /// The rank that it notes, or else the one in that name.
    pub number: Option<u32>,
    /// What it recorded.
    pub snapshot: Snapshot,
    /// How many ranks it notes that its job has.
    pub(super) world_size: Option<u32>,
    /// When its file was written, if that is known.
    pub(crate) modified: Option<SystemTime>,
}

/// A rank's file that cannot be read.
#[derive(Clone, Debug)]
pub(crate) struct UnreadRank {
    pub name: String,
    pub reason: String,
}

impl Rank {
    pub(crate) fn new(name: Option<String>, snapshot: Snapshot) -> Self {
        let RecordedMetadata { rank, world_size, .. } =
            RecordedMetadata::read(&snapshot, DeviceId(0));
        let number = rank.or_else(|| number_in(name.as_deref()?));
        Self { name, number, world_size, snapshot: with_segments(snapshot), modified: None }
    }

    pub(crate) fn place(&self, device: DeviceId) -> Place {
        Place { rank: self.number, file: self.name.clone(), device: device.0 }
    }

    /// What the recorder writes into every file of one job, and into no other.
    pub(super) fn job(&self) -> Option<&str> {
        let Note::Text(job) = self.snapshot.recorder_note("job")? else { return None };
        Some(job)
    }

    /// Later for a later recording. The events come first, since a copy changes a file's time.
    pub(super) fn age(&self) -> impl Ord + use<> {
        let ends = self.snapshot.histories.iter().filter_map(|history| history.last());
        (ends.map(|event| event.time_us).max(), self.modified)
    }

    /// Whether that is the same rank, in a recording of another run.
    pub(super) fn is_same_as(&self, other: &UnreadRank) -> bool {
        self.name.as_ref() == Some(&other.name)
            || self.number.is_some() && self.number == number_in(&other.name)
    }
}

/// The first and last of each range of ranks that have no file. The job has as many ranks as it
/// notes, or else as the highest number shows.
pub(super) fn missing(ranks: &[Rank], unread: &[UnreadRank]) -> Vec<[u64; 2]> {
    let of_unread = unread.iter().map(|rank| number_in(&rank.name));
    let numbers: Vec<_> = ranks.iter().map(|rank| rank.number).chain(of_unread).collect();
    let known: BTreeSet<_> = numbers.iter().flatten().copied().map(u64::from).collect();
    let noted = ranks.iter().filter_map(|rank| rank.world_size).map(u64::from);
    let count = noted.chain(known.last().map(|last| last + 1)).max().unwrap_or(0);
    // A file with no number may be any rank's.
    if (known.len() + numbers.iter().filter(|it| it.is_none()).count()) as u64 >= count {
        return Vec::new();
    }
    let starts = [0].into_iter().chain(known.iter().map(|number| number + 1));
    let holes = starts.zip(known.iter().copied().chain([count]));
    holes.filter(|(start, end)| start < end).map(|(start, end)| [start, end - 1]).collect()
}

/// The number in a name such as `run.rank3.pickle` or `rank_03.pkl`.
fn number_in(name: &str) -> Option<u32> {
    let file = name.rsplit(['/', '\\']).next()?.to_lowercase();
    let rest = file.rsplit_once("rank")?.1.trim_start_matches(['_', '-']);
    rest.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok()
}
