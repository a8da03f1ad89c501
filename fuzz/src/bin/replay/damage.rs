//! The ways in which a snapshot comes to be partial or wrong.

use arbitrary::Arbitrary;
use vramsim_core::{Action, BlockInfo, BlockState, PoolId, SegmentInfo, Stream};
use vramsim_traces::{Frame, Snapshot, Stacks, TraceEvent};

use crate::job::Size;

const STATES: [BlockState; 3] = [BlockState::Allocated, BlockState::PendingFree, BlockState::Free];
/// The frame by which replay knows a checkpoint restore.
const RESTORE_FRAME: &str = "apply_checkpoint_execution_state_in_allocator";

/// Each `u8` is an index that wraps around.
#[derive(Arbitrary, Debug)]
pub enum Damage {
    CutFront(u8),
    CutBack(u8),
    SkipAction(u8),
    LoseEvent(u8),
    RepeatEvent(u8),
    SwapEvents(u8, u8),
    LoseSettings,
    LoseSegments { is_marked: bool },
    Event(u8, EventEdit),
    Segment(u8, SegmentEdit),
    Block { segment: u8, block: u8, edit: BlockEdit },
}

#[derive(Arbitrary, Debug)]
pub enum EventEdit {
    Action(u8),
    Address(Change),
    Size(Change),
    Stream(Change),
    InRestore,
}

#[derive(Arbitrary, Debug)]
pub enum SegmentEdit {
    Move(Change),
    /// The last block follows, so that the blocks still tile the segment.
    Resize(Change),
    Stream(Change),
    Pool(Size, Size),
    FlipExpandable,
}

#[derive(Arbitrary, Debug)]
pub enum BlockEdit {
    State(u8),
    Size(Change),
    Requested(Change),
}

#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Change {
    Set(Size),
    Add(Size),
    Subtract(Size),
}

impl Change {
    fn of(self, value: u64) -> u64 {
        match self {
            Self::Set(size) => size.bytes(),
            Self::Add(size) => value.wrapping_add(size.bytes()),
            Self::Subtract(size) => value.wrapping_sub(size.bytes()),
        }
    }
}

fn pick<T>(items: &mut [T], index: u8) -> Option<&mut T> {
    items.get_mut(usize::from(index).checked_rem(items.len())?)
}

impl Damage {
    /// Does nothing if the snapshot has no such part.
    pub fn apply(&self, snapshot: &mut Snapshot) {
        let _ = self.try_apply(snapshot);
    }

    fn try_apply(&self, snapshot: &mut Snapshot) -> Option<()> {
        let (events, segments) = (&mut snapshot.histories[0], &mut snapshot.segments);
        let event_count = events.len();
        let at = |index: &u8| usize::from(*index).checked_rem(event_count);
        match self {
            Self::CutFront(index) => *events = events.split_off(at(index)?),
            Self::CutBack(index) => events.truncate(at(index)?),
            Self::SkipAction(index) => events.retain(|event| event.action != action_at(*index)),
            Self::LoseEvent(index) => _ = events.remove(at(index)?),
            Self::RepeatEvent(index) => events.insert(at(index)?, events[at(index)?]),
            Self::SwapEvents(first, second) => events.swap(at(first)?, at(second)?),
            Self::LoseSettings => snapshot.settings = None,
            Self::LoseSegments { is_marked } => {
                segments.clear();
                snapshot.segments_missing = *is_marked;
            }
            Self::Event(index, edit) => edit.apply(pick(events, *index)?, &mut snapshot.stacks),
            Self::Segment(index, edit) => {
                edit.apply(pick(segments, *index)?);
                // The reader sorts them too.
                segments.sort_by_key(|segment| segment.address);
            }
            Self::Block { segment, block, edit } => {
                edit.apply(pick(&mut pick(segments, *segment)?.blocks, *block)?);
            }
        }
        Some(())
    }
}

fn action_at(index: u8) -> Action {
    Action::ALL[usize::from(index) % Action::ALL.len()]
}

impl EventEdit {
    fn apply(&self, event: &mut TraceEvent, stacks: &mut Stacks) {
        match *self {
            Self::Action(index) => event.action = action_at(index),
            Self::Address(change) => event.address = change.of(event.address),
            Self::Size(change) => event.size_bytes = change.of(event.size_bytes),
            Self::Stream(change) => event.stream = Stream(change.of(event.stream.0)),
            Self::InRestore => event.stack = stacks.intern([Frame::new("", 0, RESTORE_FRAME)]),
        }
    }
}

impl SegmentEdit {
    fn apply(&self, segment: &mut SegmentInfo) {
        match *self {
            Self::Move(change) => {
                let shift = change.of(segment.address).wrapping_sub(segment.address);
                segment.address = segment.address.wrapping_add(shift);
                for block in &mut segment.blocks {
                    block.address = block.address.wrapping_add(shift);
                }
            }
            Self::Resize(change) => {
                let growth = change.of(segment.size_bytes).wrapping_sub(segment.size_bytes);
                segment.size_bytes = segment.size_bytes.wrapping_add(growth);
                if let Some(last) = segment.blocks.last_mut() {
                    last.size_bytes = last.size_bytes.wrapping_add(growth);
                }
            }
            Self::Stream(change) => segment.stream = Stream(change.of(segment.stream.0)),
            Self::Pool(graph, user) => segment.pool = PoolId(graph.bytes(), user.bytes()),
            Self::FlipExpandable => segment.is_expandable ^= true,
        }
    }
}

impl BlockEdit {
    fn apply(&self, block: &mut BlockInfo) {
        match *self {
            Self::State(index) => block.state = STATES[usize::from(index) % STATES.len()],
            Self::Size(change) => block.size_bytes = change.of(block.size_bytes),
            Self::Requested(change) => block.requested_bytes = change.of(block.requested_bytes),
        }
    }
}
