//! Compares the allocator's events and final state with the recording's.

use vramsim_core::{Action, BlockInfo, BlockState, Event, SegmentInfo, Stream, Tag};
use vramsim_traces::{Recording, TraceEvent};

/// What an event says, on either side of a comparison.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outcome {
    /// What happened.
    pub action: Action,
    /// The block, segment or pages; `None` for an OOM.
    pub address: Option<u64>,
    /// The size, whose meaning depends on the action.
    pub size_bytes: u64,
    /// The stream that the memory is for.
    pub stream: Stream,
}

impl Outcome {
    fn new(action: Action, address: u64, size_bytes: u64, stream: Stream) -> Self {
        Self { action, address: (action != Action::Oom).then_some(address), size_bytes, stream }
    }
}

impl From<&Event> for Outcome {
    fn from(event: &Event) -> Self {
        Self::new(event.action, event.address, event.size_bytes, event.stream)
    }
}

impl From<&TraceEvent> for Outcome {
    fn from(event: &TraceEvent) -> Self {
        Self::new(event.action, event.address, event.size_bytes, event.stream)
    }
}

/// A block of the final state, on either side of a comparison.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FinalBlock {
    /// Where it starts.
    pub address: u64,
    /// Its whole extent.
    pub size_bytes: u64,
    /// Whether it is in use.
    pub state: BlockState,
}

/// How the allocator and the recording differ. A side that has nothing there is `None`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Difference {
    /// An event differs.
    Event {
        /// What the recording shows.
        recorded: Option<Outcome>,
        /// What our allocator did.
        computed: Option<Outcome>,
    },
    /// Every event agrees, but the blocks at the end do not.
    FinalState {
        /// The first block in the snapshot that differs.
        recorded: Option<FinalBlock>,
        /// Our allocator's block in its place.
        computed: Option<FinalBlock>,
    },
}

/// The first place where the allocator and the recording differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Divergence {
    /// The index in the device's recorded list, from 0; its length if all the events agree.
    pub event: usize,
    /// What differs.
    pub difference: Difference,
    /// The stack of the request or block concerned.
    pub stack: Tag,
}

/// A position in the recorded events, up to which the allocator has agreed with them.
#[derive(Clone, Copy)]
pub(super) struct Cursor<'a> {
    events: &'a [TraceEvent],
    /// An action that the program told PyTorch not to record.
    skipped: Option<Action>,
    position: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(events: &'a [TraceEvent], skipped: Option<Action>, position: usize) -> Self {
        Self { events, skipped, position }
    }

    /// Moves past recorded events that equal `computed`.
    pub fn follow(&mut self, computed: &[Event]) -> Result<(), Divergence> {
        let skipped = self.skipped;
        for event in computed.iter().filter(|event| Some(event.action) != skipped) {
            if self.next().map(Outcome::from) != Some(event.into()) {
                return Err(self.divergence(Some(event)));
            }
            self.position += 1;
        }
        Ok(())
    }

    /// Checks that no recorded event before `end` is left over.
    pub fn expect_at(&mut self, end: usize) -> Result<(), Divergence> {
        self.next();
        if self.position >= end { Ok(()) } else { Err(self.divergence(None)) }
    }

    fn next(&mut self) -> Option<&'a TraceEvent> {
        while self.events.get(self.position)?.action == Action::Snapshot {
            self.position += 1;
        }
        self.events.get(self.position)
    }

    fn divergence(&self, computed: Option<&Event>) -> Divergence {
        let recorded = self.events.get(self.position);
        let stacks = recorded.map(|event| event.stack).into_iter().chain(computed.map(|e| e.tag));
        Divergence {
            event: self.position,
            difference: Difference::Event {
                recorded: recorded.map(Outcome::from),
                computed: computed.map(Outcome::from),
            },
            stack: stacks.into_iter().find(|&stack| stack != Tag::NONE).unwrap_or_default(),
        }
    }
}

/// Compares the blocks at the end of the history, if the file has them.
pub(super) fn compare_final_state(
    recording: &Recording<'_>,
    computed: &[SegmentInfo],
) -> Result<(), Divergence> {
    let (Some(recorded), events) = (recording.final_state.as_deref(), recording.events.len())
    else {
        return Ok(());
    };
    // Without `free_requested` events, a pending block cannot be told from a held one.
    let known = |state| match (state, recording.skipped) {
        (BlockState::PendingFree, Some(Action::FreeRequested)) => BlockState::Allocated,
        _ => state,
    };
    let describe = |&BlockInfo { address, size_bytes, state, tag, .. }: &_| {
        (FinalBlock { address, size_bytes, state: known(state) }, tag)
    };
    let [recorded, computed]: [Vec<_>; 2] = [recorded, computed]
        .map(|segments| segments.iter().flat_map(|it| &it.blocks).map(describe).collect());
    for index in 0..recorded.len().max(computed.len()) {
        let stack = recorded.get(index).map_or(Tag::NONE, |&(_, stack)| stack);
        let [recorded, computed] = [&recorded, &computed].map(|side| Some(side.get(index)?.0));
        if recorded != computed {
            let difference = Difference::FinalState { recorded, computed };
            return Err(Divergence { event: events, difference, stack });
        }
    }
    Ok(())
}
