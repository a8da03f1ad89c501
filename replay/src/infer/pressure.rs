//! Settles which limit or capacity the run had: the one that leaves the least to assume.

use std::collections::BTreeMap;

use super::ambiguous::{CALL, Cost, Explained, Explanation};
use super::builder::Calls;
use super::execution::NO_LIMIT;
use super::walk::Walk;

/// The cost of assuming a limit or a small card at all.
const BOUND: Cost = 1;
/// The cost of a span that nothing explains. It outweighs any sum of the others.
const UNEXPLAINED: Cost = 1 << 32;

const UNBOUNDED: Pressure = Pressure { limit_bytes: None, driver_refuses: false };

/// What kept the allocator from growing: a limit, a full device, both or neither.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pressure {
    pub limit_bytes: Option<u64>,
    pub driver_refuses: bool,
}

impl Pressure {
    /// The cheapest of a span's explanations that hold under this pressure.
    pub(super) fn pick(self, explained: &Explained) -> Option<&Explanation> {
        let holds = |explanation: &&Explanation| {
            explanation.limits.contains(&self.limit_bytes.unwrap_or(NO_LIMIT))
                && (self.driver_refuses || explanation.capacities.is_none())
        };
        explained.explanations.iter().filter(holds).min_by_key(|explanation| explanation.cost)
    }

    /// A span's cost under this pressure, and 1 if it then assumes a call.
    fn weigh(self, explained: &Explained) -> (Cost, i64) {
        let weigh =
            |picked: &Explanation| (picked.cost, (picked.hypothesis.calls != Calls::None).into());
        self.pick(explained).map_or((UNEXPLAINED, 0), weigh)
    }

    /// The cost of the walk's spans alone, without that of assuming this pressure.
    pub(super) fn cost(self, walk: &Walk) -> Cost {
        let is_too_low = self.limit_bytes.is_some_and(|limit_bytes| limit_bytes < walk.floor_bytes);
        let spans: Cost =
            walk.ambiguous_spans.iter().map(|explained| self.weigh(explained).0).sum();
        spans + if is_too_low { UNEXPLAINED } else { 0 }
    }

    /// How many more calls would do in place of this pressure, if calls alone can.
    pub(super) fn extra_calls_if_unbounded(self, walk: &Walk) -> Option<usize> {
        let calls = |pressure: Self| {
            walk.ambiguous_spans.iter().map(|explained| pressure.weigh(explained).1).sum::<i64>()
        };
        (UNBOUNDED.cost(walk) < UNEXPLAINED)
            .then(|| (calls(UNBOUNDED) - calls(self)).max(0) as usize)
    }

    /// The cheapest pressure. Ties go to no bound at all, then to a limit, then to lower limits.
    pub(super) fn likeliest(walk: &Walk) -> Self {
        let candidates =
            [false, true].into_iter().flat_map(|refuses| Self::costs_by_limit(walk, refuses));
        let order = |&(pressure, cost): &(Self, Cost)| {
            (cost, pressure.driver_refuses, pressure.limit_bytes)
        };
        candidates.min_by_key(order).map_or(UNBOUNDED, |(pressure, _)| pressure)
    }

    /// The total cost at each limit where it changes. Each span's cost is a step function of
    /// the limit, so summing their steps covers every limit at once.
    fn costs_by_limit(walk: &Walk, driver_refuses: bool) -> Vec<(Self, Cost)> {
        let at = |limit_bytes| Self {
            limit_bytes: Some(limit_bytes).filter(|&bytes| bytes < NO_LIMIT),
            driver_refuses,
        };
        let mut steps = BTreeMap::from([(walk.floor_bytes, (0, 0)), (NO_LIMIT, (0, 0))]);
        for explained in &walk.ambiguous_spans {
            let ends = explained.explanations.iter().map(|explanation| &explanation.limits);
            let ends = ends.flat_map(|limits| [*limits.start(), limits.end().saturating_add(1)]);
            let mut ends: Vec<_> = ends.chain([0]).map(|end| end.max(walk.floor_bytes)).collect();
            ends.sort_unstable();
            let mut before = (0, 0);
            for end in ends {
                let now = at(end).weigh(explained);
                let step: &mut (Cost, i64) = steps.entry(end).or_default();
                *step = (step.0 + now.0 - before.0, step.1 + now.1 - before.1);
                before = now;
            }
        }
        let (mut cost, mut calls) = (0, 0);
        let total = |(limit_bytes, step): (u64, (Cost, i64))| {
            (cost, calls) = (cost + step.0, calls + step.1);
            let pressure = at(limit_bytes);
            let bounds = Cost::from(pressure.limit_bytes.is_some()) + Cost::from(driver_refuses);
            // In a program that empties its cache anyway, one more call is likelier than a bound.
            (pressure, cost + bounds * if calls > 0 { BOUND + CALL } else { BOUND })
        };
        steps.into_iter().map(total).collect()
    }
}

impl Walk {
    /// The cost of the calls and refusals that the walk needs at the least.
    pub(super) fn least_cost(&self) -> Cost {
        Pressure::likeliest(self).cost(self)
    }
}
