//! Runs the allocator one span at a time, and compares its events with the span's.

use std::collections::BTreeMap;

use vramsim_core::{Event, Result};

use super::builder::{Hypothesis, ProgramBuilder};
use super::evidence::Evidence;
use super::guess::Guess;
use super::spans::Span;
use crate::compare::{Cursor, Divergence};
use crate::interpreter::DEVICE;
use crate::program::Entry;
use crate::simulated::{DriverAnswer, Simulation};

/// A limit that refuses nothing. Unlike no limit at all, it keeps garbage collection running.
pub(super) const NO_LIMIT: u64 = u64::MAX;

/// The program and the allocator, between two spans.
pub(super) struct Execution {
    pub simulation: Simulation,
    pub builder: ProgramBuilder,
    computed: Vec<Event>,
    /// All that was played, for as long as each span had one hypothesis.
    pub transcript: Option<Transcript>,
}

/// A program and the driver's answers to it, by the event of the request.
#[derive(Default)]
pub(super) struct Transcript {
    pub entries: Vec<Entry>,
    pub answers: BTreeMap<usize, DriverAnswer>,
}

impl Execution {
    /// Takes a simulation at the start of a history of this many events.
    pub fn new(simulation: Simulation, events: usize) -> Result<Self> {
        simulation.allocator.set_limit(DEVICE, Some(NO_LIMIT))?;
        let entries = Vec::with_capacity(events * 3 / 4);
        let transcript = Some(Transcript { entries, ..Transcript::default() });
        Ok(Self {
            simulation,
            builder: ProgramBuilder::default(),
            computed: Vec::new(),
            transcript,
        })
    }

    pub fn duplicate(&self) -> Result<Self> {
        Ok(Self {
            simulation: self.simulation.duplicate()?,
            builder: self.builder.clone(),
            computed: Vec::new(),
            transcript: None,
        })
    }

    /// Plays a span under one hypothesis, and says where its events first differ from the recording.
    pub fn play(
        &mut self,
        evidence: &Evidence<'_>,
        guess: &Guess,
        span: &Span,
        hypothesis: Hypothesis,
        capacity_bytes: Option<u64>,
    ) -> Result<Option<Divergence>> {
        let answer = DriverAnswer { address: evidence.new_address(span), capacity_bytes };
        self.builder.write(evidence, guess, span, hypothesis);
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
