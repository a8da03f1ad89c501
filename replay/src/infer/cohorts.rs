//! Groups of segments that probably share a pool, going by when they came and went.

use vramsim_core::{SizeClass, Stream};

use super::Evidence;
use super::memory::{is_release, is_request};

impl Evidence<'_> {
    /// Not if the file names the pool. Nor for an old segment when no block is old: that is likelier
    /// a complete history with an event missing, which a pool would explain away.
    pub(super) fn is_pool_open_to_guess(&self, home: usize) -> bool {
        let life = &self.memory.lives[home];
        life.pool.is_none() && (life.born.is_some() || !self.blocks.old.is_empty())
    }

    /// Sets of lives that may well share a pool with this one.
    pub(super) fn cohorts(&self, home: usize) -> Vec<Vec<usize>> {
        let mut cohorts = vec![vec![home]];
        let released = self.released_alongside(home);
        if let Some(position) = released.iter().position(|&other| other == home) {
            let class = self.memory.lives[home].class;
            let alike =
                released.iter().copied().filter(|&other| self.memory.lives[other].class == class);
            cohorts.extend([
                alike.collect(),
                released[position..].to_vec(),
                released[..=position].to_vec(),
            ]);
            cohorts.push(released);
        }
        cohorts.extend(self.created_alongside(home));
        cohorts.iter_mut().for_each(|cohort| cohort.sort_unstable());
        cohorts.sort();
        cohorts.dedup();
        cohorts
    }

    /// The lives that some events release, cut wherever the order is not that of one private pool.
    pub(super) fn release_runs(&self, events: std::ops::Range<usize>) -> Vec<Vec<usize>> {
        let releases: Vec<_> =
            events.filter(|&index| self.release_order(index).is_some()).collect();
        let runs = releases.chunk_by(|&a, &b| self.release_order(a) < self.release_order(b));
        runs.map(|run| run.iter().filter_map(|&index| self.memory.home(index)).collect()).collect()
    }

    /// A private pool releases its small segments and then its large ones, each in this order.
    fn release_order(&self, index: usize) -> Option<(SizeClass, Stream, u64, u64)> {
        let event = self.recording.events.get(index).filter(|event| is_release(event))?;
        let class = self.memory.lives[self.memory.home(index)?].class;
        Some((class, event.stream, event.size_bytes, event.address))
    }

    /// The run of releases that this life ends in.
    fn released_alongside(&self, home: usize) -> Vec<usize> {
        let Some(died) = self.memory.lives[home].died else { return Vec::new() };
        let is_release = |index: &usize| self.release_order(*index).is_some();
        let first = died - (0..died).rev().take_while(is_release).count();
        let end = died + (died..).take_while(is_release).count();
        self.release_runs(first..end)
            .into_iter()
            .rfind(|run| run.contains(&home))
            .unwrap_or_default()
    }

    /// A scope's requests all land in segments of its own pool. So these are the lives created
    /// from this one, or from a little earlier, until a request lands in an older one.
    fn created_alongside(&self, home: usize) -> Vec<Vec<usize>> {
        const EARLIER_STARTS: usize = 8;
        let lives = &self.memory.lives;
        let Some(born) = lives[home].born else { return Vec::new() };
        let from = |first: usize| {
            let is_in_scope = |index: &usize| {
                let event = &self.recording.events[*index];
                let is_own = |other: usize| {
                    other >= first && lives[other].pool.is_none_or(|pool| pool.is_private())
                };
                !is_release(event)
                    && (!is_request(event) || self.memory.home(*index).is_some_and(is_own))
            };
            let end =
                (lives[first].born?..self.recording.events.len()).take_while(is_in_scope).last()?;
            let members = (first..lives.len()).take_while(|&other| lives[other].born <= Some(end));
            (end >= born).then(|| members.collect())
        };
        (home.saturating_sub(EARLIER_STARTS)..=home).filter_map(from).collect()
    }
}
