//! The limit on reserved memory.
//!
//! It also tracks the range of limits that would have led to the same decisions, which is how
//! replay finds a limit that a recording does not state.

use std::ops::RangeInclusive;

use crate::device::DeviceResult;
use crate::driver::Driver;

#[derive(Clone, Copy, Debug)]
enum Cap {
    None,
    /// Kept as a fraction until needed, since asking for the device's size creates its context.
    Fraction {
        fraction: f64,
        rounds: bool,
    },
    Bytes(u64),
}

/// Every comparison with the cap goes through here, so that `equivalent` misses none.
#[derive(Clone, Debug)]
pub struct Limit {
    cap: Cap,
    equivalent: RangeInclusive<u64>,
}

impl Limit {
    pub fn of_bytes(limit_bytes: Option<u64>) -> Self {
        Self { cap: limit_bytes.map_or(Cap::None, Cap::Bytes), equivalent: 0..=u64::MAX }
    }

    pub fn of_fraction(fraction: f64, rounds: bool) -> Self {
        Self { cap: Cap::Fraction { fraction, rounds }, equivalent: 0..=u64::MAX }
    }

    #[inline]
    pub fn is_set(&self) -> bool {
        !matches!(self.cap, Cap::None)
    }

    /// Turns a fraction into bytes. It must come before any comparison.
    pub fn resolve(&mut self, driver: &Driver) -> DeviceResult<Option<u64>> {
        if let Cap::Fraction { fraction, rounds } = self.cap {
            let bytes = fraction * driver.device()?.memory_info()?.total_bytes as f64;
            self.cap = Cap::Bytes(if rounds { bytes.round() } else { bytes } as u64);
        }
        Ok(self.bytes())
    }

    pub fn bytes(&self) -> Option<u64> {
        if let Cap::Bytes(limit_bytes) = self.cap { Some(limit_bytes) } else { None }
    }

    /// The limits under which every comparison so far would have come out the same.
    pub fn equivalent(&self) -> RangeInclusive<u64> {
        self.equivalent.clone()
    }

    pub fn allows(&mut self, reserved_bytes: u64) -> bool {
        let (low, high) = self.equivalent().into_inner();
        let is_allowed = self.bytes().is_none_or(|limit_bytes| reserved_bytes <= limit_bytes);
        self.equivalent = if is_allowed {
            low.max(reserved_bytes)..=high
        } else {
            low..=high.min(reserved_bytes - 1)
        };
        is_allowed
    }

    /// Whether `reserved_bytes` is within a share of the cap.
    pub fn share_allows(&mut self, threshold: f64, reserved_bytes: u64) -> bool {
        // The least cap that would allow it, by bisection because `share` rounds twice.
        let (mut low, mut high) = (0, u64::MAX);
        while low < high {
            let middle = low.midpoint(high);
            if share(threshold, middle) >= reserved_bytes {
                high = middle;
            } else {
                low = middle + 1;
            }
        }
        self.allows(low)
    }
}

fn share(fraction: f64, whole_bytes: u64) -> u64 {
    (fraction * whole_bytes as f64) as u64
}
