//! Plays a program with the answers that the driver gave in the recording.

use std::collections::{BTreeMap, btree_map};
use std::iter::Peekable;
use std::ops::RangeInclusive;

use vramsim_core::{Event, Result, Settings, Stats};
use vramsim_sim::SimDevice;
use vramsim_traces::Recording;

use crate::compare::{Cursor, Divergence, compare_final_state};
use crate::interpreter::DEVICE;
use crate::program::{Entry, Program, Step};
use crate::simulated::{DriverAnswer, Simulation};

/// Fetching events takes a lock, so they are compared in batches.
const STEPS_PER_COMPARISON: usize = 128;

/// All that it takes, beside the program, to get the same run again.
#[derive(Clone, Debug)]
pub(super) struct Playback {
    pub settings: Settings,
    /// Whether the settings were given, and so override the recording's switches.
    pub keeps_settings: bool,
    pub has_undeclared_uses: bool,
    pub device_bytes: u64,
    pub capacity_bytes: Option<u64>,
    pub limit_bytes: Option<u64>,
    /// By the event of the request.
    pub answers: BTreeMap<usize, DriverAnswer>,
}

/// What came of a run beside the recording.
pub(super) struct Comparison {
    pub first_divergence: Option<Divergence>,
    /// The limits under which the run would give the same events.
    pub limits: RangeInclusive<u64>,
    pub stats: Stats,
}

pub(super) struct Player<'a> {
    pub simulation: Simulation,
    playback: &'a Playback,
    answers: Peekable<btree_map::Iter<'a, usize, DriverAnswer>>,
    computed: Vec<Event>,
}

impl Playback {
    pub fn start(&self, program: &Program) -> Result<Player<'_>> {
        let settings = self.settings.clone();
        let device = SimDevice::builder().undeclared_uses(self.has_undeclared_uses);
        let simulation =
            Simulation::resume(device, program, settings, self.device_bytes, self.capacity_bytes)?;
        simulation.allocator.set_limit(DEVICE, self.limit_bytes)?;
        let answers = self.answers.iter().peekable();
        Ok(Player { simulation, playback: self, answers, computed: Vec::new() })
    }

    /// Runs the whole program, and compares its events with the recording's from `first` on.
    pub fn compare(
        &self,
        program: &Program,
        recording: &Recording<'_>,
        first: usize,
    ) -> Result<Comparison> {
        let mut cursor = Cursor::new(&recording.events, recording.skipped, first);
        let (mut player, mut agreed) = (self.start(program)?, Ok(()));
        for entries in program.entries.chunks(STEPS_PER_COMPARISON) {
            let computed = player.play(entries)?;
            agreed = agreed.and_then(|()| cursor.follow(computed));
        }
        let allocator = &player.simulation.allocator;
        agreed = agreed.and_then(|()| cursor.expect_at(recording.events.len()));
        let segments = allocator.segments(DEVICE)?;
        agreed = agreed.and_then(|()| compare_final_state(recording, &segments));
        Ok(Comparison {
            first_divergence: agreed.err(),
            limits: allocator.equivalent_limits(DEVICE)?,
            stats: allocator.stats(DEVICE)?,
        })
    }
}

impl Player<'_> {
    /// Runs the next entries, and returns the events that they caused.
    pub fn play(&mut self, entries: &[Entry]) -> Result<&[Event]> {
        for entry in entries {
            let answer = match entry.step {
                Step::SetExpandable(_) if self.playback.keeps_settings => continue,
                Step::Allocate { .. } => {
                    self.forget_guarded_addresses()?;
                    self.answer_at(entry.event)
                }
                _ => DriverAnswer::default(),
            };
            self.simulation.run_with(&entry.step, answer)?;
        }
        self.computed.clear();
        self.simulation.allocator.drain_history(DEVICE, &mut self.computed)?;
        Ok(&self.computed)
    }

    /// Guard mode keeps freed addresses until an `empty_cache`, which leaves no event, and the driver
    /// may then give them out again. With no free pending, that call changes nothing else.
    fn forget_guarded_addresses(&self) -> Result<()> {
        let allocator = &self.simulation.allocator;
        let is_settled = |stats: Stats| stats.active.all.current == stats.allocation.all.current;
        if self.playback.settings.guards_blocks() && is_settled(allocator.stats(DEVICE)?) {
            allocator.empty_cache()?;
        }
        Ok(())
    }

    fn answer_at(&mut self, request: usize) -> DriverAnswer {
        while self.answers.next_if(|&(&event, _)| event < request).is_some() {}
        let answer = self.answers.next_if(|&(&event, _)| event == request);
        let mut answer = answer.map_or_else(DriverAnswer::default, |(_, &answer)| answer);
        answer.capacity_bytes =
            answer.capacity_bytes.filter(|_| self.playback.capacity_bytes.is_none());
        answer
    }
}
