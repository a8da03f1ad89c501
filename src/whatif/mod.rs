//! What a recording's requests would do under other settings, or on another card.

mod doubt;
mod edit;
mod render;
mod simulated;
pub(crate) mod world;

use std::collections::BTreeMap;

pub(crate) use doubt::Doubt;
pub use edit::{Edit, ParseEditError};
use serde::Serialize;
use vramsim_core::{Backend, Settings};
use vramsim_traces::Snapshot;
use world::World;

use crate::job::{AllocatorKind, Cut, JobError, Place, RequestLog, Run, Size, SizeSource};

/// The most placements and timings that are tried.
const MOST_TRIALS: usize = 25;
/// Long recordings get fewer, so that all of them take about this many steps.
const STEP_BUDGET: usize = 8_000_000;
/// The share by which the simulated driver pool may be off. See `docs/whatif.md`.
pub(crate) const DRIVER_POOL_ERROR: f64 = 0.1;

/// What to change. The default changes nothing.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Question {
    /// A settings string, in place of the recorded one.
    pub conf: Option<String>,
    /// The size, in place of the one that the recording shows.
    pub size: Option<Size>,
    /// Call sites to scale or drop.
    pub edits: Vec<Edit>,
}

/// The answer of `vramsim whatif`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The devices, worst first.
    pub devices: Vec<DeviceReport>,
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
    /// Whether the recording ends in an OOM, so that nothing is known beyond it.
    pub recording_cut_short: bool,
    /// That OOM.
    pub cut: Option<Cut>,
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
    /// What else limits the answer, in sentences.
    pub caveats: Vec<String>,
    #[serde(skip)]
    doubt: Doubt,
}

/// Reads a settings string for a run. PyTorch's keys must be ones that its release knows.
pub(crate) fn settings_for(run: &Run<'_>, conf: &str) -> Result<Settings, JobError> {
    let version = run.settings.torch_version();
    let is_ours = |settings: &Settings| {
        !settings.backend().is_in_pytorch() || run.allocator != AllocatorKind::Pytorch
    };
    let ours = Settings::parse(conf).ok().filter(is_ours);
    let parsed = ours.map_or_else(|| Settings::parse_as_torch(conf, version), Ok);
    let parsed = parsed.map_err(|error| JobError::BadQuestion(error.to_string()))?;
    Ok(parsed.with_torch_version(version))
}

impl Question {
    /// The world that this asks about, and how many blocks each edit changed.
    fn world<'a>(&self, run: &'a Run<'a>) -> Result<(World<'a>, Vec<usize>), JobError> {
        let given = self.conf.as_deref().map(|conf| settings_for(run, conf)).transpose()?;
        let size = self.size.unwrap_or(run.size);
        if given
            .as_ref()
            .is_some_and(|given| given.memory_fraction().is_some_and(|share| share < 1.0))
            && size.bound_bytes().is_none()
        {
            let advice = "a memory fraction needs the card's size; give --gpu or --capacity";
            return Err(JobError::BadQuestion(advice.to_owned()));
        }
        let mut world = World::new(run, given.unwrap_or_else(|| run.settings.clone()), size);
        world.is_edited = !self.edits.is_empty();
        let apply = |edit: &Edit| edit.apply(&run.snapshot.stacks, world.program.to_mut());
        let edited_blocks = self.edits.iter().map(apply).collect();
        Ok((world, edited_blocks))
    }

    /// The typical trial of each run, as a snapshot that PyTorch's viewer and vramsim read.
    pub fn simulated_snapshot(&self, runs: &[Run<'_>]) -> Result<Snapshot, JobError> {
        let first = runs.first().ok_or(JobError::NoHistory)?;
        if runs.iter().any(|run| run.place.rank != first.place.rank) {
            return Err(JobError::BadQuestion(
                "a snapshot holds one rank; name one file".to_owned(),
            ));
        }
        let mut snapshot =
            simulated::empty_like(first.snapshot, self.conf.as_ref().unwrap_or(&first.conf));
        for run in runs {
            let (world, _) = self.world(run)?;
            let (seed, _) = world.outcomes(trials_for(run))?.typical();
            simulated::add_trial(&mut snapshot, &world, seed)?;
        }
        Ok(snapshot)
    }
}

fn trials_for(run: &Run<'_>) -> usize {
    (STEP_BUDGET / run.replay.program.entries.len().max(1)).clamp(3, MOST_TRIALS) | 1
}

impl Report {
    /// Asks the question of each run.
    pub fn new(runs: &[Run<'_>], question: &Question) -> Result<Self, JobError> {
        runs.first().ok_or(JobError::NoHistory)?;
        runs.iter().try_for_each(Run::check_whole)?;
        let devices = runs.iter().map(|run| DeviceReport::new(run, question));
        let mut devices = devices.collect::<Result<Vec<_>, _>>()?;
        for (index, edit) in question.edits.iter().enumerate() {
            if devices.iter().all(|device| device.edited_blocks[index] == 0) {
                return Err(JobError::BadQuestion(format!(
                    "no block's stack passes through {:?}; `vramsim explain` lists the call sites",
                    edit.site
                )));
            }
        }
        devices.sort_by_key(|device| {
            (device.fits, std::cmp::Reverse((device.min_capacity, device.peak_reserved_range[1])))
        });
        Ok(Self { devices })
    }

    /// Whether the job fits on every device.
    pub fn fits(&self) -> bool {
        self.devices.iter().all(|device| device.fits)
    }
}

impl DeviceReport {
    fn new(run: &Run<'_>, question: &Question) -> Result<Self, JobError> {
        let (world, edited_blocks) = question.world(run)?;
        let outcomes = world.outcomes(trials_for(run))?;
        let ((_, typical), fits) = (outcomes.typical(), outcomes.fits());
        let estimate = world.settings.backend() == Backend::CudaMallocAsync;
        let [low, high] = outcomes.peak_range();
        let error = if estimate { DRIVER_POOL_ERROR } else { 0.0 };
        let range = [(low as f64 * (1.0 - error)) as u64, (high as f64 * (1.0 + error)) as u64];
        let edited_cut = world.is_edited.then(|| Cut::find(&world.program)).flatten();
        let least_trials = trials_for(run).min(5);
        Ok(Self {
            place: run.place.clone(),
            conf: question.conf.clone().unwrap_or_else(|| run.conf.clone()),
            size: world.size,
            fits,
            borderline: outcomes.is_borderline(),
            recording_cut_short: run.cut.is_some(),
            cut: run
                .cut
                .map(|cut| edited_cut.map_or(cut, |edited| Cut { needed: edited.needed, ..cut })),
            memory_stats: typical.stats.to_torch_keys(),
            peak_reserved_range: range,
            peak_requested: match fits {
                true => typical.stats.requested_bytes.all.peak,
                false => world.unbounded()?.stats.requested_bytes.all.peak,
            },
            request_log: RequestLog::of(run.snapshot).is_some(),
            recorded_peak_reserved: run.replay.recorded_peak_bytes,
            trials: outcomes.count(),
            fitting_trials: outcomes.fitting(),
            first_failure: typical.first_failure,
            min_capacity: (!fits)
                .then(|| world.least_size_bytes(least_trials, 0.002))
                .transpose()?,
            driver_calls: typical.driver_calls,
            driver_time_us: typical.driver_time_us,
            estimate,
            edited_blocks,
            caveats: caveats(&world),
            doubt: Doubt::of(&world),
        })
    }
}

/// What limits any answer about this world, apart from a recording that is cut short.
pub(crate) fn caveats(world: &World<'_>) -> Vec<String> {
    let (replay, settings) = (&world.run.replay, &world.settings);
    let is_compact = settings.backend() == Backend::Compact;
    let collects = settings.collection_threshold().is_some();
    let all = [
        (RequestLog::of(world.run.snapshot).is_some(), RequestLog::CAVEAT),
        (
            replay.first_divergence.is_some(),
            "The recording does not replay exactly (see `vramsim replay`), so its allocator may follow other rules.",
        ),
        (
            replay.inferred.start.is_some(),
            "The history begins mid-run, so what other settings would have done before it is not known.",
        ),
        (
            world.size.source == SizeSource::Recording
                && replay.inferred.bounds.iter().any(|bound| bound.varied),
            "The size changed during the recording. Here its least holds from the start; --limit or --capacity sets another.",
        ),
        (
            has_workspace_search(world.run),
            "A library seems to size a workspace by free memory. With less it asks for less, and survives a refusal.",
        ),
        (
            is_compact && (settings.expandable_segments() || collects),
            "expandable_segments and garbage_collection_threshold do nothing under backend:compact.",
        ),
        (
            !is_compact && collects && world.size.limit.is_none(),
            "garbage_collection_threshold does nothing without a memory fraction (--limit).",
        ),
        (
            settings.backend() == Backend::CudaMallocAsync,
            "The driver places blocks under cudaMallocAsync, so this is an estimate, typically within 10%.",
        ),
        (
            is_compact && world.run.allocator == AllocatorKind::Pytorch,
            "This back end is vramsim's own: PyTorch gets it from vramsim.install(), and not from a setting.",
        ),
        (
            !is_compact && world.run.allocator.is_compact(),
            "The job was recorded under backend:compact. This is what PyTorch's rules would do with its requests.",
        ),
    ];
    let caveats = all.into_iter().filter(|&(holds, _)| holds).map(|(_, text)| text.to_owned());
    caveats.chain(world.run.noted.doubts.clone()).collect()
}

/// Whether a large block is freed with no request in between and the cache is then emptied, as
/// cuDNN's benchmark does.
fn has_workspace_search(run: &Run<'_>) -> bool {
    use vramsim_replay::Step::{Allocate, EmptyCache, Free};
    let large_bytes = run.replay.stats.requested_bytes.all.peak / 4;
    run.replay.program.entries.windows(3).any(|steps| {
        matches!(
            (&steps[0].step, &steps[1].step, &steps[2].step),
            (&Allocate { block: Some(made), size_bytes, .. }, &Free { block, .. }, EmptyCache)
                if made == block && size_bytes > large_bytes
        )
    })
}
