//! What `vramsim.record` noted beside a snapshot, as far as the history bears it out.

use serde::Serialize;
use vramsim_core::{Action, Backend, DeviceId, Settings, TorchVersion};
use vramsim_replay::{self as replay, BoundKind, Options, Replay, ReplayError};
use vramsim_traces::{Note, Snapshot};

use crate::text::Mebibytes;

const MOST_BYTES: u64 = 4 << 40;
const MOST_TEXT_CHARACTERS: usize = 200;
/// The driver counts as free a little that it will not hand out.
const MOST_WITHHELD_BYTES: u64 = 64 << 20;

/// The allocator that a job ran on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum AllocatorKind {
    /// PyTorch's own.
    #[default]
    Pytorch,
    /// vramsim's, following PyTorch's rules.
    VramsimNative,
    /// vramsim's `compact` back end.
    Compact,
    /// `compact` in guard mode.
    Guard,
}

impl AllocatorKind {
    pub(crate) fn of(snapshot: &Snapshot, settings: &Settings) -> Self {
        match settings.backend() {
            Backend::Compact if settings.guards_blocks() => Self::Guard,
            Backend::Compact => Self::Compact,
            _ if replay::installed_conf(snapshot).is_some() => Self::VramsimNative,
            _ => Self::Pytorch,
        }
    }

    pub(crate) fn is_compact(self) -> bool {
        matches!(self, Self::Compact | Self::Guard)
    }

    /// The environment variable that its settings go in.
    pub(crate) fn variable(self) -> &'static str {
        match self {
            // This name works in every release, and wins over `PYTORCH_ALLOC_CONF`.
            Self::Pytorch => "PYTORCH_CUDA_ALLOC_CONF",
            _ => "VRAMSIM_ALLOC_CONF",
        }
    }
}

/// The facts that a recording notes of one device. Each is `None` if it is absent or was not
/// believed. Sizes are in bytes.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Noted {
    /// PyTorch's version.
    pub torch_version: Option<String>,
    /// The process's rank.
    pub rank: Option<u32>,
    /// The device's name.
    pub gpu: Option<String>,
    /// The device's memory.
    pub total: Option<u64>,
    /// The part of it that the allocator had, or could have had.
    pub capacity: Option<u64>,
    /// The per-process fraction.
    pub limit: Option<u64>,
    /// Why the file was written: `exit`, `oom`, `sigterm` or `save`.
    pub written_at: Option<String>,
    /// The notes that were not believed, and why, in sentences.
    pub doubts: Vec<String>,
    /// The release whose rules the history follows.
    #[serde(skip)]
    pub(crate) rules: Option<TorchVersion>,
}

/// Reads notes, and lists those that make no sense.
struct Reader<'a> {
    snapshot: &'a Snapshot,
    senseless: Vec<String>,
}

impl Reader<'_> {
    fn read<T>(&mut self, key: &str, sense: impl FnOnce(&Note) -> Option<T>) -> Option<T> {
        let value = sense(self.snapshot.recorder_note(key)?);
        self.senseless.extend(value.is_none().then(|| key.to_owned()));
        value
    }

    fn number(&mut self, key: &str, most: u64) -> Option<u64> {
        self.read(key, |note| match *note {
            Note::Integer(number) => Some(number).filter(|&number| number <= most),
            Note::Number(number) if number.fract() == 0.0 && number >= 0.0 => {
                Some(number as u64).filter(|&number| number <= most)
            }
            _ => None,
        })
    }

    fn text(&mut self, key: &str, is_sound: impl FnOnce(&str) -> bool) -> Option<String> {
        self.read(key, |note| match note {
            Note::Text(text) if is_sound(text) => {
                Some(text.chars().take(MOST_TEXT_CHARACTERS).collect())
            }
            _ => None,
        })
    }
}

impl Noted {
    /// The notes as they stand, less those that make no sense.
    pub(crate) fn read(snapshot: &Snapshot, device: DeviceId) -> Self {
        let mut reader = Reader { snapshot, senseless: Vec::new() };
        let key = |name: &str| format!("device.{device}.{name}");
        let torch_version = reader.text("torch_version", |it| it.parse::<TorchVersion>().is_ok());
        reader.text("vramsim_conf", |_| replay::installed_conf(snapshot).is_some());
        let largest_bytes = snapshot.segments_of(device).map(|it| it.size_bytes).fold(0, u64::max);
        let mut total = reader.number(&key("total"), MOST_BYTES);
        if total.take_if(|total| *total < largest_bytes.max(1)).is_some() {
            reader.senseless.push(key("total"));
        }
        let most_bytes = total.unwrap_or(MOST_BYTES);
        let mut noted = Self {
            rules: torch_version.as_deref().and_then(|text| text.parse().ok()),
            torch_version,
            rank: reader.number("rank", u32::MAX.into()).map(|rank| rank as u32),
            gpu: reader.text(&key("name"), |_| true),
            total,
            capacity: reader.number(&key("capacity"), most_bytes),
            limit: reader.number(&key("limit"), most_bytes),
            written_at: reader.text("written_at", |_| true),
            doubts: Vec::new(),
        };
        if !reader.senseless.is_empty() {
            let keys = reader.senseless.join(", ");
            noted.doubts.push(format!("These notes make no sense, and were ignored: {keys}."));
        }
        if snapshot.notes.contains_key("format") && snapshot.recorder_note("format").is_none() {
            let doubt = "The recording's notes are in a format that this vramsim does not know, \
                and were ignored. A newer one may read them.";
            noted.doubts.push(doubt.to_owned());
        }
        noted
    }

    /// `flags`, with the notes in the place of those that are not given.
    pub(crate) fn fill(&self, flags: &Options) -> Options {
        let mut options = flags.clone();
        options.capacity_bytes = flags.capacity_bytes.or(self.capacity);
        options.limit_bytes = flags.limit_bytes.or(self.limit);
        options.torch_version = flags.torch_version.or(self.rules);
        options
    }

    /// Replays a history under its notes, leaving out as few as let it go as far as it can.
    pub(crate) fn replay(
        snapshot: &Snapshot,
        device: DeviceId,
        version: Option<TorchVersion>,
    ) -> Result<(Self, Option<Replay>), ReplayError> {
        let mut flags = Options::default();
        flags.torch_version = version;
        let attempt = |noted: Self| {
            replay::replay(snapshot, device, &noted.fill(&flags)).map(|replay| (noted, replay))
        };
        let mut all = Self::read(snapshot, device);
        all.rules = version.or(all.rules);
        all.doubt_allocator(snapshot, device);
        let none = Self { capacity: None, limit: None, rules: version, ..all.clone() };
        let first = attempt(all.clone());
        let reach = |(noted, replay): &(Self, Option<Replay>)| noted.reach(replay.as_ref());
        let reached = first.as_ref().ok().map(reach);
        if all == none || reached == Some(usize::MAX) {
            return first;
        }
        let last = attempt(none)?;
        if reached >= Some(reach(&last)) {
            return first;
        }
        let mut fewer = all.subsets(last.1.as_ref()).into_iter().filter_map(|it| attempt(it).ok());
        let (mut kept, replay) = fewer.find(|it| reach(it) >= reach(&last)).unwrap_or(last);
        kept.doubt_dropped(&all);
        Ok((kept, replay))
    }

    /// The first event that these notes do not explain.
    fn reach(&self, replay: Option<&Replay>) -> usize {
        let Some(replay) = replay else { return usize::MAX };
        let mut sizes = self.capacity.into_iter().chain(self.limit);
        let is_held = sizes.all(|bytes| bytes >= replay.recorded_peak_bytes);
        let is_shown = replay.is_compared
            || replay.inferred.bounds.iter().all(|bound| {
                let noted = if bound.kind == BoundKind::Limit { self.limit } else { self.capacity };
                noted.is_none_or(|bytes| bytes <= *bound.bytes.end())
            });
        let diverged_at = replay.first_divergence.map_or(usize::MAX, |at| at.event);
        if is_held && is_shown { diverged_at } else { 0 }
    }

    /// What might explain the history instead, the least changed first.
    fn subsets(&self, unaided: Option<&Replay>) -> Vec<Self> {
        let bounds = unaided.iter().flat_map(|replay| &replay.inferred.bounds);
        let ends = bounds.filter(|it| it.kind != BoundKind::Limit).map(|it| *it.bytes.end());
        let is_near = |&end: &u64| {
            self.capacity.is_some_and(|bytes| {
                (end..end.saturating_add(MOST_WITHHELD_BYTES)).contains(&bytes)
            })
        };
        let (capacity, limit, rules) = (self.capacity, self.limit, self.rules);
        let usable = ends.min().filter(is_near).or(capacity);
        let mut subsets = Vec::new();
        for (capacity, limit, rules) in [
            (usable, limit, rules),
            (None, limit, rules),
            (usable, None, rules),
            (None, None, rules),
            (usable, limit, None),
        ] {
            let subset = Self { capacity, limit, rules, ..self.clone() };
            if subset != *self && !subsets.contains(&subset) {
                subsets.push(subset);
            }
        }
        subsets
    }

    fn doubt_dropped(&mut self, all: &Self) {
        let dropped = |name, noted: Option<u64>, kept: Option<u64>| {
            noted.filter(|_| kept.is_none()).map(|bytes| {
                format!(
                    "The noted {name}, {}, cannot have held for the whole history, and was \
                     ignored. It may have changed during the run.",
                    Mebibytes(bytes)
                )
            })
        };
        self.doubts.extend(dropped("capacity", all.capacity, self.capacity));
        self.doubts.extend(dropped("limit", all.limit, self.limit));
        self.doubts.extend(all.rules.filter(|_| self.rules.is_none()).map(|version| {
            format!("The history does not follow the rules of the noted PyTorch {version}.")
        }));
    }

    fn doubt_allocator(&mut self, snapshot: &Snapshot, device: DeviceId) {
        let settings = replay::recorded_settings(snapshot).0.unwrap_or_default();
        let foreign = match AllocatorKind::of(snapshot, &settings) {
            AllocatorKind::Compact => Action::SegmentAlloc,
            AllocatorKind::Guard => Action::SegmentMap,
            _ => return,
        };
        if snapshot.history(device).iter().any(|event| event.action == foreign) {
            self.doubts.push(format!(
                "The recorded settings say backend:compact, but under them the history would have \
                 no {foreign} events. The job may have run on another allocator."
            ));
        }
    }

    /// The device and the release in words, if either is noted.
    pub(crate) fn summary(&self) -> Option<String> {
        let total = self.total.map(|bytes| format!(" of {}", Mebibytes(bytes)));
        let gpu = self.gpu.clone().or_else(|| total.as_ref().map(|_| "a GPU".to_owned()));
        let parts = [
            gpu.map(|gpu| gpu + &total.unwrap_or_default()),
            self.torch_version.as_ref().map(|version| format!("PyTorch {version}")),
            self.rank.map(|rank| format!("rank {rank}")),
        ];
        let parts: Vec<_> = parts.into_iter().flatten().collect();
        (!parts.is_empty()).then(|| parts.join(", "))
    }
}
