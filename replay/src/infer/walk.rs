//! Follows the history with the allocator beside it, to see how far a guess gets.

use std::collections::BTreeMap;

use vramsim_core::{Action, Event, Result, SegmentInfo, Stats};

use super::Evidence;
use super::calls::{Episode, Kind};
use super::guess::Guess;
use super::memory::{is_growth, is_release};
use super::puzzle::{Puzzle, Solved};
use super::scribe::{Reading, Scribe};
use super::start::Start;
use crate::compare::{Cursor, Divergence, compare_final_state};
use crate::program::Entry;
use crate::runner::{DEVICE, DriverAnswer, Runner};

/// A limit that refuses nothing. Unlike no limit at all, it keeps garbage collection running.
pub(super) const BOUNDLESS: u64 = u64::MAX;

/// The program and the allocator, between two episodes.
pub(super) struct World {
    pub runner: Runner,
    pub scribe: Scribe,
    computed: Vec<Event>,
    /// All that was played, for as long as each episode had one reading.
    transcript: Option<Transcript>,
}

/// A program and the driver's answers to it, by the event of the request.
#[derive(Default)]
pub(super) struct Transcript {
    pub entries: Vec<Entry>,
    pub answers: BTreeMap<usize, DriverAnswer>,
}

impl World {
    pub fn duplicate(&self) -> Result<Self> {
        Ok(Self {
            runner: self.runner.duplicate()?,
            scribe: self.scribe.clone(),
            computed: Vec::new(),
            transcript: None,
        })
    }

    /// Plays one reading of an episode, and says where its events first differ from the recording.
    pub fn play(
        &mut self,
        evidence: &Evidence<'_>,
        guess: &Guess,
        episode: &Episode,
        reading: Reading,
        capacity_bytes: Option<u64>,
    ) -> Result<Option<Divergence>> {
        let answer = DriverAnswer { address: evidence.new_address(episode), capacity_bytes };
        self.scribe.write(evidence, guess, episode, reading);
        for entry in self.scribe.entries.drain(..) {
            self.runner.run(&entry.step, answer)?;
            if let Some(transcript) = &mut self.transcript {
                transcript.entries.push(entry);
            }
        }
        if let Some(transcript) = self.transcript.as_mut().filter(|_| answer.address.is_some()) {
            transcript.answers.insert(episode.events.end - 1, answer);
        }
        self.computed.clear();
        self.runner.drain_events(&mut self.computed)?;
        let events = &evidence.recording.events[..episode.events.end];
        let mut cursor = Cursor::new(events, evidence.recording.skipped, episode.events.start);
        Ok(cursor.follow(&self.computed).and_then(|()| cursor.expect_at(events.len())).err())
    }
}

/// How far a guess got.
pub(super) struct Walk {
    /// The puzzling episodes that were reached, in order.
    pub puzzles: Vec<Solved>,
    /// The least limit that the other episodes allow.
    pub floor_bytes: u64,
    pub scopes: usize,
    pub failure: Option<Divergence>,
    /// The allocator's segments just after the failure.
    pub segments: Vec<SegmentInfo>,
    /// If the walk was exact and met no puzzle, its program and the statistics at its end.
    pub whole: Option<(Transcript, Box<Stats>)>,
}

impl Evidence<'_> {
    /// The address of the segment or range that the episode takes memory from the driver for.
    pub(super) fn new_address(&self, episode: &Episode) -> Option<u64> {
        let growth =
            episode.events.clone().rfind(|&index| is_growth(&self.recording.events[index]))?;
        Some(self.memory.lives[self.memory.home(growth)?].base)
    }

    /// Only a scope that was left and entered again can have let frees complete inside it.
    fn completes_in_scope(&self, guess: &Guess, episode: &Episode) -> bool {
        let Kind::Work { request: Some(request), .. } = episode.kind else { return false };
        self.recording.events[episode.events.start].action == Action::FreeCompleted
            && guess.pool_of(self, request).is_private()
    }

    pub(super) fn walk(&self, start: &Start, guess: &Guess) -> Result<Walk> {
        let settings = self.settings.clone().with_torch_version(guess.version);
        let runner = Runner::new(&start.program(self, guess), settings, self.device_bytes, None)?;
        runner.allocator.set_limit(DEVICE, Some(BOUNDLESS))?;
        let entries = Vec::with_capacity(self.recording.events.len() * 3 / 4);
        let transcript = Some(Transcript { entries, ..Transcript::default() });
        let mut world =
            World { runner, scribe: Scribe::default(), computed: Vec::new(), transcript };
        let (mut puzzles, mut floor_bytes, mut failure) = (Vec::new(), 0, None);
        let floor_of = |world: &World| {
            world.runner.allocator.equivalent_limits(DEVICE).map(|limits| *limits.start())
        };
        let events = &*self.recording.events;
        for episode in self.episodes() {
            if episode.is_puzzling(events) || self.completes_in_scope(guess, &episode) {
                floor_bytes = floor_bytes.max(floor_of(&world)?);
                let has_releases = events[episode.events.clone()].iter().any(is_release);
                let puzzle =
                    Puzzle { evidence: self, guess, episode: &episode, floor_bytes, has_releases };
                let solved;
                world.transcript = None;
                (world, solved, failure) = puzzle.solve(world)?;
                world.runner.allocator.set_limit(DEVICE, Some(BOUNDLESS))?;
                puzzles.push(solved);
            } else {
                failure = world.play(self, guess, &episode, Reading::default(), None)?;
            }
            if failure.is_some() {
                break;
            }
        }
        let segments = world.runner.allocator.segments(DEVICE)?;
        failure = failure.or_else(|| compare_final_state(self.recording, &segments).err());
        // What the allocator did past a failure says nothing about the limit.
        let floor_bytes =
            if failure.is_none() { floor_bytes.max(floor_of(&world)?) } else { floor_bytes };
        let stats = Box::new(world.runner.allocator.stats(DEVICE)?);
        let whole = world.transcript.filter(|_| failure.is_none()).map(|played| (played, stats));
        Ok(Walk { puzzles, floor_bytes, scopes: world.scribe.scopes, failure, segments, whole })
    }
}
