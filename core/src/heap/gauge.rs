//! A family of statistics, kept in the form that is cheapest to change.

use crate::{Counter, Family, SizeClass};

const ALL: usize = 2;

/// Each array has the small class, the large class, and then perhaps both together.
#[derive(Clone, Copy, Debug, Default)]
pub struct Gauge {
    /// The peak less the current value. A change touches only this, unless it sets a new peak.
    below_peak: [i64; 3],
    peak: [u64; 3],
    /// The sum of increases since totals were reset.
    raised: [u64; 2],
    /// The value at that reset, from which the sum of decreases follows.
    start: [u64; 2],
}

impl Gauge {
    #[inline(always)]
    pub fn increase(&mut self, class: SizeClass, amount: u64) {
        self.change(class, amount.cast_signed(), amount);
    }

    #[inline(always)]
    pub fn decrease(&mut self, class: SizeClass, amount: u64) {
        self.below_peak[class as usize] += amount.cast_signed();
        self.below_peak[ALL] += amount.cast_signed();
    }

    /// Swaps one amount for another as a single step, so the peak and totals see only the net.
    #[inline(always)]
    pub fn replace(&mut self, class: SizeClass, before: u64, after: u64) {
        self.change(class, after.wrapping_sub(before).cast_signed(), after.saturating_sub(before));
    }

    #[inline(always)]
    fn change(&mut self, class: SizeClass, net: i64, raised: u64) {
        let class = class as usize;
        self.raised[class] = self.raised[class].wrapping_add(raised);
        self.below_peak[class] -= net;
        self.below_peak[ALL] -= net;
        if self.below_peak[class] | self.below_peak[ALL] < 0 {
            self.raise_peaks();
        }
    }

    #[cold]
    fn raise_peaks(&mut self) {
        for (peak, below_peak) in self.peak.iter_mut().zip(&mut self.below_peak) {
            *peak += (*below_peak).min(0).unsigned_abs();
            *below_peak = (*below_peak).max(0);
        }
    }

    #[inline]
    pub fn total(&self) -> u64 {
        self.current(ALL)
    }

    fn current(&self, part: usize) -> u64 {
        self.peak[part] - self.below_peak[part].unsigned_abs()
    }

    pub fn reset_peaks(&mut self) {
        (self.peak, self.below_peak) = ([0, 1, ALL].map(|part| self.current(part)), [0; 3]);
    }

    pub fn reset_totals(&mut self) {
        (self.start, self.raised) = ([0, 1].map(|class| self.current(class)), [0; 2]);
    }

    pub fn family(&self) -> Family {
        let counter = |part: usize, start: u64, allocated: u64| {
            let current = self.current(part);
            let freed = start.wrapping_add(allocated).wrapping_sub(current);
            Counter { current, peak: self.peak[part], allocated, freed }
        };
        let Self { start, raised, .. } = *self;
        Family {
            all: counter(ALL, start[0] + start[1], raised[0].wrapping_add(raised[1])),
            by_class: [0, 1].map(|class| counter(class, start[class], raised[class])),
        }
    }
}
