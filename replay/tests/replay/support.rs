//! Finding recordings, and replaying them.

use std::fs;
use std::path::{Path, PathBuf};

use vramsim_core::DeviceId;
use vramsim_replay::{Options, Replay, ReplayError, replay};
use vramsim_traces::Snapshot;

const SUFFIX: &str = ".pickle.xz";

pub struct Sample {
    /// Such as `churn.cap`.
    pub name: String,
    path: PathBuf,
}

impl Sample {
    pub fn snapshot(&self) -> Snapshot {
        vramsim_traces::read_path(&self.path, |_| {}).unwrap()
    }

    /// The settings, outcome and statistics that were saved beside the snapshot.
    pub fn facts(&self) -> serde_json::Value {
        let path = self.path.with_file_name(format!("{}.json", self.name));
        serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
    }
}

fn samples_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../traces/samples")
}

fn recordings_in(folder: &Path) -> Vec<Sample> {
    let mut paths: Vec<_> =
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    let named = |path: PathBuf| {
        let name = path.file_name()?.to_str()?.strip_suffix(SUFFIX)?.to_owned();
        Some(Sample { name, path })
    };
    let recordings: Vec<_> = paths.into_iter().filter_map(named).collect();
    assert!(!recordings.is_empty(), "no recordings in {}", folder.display());
    recordings
}

pub fn samples() -> Vec<Sample> {
    recordings_in(&samples_folder())
}

pub fn sample(name: &str) -> Snapshot {
    Sample { name: name.to_owned(), path: samples_folder().join(format!("{name}{SUFFIX}")) }
        .snapshot()
}

/// The recordings in one folder of the full corpus.
pub fn corpus(folder: &str) -> Vec<Sample> {
    let root = std::env::var_os("VRAMSIM_CORPUS").filter(|root| !root.is_empty());
    recordings_in(&Path::new(&root.expect("set VRAMSIM_CORPUS")).join(folder))
}

pub fn try_replay(snapshot: &Snapshot, options: &Options) -> Result<Replay, ReplayError> {
    replay(snapshot, DeviceId(0), options).map(Option::unwrap)
}

/// The event at which the replay diverges under the options that `change` sets.
pub fn divergence_under(snapshot: &Snapshot, change: impl FnOnce(&mut Options)) -> Option<usize> {
    let mut options = Options::default();
    change(&mut options);
    try_replay(snapshot, &options).unwrap().first_divergence.map(|divergence| divergence.event)
}

pub fn replayed(snapshot: &Snapshot) -> Replay {
    try_replay(snapshot, &Options::default()).unwrap()
}

/// Replays with no options, and insists that nothing diverges.
pub fn exact(name: &str, snapshot: &Snapshot) -> Replay {
    let replay =
        try_replay(snapshot, &Options::default()).unwrap_or_else(|error| panic!("{name}: {error}"));
    assert_eq!(replay.first_divergence, None, "{name}");
    replay
}

/// A few indexes below `end`, spread out and the same on every run.
pub fn spread(end: usize, count: usize) -> impl Iterator<Item = usize> {
    let count = std::env::var("VRAMSIM_SPREAD").map_or(count, |count| count.parse().unwrap());
    let mut random = oorandom::Rand32::new(end as u64);
    (0..count).map(move |_| random.rand_range(0..end as u32) as usize)
}
