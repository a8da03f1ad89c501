//! The input of every answer: a [`Job`] has a snapshot for each rank, and a [`Run`] is the replayed
//! history of one device in it.

mod card;
mod fatal_oom;
mod gap;
mod metadata;
mod rank;
pub(crate) mod request_log;
mod size;

pub use card::{Card, UnknownCard};
pub use fatal_oom::FatalOom;
pub(crate) use gap::Gap;
pub use metadata::{AllocatorKind, RecordedMetadata};
pub use rank::Rank;
pub(crate) use rank::UnreadRank;
use rayon::prelude::*;
pub(crate) use request_log::RequestLog;
use serde::Serialize;
pub use size::{Size, SizeSource};
use vramsim_core::{Action, DeviceId, Settings, TorchVersion};
use vramsim_replay::{self as replay, Program, Replay, ReplayError, Step};
pub(crate) use vramsim_replay::{items_of, key_of};
use vramsim_traces::{ReadError, Snapshot};

use crate::caveat::{Caveat, that_hold};
use crate::text::{Printable, counted, grouped, or_empty};

/// A history that begins mid-run needs this many requests, or a failure, to show any of the job.
const LEAST_REQUESTS: usize = 3;

/// One snapshot, or one for each rank of a distributed job.
#[derive(Clone, Debug, Default)]
pub struct Job {
    ranks: Vec<Rank>,
    unread: Vec<UnreadRank>,
    /// The files that were left out because they are of another job.
    of_other_jobs: Vec<String>,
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
        place: Box<Place>,
        /// What is wrong with it.
        cause: ReplayError,
    },
    /// The snapshot has no recorded requests to run.
    #[error(
        "there is no history to run; run the job inside `with vramsim.record(\"run.pickle\"):`, or \
         call torch.cuda.memory._record_memory_history() before it allocates"
    )]
    NoHistory,
    /// The history, which has this many events, shows nothing of the job's work.
    #[error(
        "the history has only {}, and is too short to predict from; record a whole step or more \
         inside `with vramsim.record(\"run.pickle\"):`",
        counted(*.0, "event")
    )]
    TooShort(usize),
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
#[display("{}device {device}", or_empty(&file.as_ref().map(|it| format!("{}, ", Printable(it)))))]
#[non_exhaustive]
pub struct Place {
    /// The process's rank, if its recording notes one or its file is named for one.
    pub rank: Option<u32>,
    /// The file's name, if the job has several.
    pub file: Option<String>,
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

/// Each device's caveats, with those about the whole job listed once.
pub(crate) fn remarks_by_device<'a>(
    devices: impl Iterator<Item = (&'a Place, &'a [Caveat])>,
) -> Vec<Remark<Caveat>> {
    let mut all = Vec::new();
    for (index, (place, caveats)) in devices.enumerate() {
        let (of_job, own): (Vec<_>, Vec<_>) =
            caveats.iter().cloned().partition(Caveat::is_about_job);
        all.extend(remarks(of_job.into_iter().filter(|_| index == 0), None));
        all.extend(remarks(own, Some(place)));
    }
    all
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
    /// How many requests failed without ending the job, apart from those of workspace searches.
    pub(crate) survived_failures: usize,
    /// What the recording lacks of the job.
    pub(crate) gaps: Vec<Gap>,
    /// What was left out of the job that it belongs to.
    pub(crate) job_caveats: Vec<Caveat>,
    /// See [`vramsim_traces::Recording::opening_events`].
    pub(crate) opening_events: usize,
    /// The replay's program with its workspace searches as such, if it has any.
    with_searches: Option<Program>,
}

impl From<Snapshot> for Job {
    fn from(snapshot: Snapshot) -> Self {
        Self { ranks: vec![Rank::new(None, snapshot)], ..Self::default() }
    }
}

impl Job {
    /// Adds a rank's recording.
    pub fn add_rank(&mut self, name: impl Into<String>, snapshot: Snapshot) {
        self.ranks.push(Rank::new(Some(name.into()), snapshot));
    }

    /// The newest job among these files. Those that note no job are taken to belong to it.
    pub(crate) fn newest_of(ranks: Vec<Rank>, unread: Vec<UnreadRank>) -> Self {
        let noted = ranks.iter().filter(|rank| rank.job().is_some());
        let newest = noted.max_by_key(|rank| rank.age()).and_then(Rank::job).map(str::to_owned);
        let is_ours = |rank: &Rank| rank.job().is_none() || rank.job() == newest.as_deref();
        let (ranks, others): (_, Vec<_>) = ranks.into_iter().partition(is_ours);
        Self { ranks, unread, of_other_jobs: others.into_iter().filter_map(|it| it.name).collect() }
    }

    /// Leaves a rank out of all the jobs if one of them lacks it, so that the others still pair up.
    pub(crate) fn keep_common_ranks(jobs: &mut [Self]) {
        let unread: Vec<_> = jobs.iter().flat_map(|job| job.unread.clone()).collect();
        for job in jobs {
            job.ranks.retain(|rank| !unread.iter().any(|it| rank.is_same_as(it)));
            job.unread.clone_from(&unread);
        }
    }

    /// Names the files that were left out, and those that may not belong.
    pub(crate) fn caveats(&self) -> Vec<Caveat> {
        let unread = self.unread.iter().cloned();
        let unread = unread.map(|it| Caveat::RankLeftOut { name: it.name, reason: it.reason });
        let unnoted = self.ranks.iter().filter(|rank| rank.job().is_none());
        let files: Vec<_> = unnoted.filter_map(|rank| rank.name.clone()).collect();
        let others = self.of_other_jobs.clone();
        let of_jobs = that_hold([
            (!others.is_empty(), Caveat::OtherJobsLeftOut { files: others }),
            ((1..self.ranks.len()).contains(&files.len()), Caveat::JobNotNoted { files }),
        ]);
        unread.chain(of_jobs).collect()
    }

    /// The gap that a file which cannot be read leaves.
    pub(crate) fn gap(&self) -> Option<Gap> {
        self.unread.first().map(|rank| Gap::Rank(rank.name.clone()))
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
        let runs = all.par_iter().map(|&(rank, device)| Run::new(rank, device, version));
        // Collected in order first, so that the same error is reported on every run.
        let runs = runs.collect::<Vec<_>>().into_iter().filter_map(Result::transpose);
        let mut runs = runs.collect::<Result<Vec<_>, _>>()?;

        let has_run = |rank: &Rank| runs.iter().any(|run| run.place.file == rank.name);
        let idle = all.iter().filter(|(rank, _)| !has_run(rank));
        let mut idle: Vec<_> = idle.filter_map(|(rank, _)| rank.name.clone()).collect();
        idle.dedup();
        let gap = self.gap().or_else(|| idle.first().cloned().map(Gap::Rank));
        let mut caveats = self.caveats();
        let reason = || "it has too little history to run".to_owned();
        caveats.extend(idle.into_iter().map(|name| Caveat::RankLeftOut { name, reason: reason() }));
        for run in &mut runs {
            run.gaps.splice(..0, gap.clone());
            run.job_caveats.clone_from(&caveats);
        }
        Ok(runs)
    }

    /// The same, for an answer that needs at least one.
    pub(crate) fn runs_to_predict(
        &self,
        only: Option<DeviceId>,
        version: Option<TorchVersion>,
    ) -> Result<Vec<Run<'_>>, JobError> {
        let runs = self.runs(only, version)?;
        let histories = self.ranks.iter().flat_map(|rank| &rank.snapshot.histories);
        let events = histories.map(|it| it.iter().filter(|it| it.names_memory()).count());
        match runs.is_empty().then(|| events.max().unwrap_or(0)) {
            None => Ok(runs),
            Some(0) => Err(JobError::NoHistory),
            Some(events) => Err(JobError::TooShort(events)),
        }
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
        let (place, snapshot) = (rank.place(device), &rank.snapshot);
        let unreadable = |cause| JobError::Unreadable { place: place.clone().into(), cause };
        let (noted, replay) =
            RecordedMetadata::replay(snapshot, device, version).map_err(unreadable)?;
        let (Some(replay), version) = (replay, noted.rules) else { return Ok(None) };
        let (recording, starts_mid_run) =
            (replay.recording(snapshot), replay.inferred.start.is_some());
        let requests = recording.events.iter().filter(|event| event.is_request());
        let has_failure = requests.clone().any(|event| event.action == Action::Oom);
        if starts_mid_run && !has_failure && requests.count() < LEAST_REQUESTS {
            return Ok(None);
        }
        let (settings, unknown) = replay::recorded_settings_under(snapshot, version);
        let settings =
            settings.map_err(|error| unreadable(ReplayError::RecordedSettings(error)))?;
        let version = version.or(replay.inferred.torch_version).unwrap_or_default();
        let recorded = replay::recorded_conf(snapshot);
        let is_known = |item: &String| !unknown.iter().any(|key| key == key_of(item));
        let conf = items_of(&recorded).into_iter().filter(is_known).collect::<Vec<_>>().join(",");
        let with_searches = replay.with_workspace_searches(snapshot);
        let program = with_searches.as_ref().unwrap_or(&replay.program);
        let log = RequestLog::of(snapshot);
        let fatal_oom = log.map_or_else(|| FatalOom::find(program), |log| log.fatal_oom);
        let survived_failures = fatal_oom::failures(program).filter(|it| it.1).count();
        let gaps = [
            (starts_mid_run, Gap::Start),
            (survived_failures > 0 || log.is_some_and(RequestLog::has_survived), Gap::SkippedWork),
            (noted.is_simulated_from_part, Gap::Source),
            (fatal_oom.is_some(), Gap::End),
        ];
        Ok(Some(Self {
            gaps: gaps.into_iter().filter_map(|(holds, gap)| holds.then_some(gap)).collect(),
            job_caveats: Vec::new(),
            opening_events: recording.opening_events(),
            survived_failures,
            with_searches,
            size: Size::of_recording(&noted, &replay.inferred),
            allocator: AllocatorKind::of(snapshot, &settings),
            noted,
            fatal_oom,
            settings: settings.with_torch_version(version),
            place,
            snapshot,
            device,
            replay,
            conf,
        }))
    }

    /// What the job asked for, in the form that can be run with changes.
    pub(crate) fn program(&self) -> &Program {
        self.with_searches.as_ref().unwrap_or(&self.replay.program)
    }

    pub(crate) fn has_workspace_searches(&self) -> bool {
        self.with_searches.is_some()
    }

    /// Greater for a run whose recording went worse. Every answer lists the greatest first.
    pub(crate) fn severity(&self) -> (bool, bool) {
        (self.fatal_oom.is_some(), self.survived_failures > 0)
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
