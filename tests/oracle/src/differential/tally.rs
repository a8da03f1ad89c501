//! What runs compared, reached and left out.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};
use vramsim_core::{Action, Allocator};
use vramsim_sim::Watched;
use vramsim_sim::subject::Command;

use super::compare::{Exchange, is_release};
use crate::pytorch::Torch;

/// Counts by name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Counts(pub BTreeMap<String, u64>);

impl Counts {
    pub fn add(&mut self, name: &str, count: u64) {
        match self.0.get_mut(name) {
            Some(sum) => *sum += count,
            None => self.0.extend((count > 0).then(|| (name.to_owned(), count))),
        }
    }

    pub fn add_if(&mut self, name: &str, is_so: bool) {
        if is_so {
            self.add(name, 1);
        }
    }

    pub fn total(&self) -> u64 {
        self.0.values().sum()
    }
}

/// An operation is one call that changes an allocator or saves its state.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    pub runs: u64,
    /// Operations that both allocators carried out alike.
    pub compared: u64,
    pub events: u64,
    /// How many of the compared operations reached each path.
    pub reached: Counts,
    /// How many of them had a detour, or left an order or a statistic out.
    pub allowances: Counts,
    /// The other operations, by reason.
    pub uncompared: Counts,
}

impl Tally {
    /// Counts a command that both carried out alike.
    pub(super) fn count(
        &mut self,
        exchange: &Exchange<'_>,
        has_flushed: bool,
        theirs: &Torch,
        allocator: &Allocator<Watched>,
    ) {
        let Exchange { command, our_events: events, our_pools: pools, .. } = exchange;
        let has = |action| events.iter().any(|event| event.action == action);
        let is_request = matches!(command, Command::Allocate { .. });
        let is_early_release = is_request && !has_flushed && events.iter().any(is_release);
        let settings = is_early_release.then(|| allocator.settings().ok()).flatten();
        let has_max_split = settings.map(|settings| settings.is_oversize(u64::MAX));
        let granted = events.iter().zip(pools).find(|(event, _)| event.action == Action::Alloc);
        let in_pool = granted.filter(|(_, pool)| is_request && pool.is_private());
        let is_lent = in_pool.is_some_and(|(event, &pool)| {
            !theirs.open_pools(event.device).any(|open| open == pool)
        });
        let completes = is_request && has(Action::FreeCompleted);
        self.compared += 1;
        self.events += events.len() as u64;
        for (path, is_reached) in [
            ("out of memory", has(Action::Oom)),
            ("flush and retry", has_flushed),
            ("garbage collection", has_max_split == Some(false)),
            ("oversize release or collection", has_max_split == Some(true)),
            ("pages mapped", has(Action::SegmentMap)),
            ("pages unmapped", has(Action::SegmentUnmap)),
            ("block in a private pool", in_pool.is_some()),
            ("block lent by a pool", is_lent),
            ("block during a capture", in_pool.is_some() && theirs.is_capturing()),
            ("delayed free completed", completes),
            ("free completed within a capture", completes && theirs.is_capturing()),
            (
                "checkpoint restored",
                matches!(command, Command::Restore { .. }) && !events.is_empty(),
            ),
            ("settings changed", matches!(command, Command::ReplaceSettings { .. })),
            ("second or third device", events.iter().any(|event| event.device.0 > 0)),
        ] {
            self.reached.add_if(path, is_reached);
        }
    }
}

impl AddAssign<&Self> for Tally {
    fn add_assign(&mut self, other: &Self) {
        self.runs += other.runs;
        self.compared += other.compared;
        self.events += other.events;
        for (sum, part) in [
            (&mut self.reached, &other.reached),
            (&mut self.allowances, &other.allowances),
            (&mut self.uncompared, &other.uncompared),
        ] {
            part.0.iter().for_each(|(name, &count)| sum.add(name, count));
        }
    }
}
