//! The largest batch that fits. Fitting is not monotonic, so the search looks past a failure.

use std::collections::BTreeMap;

use vramsim_core::Result;

use super::Batch;
use super::scaled_job::ScaledJob;

/// The search stops here if the peak does not grow with the batch.
pub(super) const MOST_BATCH: u64 = 1 << 32;
/// How many batches in a row must fail, and how many lesser ones are looked at.
const NEIGHBOURS: u64 = 3;

pub(super) struct Search<'a> {
    job: &'a ScaledJob<'a>,
    tried: BTreeMap<u64, Batch>,
}

impl<'a> Search<'a> {
    pub fn new(job: &'a ScaledJob<'a>) -> Self {
        Self { job, tried: BTreeMap::new() }
    }

    pub fn at(&mut self, batch: u64) -> Result<Batch> {
        let known = self.tried.get(&batch).copied();
        let result = known.map_or_else(|| self.job.try_batch(batch), Ok)?;
        self.tried.insert(batch, result);
        Ok(result)
    }

    /// The largest batch that fits, or 0. `start` is any batch that is likely to.
    pub fn largest(&mut self, start: u64) -> Result<u64> {
        let (mut low, mut high) = (0, start);
        while self.at(high)?.fits {
            if high >= MOST_BATCH {
                return Ok(high);
            }
            (low, high) = (high, (2 * high).min(MOST_BATCH));
        }
        while high - low > 1 {
            let middle = low.midpoint(high);
            *if self.at(middle)?.fits { &mut low } else { &mut high } = middle;
        }
        let bound_bytes = self.job.experiment.size.bound_bytes().unwrap_or(u64::MAX);
        // A larger batch may pack better and fit. Past 1,000, neighbours differ too little for that.
        while high <= low + NEIGHBOURS && low < 1000 && self.at(high)?.peak_requested <= bound_bytes
        {
            low = if self.at(high)?.fits { high } else { low };
            high += 1;
        }
        Ok(low)
    }

    /// The batches around the largest, with the nearest lesser one that fits in every trial.
    pub fn around(&mut self, largest: u64) -> Result<(Vec<u64>, Option<u64>)> {
        let mut batches: Vec<_> =
            (largest.saturating_sub(NEIGHBOURS).max(1)..=largest + 1).collect();
        let stride = (largest / 100).max(1);
        let lesser = (1..=largest).rev().step_by(stride as usize).take(16);
        for batch in lesser {
            if self.at(batch).map(|it| it.fits && !it.is_close)? {
                batches.push(batch);
                return Ok((batches, Some(batch)));
            }
        }
        Ok((batches, None))
    }
}
