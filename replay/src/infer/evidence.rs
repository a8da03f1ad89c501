//! What the file implies without running the allocator.

use rustc_hash::FxHashSet;
use vramsim_core::{Action, Settings, SizeClass, Tag, device_bytes_for_range};
use vramsim_traces::{Blocks, Inconsistency, Recording, Segments, TraceEvent};

use crate::simulated::USUAL_TOTAL_BYTES;

/// The function of PyTorch's CUDA graph trees that restores a pool's checkpoint.
const RESTORE_FRAME: &str = "apply_checkpoint_execution_state_in_allocator";
/// The driver may refuse an allocation with this much to spare.
const DRIVER_SLACK_BYTES: u64 = 64 << 20;

pub(super) struct Evidence<'a> {
    pub recording: &'a Recording<'a>,
    pub settings: &'a Settings,
    pub segments: Segments,
    pub blocks: Blocks,
    /// The most that the allocator grew to.
    pub peak_bytes: u64,
    /// A size for the simulated device.
    pub device_bytes: u64,
    /// Whether there are both plain and expandable segments.
    pub has_mixed_memory: bool,
    /// The stacks of checkpoint restores.
    restore_stacks: FxHashSet<Tag>,
    /// Whether a checkpoint was restored with no stack to show it.
    pub has_unmarked_restores: bool,
}

impl<'a> Evidence<'a> {
    pub fn gather(
        recording: &'a Recording<'a>,
        settings: &'a Settings,
    ) -> Result<Self, Inconsistency> {
        let (segments, stacks) = (Segments::new(recording, settings)?, &recording.snapshot.stacks);
        let has_kind = |kind| segments.iter().any(|segment| segment.is_expandable() == kind);
        let is_restore = |&tag: &Tag| stacks.frames(tag).any(|frame| frame.name == RESTORE_FRAME);
        let mut evidence = Self {
            recording,
            settings,
            blocks: Blocks::new(recording, Some(&segments)),
            peak_bytes: segments.peak_bytes_from(0),
            device_bytes: device_bytes(&segments, settings),
            has_mixed_memory: has_kind(false) && has_kind(true),
            restore_stacks: stacks.tags().filter(is_restore).collect(),
            has_unmarked_restores: false,
            segments,
        };
        evidence.has_unmarked_restores = recording.indexed_events().any(|(index, event)| {
            evidence.is_too_large_for_segment(index) && !evidence.has_restore_stack(event)
        });
        Ok(evidence)
    }

    /// The most that a request can have needed from the driver.
    pub fn needed_bytes(&self, request: &TraceEvent) -> u64 {
        let page_bytes = self.settings.page_bytes(SizeClass::of(request.size_bytes));
        let step_bytes = if self.settings.expandable_segments() { page_bytes } else { 1 };
        self.settings.segment_bytes(request.size_bytes).next_multiple_of(step_bytes)
    }

    /// For a failed request, whether the free memory that it recorded explains the failure.
    pub fn driver_was_short(&self, request: &TraceEvent) -> Option<bool> {
        let enough_bytes = self.needed_bytes(request).saturating_add(DRIVER_SLACK_BYTES);
        (request.action == Action::Oom).then_some(request.address < enough_bytes)
    }

    pub fn has_restores(&self) -> bool {
        self.has_unmarked_restores || !self.restore_stacks.is_empty()
    }

    pub fn has_restore_stack(&self, event: &TraceEvent) -> bool {
        !self.restore_stacks.is_empty() && self.restore_stacks.contains(&event.stack)
    }

    /// Whether the event puts a large block in a small segment, which only a restore does.
    pub fn is_too_large_for_segment(&self, index: usize) -> bool {
        let event = &self.recording.events[index];
        event.action == Action::Alloc
            && SizeClass::of(event.size_bytes) == SizeClass::Large
            && self.segments.of_event(index).is_some_and(|it| it.class == SizeClass::Small)
    }
}

/// An expandable segment reserves an address range larger than its device. The recorded ranges
/// must not overlap in the simulator, so their spacing limits the size of the simulated device.
fn device_bytes(segments: &Segments, settings: &Settings) -> u64 {
    let peak_bytes = segments.peak_bytes_from(0).max(segments.start_bytes());
    let page_bytes = settings.page_bytes(SizeClass::Large);
    let fitting = segments
        .spacing_bytes()
        .map(|bytes| device_bytes_for_range(bytes.saturating_sub(page_bytes)));
    fitting.unwrap_or(u64::MAX).min(USUAL_TOTAL_BYTES.max(2 * peak_bytes)).max(peak_bytes)
}
