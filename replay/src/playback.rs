//! Plays a program with the answers that the driver gave in the recording.

use std::collections::{BTreeMap, btree_map};
use std::iter::Peekable;

use vramsim_core::{Event, Result, Settings};

use crate::interpreter::DEVICE;
use crate::program::{Entry, Program, Step};
use crate::simulated::{DriverAnswer, Simulation};

/// All that it takes, beside the program, to get the same run again.
#[derive(Clone, Debug)]
pub(super) struct Playback {
    pub settings: Settings,
    /// Whether the settings were given, and so override the recording's switches.
    pub keeps_settings: bool,
    pub device_bytes: u64,
    pub capacity_bytes: Option<u64>,
    pub limit_bytes: Option<u64>,
    /// By the event of the request.
    pub answers: BTreeMap<usize, DriverAnswer>,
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
        let simulation =
            Simulation::resume(program, settings, self.device_bytes, self.capacity_bytes)?;
        simulation.allocator.set_limit(DEVICE, self.limit_bytes)?;
        let answers = self.answers.iter().peekable();
        Ok(Player { simulation, playback: self, answers, computed: Vec::new() })
    }
}

impl Player<'_> {
    /// Runs the next entries, and returns the events that they caused.
    pub fn play(&mut self, entries: &[Entry]) -> Result<&[Event]> {
        for entry in entries {
            let answer = match entry.step {
                Step::SetExpandable(_) if self.playback.keeps_settings => continue,
                Step::Allocate { .. } => self.answer_at(entry.event),
                _ => DriverAnswer::default(),
            };
            self.simulation.run_with(&entry.step, answer)?;
        }
        self.computed.clear();
        self.simulation.allocator.drain_history(DEVICE, &mut self.computed)?;
        Ok(&self.computed)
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
