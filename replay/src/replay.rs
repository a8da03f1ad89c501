//! Replays one device's history.

use std::ops::RangeInclusive;

use vramsim_core::{Action, Backend, DeviceId, Settings, Stats};
use vramsim_traces::{Recording, ScratchBlock, Snapshot, Usage};

use crate::compact::CompactRecording;
use crate::compare::{Cursor, Divergence, compare_final_state};
use crate::error::ReplayError;
use crate::infer::{Inference, infer};
use crate::inferred::{BoundKind, Inferred};
use crate::interpreter::DEVICE;
use crate::options::Options;
use crate::playback::Playback;
use crate::program::Program;
use crate::settings::recorded_settings_under;
use crate::trial::Trial;

/// Fetching events takes a lock, so they are compared in batches.
const STEPS_PER_COMPARISON: usize = 128;

/// How one device's history replayed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Replay {
    /// The length of the recorded history.
    pub events: usize,
    /// Whether the allocator's decisions were compared with the recording's. Under `compact` they
    /// are not, and only the requests are run.
    pub is_compared: bool,
    /// Where our allocator first differed from PyTorch's; `None` if it never did.
    pub first_divergence: Option<Divergence>,
    /// Our allocator's statistics at the end. The program runs on past a divergence.
    pub stats: Stats,
    /// The most that was reserved: the history's own figure if nothing was compared, else ours.
    pub recorded_peak_bytes: u64,
    /// What the snapshot did not say.
    pub inferred: Inferred,
    /// The requests and calls that were run.
    pub program: Program,
    device: DeviceId,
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
        return read_compact(recording, device, settings, options).map(Some);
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

fn read_compact(
    recording: Recording<'_>,
    device: DeviceId,
    settings: &Settings,
    options: &Options,
) -> Result<Replay, ReplayError> {
    let events = recording.events.len();
    let recording = CompactRecording::new(recording, settings)?;
    let (program, bounds) = (recording.program()?, recording.bounds());
    let least = |kind| bounds.iter().find(|it| it.kind == kind).map(|it| *it.bytes.start());
    let mut trial = Trial::new(options.settings.as_ref().unwrap_or(settings).clone());
    trial.capacity_bytes = options.capacity_bytes.or(least(BoundKind::Capacity));
    trial.limit_bytes = options.limit_bytes.or(least(BoundKind::Limit));
    trial.keeps_start_layout = false;
    Ok(Replay {
        events,
        is_compared: false,
        first_divergence: None,
        stats: trial.run(&program)?.stats,
        recorded_peak_bytes: recording.peak_bytes(),
        inferred: Inferred { bounds, ..Inferred::of_program(&program, 0) },
        program,
        device,
        source: Source::Recorded(Box::new(settings.clone())),
    })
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
        device_bytes: inference.device_bytes,
        capacity_bytes: options.capacity_bytes,
        answers: inference.answers.clone(),
    };
    let is_as_inferred =
        options.settings.is_none() && playback.capacity_bytes.or(playback.limit_bytes).is_none();
    let (first_divergence, limits, stats) =
        match inference.exact_stats.take().filter(|_| is_as_inferred) {
            Some(stats) => (None, 0..=u64::MAX, *stats),
            None => compare(recording, &inference, &playback)?,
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

/// Runs the program afresh. Returns where it diverges, the limits under which it would give the
/// same events, and its statistics.
fn compare(
    recording: &Recording<'_>,
    inference: &Inference,
    playback: &Playback,
) -> Result<(Option<Divergence>, RangeInclusive<u64>, Stats), ReplayError> {
    let events = &*recording.events;
    let mut cursor = Cursor::new(events, recording.skipped, inference.first);
    let mut agreed = Ok(());
    let mut player = playback.start(&inference.program)?;
    for entries in inference.program.entries.chunks(STEPS_PER_COMPARISON) {
        let computed = player.play(entries)?;
        agreed = agreed.and_then(|()| cursor.follow(computed));
    }
    let simulation = player.simulation;
    agreed = agreed.and_then(|()| cursor.expect_at(events.len()));
    let segments = simulation.allocator.segments(DEVICE)?;
    agreed = agreed.and_then(|()| compare_final_state(recording, &segments));
    let limits = simulation.allocator.equivalent_limits(DEVICE)?;
    Ok((agreed.err(), limits, simulation.allocator.stats(DEVICE)?))
}

fn limit_to_apply(inference: &Inference, settings: &Settings, options: &Options) -> Option<u64> {
    let fraction = settings.memory_fraction().filter(|&fraction| fraction < 1.0);
    let of_capacity = fraction
        .zip(options.capacity_bytes)
        .map(|(fraction, bytes)| (fraction * bytes as f64) as u64);
    let is_replaced = inference.could_be_capacity && options.capacity_bytes.is_some();
    options.limit_bytes.or(of_capacity).or(inference.pressure.limit_bytes.filter(|_| !is_replaced))
}
