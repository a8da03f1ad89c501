//! Groups of segments that probably share a pool, going by when they came and went.

use itertools::Itertools;
use vramsim_core::{SizeClass, Stream};

use super::evidence::Evidence;

impl Evidence<'_> {
    /// Whether a guess may choose this segment's pool. It may not if the file names the pool.
    ///
    /// Nor may it if the segment seems older than the history while no block does. Then the history
    /// more likely lacks the segment's event, and a guessed pool would hide that fault.
    pub(super) fn is_pool_open_to_guess(&self, segment: usize) -> bool {
        let lifetime = &self.segments[segment];
        lifetime.pool.is_none() && (lifetime.created.is_some() || !self.blocks.initial.is_empty())
    }

    /// Sets of segments that may well share a pool with this one.
    pub(super) fn groups(&self, segment: usize) -> Vec<Vec<usize>> {
        let mut groups = vec![vec![segment]];
        let released = self.released_alongside(segment);
        if let Some(position) = released.iter().position(|&other| other == segment) {
            let class = self.segments[segment].class;
            let alike =
                released.iter().copied().filter(|&other| self.segments[other].class == class);
            groups.push(alike.collect());
            groups
                .extend([&released[position..], &released[..=position], &released].map(Vec::from));
        }
        groups.extend(self.created_alongside(segment));
        groups.iter_mut().for_each(|group| group.sort_unstable());
        groups.into_iter().sorted().dedup().collect()
    }

    /// The segments that some events release, split into runs that one private pool could have released.
    pub(super) fn release_runs(&self, events: std::ops::Range<usize>) -> Vec<Vec<usize>> {
        let releases: Vec<_> =
            events.filter(|&index| self.release_order(index).is_some()).collect();
        let runs = releases.chunk_by(|&a, &b| self.release_order(a) < self.release_order(b));
        runs.map(|run| run.iter().filter_map(|&index| self.segments.index_of(index)).collect())
            .collect()
    }

    /// A private pool releases its small segments and then its large ones, each in this order.
    fn release_order(&self, index: usize) -> Option<(SizeClass, Stream, u64, u64)> {
        let event = self.recording.events.get(index).filter(|event| event.is_release())?;
        let class = self.segments[self.segments.index_of(index)?].class;
        Some((class, event.stream, event.size_bytes, event.address))
    }

    /// The segments that were released in one sorted run with this one.
    fn released_alongside(&self, segment: usize) -> Vec<usize> {
        let Some(released) = self.segments[segment].released else { return Vec::new() };
        let is_release = |index: &usize| self.release_order(*index).is_some();
        let first = released - (0..released).rev().take_while(is_release).count();
        let end = released + (released..).take_while(is_release).count();
        let runs = self.release_runs(first..end);
        runs.into_iter().rfind(|run| run.contains(&segment)).unwrap_or_default()
    }

    /// A scope's requests all land in segments of its own pool. So these are the segments created
    /// from this one, or from a little earlier, until a request lands in an older one.
    fn created_alongside(&self, segment: usize) -> Vec<Vec<usize>> {
        const EARLIER_STARTS: usize = 8;
        let segments = &*self.segments;
        let Some(created) = segments[segment].created else { return Vec::new() };
        let from = |first: usize| {
            let is_in_scope = |index: &usize| {
                let event = &self.recording.events[*index];
                let is_own = |other: usize| {
                    other >= first && segments[other].pool.is_none_or(|pool| pool.is_private())
                };
                !event.is_release()
                    && (!event.is_request() || self.segments.index_of(*index).is_some_and(is_own))
            };
            let later = segments[first].created?..self.recording.events.len();
            let end = later.take_while(is_in_scope).last()?;
            let members =
                (first..segments.len()).take_while(|&other| segments[other].created <= Some(end));
            (end >= created).then(|| members.collect())
        };
        (segment.saturating_sub(EARLIER_STARTS)..=segment).filter_map(from).collect()
    }
}
