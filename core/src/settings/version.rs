//! PyTorch releases, and every rule that differs between them.

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;

/// The PyTorch release whose rules the `native` back end follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TorchVersion {
    major: u16,
    minor: u16,
}

impl TorchVersion {
    /// The release that the rules were confirmed against.
    pub const DEFAULT: Self = Self::new(2, 11);

    /// Release `major.minor`.
    pub const fn new(major: u16, minor: u16) -> Self {
        Self { major, minor }
    }

    pub(crate) fn rules(self) -> Rules {
        Rules {
            max_split_may_equal_large_segment: self >= Self::new(2, 10),
            larger_sizes_start_above_last_bound: self >= Self::new(2, 10),
            changes_reset_rounding: self >= Self::new(2, 11),
            newest_scope_wins: self >= Self::new(2, 10),
            whole_device_fraction_is_a_limit: self < Self::new(2, 10),
            borrows_before_flushing: self >= Self::new(2, 11),
            borrows_as_plain: self >= Self::new(2, 10),
            ties: match self.cmp(&Self::new(2, 12)) {
                Ordering::Less => Ties::LowestAddress,
                Ordering::Equal => Ties::OldestBlock,
                Ordering::Greater => Ties::OldestSegment,
            },
            scope_end_settles_frees: self >= Self::new(2, 12),
            rounds_limit: self >= Self::new(2, 13),
            any_scope_counts_as_a_capture: self < Self::new(2, 13),
            splitting_resets_age: true,
        }
    }
}

impl Default for TorchVersion {
    fn default() -> Self {
        Self::DEFAULT
    }
}

impl fmt::Display for TorchVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// The text is not a PyTorch version.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a PyTorch version; write it as 2.11 or 2.11.0+cu130")]
pub struct ParseVersionError(String);

impl FromStr for TorchVersion {
    type Err = ParseVersionError;

    /// Reads `2.5`, `v2.5.1` or `2.11.0+cu130`.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut parts = text.trim().trim_start_matches('v').split(['.', '+']).map(str::parse);
        match (parts.next(), parts.next()) {
            (Some(Ok(major)), Some(Ok(minor))) => Ok(Self::new(major, minor)),
            _ => Err(ParseVersionError(text.to_owned())),
        }
    }
}

/// Which of several free blocks of one size is taken first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ties {
    LowestAddress,
    /// The allocated part of a split block is new. A merge has the age of the block that caused it.
    OldestBlock,
    /// Within that segment, the lowest.
    OldestSegment,
}

/// What a release does. The allocator asks these flags and never compares versions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rules {
    /// It holds for `max_non_split_rounding_mb` too.
    pub max_split_may_equal_large_segment: bool,
    /// In a list of divisions, `>` leaves the last bound's own sizes as that bound set them.
    pub larger_sizes_start_above_last_bound: bool,
    /// Replacing the settings resets `max_non_split_rounding_mb`.
    pub changes_reset_rounding: bool,
    /// Of several scopes that accept a request, the last one opened gets it.
    pub newest_scope_wins: bool,
    /// A fraction of 1 is still a limit, and so turns garbage collection on.
    pub whole_device_fraction_is_a_limit: bool,
    /// `use_on_oom` pools are searched before any cached memory is released, not after.
    pub borrows_before_flushing: bool,
    /// A borrowed block is found and split as if segments were not expandable.
    pub borrows_as_plain: bool,
    pub ties: Ties,
    /// If blocks are reused within a capture, the end of a pool's scope settles its deferred frees.
    pub scope_end_settles_frees: bool,
    /// A fraction of the device is rounded to the nearest byte, and not down.
    pub rounds_limit: bool,
    /// Frees and flushes are put off while any pool's scope is open, and not only during a capture.
    pub any_scope_counts_as_a_capture: bool,
    /// What is left of a free block counts as freed just now.
    pub splitting_resets_age: bool,
}
