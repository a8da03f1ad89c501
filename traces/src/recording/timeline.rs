//! The live and reserved bytes after each event.

use vramsim_core::Action;

use super::{Blocks, Recording};

/// A device's memory at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// What the program has asked for and not yet freed. Pending frees are not part of it.
    pub live_bytes: u64,
    /// What the allocator holds.
    pub reserved_bytes: u64,
}

/// A device's memory after each event.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Timeline {
    /// The memory before the first event.
    pub start: Usage,
    /// [`Usage::live_bytes`], by event.
    pub live: Vec<u64>,
    /// [`Usage::reserved_bytes`], by event.
    pub reserved: Vec<u64>,
    /// [`Recording::opening_events`], which do not count towards a peak.
    pub opening_events: usize,
}

impl Recording<'_> {
    /// The memory that the history began with. An inconsistent file gets the least that it needs.
    pub fn usage_at_start(&self, blocks: &Blocks) -> Usage {
        let (mut change, mut lowest) = (0, 0);
        for (_, event) in self.indexed_events() {
            change += event.reserved_change();
            lowest = change.min(lowest);
        }
        let at_end: i128 = self.final_segments().iter().map(|it| i128::from(it.size_bytes)).sum();
        let live = blocks.initial.iter().filter(|block| !block.is_pending);
        Usage {
            live_bytes: live.fold(0, |sum, block| block.requested_bytes.saturating_add(sum)),
            reserved_bytes: (at_end - change).max(-lowest).try_into().unwrap_or(u64::MAX),
        }
    }

    /// How many events at the start only give back what was cached before the history, as in a
    /// recording that opens with `empty_cache`. That memory is no part of the recorded work's peak.
    ///
    /// Frees before such a call count too, if tensors later hold as much again.
    pub fn opening_events(&self) -> usize {
        let Some(request) = self.events.iter().position(|it| it.is_request()) else { return 0 };
        let Some(last) = self.events[..request].iter().rposition(|it| it.is_release()) else {
            return 0;
        };
        let start = Usage { live_bytes: u64::MAX / 2, reserved_bytes: 0 };
        match self.usage(start).skip(request).any(|it| it.live_bytes >= start.live_bytes) {
            true => last + 1,
            false => self.events.iter().take_while(|it| it.is_release()).count(),
        }
    }

    /// The memory after each event, from a start such as [`Self::usage_at_start`].
    pub fn usage(&self, start: Usage) -> impl Iterator<Item = Usage> {
        self.events.iter().enumerate().scan(start, |usage, (index, event)| {
            let size_bytes = if index < self.first { 0 } else { event.size_bytes };
            let Usage { live_bytes: live, reserved_bytes: reserved } = usage;
            match event.action {
                Action::Alloc => *live = live.saturating_add(size_bytes),
                _ if self.starts_free(event) => *live = live.saturating_sub(size_bytes),
                _ if event.is_growth() => *reserved = reserved.saturating_add(size_bytes),
                _ if event.is_release() => *reserved = reserved.saturating_sub(size_bytes),
                _ => {}
            }
            Some(*usage)
        })
    }
}

impl Timeline {
    /// Keeps all of [`Recording::usage`].
    pub fn new(recording: &Recording<'_>, start: Usage) -> Self {
        let (live, reserved) =
            recording.usage(start).map(|it| (it.live_bytes, it.reserved_bytes)).unzip();
        Self { start, live, reserved, opening_events: recording.opening_events() }
    }

    /// The first event with the most live memory, of those with the most reserved.
    pub fn peak_of_reserved(&self) -> Option<usize> {
        (self.opening_events..self.live.len())
            .rev()
            .max_by_key(|&event| (self.reserved[event], self.live[event]))
    }

    /// The first event with the most live memory.
    pub fn peak_of_live(&self) -> Option<usize> {
        (self.opening_events..self.live.len()).rev().max_by_key(|&event| self.live[event])
    }
}
