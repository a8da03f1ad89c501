//! The input of every answer: a [`Job`] has a snapshot for each rank, and a [`Run`] is the replayed
//! history of one device in it.

mod card;
mod fatal_oom;
mod metadata;
pub(crate) mod request_log;
mod size;

pub use card::{Card, UnknownCard};
pub use fatal_oom::FatalOom;
pub use metadata::{AllocatorKind, RecordedMetadata};
use rayon::prelude::*;
pub(crate) use request_log::RequestLog;
use request_log::with_segments;
use serde::Serialize;
pub use size::{Size, SizeSource};
use vramsim_core::{Action, DeviceId, Settings, TorchVersion};
use vramsim_replay::{self as replay, Replay, ReplayError, Step};
use vramsim_traces::{ReadError, Snapshot};

use crate::text::{Printable, grouped, or_empty};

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
    /// The input of this name cannot be read.
    #[error("{0}: {1}")]
    Input(String, ReadError),
    /// A device's recording contradicts itself.
    #[error("{place}: {cause}")]
    Unreadable {
        /// Which one.
        place: Place,
        /// What is wrong with it.
        cause: ReplayError,
    },
    /// The snapshot has no recorded requests to run.
    #[error(
        "there is no history to run; run the job inside `with vramsim.record(\"run.pickle\"):`, or \
         call torch.cuda.memory._record_memory_history() before it allocates"
    )]
    NoHistory,
    /// The question cannot be asked of this job, for the reason given.
    #[error("{0}")]
    BadQuestion(String),
    /// The simulation itself failed.
    #[error("the simulation failed")]
    Simulation(#[from] vramsim_core::Error),
}

pub(crate) fn refuse<T>(reason: impl Into<String>) -> Result<T, JobError> {
    Err(JobError::BadQuestion(reason.into()))
}

/// Which device of which rank an answer is about.
#[derive(Clone, Debug, derive_more::Display, PartialEq, Eq, Serialize)]
#[display("{}device {device}", or_empty(&rank.as_ref().map(|it| format!("{}, ", Printable(it)))))]
#[non_exhaustive]
pub struct Place {
    /// The rank's file name, if the job has several.
    pub rank: Option<String>,
    /// The device's index.
    pub device: u32,
}

/// A caveat or a piece of advice as an answer lists it: with its sentence and its device.
#[derive(Clone, Debug, derive_more::Display, PartialEq, Serialize)]
#[display("{text}")]
#[non_exhaustive]
pub struct Remark<T> {
    /// Its kind and its numbers.
    #[serde(flatten)]
    pub value: T,
    /// Its sentence.
    pub text: String,
    /// The device, unless it is about the whole job.
    #[serde(flatten)]
    pub place: Option<Place>,
}

pub(crate) fn remarks<T: std::fmt::Display>(
    values: impl IntoIterator<Item = T>,
    place: Option<&Place>,
) -> Vec<Remark<T>> {
    let remark = |value: T| Remark { text: value.to_string(), value, place: place.cloned() };
    values.into_iter().map(remark).collect()
}

/// One device's history, replayed, so that its requests can be run again with changes.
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
    pub(crate) noted: RecordedMetadata,
    /// The size that the recording notes or shows.
    pub(crate) size: Size,
    /// Set if the recording ends in an OOM.
    pub(crate) fatal_oom: Option<FatalOom>,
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
        check_device(only, all.iter().map(|&(_, device)| device))?;
        all.retain(|&(_, device)| only.is_none_or(|only| only == device));
        let runs = all.into_par_iter().map(|(rank, device)| Run::new(rank, device, version));
        // Collected in order first, so that the same error is reported on every run.
        runs.collect::<Vec<_>>().into_iter().filter_map(Result::transpose).collect()
    }
}

/// Refuses runs that nothing can be predicted from.
pub(crate) fn check_runs(runs: &[Run<'_>]) -> Result<(), JobError> {
    runs.first().ok_or(JobError::NoHistory)?;
    runs.iter().try_for_each(Run::check_whole)
}

/// Refuses a chosen device that has no data.
pub(crate) fn check_device(
    chosen: Option<DeviceId>,
    known: impl IntoIterator<Item = DeviceId>,
) -> Result<(), JobError> {
    let known = std::collections::BTreeSet::from_iter(known);
    let Some(device) = chosen.filter(|chosen| !known.contains(chosen)) else { return Ok(()) };
    let others: Vec<_> = known.iter().map(DeviceId::to_string).collect();
    let others = if others.is_empty() { "none".to_owned() } else { others.join(", ") };
    refuse(format!("there is no data for device {device}; devices with data: {others}"))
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
        let (noted, replay) =
            RecordedMetadata::replay(snapshot, device, version).map_err(unreadable)?;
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
            fatal_oom: RequestLog::of(snapshot)
                .map_or_else(|| FatalOom::find(&replay.program), |log| log.fatal_oom),
            settings: settings.with_torch_version(version),
            place,
            snapshot,
            device,
            replay,
            conf,
        }))
    }

    /// Refuses a history that could be followed only in part, since its peak would be too low.
    fn check_whole(&self) -> Result<(), JobError> {
        let last = self.replay.program.entries.last();
        let is_restore = last.is_some_and(|entry| matches!(entry.step, Step::Restore(_)));
        let end = last.map_or(0, |entry| entry.event + 1);
        let rest = self.snapshot.history(self.device).get(end..).unwrap_or_default();
        let has_more = rest.iter().any(|event| event.action == Action::Alloc);
        if self.replay.layout_unknown_from().is_none() || is_restore || !has_more {
            return Ok(());
        }
        refuse(format!(
            "{}: the history's segments cannot be followed past event {}, so its later requests \
             cannot be run; record again, without pausing the history",
            self.place,
            grouped(end as u64)
        ))
    }

    /// Reads a settings string for this run. PyTorch's keys must be ones that its release knows.
    pub(crate) fn parse_settings(&self, conf: &str) -> Result<Settings, JobError> {
        let version = self.settings.torch_version();
        let is_ours = |settings: &Settings| {
            !settings.backend().is_in_pytorch() || self.allocator != AllocatorKind::Pytorch
        };
        let ours = Settings::parse(conf).ok().filter(is_ours);
        let parsed = ours.map_or_else(|| Settings::parse_as_torch(conf, version), Ok);
        Ok(parsed.or_else(|error| refuse(error.to_string()))?.with_torch_version(version))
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
