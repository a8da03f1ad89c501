//! The allocator's state at chosen events of a replay.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use vramsim_core::{Action, PoolId, SegmentInfo, Settings};
use vramsim_traces::Snapshot;

use crate::compact::CompactRecording;
use crate::error::ReplayError;
use crate::interpreter::DEVICE;
use crate::outcome::{Replay, Source};
use crate::program::Step;

/// Our allocator's state just after one recorded event. It is PyTorch's up to the first divergence.
/// Of a history of `compact`, it is the recorded state.
#[derive(Debug)]
#[non_exhaustive]
pub struct Moment<'a> {
    /// The event's index in the device's history.
    pub event: usize,
    /// The segments, in address order.
    pub segments: Vec<SegmentInfo>,
    /// The pool that requests went to.
    pub pool: PoolId,
    /// The settings in force.
    pub settings: Settings,
    requests: &'a FxHashMap<u64, usize>,
}

impl Moment<'_> {
    /// The event that made the block in use at `address`, unless it is older than the history.
    pub fn request_of(&self, address: u64) -> Option<usize> {
        self.requests.get(&address).copied()
    }
}

impl Replay {
    /// Runs the replay again, and shows `visit` the state after each of `events`, in order.
    pub fn visit(
        &self,
        snapshot: &Snapshot,
        events: &BTreeSet<usize>,
        mut visit: impl FnMut(Moment<'_>),
    ) -> Result<(), ReplayError> {
        let mut player = match &self.source {
            Source::Played(playback) => playback.start(&self.program)?,
            Source::Recorded(settings) => {
                let recording = CompactRecording::new(self.recording(snapshot), settings)?;
                let mut state = recording.start()?;
                for &event in events.range(..self.events) {
                    state.advance_through(event)?;
                    let requests = state
                        .blocks()
                        .map(|(it, lifetime)| Some((it.address, lifetime.allocated()?)));
                    visit(Moment {
                        event,
                        segments: state.segments(DEVICE, settings),
                        pool: recording.pool_of(event),
                        settings: Settings::clone(settings),
                        requests: &requests.flatten().collect(),
                    });
                }
                return Ok(());
            }
        };
        let mut entries = self.program.entries.iter().peekable();
        let (mut requests, mut pools) = (FxHashMap::default(), Vec::new());
        for &event in events {
            while let Some(entry) = entries.next_if(|entry| entry.event <= event) {
                let caused = player.play(std::slice::from_ref(entry))?;
                let made = caused.iter().filter(|made| made.action == Action::Alloc);
                requests.extend(made.map(|made| (made.address, entry.event)));
                match entry.step {
                    Step::EnterPool(pool) => pools.push(pool),
                    Step::LeavePool(pool) => pools.retain(|&open| open != pool),
                    Step::Allocate { .. } if entry.event == event => break,
                    _ => {}
                }
            }
            let allocator = &player.simulation.allocator;
            visit(Moment {
                event,
                segments: allocator.segments(DEVICE)?,
                pool: pools.last().copied().unwrap_or(PoolId::DEFAULT),
                settings: allocator.settings()?,
                requests: &requests,
            });
        }
        Ok(())
    }
}
