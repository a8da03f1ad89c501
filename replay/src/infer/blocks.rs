//! Which events concern the same block, and which blocks are older than the history.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;
use vramsim_core::{Action, BlockInfo, BlockState, Stream, Tag};
use vramsim_traces::TraceEvent;

use super::Contradiction;
use super::memory::Memory;
use crate::program::{Slot, Work};
use crate::recording::Recording;

/// A block that is freed, or is there at the end, without an `alloc` event.
#[derive(Clone, Copy, Debug)]
pub(super) struct OldBlock {
    pub slot: Slot,
    pub address: u64,
    pub requested_bytes: u64,
    /// Known only if the block lasts to the end.
    pub size_bytes: Option<u64>,
    pub stream: Stream,
    pub stack: Tag,
    /// The life that it lies in. `None` if that is younger than the history, so the block cannot
    /// be older.
    pub home: Option<usize>,
    /// Set if its free was already waiting when the history began.
    pub pending: Option<Work>,
    /// The first event that mentions it, or the history's length.
    pub seen: usize,
}

#[derive(Clone, Copy)]
struct Live {
    slot: Slot,
    requested_bytes: u64,
    /// `None` for an old block.
    allocated: Option<usize>,
    freed: Option<usize>,
}

#[derive(Default)]
pub(super) struct Blocks {
    /// For each event that concerns a block, its name.
    slots: Vec<Slot>,
    /// For each `free_requested` that its `free_completed` does not follow at once, that event.
    completions: FxHashMap<usize, usize>,
    pub old: Vec<OldBlock>,
    /// The `alloc` events that a contradiction would vanish with, had they another address.
    pub suspects: Vec<usize>,
    pub contradiction: Option<Contradiction>,
    live: FxHashMap<u64, Live>,
    spare: Vec<Slot>,
    slot_count: u32,
}

impl Blocks {
    /// Follows the block events from `first` on. It notes the first contradiction and carries on.
    pub fn follow(recording: &Recording<'_>, first: usize, memory: &Memory) -> Self {
        let events = &*recording.events;
        let mut blocks = Self { slots: vec![Slot(0); events.len()], ..Self::default() };
        let mut rest = events.iter().enumerate().skip(first);
        while let Some((index, event)) = rest.next() {
            match event.action {
                Action::Alloc => blocks.allocate(index, event, memory),
                Action::FreeRequested if blocks.free_promptly(index, &events[index..]) => {
                    rest.next();
                }
                Action::FreeRequested | Action::FreeCompleted => {
                    blocks.free(index, event, recording.skipped, memory);
                }
                _ => {}
            }
        }
        if recording.final_state.is_some() {
            blocks.match_final_state(recording, memory);
        }
        blocks
    }

    pub fn slot(&self, event: usize) -> Slot {
        self.slots[event]
    }

    /// The work that delays the free requested at `event`. Work that the history does not see
    /// finish is numbered after all that it does.
    pub fn work_after(&self, event: usize) -> Work {
        Work(self.completions.get(&event).map_or(self.slots.len() + event, |&done| done) as u64)
    }

    pub fn has_delayed_frees(&self) -> bool {
        !self.completions.is_empty()
    }

    fn contradict(&mut self, index: usize, event: &TraceEvent, problem: &str) {
        if self.contradiction.as_ref().is_none_or(|first| index < first.event) {
            self.contradiction = Some(Contradiction::at(index, event, problem));
        }
    }

    fn unused_slot(&mut self) -> Slot {
        self.slot_count += 1;
        Slot(self.slot_count - 1)
    }

    fn allocate(&mut self, index: usize, event: &TraceEvent, memory: &Memory) {
        let slot = self.spare.pop().unwrap_or_else(|| self.unused_slot());
        self.slots[index] = slot;
        let live =
            Live { slot, requested_bytes: event.size_bytes, allocated: Some(index), freed: None };
        if memory.home(index).is_none() {
            self.suspects.push(index);
            self.contradict(index, event, "lies in no segment");
        } else if let Some(earlier) = self.live.insert(event.address, live) {
            self.suspects.extend(earlier.allocated.into_iter().chain([index]));
            self.contradict(index, event, "takes an address that is still in use");
        }
    }

    /// The usual case in one step: both halves of a sound free of a block that is held.
    fn free_promptly(&mut self, index: usize, events: &[TraceEvent]) -> bool {
        let [asked, done, ..] = events else { return false };
        let Entry::Occupied(live) = self.live.entry(asked.address) else { return false };
        let is_sound = (done.action, done.address) == (Action::FreeCompleted, asked.address)
            && live.get().freed.is_none()
            && [asked.size_bytes, done.size_bytes] == [live.get().requested_bytes; 2];
        if is_sound {
            let slot = live.remove().slot;
            self.slots[index..index + 2].fill(slot);
            self.spare.push(slot);
        }
        is_sound
    }

    fn free(&mut self, index: usize, event: &TraceEvent, skipped: Option<Action>, memory: &Memory) {
        let is_request = event.action == Action::FreeRequested;
        let mut live = self.live.remove(&event.address).unwrap_or_else(|| {
            let pending = (!is_request && skipped.is_none()).then_some(Work(index as u64));
            let slot = self.add_old(index, event, memory.home(index), memory, pending);
            Live {
                slot,
                requested_bytes: event.size_bytes,
                allocated: None,
                freed: pending.and(Some(index)),
            }
        });
        self.slots[index] = live.slot;
        if live.requested_bytes != event.size_bytes {
            self.suspects.extend(live.allocated);
            self.contradict(
                index,
                event,
                &format!("names a block of {} bytes", live.requested_bytes),
            );
        }
        match (is_request, live.freed) {
            _ if skipped.is_some() => {}
            (true, None) => {
                live.freed = Some(index);
                self.live.insert(event.address, live);
                return;
            }
            (false, Some(freed)) if freed + 1 < index => {
                self.completions.insert(freed, index);
            }
            (false, Some(_)) => {}
            (true, Some(_)) => self.contradict(index, event, "frees a block twice"),
            (false, None) => self.contradict(index, event, "follows no free_requested"),
        }
        self.spare.push(live.slot);
    }

    fn add_old(
        &mut self,
        seen: usize,
        event: &TraceEvent,
        home: Option<usize>,
        memory: &Memory,
        pending: Option<Work>,
    ) -> Slot {
        let was_held = |&home: &usize| {
            memory.lives[home].start_runs.iter().any(|run| run.contains(&event.address))
        };
        let home = home.filter(was_held);
        if home.is_none() {
            self.contradict(seen, event, "names a block that was never allocated");
        }
        // An old block is in use from the start, so no earlier block may have had its name.
        let slot = self.unused_slot();
        let TraceEvent { address, size_bytes: requested_bytes, stream, stack, .. } = *event;
        self.old.push(OldBlock {
            slot,
            address,
            requested_bytes,
            size_bytes: None,
            stream,
            stack,
            home,
            pending,
            seen,
        });
        slot
    }

    fn match_final_state(&mut self, recording: &Recording<'_>, memory: &Memory) {
        let (end, mut final_sizes) = (recording.events.len(), FxHashMap::default());
        for segment in recording.final_segments() {
            for block in segment.blocks.iter().filter(|block| block.state != BlockState::Free) {
                let live = self.live.remove(&block.address);
                if live.is_none() {
                    self.add_lasting(end, block, segment.stream, memory);
                }
                if live.is_none_or(|live| live.allocated.is_none()) {
                    final_sizes.insert(block.address, block.size_bytes);
                }
            }
        }
        for old in &mut self.old {
            old.size_bytes = final_sizes.get(&old.address).copied();
        }
        let mut lost: Vec<_> = self.live.values().filter_map(|live| live.allocated).collect();
        lost.sort_unstable();
        if let Some(&index) = lost.first() {
            let problem = "is never freed, yet is missing from the final segments";
            self.contradict(index, &recording.events[index], problem);
        }
        self.suspects.extend(lost);
    }

    fn add_lasting(&mut self, end: usize, block: &BlockInfo, stream: Stream, memory: &Memory) {
        let mut event =
            TraceEvent::new(Action::Alloc, block.address, block.requested_bytes, stream);
        event.stack = block.tag;
        let unfinished = Work((2 * end + self.old.len()) as u64);
        let pending = (block.state == BlockState::PendingFree).then_some(unfinished);
        self.add_old(end, &event, memory.final_home(block.address), memory, pending);
    }
}
