//! Families of statistics that change together, kept in the form that is cheapest to change.

use std::array::from_fn;

use crate::{Counter, Family, SizeClass};

const ALL: usize = 2;

/// `N` families. Each outer array has the small class, the large class, and then perhaps both
/// together. The inner ones are side by side, so that one vector instruction changes several.
#[derive(Clone, Copy, Debug)]
#[repr(align(16))]
pub struct Gauges<const N: usize> {
    /// The peak less the current value. A change touches only this, unless it sets a new peak.
    below_peak: [[i64; N]; 3],
    /// The sum of increases since totals were reset.
    raised: [[u64; N]; 2],
    peak: [[u64; N]; 3],
    /// The value at that reset, from which the sum of decreases follows.
    start: [[u64; N]; 2],
}

impl<const N: usize> Default for Gauges<N> {
    fn default() -> Self {
        Self { below_peak: [[0; N]; 3], raised: [[0; N]; 2], peak: [[0; N]; 3], start: [[0; N]; 2] }
    }
}

impl<const N: usize> Gauges<N> {
    #[inline(always)]
    pub fn increase(&mut self, class: SizeClass, amounts: [u64; N]) {
        self.replace(class, [0; N], amounts);
    }

    #[inline(always)]
    pub fn decrease(&mut self, class: SizeClass, amounts: [u64; N]) {
        for part in [class as usize, ALL] {
            let below_peak = self.below_peak[part];
            self.below_peak[part] = from_fn(|it| below_peak[it] + amounts[it].cast_signed());
        }
    }

    /// Swaps some amounts for others as a single step, so the peaks and totals see only the net.
    #[inline(always)]
    pub fn replace(&mut self, class: SizeClass, before: [u64; N], after: [u64; N]) {
        let raised = &mut self.raised[class as usize];
        *raised = from_fn(|it| raised[it].wrapping_add(after[it].saturating_sub(before[it])));
        let mut signs = 0;
        for part in [class as usize, ALL] {
            let below_peak = &mut self.below_peak[part];
            *below_peak =
                from_fn(|it| below_peak[it] - after[it].wrapping_sub(before[it]).cast_signed());
            signs = below_peak.iter().fold(signs, |signs, it| signs | it);
        }
        if signs < 0 {
            self.raise_peaks();
        }
    }

    #[cold]
    fn raise_peaks(&mut self) {
        let peaks = self.peak.as_flattened_mut().iter_mut();
        for (peak, below_peak) in peaks.zip(self.below_peak.as_flattened_mut()) {
            *peak += (*below_peak).min(0).unsigned_abs();
            *below_peak = (*below_peak).max(0);
        }
    }

    #[inline]
    pub fn total(&self, family: usize) -> u64 {
        self.current(ALL, family)
    }

    #[inline]
    fn current(&self, part: usize, family: usize) -> u64 {
        self.peak[part][family] - self.below_peak[part][family].cast_unsigned()
    }

    pub fn reset_peaks(&mut self) {
        self.peak = from_fn(|part| from_fn(|family| self.current(part, family)));
        self.below_peak = [[0; N]; 3];
    }

    pub fn reset_totals(&mut self) {
        self.start = from_fn(|class| from_fn(|family| self.current(class, family)));
        self.raised = [[0; N]; 2];
    }

    pub fn families(&self) -> [Family; N] {
        from_fn(|family| {
            let counter = |part: usize, start: u64, allocated: u64| {
                let current = self.current(part, family);
                let freed = start.wrapping_add(allocated).wrapping_sub(current);
                Counter { current, peak: self.peak[part][family], allocated, freed }
            };
            let [start, raised] = [self.start, self.raised].map(|it| it.map(|of| of[family]));
            Family {
                all: counter(ALL, start[0] + start[1], raised[0].wrapping_add(raised[1])),
                by_class: [0, 1].map(|class| counter(class, start[class], raised[class])),
            }
        })
    }
}
