//! Replays one device's history.

use vramsim_core::{Action, Backend, DeviceId, Settings, Stats};
use vramsim_traces::{Recording, ScratchBlock, Snapshot, Usage};

use crate::compact;
use crate::compare::Divergence;
use crate::error::ReplayError;
use crate::infer::{Inference, infer};
use crate::inferred::Inferred;
use crate::options::Options;
use crate::playback::{Comparison, Playback};
use crate::program::Program;
use crate::settings::recorded_settings_under;

/// How one device's history replayed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Replay {
    /// The length of the recorded history.
    pub events: usize,
    /// Whether the allocator's decisions were compared with the recording's. They are not for a
    /// history of `compact` that begins mid-run, of which only the requests are run.
    pub is_compared: bool,
    /// Where our allocator first differed from the recording; `None` if it never did.
    pub first_divergence: Option<Divergence>,
    /// Our allocator's statistics at the end. The program runs on past a divergence.
    pub stats: Stats,
    /// The most that was reserved: the history's own figure under `compact`, else ours.
    pub recorded_peak_bytes: u64,
    /// What the snapshot did not say.
    pub inferred: Inferred,
    /// The requests and calls that were run.
    pub program: Program,
    pub(crate) device: DeviceId,
    pub(crate) source: Source,
}

/// Where the states at chosen events come from.
#[derive(Clone, Debug)]
pub(crate) enum Source {
    Played(Box<Playback>),
    /// The history itself, which was recorded under these settings.
    Recorded(Box<Settings>),
}

impl Replay {
    /// Whether the history was recorded under `compact`. [`Self::visit`] then shows the recorded
    /// states, whether or not our allocator repeats them.
    pub fn is_of_compact(&self) -> bool {
        matches!(self.source, Source::Recorded(_))
    }

    /// The event from which the states that [`Self::visit`] shows are not the recording's.
    pub fn layout_unknown_from(&self) -> Option<usize> {
        self.first_divergence.filter(|_| !self.is_of_compact()).map(|at| at.event)
    }

    /// The history that was replayed, given the snapshot that it came from.
    pub fn recording<'a>(&self, snapshot: &'a Snapshot) -> Recording<'a> {
        let mut recording = Recording::new(snapshot, self.device);
        recording.first = self.inferred.start.map_or(0, |start| start.cut_events);
        match &self.source {
            Source::Played(_) => recording,
            Source::Recorded(settings) => recording.in_whole_pages(settings),
        }
    }

    /// The memory that the history began with. For a damaged file this is a better start than
    /// [`Recording::usage_at_start`], since inference has worked around the damage.
    pub fn usage_at_start(&self) -> Usage {
        let reserved_bytes = self.inferred.start.map_or(0, |start| start.reserved_bytes);
        Usage { live_bytes: self.program.live_bytes_at_start(), reserved_bytes }
    }

    /// Whether the program called `empty_cache` right after it freed the block.
    pub fn empties_cache_after(&self, block: &ScratchBlock) -> bool {
        self.inferred.empty_cache_calls.binary_search(&block.end).is_ok()
    }

    /// The workspaces that a library such as cuDNN sized by the free memory, to try its kernels in.
    /// With less memory the job would have asked for less.
    pub fn trial_workspaces(&self, snapshot: &Snapshot) -> Vec<ScratchBlock> {
        let least_bytes = self.stats.requested_bytes.all.peak / 4 + 1;
        let recording = self.recording(snapshot);
        recording.scratch_blocks(least_bytes).filter(|it| self.empties_cache_after(it)).collect()
    }
}

/// Replays one device's history. Returns `None`, once its segments are found sound, if it has none.
pub fn replay(
    snapshot: &Snapshot,
    device: DeviceId,
    options: &Options,
) -> Result<Option<Replay>, ReplayError> {
    let recording = Recording::new(snapshot, device);
    recording.check()?;
    if recording.events.iter().all(|event| event.action == Action::Snapshot) {
        return Ok(None);
    }
    let (recorded, _) = recorded_settings_under(snapshot, options.torch_version);
    let recorded = recorded.map_err(ReplayError::RecordedSettings);
    if let Some(settings) = recorded.as_ref().ok().filter(|it| it.backend() == Backend::Compact) {
        return compact::replay(&recording, device, settings, options).map(Some);
    }
    let as_recorded = recorded.clone().and_then(|settings| infer(&recording, &settings, options));
    let (settings, inference) = match (&options.settings, as_recorded) {
        (None, inference) => (recorded?, inference?),
        (Some(given), Ok(inference)) if inference.failure.is_none() => (given.clone(), inference),
        // The recorded settings do not explain the file, so perhaps the given ones are the true ones.
        (Some(given), _) => (given.clone(), infer(&recording, given, options)?),
    };
    run(&recording, device, inference, settings, options).map(Some)
}

fn run(
    recording: &Recording<'_>,
    device: DeviceId,
    mut inference: Inference,
    settings: Settings,
    options: &Options,
) -> Result<Replay, ReplayError> {
    let playback = Playback {
        limit_bytes: limit_to_apply(&inference, &settings, options),
        settings: settings.with_torch_version(inference.version),
        keeps_settings: options.settings.is_some(),
        has_undeclared_uses: true,
        device_bytes: inference.device_bytes,
        capacity_bytes: options.capacity_bytes,
        answers: inference.answers.clone(),
    };
    let is_as_inferred =
        options.settings.is_none() && playback.capacity_bytes.or(playback.limit_bytes).is_none();
    let Comparison { first_divergence, limits, stats } =
        match inference.exact_stats.take().filter(|_| is_as_inferred) {
            Some(stats) => {
                Comparison { first_divergence: None, limits: 0..=u64::MAX, stats: *stats }
            }
            None => playback.compare(&inference.program, recording, inference.first)?,
        };
    Ok(Replay {
        events: recording.events.len(),
        is_compared: true,
        first_divergence,
        recorded_peak_bytes: stats.reserved_bytes.all.peak,
        inferred: Inferred::new(&inference, limits, stats.reserved_bytes.all.peak),
        stats,
        program: inference.program,
        device,
        source: Source::Played(Box::new(playback)),
    })
}

fn limit_to_apply(inference: &Inference, settings: &Settings, options: &Options) -> Option<u64> {
    let fraction = settings.memory_fraction().filter(|&fraction| fraction < 1.0);
    let of_capacity = fraction
        .zip(options.capacity_bytes)
        .map(|(fraction, bytes)| (fraction * bytes as f64) as u64);
    let is_replaced = inference.could_be_capacity && options.capacity_bytes.is_some();
    options.limit_bytes.or(of_capacity).or(inference.pressure.limit_bytes.filter(|_| !is_replaced))
}
