//! The settings strings that are worth trying.

use vramsim_core::{Backend, Settings, TorchVersion};

use crate::Question;
use crate::job::{AllocatorKind, Run, items_of, key_of};

/// The keys that the search sets. Any other recorded key is carried over as it is.
const TUNED: [&str; 10] = [
    "backend",
    "expandable_segments",
    "max_split_size_mb",
    "max_non_split_rounding_mb",
    "roundup_power2_divisions",
    "garbage_collection_threshold",
    "large_segment_size_mb",
    "slack_fraction",
    "page_size_mb",
    "guard_blocks",
];
pub(super) const EXPANDABLE: &str = "expandable_segments:True";
pub(super) const COMPACT: &str = "backend:compact";
const NATIVE: &str = "backend:native";

/// A candidate: the tuned items, in the order of [`TUNED`].
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Choice(Vec<String>);

impl Choice {
    pub fn of(conf: &str) -> Self {
        Self::default().and(&Self(items_of(conf)))
    }

    /// The recorded one. Under vramsim's allocator `backend:native` is left out, as in other choices.
    pub fn recorded_in(run: &Run<'_>) -> Self {
        let mut choice = Self::of(&run.conf);
        choice.0.retain(|item| item != NATIVE || run.allocator == AllocatorKind::Pytorch);
        choice
    }

    /// Both, with the other's value where they share a key.
    pub fn and(&self, other: &Self) -> Self {
        let last = |key| other.0.iter().rev().chain(&self.0).find(|item| key_of(item) == key);
        Self(TUNED.into_iter().filter_map(last).cloned().collect())
    }

    pub fn keys(&self) -> impl ExactSizeIterator<Item = &str> {
        self.0.iter().map(|item| key_of(item))
    }

    /// Whether it can be combined with other choices, which a change of back end cannot.
    pub fn combines(&self) -> bool {
        self.keys().all(|key| key != "backend")
    }

    /// The whole string for a run.
    pub fn conf_for(&self, run: &Run<'_>) -> String {
        let kept = items_of(&run.conf).into_iter().filter(|item| !TUNED.contains(&key_of(item)));
        // `vramsim.install()` takes `compact` unless it is told otherwise.
        let needs_backend = run.allocator != AllocatorKind::Pytorch && self.combines();
        let backend = needs_backend.then(|| NATIVE.to_owned());
        backend.into_iter().chain(self.0.clone()).chain(kept).collect::<Vec<_>>().join(",")
    }

    pub fn is_allowed(&self, question: &Question, allocator: AllocatorKind) -> bool {
        Settings::parse(&self.0.join(",")).is_ok_and(|settings| {
            let maps_pages = settings.expandable_segments();
            let is_pooled = settings.backend() == Backend::CudaMallocAsync;
            let is_available = match (allocator, settings.backend()) {
                (AllocatorKind::Pytorch, backend) => backend.is_in_pytorch(),
                (AllocatorKind::VramsimNative, Backend::Compact) => !question.rules_out_expandable,
                (AllocatorKind::VramsimNative, backend) => backend == Backend::Native,
                (_, backend) => backend == Backend::Compact,
            };
            is_available
                && !(maps_pages && question.rules_out_expandable
                    || is_pooled && question.rules_out_driver_pool)
        })
    }
}

/// What a job on vramsim's allocator can try beside PyTorch's settings, or in their place.
pub(super) fn of_compact() -> Vec<Choice> {
    let changes = ["", "slack_fraction:0", "slack_fraction:0.1", "roundup_power2_divisions:16"];
    changes.map(|change| Choice::of(COMPACT).and(&Choice::of(change))).into()
}

/// Single changes from no settings, the likeliest to help first.
pub(super) fn singles(has_limit: bool, version: Option<TorchVersion>) -> Vec<Choice> {
    let collection = |share| has_limit.then(|| format!("garbage_collection_threshold:{share}"));
    // PyTorch's own snapshots do not name their release, and an older one aborts on this key.
    let is_new = version.is_some_and(|version| version >= TorchVersion::new(2, 11));
    let segment = |mib| is_new.then(|| format!("large_segment_size_mb:{mib}"));
    let split = |mib| Some(format!("max_split_size_mb:{mib}"));
    let round = |divisions| Some(format!("roundup_power2_divisions:{divisions}"));
    let items = [
        Some(EXPANDABLE.to_owned()),
        split(128),
        split(512),
        round(4),
        Some("backend:cudaMallocAsync".to_owned()),
        collection(0.8),
        split(32),
        round(16),
        split(256),
        split(64),
        round(8),
        segment(12),
        collection(0.6),
        split(1024),
        round(2),
        segment(64),
    ];
    items.into_iter().flatten().map(|item| Choice::of(&item)).collect()
}
