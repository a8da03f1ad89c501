//! Cuts a history into spans: runs of events that one call, or a few in a row, produced.

use std::ops::Range;

use vramsim_core::{Action, SizeClass, Tag};
use vramsim_traces::TraceEvent;

use super::evidence::Evidence;

/// One segment's part of a checkpoint restore: all its blocks allocated, then some freed.
#[derive(Clone, Debug)]
pub(super) struct RestoredRun {
    pub segment: usize,
    pub allocs: Range<usize>,
    pub frees: Range<usize>,
}

#[derive(Clone, Debug)]
pub(super) enum Kind {
    /// A free. If `is_delayed`, its completion comes later.
    Free { is_delayed: bool },
    /// A restore of a private pool's checkpoint.
    Restore(Vec<RestoredRun>),
    /// Completed frees, releases and growth, then the request that they end in, if any.
    Work {
        request: Option<usize>,
        /// Whether it begins with both events of a free. The free may have completed at once, or
        /// only when the request waited for other streams.
        opens_with_free: bool,
    },
}

#[derive(Clone, Debug)]
pub(super) struct Span {
    pub events: Range<usize>,
    pub kind: Kind,
}

impl Span {
    /// Whether calls or a refusal that the recording does not show are needed to explain it.
    pub fn is_ambiguous(&self, events: &[TraceEvent]) -> bool {
        let is_pressure = |event: &TraceEvent| event.is_release() || event.action == Action::Oom;
        match self.kind {
            Kind::Work { request, .. } => {
                request.is_none() || events[self.events.clone()].iter().any(is_pressure)
            }
            _ => false,
        }
    }
}

impl Evidence<'_> {
    pub(super) fn spans(&self) -> impl Iterator<Item = Span> {
        let mut start = self.recording.first;
        std::iter::from_fn(move || self.span_from(start).inspect(|next| start = next.events.end))
    }

    #[inline(always)]
    fn span_from(&self, mut start: usize) -> Option<Span> {
        let events = &*self.recording.events;
        while events.get(start)?.action == Action::Snapshot {
            start += 1;
        }
        if self.recording.starts_free(&events[start]) {
            return Some(self.free_at(start));
        }
        Some(self.restore_at(start).unwrap_or_else(|| self.work_at(start)))
    }

    /// The address of the segment or range that the span takes memory from the driver for.
    pub(super) fn new_address(&self, span: &Span) -> Option<u64> {
        let growth =
            span.events.clone().rfind(|&index| self.recording.events[index].is_growth())?;
        Some(self.segments.of_event(growth)?.base)
    }

    /// How many events the free at `index` takes, if it completes at once.
    fn prompt_free_length(&self, index: usize) -> Option<usize> {
        let events = &*self.recording.events;
        let event = events.get(index).filter(|event| self.recording.starts_free(event))?;
        if self.recording.skipped.is_some() {
            return Some(1);
        }
        let next = events.get(index + 1)?;
        (next.action == Action::FreeCompleted && next.address == event.address).then_some(2)
    }

    #[inline(always)]
    fn free_at(&self, start: usize) -> Span {
        let length = self.prompt_free_length(start);
        let events = &*self.recording.events;
        let may_be_ambiguous = |event: &TraceEvent| {
            !self.recording.starts_free(event) && event.action != Action::Alloc
        };
        if length == Some(2) && events.get(start + 2).is_some_and(may_be_ambiguous) {
            let rest = self.work_at(start + 2);
            if let Kind::Work { request: Some(request), .. } = rest.kind
                && rest.is_ambiguous(events)
            {
                let kind = Kind::Work { request: Some(request), opens_with_free: true };
                return Span { events: start..rest.events.end, kind };
            }
        }
        let kind = Kind::Free { is_delayed: length.is_none() };
        Span { events: start..start + length.unwrap_or(1), kind }
    }

    #[inline(always)]
    fn work_at(&self, start: usize) -> Span {
        let events = &*self.recording.events;
        let is_last = |event: &TraceEvent| {
            event.is_request()
                || self.recording.starts_free(event)
                || event.action == Action::Snapshot
        };
        let last = start + events[start..].iter().position(is_last).unwrap_or(events.len() - start);
        let is_own_request = events.get(last).is_some_and(TraceEvent::is_request)
            && (last == start || self.restore_at(last).is_none());
        let kind = Kind::Work { request: is_own_request.then_some(last), opens_with_free: false };
        Span { events: start..last + usize::from(is_own_request), kind }
    }

    /// A restore is known by its stack. Without stacks, it is known by a block of over 1 MiB in a
    /// small segment, which no request can get.
    #[inline]
    fn restore_at(&self, start: usize) -> Option<Span> {
        let event = &self.recording.events[start];
        let is_marked = self.has_restore_stack(event);
        let may_be_unmarked = self.has_unmarked_restores && event.stack == Tag::NONE;
        if is_marked || may_be_unmarked { self.read_restore(start, is_marked) } else { None }
    }

    fn read_restore(&self, start: usize, is_marked: bool) -> Option<Span> {
        let events = &*self.recording.events;
        let (mut runs, mut end) = (Vec::<RestoredRun>::new(), start);
        while let Some(run) = self.restored_run_at(end, is_marked) {
            let address = events[run.allocs.start].address;
            if runs.iter().any(|earlier| events[earlier.allocs.start].address == address) {
                break;
            }
            end = run.frees.end;
            runs.push(run);
        }
        let is_proven = if is_marked {
            !runs.is_empty()
        } else {
            (start..end).any(|index| self.is_too_large_for_segment(index))
        };
        is_proven.then_some(Span { events: start..end, kind: Kind::Restore(runs) })
    }

    fn restored_run_at(&self, start: usize, is_marked: bool) -> Option<RestoredRun> {
        let events = &*self.recording.events;
        let segment = self.segments.index_of(start)?;
        let (mut end, mut next) = (start, events[start].address);
        while let Some(event) = events.get(end)
            && (event.action, event.address) == (Action::Alloc, next)
            && self.segments.index_of(end) == Some(segment)
            && self.has_restore_stack(event) == is_marked
        {
            (end, next) = (end + 1, next + event.size_bytes);
        }
        let lifetime = &self.segments[segment];
        let is_whole = events[start].address == lifetime.base
            && lifetime.pool.is_none_or(|pool| pool.is_private())
            && (lifetime.size_bytes.is_none_or(|size_bytes| next == lifetime.base + size_bytes))
            && (next - lifetime.base).is_multiple_of(self.settings.page_bytes(SizeClass::Small));
        if end == start || !(is_marked || is_whole) {
            return None;
        }
        let (allocs, mut lowest) = (start..end, events[start].address);
        while let Some(length) = self.prompt_free_length(end)
            && (lowest..next).contains(&events[end].address)
        {
            (lowest, end) = (events[end].address + 1, end + length);
        }
        Some(RestoredRun { segment, frees: allocs.end..end, allocs })
    }
}
