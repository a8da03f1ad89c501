//! Works out what a snapshot leaves unsaid, assuming as little as explains it.
//!
//! ```text
//! events ─▶ memory, blocks ─▶ start ─▶ walk(guess) ─▶ pressure ─▶ program
//!           what the file             ▲     │ puzzle: which calls, which limits?
//!           itself implies            └─────┘ amend the guess where the walk fails
//! ```
//!
//! Nothing here models the allocator. Wherever its choices matter, the allocator itself is run.

mod attempts;
mod blocks;
mod calls;
mod cohorts;
mod guess;
mod memory;
mod pressure;
mod puzzle;
mod scribe;
mod search;
mod simplify;
mod start;
mod walk;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

pub(super) use attempts::infer;
use blocks::Blocks;
use guess::Guess;
use memory::Memory;
pub(super) use pressure::Pressure;
use scribe::{Calls, Reading, Scribe};
use start::Start;
use vramsim_core::{Action, Bytes, Settings, Stats, TorchVersion};
use vramsim_traces::TraceEvent;
use walk::{Transcript, Walk};

use super::compare::Divergence;
use super::program::Program;
use super::recording::Recording;
use super::runner::DriverAnswer;
use super::{Options, ReplayError};

/// Something in the file that no allocator can have produced.
#[derive(Clone, Debug)]
struct Contradiction {
    event: usize,
    problem: String,
}

impl Contradiction {
    fn at(index: usize, event: &TraceEvent, problem: &str) -> Self {
        let (action, address, size) = (event.action, event.address, Bytes(event.size_bytes));
        Self {
            event: index,
            problem: format!("event {index} ({action} of {size} at {address:#x}) {problem}"),
        }
    }
}

impl From<Contradiction> for ReplayError {
    fn from(contradiction: Contradiction) -> Self {
        Self::Inconsistent(contradiction.problem)
    }
}

/// What the file implies without running the allocator.
struct Evidence<'a> {
    recording: &'a Recording<'a>,
    settings: &'a Settings,
    /// The first event to replay. Those before it end a call that the history starts inside.
    first: usize,
    memory: Memory,
    blocks: Blocks,
    peak_bytes: u64,
    /// For each of `memory.levels`, the highest level from there on.
    later_peaks: Vec<u64>,
    device_bytes: u64,
    has_mixed_memory: bool,
    has_unmarked_restores: bool,
}

impl<'a> Evidence<'a> {
    fn gather(
        recording: &'a Recording<'a>,
        settings: &'a Settings,
        first: usize,
    ) -> Result<Self, Contradiction> {
        let memory = Memory::follow(recording, first, settings)?;
        let mut later_peaks: Vec<_> = memory.levels.iter().map(|&(_, level)| level).collect();
        for index in (1..later_peaks.len()).rev() {
            later_peaks[index - 1] = later_peaks[index - 1].max(later_peaks[index]);
        }
        let has_kind = |kind| memory.lives.iter().any(|life| life.is_expandable() == kind);
        let mut evidence = Self {
            recording,
            settings,
            first,
            blocks: Blocks::follow(recording, first, &memory),
            peak_bytes: memory.peak_bytes(),
            later_peaks,
            device_bytes: memory.device_bytes(settings),
            has_mixed_memory: has_kind(false) && has_kind(true),
            has_unmarked_restores: false,
            memory,
        };
        evidence.has_unmarked_restores = (first..recording.events.len()).any(|index| {
            evidence.is_too_large_for_home(index)
                && !recording.has_restore_stack(&recording.events[index])
        });
        Ok(evidence)
    }

    /// The highest level that the allocator grew to from this event on.
    fn peak_after(&self, event: usize) -> u64 {
        let position = self.memory.levels.partition_point(|&(index, _)| index < event);
        self.later_peaks.get(position).copied().unwrap_or(0)
    }

    /// Writes the program out, with each puzzle read as the likeliest pressure has it.
    fn conclude(
        &self,
        start: &Start,
        guess: &Guess,
        mut walk: Walk,
        options: &Options,
    ) -> Inference {
        let (whole, walk) = (walk.whole.take(), &walk);
        let mut pressure = Pressure::likeliest(walk);
        let only_capacity = Pressure { limit_bytes: None, driver_refuses: true };
        let could_be_capacity = only_capacity.cost(walk) <= pressure.cost(walk);
        let extra_calls_if_unbounded = pressure.extra_calls_if_unbounded(walk);
        // A size that the user gives is believed over a guess, unless it needs more assumed calls.
        let given = Pressure { limit_bytes: options.limit_bytes, ..pressure };
        if options.limit_bytes.is_some() && given.cost(walk) <= pressure.cost(walk) {
            pressure = given;
        }
        let (written, proof) = whole.unzip();
        let Transcript { entries, mut answers } = written.unwrap_or_default();
        let (mut scribe, mut capacities) = (Scribe::default(), Vec::new());
        scribe.entries = entries;
        let mut limit_moved = false;
        let mut puzzles = walk.puzzles.iter().peekable();
        for episode in self.episodes().take_while(|_| proof.is_none()) {
            let solved = puzzles.next_if(|solved| solved.start == episode.events.start);
            let picked =
                solved.and_then(|solved| pressure.pick(solved).or(solved.explanations.first()));
            let unchecked =
                || Reading { calls: self.calls_unchecked(&episode), ..Reading::default() };
            scribe.write(
                self,
                guess,
                &episode,
                picked.map_or_else(unchecked, |picked| picked.reading),
            );
            let refused = picked.and_then(|picked| picked.capacities.clone());
            let capacity_bytes = refused.as_ref().map(|capacities| *capacities.start());
            capacities.extend(refused);
            let last = &self.recording.events[episode.events.end - 1];
            limit_moved |= capacity_bytes.is_some() && self.driver_was_short(last) == Some(false);
            let answer = DriverAnswer { address: self.new_address(&episode), capacity_bytes };
            if answer != DriverAnswer::default() {
                answers.insert(episode.events.end - 1, answer);
            }
        }
        Inference {
            program: Program { entries: scribe.entries, ..start.program(self, guess) },
            answers,
            first: self.first,
            version: guess.version,
            device_bytes: self.device_bytes,
            pressure,
            capacities,
            limit_moved,
            extra_calls_if_unbounded,
            could_be_capacity: could_be_capacity && !limit_moved,
            failure: walk.failure,
            proof,
        }
    }

    /// Past a divergence nothing can be tried, so only releases that no growth follows are calls.
    fn calls_unchecked(&self, episode: &calls::Episode) -> Calls {
        let events = &self.recording.events[episode.events.clone()];
        let is_miss =
            events.iter().any(|event| memory::is_growth(event) || event.action == Action::Oom);
        if !is_miss && episode.is_puzzling(&self.recording.events) {
            Calls::EmptyCache
        } else {
            Calls::None
        }
    }
}

/// A program, and the world in which it would repeat the recording.
pub(super) struct Inference {
    pub program: Program,
    /// What the driver answered, by the event of the request.
    pub answers: BTreeMap<usize, DriverAnswer>,
    /// The first event that the program accounts for.
    pub first: usize,
    pub version: TorchVersion,
    pub device_bytes: u64,
    pub pressure: Pressure,
    /// For each time that the driver refused, the capacities that would make it do so.
    pub capacities: Vec<RangeInclusive<u64>>,
    /// Whether those refusals stand in for a limit that was set or changed part-way.
    pub limit_moved: bool,
    /// How many more `empty_cache` calls would explain the history with no bound, if any would.
    pub extra_calls_if_unbounded: Option<usize>,
    /// Whether a small card explains the history as well as a limit does.
    pub could_be_capacity: bool,
    /// Where the allocator first differed while the program was inferred.
    pub failure: Option<Divergence>,
    /// The statistics of a run of this very program, with no bound, that matched the file as it is.
    pub proof: Option<Box<Stats>>,
}
