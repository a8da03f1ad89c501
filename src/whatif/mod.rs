//! What a recording's requests would do under other settings, or on another card.

mod render;
mod simulated;

use std::collections::BTreeMap;

use serde::Serialize;
use vramsim_traces::Snapshot;

use crate::Question;
use crate::advice::{self, Advice};
use crate::caveat::{self, Caveat};
use crate::experiment::{DRIVER_POOL_ERROR, Experiment};
pub use crate::experiment::{Edit, ParseEditError, Verdict};
use crate::job::{
    FatalOom, JobError, Place, Remark, RequestLog, Run, Size, check_runs, refuse, remarks,
};
use crate::text::Mebibytes;

/// The most trials, each with its own driver addresses and stream timing.
const MOST_TRIALS: usize = 25;
/// Long recordings get fewer, so that all of them take about this many steps.
const STEP_BUDGET: usize = 8_000_000;

/// The answer of `vramsim whatif`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The devices, worst first.
    pub devices: Vec<DeviceReport>,
    /// What to do about each device that may not fit.
    pub advice: Vec<Remark<Advice>>,
    /// What limits the answer on each device.
    pub caveats: Vec<Remark<Caveat>>,
}

/// What would happen on one device. Sizes are in bytes.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DeviceReport {
    /// Which device it is.
    #[serde(flatten)]
    pub place: Place,
    /// The settings that were tried.
    pub conf: String,
    /// The size that was tried.
    pub size: Size,
    /// Whether no request fails, in most of the trials.
    pub fits: bool,
    /// Whether the trials disagree about that.
    pub borderline: bool,
    /// Both of those in one word, allowing for failures that the job may survive.
    pub verdict: Verdict,
    /// Whether the recording ends in an OOM, so that nothing is known beyond it.
    pub recording_cut_short: bool,
    /// That OOM.
    #[serde(rename = "cut")]
    pub fatal_oom: Option<FatalOom>,
    /// The `torch.cuda.memory_stats()` of a typical trial. It runs on past a failed request.
    pub memory_stats: BTreeMap<String, i64>,
    /// The least and the greatest peak of reserved memory.
    pub peak_reserved_range: [u64; 2],
    /// The most that the blocks in use ever need, were every request met.
    pub peak_requested: u64,
    /// Whether the recording is RMM's log, whose "recorded" peak is that of default settings.
    pub request_log: bool,
    /// The peak in the recording.
    pub recorded_peak_reserved: u64,
    /// How many placements and timings were tried.
    pub trials: usize,
    /// In how many of them no request failed.
    pub fitting_trials: usize,
    /// The recorded event whose request fails first in that trial.
    pub first_failure: Option<usize>,
    /// If it does not fit, the smallest size that would do.
    pub min_capacity: Option<u64>,
    /// The calls that take memory from the driver or give it back.
    pub driver_calls: u64,
    /// An estimate of the time in them.
    pub driver_time_us: u64,
    /// Whether the figures are an estimate, as under `cudaMallocAsync`.
    pub estimate: bool,
    /// How many blocks each edit changed.
    pub edited_blocks: Vec<usize>,
    /// What limits the answer.
    #[serde(serialize_with = "caveat::sentences")]
    pub caveats: Vec<Caveat>,
    #[serde(skip)]
    advice: Option<Advice>,
}

/// The experiment that a question describes, and how many blocks each edit changed.
fn set_up<'a>(
    run: &'a Run<'a>,
    question: &Question,
) -> Result<(Experiment<'a>, Vec<usize>), JobError> {
    let size = question.size.unwrap_or(run.size);
    let mut experiment = Experiment::new(run, question.conf.as_deref(), size)?;
    let has_fraction = experiment.settings.memory_fraction().is_some_and(|share| share < 1.0);
    if question.conf.is_some() && has_fraction && size.bound_bytes().is_none() {
        return refuse("a memory fraction needs the card's size; give --gpu or --capacity");
    }
    experiment.is_edited = !question.edits.is_empty();
    let apply = |edit: &Edit| edit.apply(&run.snapshot.stacks, experiment.program.to_mut());
    let edited_blocks = question.edits.iter().map(apply).collect();
    Ok((experiment, edited_blocks))
}

/// The typical trial of each run, as a snapshot that PyTorch's viewer and vramsim read.
pub fn simulated_snapshot(runs: &[Run<'_>], question: &Question) -> Result<Snapshot, JobError> {
    let first = runs.first().ok_or(JobError::NoHistory)?;
    if runs.iter().any(|run| run.place.rank != first.place.rank) {
        return refuse("a snapshot holds one rank; name one file");
    }
    let conf = question.conf.as_ref().unwrap_or(&first.conf);
    let mut snapshot = simulated::empty_like(first.snapshot, conf);
    for run in runs {
        let (experiment, _) = set_up(run, question)?;
        let (seed, _) = experiment.outcomes(trials_for(run))?.typical();
        simulated::add_trial(&mut snapshot, &experiment, seed)?;
    }
    Ok(snapshot)
}

fn trials_for(run: &Run<'_>) -> usize {
    (STEP_BUDGET / run.replay.program.entries.len().max(1)).clamp(3, MOST_TRIALS) | 1
}

impl Report {
    /// Asks the question of each run.
    pub fn new(runs: &[Run<'_>], question: &Question) -> Result<Self, JobError> {
        check_runs(runs)?;
        let devices = runs.iter().map(|run| DeviceReport::new(run, question));
        let mut devices = devices.collect::<Result<Vec<_>, _>>()?;
        for (index, edit) in question.edits.iter().enumerate() {
            if devices.iter().all(|device| device.edited_blocks[index] == 0) {
                return refuse(format!(
                    "no block's stack passes through {:?}; `vramsim explain` lists the call sites",
                    edit.site
                ));
            }
        }
        devices.sort_by_key(|device| {
            (device.fits, std::cmp::Reverse((device.min_capacity, device.peak_reserved_range[1])))
        });
        let advice = devices.iter().flat_map(|it| remarks(it.advice.clone(), Some(&it.place)));
        let caveats = devices.iter().flat_map(|it| remarks(it.caveats.clone(), Some(&it.place)));
        Ok(Self { advice: advice.collect(), caveats: caveats.collect(), devices })
    }

    /// Whether the job fits on every device.
    pub fn fits(&self) -> bool {
        self.devices.iter().all(|device| device.fits)
    }
}

impl DeviceReport {
    fn new(run: &Run<'_>, question: &Question) -> Result<Self, JobError> {
        let (experiment, edited_blocks) = set_up(run, question)?;
        let outcomes = experiment.outcomes(trials_for(run))?;
        let ((_, typical), fits) = (outcomes.typical(), outcomes.fits());
        let (verdict, estimate) = (experiment.verdict(&outcomes), experiment.is_estimate());
        let [low, high] = outcomes.peak_range();
        let error = if estimate { DRIVER_POOL_ERROR } else { 0.0 };
        let range = [(low as f64 * (1.0 - error)) as u64, (high as f64 * (1.0 + error)) as u64];
        let peak_requested = match fits {
            true => typical.stats.requested_bytes.all.peak,
            false => experiment.unbounded()?.stats.requested_bytes.all.peak,
        };
        let least = experiment.size.bound_bytes().unwrap_or(u64::MAX);
        let most = experiment.most_size_bytes().unwrap_or(least);
        let mut caveats = experiment.caveats(fits);
        if !fits && least < peak_requested && peak_requested <= most {
            caveats.push(Caveat::SizeMayBeLarger { most: Mebibytes(most >> 20 << 20) });
        }
        let least_trials = trials_for(run).min(5);
        Ok(Self {
            place: run.place.clone(),
            conf: experiment.conf.clone(),
            size: experiment.size,
            fits,
            borderline: outcomes.is_borderline(),
            recording_cut_short: run.fatal_oom.is_some(),
            verdict,
            fatal_oom: experiment.fatal_oom(),
            memory_stats: typical.stats.to_torch_keys(),
            peak_reserved_range: range,
            peak_requested,
            request_log: RequestLog::of(run.snapshot).is_some(),
            recorded_peak_reserved: run.replay.recorded_peak_bytes,
            trials: outcomes.count(),
            fitting_trials: outcomes.fitting(),
            first_failure: typical.first_failure,
            min_capacity: (!fits)
                .then(|| experiment.least_size_bytes(least_trials, 0.002))
                .transpose()?,
            driver_calls: typical.driver_calls,
            driver_time_us: typical.driver_time_us,
            estimate,
            edited_blocks,
            caveats,
            advice: advice::for_prediction(verdict, peak_requested, [least, most]),
        })
    }
}
