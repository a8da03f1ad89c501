//! Runs the allocator one span at a time, and compares its events with the span's.

use std::collections::BTreeMap;

use vramsim_core::{Event, Result};

use super::builder::{Hypothesis, ProgramBuilder};
use super::guess::Guess;
use super::spans::Span;
use super::start::Start;
use crate::compare::{Cursor, Divergence};
use crate::interpreter::DEVICE;
use crate::program::Entry;
use crate::simulated::{DriverAnswer, Simulation, pytorch_device};

/// A limit that refuses nothing. Unlike no limit at all, it keeps garbage collection running.
pub(super) const NO_LIMIT: u64 = u64::MAX;

/// The program and the allocator, between two spans.
pub(super) struct Execution<'a> {
    pub simulation: Simulation,
    pub builder: ProgramBuilder<'a>,
    computed: Vec<Event>,
    /// All that was played. It is dropped at the first ambiguous span, which is settled later.
    pub transcript: Option<Transcript>,
}

/// A program and the driver's answers to it, by the event of the request.
#[derive(Default)]
pub(super) struct Transcript {
    pub entries: Vec<Entry>,
    pub answers: BTreeMap<usize, DriverAnswer>,
}

impl<'a> Execution<'a> {
    /// The execution before the first span.
    pub fn new(start: &Start<'a>, guess: &'a Guess) -> Result<Self> {
        let (evidence, program) = (start.evidence, start.program(guess));
        let settings = evidence.settings.clone().with_torch_version(guess.version);
        let simulation =
            Simulation::resume(pytorch_device(), &program, settings, evidence.device_bytes, None)?;
        simulation.allocator.set_limit(DEVICE, Some(NO_LIMIT))?;
        let entries = Vec::with_capacity(evidence.recording.events.len() * 3 / 4);
        let transcript = Some(Transcript { entries, ..Transcript::default() });
        let builder = ProgramBuilder::new(evidence, guess);
        Ok(Self { simulation, builder, computed: Vec::new(), transcript })
    }

    pub fn duplicate(&self) -> Result<Self> {
        let (simulation, builder) = (self.simulation.duplicate()?, self.builder.clone());
        Ok(Self { simulation, builder, computed: Vec::new(), transcript: None })
    }

    pub fn set_limit(&self, limit_bytes: u64) -> Result<()> {
        self.simulation.allocator.set_limit(DEVICE, Some(limit_bytes))
    }

    /// The lowest limit that would have given the same events since the limit was last set.
    pub fn least_limit_bytes(&self) -> Result<u64> {
        Ok(*self.simulation.allocator.equivalent_limits(DEVICE)?.start())
    }

    /// Plays a span under one hypothesis, and says where its events first differ from the recording.
    pub fn play(
        &mut self,
        span: &Span,
        hypothesis: Hypothesis,
        capacity_bytes: Option<u64>,
    ) -> Result<Option<Divergence>> {
        let evidence = self.builder.evidence;
        let answer = DriverAnswer { address: evidence.new_address(span), capacity_bytes };
        self.builder.write(span, hypothesis);
        for entry in self.builder.steps.entries.drain(..) {
            self.simulation.run_with(&entry.step, answer)?;
            if let Some(transcript) = &mut self.transcript {
                transcript.entries.push(entry);
            }
        }
        if let Some(transcript) = self.transcript.as_mut().filter(|_| answer.address.is_some()) {
            transcript.answers.insert(span.events.end - 1, answer);
        }
        self.computed.clear();
        self.simulation.allocator.drain_history(DEVICE, &mut self.computed)?;
        let events = &evidence.recording.events[..span.events.end];
        let mut cursor = Cursor::new(events, evidence.recording.skipped, span.events.start);
        Ok(cursor.follow(&self.computed).and_then(|()| cursor.expect_at(events.len())).err())
    }
}
