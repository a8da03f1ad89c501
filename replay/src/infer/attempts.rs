//! Infers from the file as it stands and, where that fails, from likely repairs of it.
//!
//! A fault in a history spoils what is worked out backwards from its end, so the allocator can
//! disagree long before the fault. A repair only serves to find the program: the run that follows
//! is compared with the file as it is, and so diverges where the fault lies.

use rustc_hash::FxHashMap;
use vramsim_core::{Action, Settings};
use vramsim_traces::TraceEvent;

use super::memory::{is_growth, is_release};
use super::search::{MAX_WALKED_EVENTS, best_guess};
use super::start::Start;
use super::{Contradiction, Evidence, Inference};
use crate::compare::{Difference, Divergence};
use crate::recording::Recording;
use crate::{Options, ReplayError};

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
    let reach = |inference: &Inference| inference.failure.map_or(usize::MAX, |at| at.event);
    let reached = attempt.as_ref().ok().map(reach);
    if reached == Some(usize::MAX) {
        return attempt;
    }
    let forwards = forwards_only(recording, settings, options);
    let is_further =
        |forwards: &Inference| forwards.failure.is_some() && Some(reach(forwards)) > reached;
    forwards.filter(is_further).map_or(attempt, Ok)
}

fn as_it_stands(
    recording: &Recording<'_>,
    settings: &Settings,
    options: &Options,
) -> Result<Inference, ReplayError> {
    // A first event that completes a free is usually the second half of a prompt one.
    let is_half_a_free =
        recording.skipped.is_none() && recording.events[0].action == Action::FreeCompleted;
    let evidence = Evidence::gather(recording, settings, usize::from(is_half_a_free))?;
    let (start, overlap) = Start::new(&evidence);
    let contradiction = evidence.blocks.contradiction.clone().or(overlap);
    let (guess, walk) = match (best_guess(&evidence, &start, options), &contradiction) {
        (Err(_), Some(contradiction)) => return Err(contradiction.clone().into()),
        (found, _) => found?,
    };
    if (walk.failure.is_some() || contradiction.is_some())
        && let Some(repaired) = without_cut_call(&evidence, walk.failure, options)
            .or_else(|| with_one_address_corrected(&evidence, walk.failure, options))
    {
        // What was matched is the repair, and not the file.
        return Ok(Inference { proof: None, ..repaired });
    }
    match contradiction {
        Some(contradiction) if !is_decided_wrongly_by(walk.failure, &contradiction) => {
            Err(contradiction.into())
        }
        _ => Ok(evidence.conclude(&start, &guess, walk, options)),
    }
}

/// Whether one of the allocator's own decisions differs no later than the contradiction.
fn is_decided_wrongly_by(failure: Option<Divergence>, contradiction: &Contradiction) -> bool {
    failure.is_some_and(|failure| {
        let Difference::Event { recorded: Some(recorded), .. } = failure.difference else {
            return false;
        };
        let is_free = matches!(recorded.action, Action::FreeRequested | Action::FreeCompleted);
        !is_free && failure.event <= contradiction.event
    })
}

fn exactly(
    recording: &Recording<'_>,
    settings: &Settings,
    first: usize,
    options: &Options,
) -> Option<Inference> {
    let evidence = Evidence::gather(recording, settings, first).ok()?;
    let ((start, None), None) = (Start::new(&evidence), &evidence.blocks.contradiction) else {
        return None;
    };
    let (guess, walk) = best_guess(&evidence, &start, options).ok()?;
    walk.failure.is_none().then(|| evidence.conclude(&start, &guess, walk, options))
}

/// A full ring can cut a call in two. Its tail cannot be computed, so the history starts after it.
fn without_cut_call(
    evidence: &Evidence<'_>,
    failure: Option<Divergence>,
    options: &Options,
) -> Option<Inference> {
    let recording = evidence.recording;
    let is_tail = |event: &&TraceEvent| {
        is_release(event)
            || event.action == Action::FreeCompleted
            || recording.has_restore_stack(event)
    };
    let mut end = recording.events.iter().take_while(is_tail).count();
    if evidence.has_unmarked_restores {
        // Without its frame, a restore's tail is known by the pool that it stays in.
        let pool_of = |index| evidence.memory.lives[evidence.memory.home(index)?].pool;
        let in_pool = |&index: &usize| pool_of(index).is_some_and(|pool| pool.is_private());
        end = end.max((0..recording.events.len()).take_while(in_pool).count());
    }
    let is_cut = evidence.memory.start_bytes() > 0 && end > evidence.first && failure?.event <= end;
    is_cut.then(|| exactly(recording, evidence.settings, end, options))?
}

/// One wrong `alloc` address leaves its free without a block, which then passes for an old one.
fn with_one_address_corrected(
    evidence: &Evidence<'_>,
    failure: Option<Divergence>,
    options: &Options,
) -> Option<Inference> {
    let recording = evidence.recording;
    let affordable = (MAX_WALKED_EVENTS / recording.events.len() / 4).clamp(2, MAX_CORRECTIONS);
    corrections(evidence, failure).into_iter().take(affordable).find_map(|(event, address)| {
        let mut corrected = recording.clone();
        corrected.events.to_mut()[event].address = address;
        exactly(&corrected, evidence.settings, evidence.first, options)
    })
}

/// Pairs of an `alloc` event and the address that it may really have had, likeliest first.
fn corrections(evidence: &Evidence<'_>, failure: Option<Divergence>) -> Vec<(usize, u64)> {
    let events = &*evidence.recording.events;
    let mut first_uses = FxHashMap::default();
    for (index, event) in
        events.iter().enumerate().filter(|(_, event)| event.action == Action::Alloc)
    {
        first_uses.entry(event.address).or_insert(index);
    }
    let was_used = |address, before| first_uses.get(&address).is_some_and(|&first| first < before);
    let mut suspects: Vec<_> =
        evidence.blocks.suspects.iter().copied().take(MAX_SUSPECTS).collect();
    // A block moved onto an old one hides it, so the allocator takes that address too early.
    if let Some(Difference::Event { computed: Some(computed), .. }) =
        failure.map(|at| at.difference)
    {
        let taken = computed.address.unwrap_or(0);
        let hidden = first_uses
            .iter()
            .filter(|&(&address, _)| (taken..taken + computed.size_bytes).contains(&address));
        suspects.extend(hidden.map(|(_, &index)| index).min());
    }
    // Or it is the first at its address, shortly before the free of a block that cannot be old.
    for old in evidence.blocks.old.iter().filter(|old| was_used(old.address, old.seen)).take(1) {
        let is_like = |&index: &usize| {
            events[index].size_bytes == old.requested_bytes
                && first_uses.get(&events[index].address) == Some(&index)
        };
        suspects.extend((0..old.seen).rev().filter(is_like).take(4 * MAX_SUSPECTS));
    }
    let mut pairs = Vec::new();
    for suspect in suspects {
        let alloc = &events[suspect];
        for old in evidence.blocks.old.iter().filter(|old| old.seen > suspect) {
            if (old.requested_bytes, old.stream) == (alloc.size_bytes, alloc.stream) {
                let could_be_old = old.home.is_some() && !was_used(old.address, old.seen);
                pairs.push((could_be_old, old.seen - suspect, suspect, old.address));
            }
        }
    }
    pairs.sort_unstable();
    pairs.dedup();
    pairs.into_iter().map(|(_, _, event, address)| (event, address)).collect()
}

/// Reads a history that looks complete forwards from an empty allocator, as far as it makes sense.
/// That finds a missing or wrong segment event, which undoing the history would misplace.
fn forwards_only(
    recording: &Recording<'_>,
    settings: &Settings,
    options: &Options,
) -> Option<Inference> {
    recording
        .events
        .iter()
        .find(|event| event.action != Action::Snapshot)
        .filter(|event| is_growth(event))?;
    let mut forwards = recording.clone();
    forwards.final_state = None;
    if let Err(contradiction) = Evidence::gather(&forwards, settings, 0) {
        forwards.events = recording.events[..contradiction.event].into();
    }
    let mut evidence = Evidence::gather(&forwards, settings, 0).ok()?;

    evidence.memory.name_pools_by_address(recording.final_segments());
    let (start, _) = Start::new(&evidence);
    let (guess, walk) = best_guess(&evidence, &start, options).ok()?;
    let is_sound = evidence
        .blocks
        .contradiction
        .as_ref()
        .is_none_or(|at| is_decided_wrongly_by(walk.failure, at));
    is_sound.then(|| evidence.conclude(&start, &guess, walk, options))
}
