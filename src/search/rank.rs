//! The one rule for whether settings are better than the recorded ones, and their order.

use serde::Serialize;

use super::Candidate;
use crate::experiment::DRIVER_POOL_ERROR;

/// A relative change below this counts as no change.
pub(crate) const NOTABLE: f64 = 0.02;
/// A rise to this many times the recorded figure outweighs a fall in the other.
const FAR_HIGHER: f64 = 1.25;
/// Sizes closer than these shares are a tie: the driver's addresses alone move them as much.
const CAPACITY_TIE: f64 = 0.03;
const PEAK_TIE: f64 = 0.05;
/// Needs are found to within this share.
const PRECISION: f64 = 0.004;

/// How settings compare with the recorded ones, over all of a job's devices. Best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Effect {
    /// They fit where those do not, or lower the need or the peak without raising the other.
    Better,
    /// These are the recorded settings.
    Recorded,
    /// They make no real difference, or lose about what they gain.
    Same,
    /// They fail where those fit, need more, or peak higher.
    Worse,
}

/// How a candidate does over all of a job's devices.
#[derive(Clone, Copy, Debug)]
pub(super) struct Score {
    /// Whether it fails somewhere, and then whether it is close somewhere.
    risk: (bool, bool),
    capacity_bytes: f64,
    peak_bytes: f64,
    /// The factor by which the real sizes may be larger.
    error: f64,
    keys: usize,
    cost: (u64, u64),
}

/// How the recorded settings do.
#[derive(Clone, Copy, Debug)]
pub(super) struct Baseline {
    pub score: Score,
    /// Their peak without what was cached before the history. Settings that lay the first blocks out
    /// afresh start without that cache, which is no merit of theirs.
    pub fresh_peak_bytes: u64,
}

impl Score {
    pub fn of(candidates: &[Candidate], keys: usize) -> Self {
        let worst = |of: fn(&Candidate) -> u64| candidates.iter().map(of).fold(1, u64::max) as f64;
        let any = |holds: fn(&Candidate) -> bool| candidates.iter().any(holds);
        let fails = any(|it| !it.fits);
        Self {
            risk: (fails, !fails && any(|it| it.is_close)),
            capacity_bytes: worst(|candidate| candidate.min_capacity),
            peak_bytes: worst(Candidate::own_peak_bytes),
            error: if any(|it| it.estimate) { 1.0 + DRIVER_POOL_ERROR } else { 1.0 },
            keys,
            cost: (
                candidates.iter().map(|candidate| candidate.retries).sum(),
                candidates.iter().map(|candidate| candidate.driver_time_us).sum(),
            ),
        }
    }

    /// The effect of settings other than the recorded ones.
    pub fn effect(&self, baseline: &Baseline) -> Effect {
        let recorded = &baseline.score;
        if self.risk != recorded.risk {
            return if self.risk < recorded.risk { Effect::Better } else { Effect::Worse };
        }
        let need = self.capacity_bytes / recorded.capacity_bytes;
        // A run that fails peaks at whatever size it was given.
        let peak_over = |bytes: f64| if self.risk.0 { 1.0 } else { self.peak_bytes / bytes };
        let peak = peak_over(recorded.peak_bytes);
        let fresh_peak = peak_over(recorded.peak_bytes.min(baseline.fresh_peak_bytes as f64));
        if need.max(peak) > 1.0 + NOTABLE {
            let is_trade = need.min(peak) < 1.0 - NOTABLE && need.max(peak) <= FAR_HIGHER;
            return if is_trade { Effect::Same } else { Effect::Worse };
        }
        // An estimate has to win by more than its error.
        let has_gain = need.min(fresh_peak) * self.error < 1.0 - NOTABLE;
        if has_gain && peak <= 1.0 + PRECISION { Effect::Better } else { Effect::Same }
    }
}

/// Sorts best first. Near ties are not transitive, so the best of the rest is picked each time.
pub(super) fn sort<T>(items: &mut [T], rate: impl Fn(&T) -> (Effect, Score)) {
    for start in 0..items.len() {
        let rated: Vec<_> = (start..items.len()).map(|at| (at, rate(&items[at]))).collect();
        let class = |(effect, score): &(Effect, Score)| (score.risk, *effect);
        let first_class = rated.iter().map(|(_, rating)| class(rating)).min();
        let best = rated.iter().filter(|(_, rating)| Some(class(rating)) == first_class);
        let mut best: Vec<_> = best.map(|&(index, (_, score))| (index, score)).collect();
        keep_near_least(&mut best, CAPACITY_TIE, |score| score.capacity_bytes * score.error);
        keep_near_least(&mut best, PEAK_TIE, |score| score.peak_bytes * score.error);
        keep_near_least(&mut best, 0.0, |score| score.keys as f64);
        // What is left over is the margin for whatever the recording does not show.
        keep_near_least(&mut best, PRECISION, |score| score.capacity_bytes * score.error);
        if let Some(&(index, _)) = best.iter().min_by_key(|(_, score)| score.cost) {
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
        Score { risk, capacity_bytes, peak_bytes, error: 1.0, keys, cost: (0, 0) }
    }

    #[test]
    fn what_gains_comes_first_and_the_simplest_then_the_leanest_wins_a_near_tie() {
        let sure = (false, false);
        let baseline = Baseline { score: score(sure, 120.0, 130.0, 0), fresh_peak_bytes: 130 };
        let mut items = [
            ("fails", score((true, false), 50.0, 50.0, 0)),
            ("close", score((false, true), 60.0, 60.0, 0)),
            ("high peak", score(sure, 90.0, 190.0, 0)),
            ("larger", score(sure, 110.0, 110.0, 0)),
            ("intricate", score(sure, 100.0, 100.0, 3)),
            ("simple", score(sure, 102.0, 102.0, 1)),
            ("lean", score(sure, 100.5, 102.0, 1)),
        ];
        sort(&mut items, |&(_, score)| (score.effect(&baseline), score));
        let order = ["lean", "simple", "intricate", "larger", "high peak", "close", "fails"];
        assert_eq!(items.map(|(name, _)| name), order);
    }
}
