//! Infers from the file as it stands and, where that fails, from likely repairs of it.
//!
//! The starting state is worked out backwards from the end, so one wrong event can make the
//! allocator disagree long before that event. A repair only serves to find the program. The run that
//! follows is compared with the file as it is, and so diverges at the wrong event itself.

use itertools::Itertools;
use rustc_hash::FxHashMap;
use vramsim_core::{Action, Settings};
use vramsim_traces::{Inconsistency, Recording, TraceEvent};

use super::budget::MAX_WALKED_EVENTS;
use super::evidence::Evidence;
use super::inference::Inference;
use super::search::best_walk;
use super::start::Start;
use super::walk::Walk;
use crate::compare::{Difference, Divergence};
use crate::error::ReplayError;
use crate::options::Options;

/// How many other addresses are tried for a misplaced block.
const MAX_CORRECTIONS: usize = 48;
/// How many blocks are suspected for each kind of reason.
const MAX_SUSPECTS: usize = 8;

/// Infers the program behind a recording that was made under `settings`.
pub(crate) fn infer(
    recording: &Recording<'_>,
    settings: &Settings,
    options: &Options,
) -> Result<Inference, ReplayError> {
    let attempt = as_it_stands(recording, settings, options);
    let reached = attempt.as_ref().ok().map(|it| it.failure.map_or(usize::MAX, |at| at.event));
    if reached == Some(usize::MAX) {
        return attempt;
    }
    let forwards = forwards_only(recording, settings, options);
    forwards.filter(|it| it.failure.map(|at| at.event) > reached).map_or(attempt, Ok)
}

fn as_it_stands(
    recording: &Recording<'_>,
    settings: &Settings,
    options: &Options,
) -> Result<Inference, ReplayError> {
    // A first event that completes a free is usually the second half of a prompt one.
    let is_half_a_free =
        recording.skipped.is_none() && recording.events[0].action == Action::FreeCompleted;
    let mut recording = recording.clone();
    recording.first = usize::from(is_half_a_free);
    let evidence = Evidence::gather(&recording, settings)?;
    let start = Start::new(&evidence);
    let walk = best_walk(&start, options);
    let walk = walk.map_err(|error| start.inconsistency.clone().map_or(error, Into::into))?;
    if (!walk.is_exact() || start.inconsistency.is_some())
        && let Some(repaired) =
            repairs(&evidence, walk.failure).find_map(|it| exactly(&it, settings, options))
    {
        // These statistics are of a run that matched the repair, and not the file.
        return Ok(Inference { exact_stats: None, ..repaired });
    }
    match &start.inconsistency {
        Some(fault) if !is_decided_wrongly_by(walk.failure, fault) => Err(fault.clone().into()),
        _ => Ok(Inference::new(&start, walk, options)),
    }
}

/// Whether one of the allocator's own decisions differs no later than the inconsistency. The file
/// is then reported as diverging, which says more than calling it inconsistent.
fn is_decided_wrongly_by(failure: Option<Divergence>, inconsistency: &Inconsistency) -> bool {
    failure.is_some_and(|failure| {
        let Difference::Event { recorded: Some(recorded), .. } = failure.difference else {
            return false;
        };
        let is_free = matches!(recorded.action, Action::FreeRequested | Action::FreeCompleted);
        !is_free && failure.event <= inconsistency.event
    })
}

/// The inference, if the allocator then agrees with every event.
fn exactly(recording: &Recording<'_>, settings: &Settings, options: &Options) -> Option<Inference> {
    let evidence = Evidence::gather(recording, settings).ok()?;
    let start = Some(Start::new(&evidence)).filter(|start| start.inconsistency.is_none())?;
    let walk = best_walk(&start, options).ok().filter(Walk::is_exact)?;
    Some(Inference::new(&start, walk, options))
}

/// The recording with each likely fault undone in turn.
fn repairs<'a>(
    evidence: &Evidence<'a>,
    failure: Option<Divergence>,
) -> impl Iterator<Item = Recording<'a>> {
    let recording = evidence.recording;
    let affordable = (MAX_WALKED_EVENTS / recording.events.len() / 4).clamp(2, MAX_CORRECTIONS);
    let corrected = corrections(evidence, failure).into_iter().map(|(event, address)| {
        let mut corrected = recording.clone();
        corrected.events.to_mut()[event].address = address;
        corrected
    });
    without_cut_call(evidence, failure).into_iter().chain(corrected.take(affordable))
}

/// A full ring buffer can begin in the middle of a call. The rest of that call cannot be computed,
/// so this starts after it.
fn without_cut_call<'a>(evidence: &Evidence<'a>, at: Option<Divergence>) -> Option<Recording<'a>> {
    let recording = evidence.recording;
    let is_tail = |event: &&TraceEvent| {
        event.is_release()
            || event.action == Action::FreeCompleted
            || evidence.has_restore_stack(event)
    };
    let mut end = recording.events.iter().take_while(is_tail).count();
    if evidence.has_unmarked_restores {
        // With no stack to mark it, a restore lasts as long as the events stay in private pools.
        let pool_of = |index| evidence.segments.of_event(index)?.pool;
        let in_pool = |&index: &usize| pool_of(index).is_some_and(|pool| pool.is_private());
        end = end.max((0..recording.events.len()).take_while(in_pool).count());
    }
    let is_cut = evidence.segments.start_bytes() > 0 && end > recording.first && at?.event <= end;
    let mut rest = is_cut.then(|| recording.clone())?;
    rest.first = end;
    Some(rest)
}

/// Pairs of an `alloc` event and the address that it may really have had, likeliest first.
///
/// A wrong address leaves the block's free unmatched, so that it looks like an initial block's.
fn corrections(evidence: &Evidence<'_>, failure: Option<Divergence>) -> Vec<(usize, u64)> {
    let events = &*evidence.recording.events;
    let mut first_uses = FxHashMap::default();
    for index in events.iter().positions(|event| event.action == Action::Alloc) {
        first_uses.entry(events[index].address).or_insert(index);
    }
    let was_used = |address, before| first_uses.get(&address).is_some_and(|&first| first < before);
    let mut suspects: Vec<_> =
        evidence.blocks.suspects.iter().copied().take(MAX_SUSPECTS).collect();
    // If the wrong address is an initial block's, that block goes unnoticed, and our allocator hands
    // out its address too early.
    if let Some(Difference::Event { computed: Some(computed), .. }) =
        failure.map(|at| at.difference)
    {
        let taken = computed.address.unwrap_or(0);
        let taken = taken..taken + computed.size_bytes;
        let hidden = first_uses.iter().filter(|(address, _)| taken.contains(address));
        suspects.extend(hidden.map(|(_, &index)| index).min());
    }
    // A block cannot be old if its address was allocated earlier. Its real `alloc` is then likely
    // a recent one of the same size, at an address that had not been used before.
    if let Some(old) = evidence.blocks.initial.iter().find(|old| was_used(old.address, old.seen)) {
        let is_like = |&index: &usize| {
            events[index].size_bytes == old.requested_bytes
                && first_uses.get(&events[index].address) == Some(&index)
        };
        suspects.extend((0..old.seen).rev().filter(is_like).take(4 * MAX_SUSPECTS));
    }
    let mut pairs = Vec::new();
    for suspect in suspects {
        let alloc = &events[suspect];
        for old in evidence.blocks.initial.iter().filter(|old| old.seen > suspect) {
            if (old.requested_bytes, old.stream) == (alloc.size_bytes, alloc.stream) {
                let could_be_old = old.segment.is_some() && !was_used(old.address, old.seen);
                pairs.push((could_be_old, old.seen - suspect, suspect, old.address));
            }
        }
    }
    pairs.into_iter().sorted().dedup().map(|(_, _, event, address)| (event, address)).collect()
}

/// Reads a history that looks complete forwards from an empty allocator, as far as it makes sense.
/// That finds a missing or wrong segment event, which undoing the history would misplace.
fn forwards_only(
    recording: &Recording<'_>,
    settings: &Settings,
    options: &Options,
) -> Option<Inference> {
    let first = recording.events.iter().find(|event| event.action != Action::Snapshot);
    first.filter(|event| event.is_growth())?;
    let mut forwards = recording.clone();
    forwards.final_state = None;
    if let Err(inconsistency) = Evidence::gather(&forwards, settings) {
        forwards.events = recording.events[..inconsistency.event].into();
    }
    let mut evidence = Evidence::gather(&forwards, settings).ok()?;
    evidence.segments.name_pools_by_address(recording.final_segments());
    let start = Start::new(&evidence);
    let walk = best_walk(&start, options).ok()?;
    let fault = evidence.blocks.inconsistency.as_ref();
    let is_sound = fault.is_none_or(|fault| is_decided_wrongly_by(walk.failure, fault));
    is_sound.then(|| Inference::new(&start, walk, options))
}
