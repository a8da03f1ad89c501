//! Putting candidates in order.

use super::Candidate;
use crate::experiment::DRIVER_POOL_ERROR;

/// Sizes closer than these shares are a tie: the driver's addresses alone move them as much.
const CAPACITY_TIE: f64 = 0.03;
const PEAK_TIE: f64 = 0.05;

/// How a candidate does over all of a job's devices.
#[derive(Clone, Copy, Debug)]
pub(super) struct Score {
    /// Whether it fails somewhere, and then whether the trials disagree about that.
    risk: (bool, bool),
    capacity_bytes: f64,
    peak_bytes: f64,
    keys: usize,
    cost: (u64, u64),
}

impl Score {
    pub fn of(candidates: &[Candidate], keys: usize) -> Self {
        let worst = |bytes: fn(&Candidate) -> u64| {
            // An estimate has to win by more than its error.
            let with_error = |c: &Candidate| {
                bytes(c) as f64 * if c.estimate { 1.0 + DRIVER_POOL_ERROR } else { 1.0 }
            };
            candidates.iter().map(with_error).fold(0.0, f64::max)
        };
        let fails = candidates.iter().any(|candidate| !candidate.fits);
        Self {
            risk: (fails, !fails && candidates.iter().any(|candidate| candidate.borderline)),
            capacity_bytes: worst(|candidate| candidate.min_capacity),
            peak_bytes: worst(|candidate| candidate.peak_reserved),
            keys,
            cost: (
                candidates.iter().map(|candidate| candidate.retries).sum(),
                candidates.iter().map(|candidate| candidate.driver_time_us).sum(),
            ),
        }
    }
}

/// Sorts best first. Near ties are not transitive, so the best of the rest is picked each time.
pub(super) fn sort<T>(items: &mut [T], score: impl Fn(&T) -> Score) {
    for start in 0..items.len() {
        let mut best: Vec<_> =
            (start..items.len()).map(|index| (index, score(&items[index]))).collect();
        let least_risk = best.iter().map(|(_, score)| score.risk).min();
        best.retain(|(_, score)| Some(score.risk) == least_risk);
        keep_near_least(&mut best, CAPACITY_TIE, |score| score.capacity_bytes);
        keep_near_least(&mut best, PEAK_TIE, |score| score.peak_bytes);
        if let Some(&(index, _)) = best.iter().min_by_key(|(_, score)| (score.keys, score.cost)) {
            items[start..=index].rotate_right(1);
        }
    }
}

fn keep_near_least(items: &mut Vec<(usize, Score)>, share: f64, size: fn(&Score) -> f64) {
    let least = items.iter().map(|(_, score)| size(score)).fold(f64::INFINITY, f64::min);
    items.retain(|(_, score)| size(score) <= least * (1.0 + share));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn score(risk: (bool, bool), capacity_bytes: f64, peak_bytes: f64, keys: usize) -> Score {
        Score { risk, capacity_bytes, peak_bytes, keys, cost: (0, 0) }
    }

    #[test]
    fn what_fits_comes_first_and_the_simplest_wins_a_near_tie() {
        let mut items = [
            ("fails", score((true, false), 50.0, 50.0, 0)),
            ("borderline", score((false, true), 60.0, 60.0, 0)),
            ("larger", score((false, false), 110.0, 110.0, 0)),
            ("high peak", score((false, false), 100.0, 150.0, 0)),
            ("intricate", score((false, false), 100.0, 100.0, 3)),
            ("simple", score((false, false), 100.5, 102.0, 1)),
        ];
        sort(&mut items, |&(_, score)| score);
        let order = ["simple", "intricate", "high peak", "larger", "borderline", "fails"];
        assert_eq!(items.map(|(name, _)| name), order);
    }
}
