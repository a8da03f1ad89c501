//! What no allocator can have produced.

use vramsim_core::{Action, Bytes, SegmentInfo};

use super::Recording;
use crate::TraceEvent;

/// Well above any device, and small enough that a simulator can hold its pages.
pub const MAX_DEVICE_BYTES: u64 = 4 << 40;
/// No driver hands out addresses this high, so sums of addresses and sizes cannot overflow.
const MAX_ADDRESS: u64 = 1 << 62;

/// Something in a recording that no allocator can have produced.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{problem}")]
pub struct Inconsistency {
    /// The event at which it shows; the history's length if it is in the final state.
    pub event: usize,
    /// What is wrong.
    pub problem: String,
}

impl Inconsistency {
    pub(super) fn at(index: usize, event: &TraceEvent, problem: &str) -> Self {
        let (action, address, size) = (event.action, event.address, Bytes(event.size_bytes));
        let problem = format!("event {index} ({action} of {size} at {address:#x}) {problem}");
        Self { event: index, problem }
    }
}

impl Recording<'_> {
    /// Checks each final segment and each event by itself.
    pub fn check(&self) -> Result<(), Inconsistency> {
        check_segments(self.final_segments())
            .map_err(|problem| Inconsistency { event: self.events.len(), problem })?;
        let is_implausible = |event: &TraceEvent| match event.action {
            // A block's address is the allocator's decision, so replay judges it.
            Action::Alloc => !is_plausible(1, event.size_bytes),
            _ => event.names_memory() && !is_plausible(event.address, event.size_bytes),
        };
        self.events.iter().position(is_implausible).map_or(Ok(()), |index| {
            Err(Inconsistency::at(index, &self.events[index], "names memory which no device has"))
        })
    }
}

pub(super) fn is_plausible(address: u64, size_bytes: u64) -> bool {
    (1..MAX_ADDRESS).contains(&address) && (1..=MAX_DEVICE_BYTES).contains(&size_bytes)
}

fn check_segments(segments: &[SegmentInfo]) -> Result<(), String> {
    let mut previous_end = 0;
    for segment in segments {
        let (address, size_bytes) = (segment.address, segment.size_bytes);
        let name = || format!("the segment at {address:#x} ({})", Bytes(size_bytes));
        if !is_plausible(address, size_bytes) {
            return Err(format!("no device has memory like {}", name()));
        }
        if address < std::mem::replace(&mut previous_end, address + size_bytes) {
            return Err(format!("{} overlaps the one before it", name()));
        }
        let mut next = address;
        for block in &segment.blocks {
            if block.address != next {
                return Err(format!(
                    "the blocks of {} do not tile it: one starts at {:#x} where {next:#x} was due",
                    name(),
                    block.address
                ));
            }
            next = next.saturating_add(block.size_bytes);
        }
        if next != previous_end {
            return Err(format!("the blocks of {} add up to {}", name(), Bytes(next - address)));
        }
    }
    Ok(())
}
