//! How the settings turn a request into a block size and a segment size.

use super::{DIVISION_SLOTS, Settings};
use crate::SizeClass;

/// Every block's address and size is a multiple of this.
pub const ALIGNMENT_BYTES: u64 = 512;
/// Larger requests fail at once, which keeps all size arithmetic from overflowing.
pub(crate) const MAX_REQUEST_BYTES: u64 = (1 << 60) - 1;

const SMALL_SEGMENT_BYTES: u64 = 2 << 20;
/// From this size on, a block gets a segment of about its own size.
const OWN_SEGMENT_BYTES: u64 = 10 << 20;
const OWN_SEGMENT_STEP_BYTES: u64 = 2 << 20;

impl Settings {
    /// The size that a request is rounded up to before a block is chosen.
    #[inline]
    pub fn rounded_bytes(&self, requested_bytes: u64) -> u64 {
        let size_bytes = requested_bytes.clamp(1, MAX_REQUEST_BYTES);
        let step_mask = self.rounding_step_bytes(size_bytes) - 1;
        (size_bytes + step_mask) & !step_mask
    }

    /// The power of two that sizes near this one are multiples of.
    #[inline]
    pub(crate) fn rounding_step_bytes(&self, size_bytes: u64) -> u64 {
        if !self.has_divisions {
            return ALIGNMENT_BYTES;
        }
        let magnitude = size_bytes.max(1).ilog2();
        let slot = (magnitude.saturating_sub(20) as usize).min(DIVISION_SLOTS - 1);
        match self.divisions[slot] {
            0 | 1 => ALIGNMENT_BYTES,
            divisions => ((1 << magnitude) >> divisions.ilog2()).max(ALIGNMENT_BYTES),
        }
    }

    /// The size of the segment that is made when no cached block fits.
    pub fn segment_bytes(&self, requested_bytes: u64) -> u64 {
        let rounded_bytes = self.rounded_bytes(requested_bytes);
        match SizeClass::of(rounded_bytes) {
            SizeClass::Small => SMALL_SEGMENT_BYTES,
            SizeClass::Large if rounded_bytes < OWN_SEGMENT_BYTES => self.large_segment_bytes,
            SizeClass::Large => rounded_bytes.next_multiple_of(OWN_SEGMENT_STEP_BYTES),
        }
    }

    /// The step by which an expandable segment of this class grows.
    pub fn page_bytes(&self, class: SizeClass) -> u64 {
        match class {
            SizeClass::Small => SMALL_SEGMENT_BYTES,
            SizeClass::Large => self.large_segment_bytes,
        }
    }

    /// Whether blocks of this size are kept whole.
    #[inline]
    pub fn is_oversize(&self, size_bytes: u64) -> bool {
        self.max_split_bytes.is_some_and(|max_split_bytes| size_bytes >= max_split_bytes)
    }

    /// How much larger than an oversize request its block may be.
    pub(crate) fn max_rounding_bytes(&self) -> u64 {
        self.max_rounding_bytes.unwrap_or(self.large_segment_bytes)
    }
}
