//! Joins error messages to the failures in a snapshot that they report.

use super::cause::Figures;
use super::log::Form;
use super::oom::Oom;
use crate::job::Size;

/// How far a size in a message can be from the real one: half of its last digit, and a little.
fn rounding_bytes(bytes: u64) -> u64 {
    if bytes > 1 << 30 { 6 << 20 } else { 8 << 10 }
}

fn is_same_failure(message: &Oom, recorded: &Figures) -> bool {
    let message = &message.figures;
    let is_near = |told: u64, real: u64| told.abs_diff(real) <= 3 * rounding_bytes(real);
    let told_bytes = message.segment.or(message.requested);
    let has_size = told_bytes.zip(recorded.segment).is_some_and(|(told, real)| is_near(told, real));
    let state = message.reserved().zip(recorded.reserved());
    has_size && state.is_none_or(|(told, real)| is_near(told, real))
}

/// Gives one device's failures what only a message or a flag can say, and judges them. Marks the
/// messages that it used.
pub(super) fn complete(
    ooms: &mut [Oom],
    messages: &[Oom],
    used: &mut [bool],
    given_limit: Option<u64>,
) {
    let mut told_limit = None;
    for oom in ooms.iter_mut() {
        let mut best: Option<&Oom> = None;
        for (message, used) in messages.iter().zip(used.iter_mut()) {
            if matches!(message.form, Form::Native | Form::Warning)
                && is_same_failure(message, &oom.figures)
            {
                *used = true;
                let fit = |it: &Oom| (it.figures.allocated.is_some(), it.device == oom.device);
                best = best.filter(|best| fit(best) >= fit(message)).or(Some(message));
            }
        }
        let Some(Oom { figures: told, rank, .. }) = best else { continue };
        oom.rank = rank.or(oom.rank);
        oom.figures.total = oom.figures.total.or(told.total);
        oom.figures.outside_pytorch = told.outside_pytorch;
        oom.figures.other_processes = told.other_processes;
        if oom.has_noted_size {
            continue;
        }
        if told.allocated.is_some() && told.limit.is_none() {
            (oom.figures.limit, oom.limit_range) = (None, None);
        }
        told_limit = told.limit.map(|limit| sharpened(limit, oom.limit_range)).or(told_limit);
    }
    for oom in ooms {
        // A limit under which this history cannot have happened is a question for the remedies.
        let range = oom.limit_range;
        let fits = |&limit: &u64| range.is_none_or(|[low, high]| (low..=high).contains(&limit));
        if let Some(limit) =
            given_limit.map(|limit| sharpened(limit, range)).filter(fits).or(told_limit)
            && !oom.has_noted_size
        {
            (oom.figures.limit, oom.limit_range) = (Some(limit), None);
        }
        oom.judge();
    }
}

/// The size that a message gives, less what its rounding may have added.
pub(super) fn told_size(oom: &Oom) -> Option<Size> {
    if oom.has_noted_size {
        return None;
    }
    let figures = &oom.figures;
    let least = |bytes: u64| {
        if oom.form == Form::Snapshot && oom.figures.total.is_none() {
            bytes
        } else {
            bytes.saturating_sub(rounding_bytes(bytes))
        }
    };
    let limit = figures.limit.filter(|_| oom.limit_range.is_none()).map(least);
    let capacity = figures.reserved().zip(figures.free).map(|(reserved, free)| reserved + free);
    Size::given(capacity.filter(|_| oom.form == Form::Native && limit.is_none()), limit)
}

/// A message's limit is rounded, and the events may show that it was rounded too far.
fn sharpened(limit_bytes: u64, range: Option<[u64; 2]>) -> u64 {
    let inside = range.map_or(limit_bytes, |[low, high]| limit_bytes.clamp(low, high));
    if inside.abs_diff(limit_bytes) <= rounding_bytes(limit_bytes) { inside } else { limit_bytes }
}
