//! What the answers are about: a job's recordings, and each device's run within them.

mod card;
mod cut;
mod noted;
pub(crate) mod request_log;
mod size;

pub use card::{Card, UnknownCard};
pub use cut::Cut;
pub use noted::{AllocatorKind, Noted};
use rayon::prelude::*;
pub(crate) use request_log::RequestLog;
use request_log::with_segments;
use serde::Serialize;
pub use size::{Size, SizeSource};
use vramsim_core::{Action, DeviceId, Settings, TorchVersion};
use vramsim_replay::{self as replay, Replay, ReplayError, Step};
use vramsim_traces::Snapshot;

use crate::text::{Printable, grouped};

/// One snapshot, or one for each rank of a distributed job.
#[derive(Clone, Debug, Default)]
pub struct Job {
    ranks: Vec<Rank>,
}

/// One process's recording.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Rank {
    /// Its file's name, if the job has several.
    pub name: Option<String>,
    /// What it recorded.
    pub snapshot: Snapshot,
}

/// Why a job cannot be answered for.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum JobError {
    /// A recording contradicts itself.
    #[error("{place}: {cause}")]
    Unreadable {
        /// Which one.
        place: Place,
        /// What is wrong with it.
        cause: ReplayError,
    },
    /// There are segments at most, and no requests to run.
    #[error(
        "there is no history to run; run the job inside `with vramsim.record(\"run.pickle\"):`, or \
         call torch.cuda.memory._record_memory_history() before it allocates"
    )]
    NoHistory,
    /// The chosen device has no data.
    #[error("there is no data for device {device}; devices with data: {others}")]
    NoSuchDevice {
        /// The device that was asked for.
        device: u32,
        /// Those that there are, in words.
        others: String,
    },
    /// The question cannot be asked of this job, for the reason given.
    #[error("{0}")]
    BadQuestion(String),
    /// The simulation itself failed.
    #[error("the simulation failed")]
    Simulation(#[from] vramsim_core::Error),
}

/// Which device of which rank an answer is about.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Place {
    /// The rank's file name, if the job has several.
    pub rank: Option<String>,
    /// The device's index.
    pub device: u32,
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.rank {
            Some(rank) => write!(f, "{}, device {}", Printable(rank), self.device),
            None => write!(f, "device {}", self.device),
        }
    }
}

/// One device's history, replayed, so that its requests can be run again in another world.
#[derive(Clone, Debug)]
pub struct Run<'a> {
    pub(crate) place: Place,
    pub(crate) snapshot: &'a Snapshot,
    pub(crate) device: DeviceId,
    pub(crate) replay: Replay,
    /// The recorded settings string, less the keys that are unknown here.
    pub(crate) conf: String,
    pub(crate) settings: Settings,
    pub(crate) allocator: AllocatorKind,
    pub(crate) noted: Noted,
    /// The size that the recording notes or shows.
    pub(crate) size: Size,
    /// Set if the recording ends in an OOM.
    pub(crate) cut: Option<Cut>,
}

impl From<Snapshot> for Job {
    fn from(snapshot: Snapshot) -> Self {
        Self { ranks: vec![Rank { name: None, snapshot: with_segments(snapshot) }] }
    }
}

impl Job {
    /// Adds a rank's recording.
    pub fn add_rank(&mut self, name: impl Into<String>, snapshot: Snapshot) {
        self.ranks.push(Rank { name: Some(name.into()), snapshot: with_segments(snapshot) });
    }

    /// The recordings, in the order given.
    pub fn ranks(&self) -> &[Rank] {
        &self.ranks
    }

    /// Replays every device that has a history, or only the chosen one. There may be none.
    pub fn runs(
        &self,
        only: Option<DeviceId>,
        version: Option<TorchVersion>,
    ) -> Result<Vec<Run<'_>>, JobError> {
        let mut all = Vec::new();
        for rank in &self.ranks {
            all.extend(rank.snapshot.devices().into_iter().map(|device| (rank, device)));
        }
        if let Some(device) = only.filter(|&only| all.iter().all(|&(_, device)| device != only)) {
            let known: std::collections::BTreeSet<_> = all.iter().map(|&(_, id)| id).collect();
            let others: Vec<_> = known.iter().map(DeviceId::to_string).collect();
            let others = if others.is_empty() { "none".to_owned() } else { others.join(", ") };
            return Err(JobError::NoSuchDevice { device: device.0, others });
        }
        all.retain(|&(_, device)| only.is_none_or(|only| only == device));
        let runs = all.into_par_iter().map(|(rank, device)| Run::new(rank, device, version));
        // Collected in order first, so that the same error is reported on every run.
        runs.collect::<Vec<_>>().into_iter().filter_map(Result::transpose).collect()
    }
}

impl<'a> Run<'a> {
    fn new(
        rank: &'a Rank,
        device: DeviceId,
        version: Option<TorchVersion>,
    ) -> Result<Option<Self>, JobError> {
        let (place, snapshot) =
            (Place { rank: rank.name.clone(), device: device.0 }, &rank.snapshot);
        let unreadable = |cause| JobError::Unreadable { place: place.clone(), cause };
        let (noted, replay) = Noted::replay(snapshot, device, version).map_err(unreadable)?;
        let (Some(replay), version) = (replay, noted.rules) else { return Ok(None) };
        let (settings, unknown) = replay::recorded_settings_under(snapshot, version);
        let settings =
            settings.map_err(|error| unreadable(ReplayError::RecordedSettings(error)))?;
        let version = version.or(replay.inferred.torch_version).unwrap_or_default();
        let recorded = replay::recorded_conf(snapshot);
        let is_known = |item: &String| !unknown.iter().any(|key| key == key_of(item));
        let conf = items_of(&recorded).into_iter().filter(is_known).collect::<Vec<_>>().join(",");
        Ok(Some(Self {
            size: Size::of_recording(&noted, &replay.inferred),
            allocator: AllocatorKind::of(snapshot, &settings),
            noted,
            cut: RequestLog::of(snapshot).map_or_else(|| Cut::find(&replay.program), |log| log.cut),
            settings: settings.with_torch_version(version),
            place,
            snapshot,
            device,
            replay,
            conf,
        }))
    }

    /// Which device of which rank it is.
    pub fn place(&self) -> &Place {
        &self.place
    }

    /// Refuses a history that could be followed only part of the way, since answers would flatter it.
    pub(crate) fn check_whole(&self) -> Result<(), JobError> {
        let last = self.replay.program.entries.last();
        let is_restore = last.is_some_and(|entry| matches!(entry.step, Step::Restore(_)));
        let end = last.map_or(0, |entry| entry.event + 1);
        let rest = self.snapshot.history(self.device).get(end..).unwrap_or_default();
        let has_more = rest.iter().any(|event| event.action == Action::Alloc);
        if self.replay.first_divergence.is_none() || is_restore || !has_more {
            return Ok(());
        }
        Err(JobError::BadQuestion(format!(
            "{}: the history's segments cannot be followed past event {}, so its later requests \
             cannot be run; record again, without pausing the history",
            self.place,
            grouped(end as u64)
        )))
    }

    /// Whether the program switched expandable segments on or off as it ran.
    pub(crate) fn switches_settings(&self) -> bool {
        self.replay.program.entries.iter().any(|entry| matches!(entry.step, Step::SetExpandable(_)))
    }
}

/// The `key:value` items of a settings string.
pub(crate) fn items_of(conf: &str) -> Vec<String> {
    let (text, mut is_in_list): (String, _) = (conf.split_whitespace().collect(), false);
    let items = text.split(|character| {
        is_in_list = (is_in_list || character == '[') && character != ']';
        character == ',' && !is_in_list
    });
    items.filter(|item| !item.is_empty()).map(str::to_owned).collect()
}

pub(crate) fn key_of(item: &str) -> &str {
    item.split_once(':').map_or(item, |(key, _)| key)
}
