//! Runs a recording's requests through the allocator, and compares every decision.
//!
//! There are two stages. Inference turns the snapshot into a [`Program`]: the requests, and the
//! calls that a snapshot does not record. The program then runs on a fresh allocator, which gets
//! from the recording only the driver's addresses and refusals and the moments at which other
//! streams finished. Settings and sizes given in [`Options`] apply to that second stage, so
//! inference cannot explain away a wrong one. Where none is given and inference had nothing to
//! choose, its own pass was already that run, and stands for it.

mod books;
mod compare;
mod error;
mod infer;
mod inferred;
mod moments;
mod program;
mod recording;
mod runner;
mod script;
mod trial;
mod uncompared;

use std::ops::RangeInclusive;

use compare::{Cursor, compare_final_state};
pub use compare::{Difference, Divergence, FinalBlock, Outcome};
pub use error::ReplayError;
use infer::{Inference, infer};
pub use inferred::{Bound, BoundKind, Inferred, StartState};
pub use moments::Moment;
pub use program::{Entry, Layout, Program, Slot, StartSegment, Step, Work};
use recording::Recording;
use runner::DEVICE;
use script::Script;
pub use trial::{Trial, TrialResult};
use vramsim_core::{Action, Backend, DeviceId, Settings, SettingsError, Stats, TorchVersion};
use vramsim_traces::{Note, RecordedSettings, Snapshot};

/// Fetching events takes a lock, so they are compared in batches.
const STEPS_PER_COMPARISON: usize = 128;

/// What to use in place of what the snapshot records or shows.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The allocator's settings.
    pub settings: Option<Settings>,
    /// The memory that the device has for the allocator.
    pub capacity_bytes: Option<u64>,
    /// PyTorch's per-process fraction, as a size.
    pub limit_bytes: Option<u64>,
    /// The release whose rules apply.
    pub torch_version: Option<TorchVersion>,
}

/// How one device's history replayed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Replay {
    /// The length of the recorded history.
    pub events: usize,
    /// Whether the allocator's decisions were held against the recording's. Under `compact` they
    /// are not, and only the requests are run.
    pub is_compared: bool,
    /// Where our allocator first differed from PyTorch's; `None` if it never did.
    pub first_divergence: Option<Divergence>,
    /// Our allocator's statistics at the end. The program runs on past a divergence.
    pub stats: Stats,
    /// The most that was reserved: the history's own figure if nothing was compared, else ours.
    pub recorded_peak_bytes: u64,
    /// The memory behind a segment event is its size rounded up to this. It is 1 but in guard mode.
    pub segment_step_bytes: u64,
    /// What the snapshot did not say.
    pub inferred: Inferred,
    /// The requests and calls that were run.
    pub program: Program,
    source: Source,
}

/// Where the states at chosen events come from.
#[derive(Clone, Debug)]
enum Source {
    Played(Box<Script>),
    Recorded(Box<uncompared::History>),
}

/// The settings of vramsim's allocator, if the snapshot notes that PyTorch ran on it.
pub fn installed_conf(snapshot: &Snapshot) -> Option<&str> {
    let Note::Text(conf) = snapshot.recorder_note("vramsim_conf")? else { return None };
    // A later vramsim may have more keys.
    let is_sound = match Settings::parse(conf) {
        Err(SettingsError::UnknownKey { .. }) => conf.contains("backend:"),
        parsed => parsed.is_ok(),
    };
    is_sound.then_some(conf)
}

/// The settings string that a snapshot records. Files from before PyTorch 2.3 record none, and
/// show only whether segments were expandable.
pub fn recorded_conf(snapshot: &Snapshot) -> String {
    let is_expandable = || {
        snapshot.segments.iter().any(|segment| segment.is_expandable)
            || snapshot.histories.iter().flatten().any(|event| event.action == Action::SegmentMap)
    };
    let shown = || if is_expandable() { "expandable_segments:True" } else { "" }.to_owned();
    let pytorchs = || snapshot.settings.as_ref().map_or_else(shown, RecordedSettings::conf);
    installed_conf(snapshot).map_or_else(pytorchs, str::to_owned)
}

/// The recorded settings, and the keys that were left out because only a newer PyTorch knows them.
pub fn recorded_settings(snapshot: &Snapshot) -> (Result<Settings, SettingsError>, Vec<String>) {
    recorded_settings_under(snapshot, None)
}

/// The same, as a given release reads them: before 2.10, `>` in a list of divisions meant more.
pub fn recorded_settings_under(
    snapshot: &Snapshot,
    version: Option<TorchVersion>,
) -> (Result<Settings, SettingsError>, Vec<String>) {
    const MAX_UNKNOWN_KEYS: usize = 16;
    let mut conf: String = recorded_conf(snapshot).split_whitespace().collect();
    let mut unknown = Vec::new();
    loop {
        match Settings::parse(&conf) {
            Err(SettingsError::UnknownKey { key }) if unknown.len() < MAX_UNKNOWN_KEYS => {
                let others = conf.split(',').filter(|item| item.split(':').next() != Some(&key));
                conf = others.collect::<Vec<_>>().join(",");
                unknown.push(key);
            }
            parsed => {
                // What that release would have refused keeps the meaning that it has today.
                let older = version.and_then(|it| Settings::parse_as_torch(&conf, it).ok());
                return (older.map_or(parsed, Ok), unknown);
            }
        }
    }
}

/// Replays one device's history. Returns `None`, once its segments are found sound, if it has none.
pub fn replay(
    snapshot: &Snapshot,
    device: DeviceId,
    options: &Options,
) -> Result<Option<Replay>, ReplayError> {
    let recording = Recording::new(snapshot, device)?;
    if recording.events.iter().all(|event| event.action == Action::Snapshot) {
        return Ok(None);
    }
    let (recorded, _) = recorded_settings_under(snapshot, options.torch_version);
    let recorded = recorded.map_err(ReplayError::RecordedSettings);
    if let Some(settings) = recorded.as_ref().ok().filter(|it| it.backend() == Backend::Compact) {
        return uncompared::read(&recording, settings, options).map(Some);
    }
    let as_recorded = recorded.clone().and_then(|settings| infer(&recording, &settings, options));
    let (settings, inference) = match (&options.settings, as_recorded) {
        (None, inference) => (recorded?, inference?),
        (Some(given), Ok(inference)) if inference.failure.is_none() => (given.clone(), inference),
        // The recorded settings do not explain the file, so perhaps the given ones are the true ones.
        (Some(given), _) => (given.clone(), infer(&recording, given, options)?),
    };
    run(&recording, inference, settings, options).map(Some)
}

fn run(
    recording: &Recording<'_>,
    mut inference: Inference,
    settings: Settings,
    options: &Options,
) -> Result<Replay, ReplayError> {
    let script = Script {
        limit_bytes: limit_to_apply(&inference, &settings, options),
        settings: settings.with_torch_version(inference.version),
        keeps_settings: options.settings.is_some(),
        device_bytes: inference.device_bytes,
        capacity_bytes: options.capacity_bytes,
        answers: inference.answers.clone(),
    };
    let is_as_inferred =
        options.settings.is_none() && script.capacity_bytes.or(script.limit_bytes).is_none();
    let (first_divergence, limits, stats) = match inference.proof.take().filter(|_| is_as_inferred)
    {
        Some(stats) => (None, 0..=u64::MAX, *stats),
        None => compare(recording, &inference, &script)?,
    };
    Ok(Replay {
        events: recording.events.len(),
        is_compared: true,
        first_divergence,
        recorded_peak_bytes: stats.reserved_bytes.all.peak,
        segment_step_bytes: 1,
        inferred: Inferred::new(&inference, limits, stats.reserved_bytes.all.peak),
        stats,
        program: inference.program,
        source: Source::Played(Box::new(script)),
    })
}

/// Runs the program afresh. Returns where it diverges, the limits under which it would give the
/// same events, and its statistics.
fn compare(
    recording: &Recording<'_>,
    inference: &Inference,
    script: &Script,
) -> Result<(Option<Divergence>, RangeInclusive<u64>, Stats), ReplayError> {
    let events = &*recording.events;
    let mut cursor = Cursor::new(events, recording.skipped, inference.first);
    let mut agreed = Ok(());
    let mut player = script.start(&inference.program)?;
    for entries in inference.program.entries.chunks(STEPS_PER_COMPARISON) {
        let computed = player.play(entries)?;
        agreed = agreed.and_then(|()| cursor.follow(computed));
    }
    let runner = player.runner;
    agreed = agreed.and_then(|()| cursor.expect_at(events.len()));
    let segments = runner.allocator.segments(DEVICE)?;
    agreed = agreed.and_then(|()| compare_final_state(recording, &segments));
    let limits = runner.allocator.equivalent_limits(DEVICE)?;
    Ok((agreed.err(), limits, runner.allocator.stats(DEVICE)?))
}

fn limit_to_apply(inference: &Inference, settings: &Settings, options: &Options) -> Option<u64> {
    let fraction = settings.memory_fraction().filter(|&fraction| fraction < 1.0);
    let of_capacity = fraction
        .zip(options.capacity_bytes)
        .map(|(fraction, bytes)| (fraction * bytes as f64) as u64);
    let is_replaced = inference.could_be_capacity && options.capacity_bytes.is_some();
    options.limit_bytes.or(of_capacity).or(inference.pressure.limit_bytes.filter(|_| !is_replaced))
}
