//! Joins the remedies for a known message or traceback to those that the numbers suggest.

use super::Advice;
use crate::oom::{Cause, Oom};

/// `by_cause` is the advice for each of the failure's causes, the main one first.
pub(super) fn with_known_remedies(
    by_cause: impl Iterator<Item = (Cause, Advice)>,
    oom: &Oom,
) -> Vec<Advice> {
    let (known, figures) = (&oom.known, &oom.figures);
    let remedy = |(about, sentence)| Advice::KnownRemedy { about, sentence };
    // For these the numbers say only "need less", and a traceback says how.
    let is_general = |cause| matches!(cause, Cause::Full | Cause::TooLarge | Cause::Incomplete);
    let is_replaced = |cause| known.is_whole() || known.has_context() && is_general(cause);
    let adapted = |(_, advice)| match advice {
        Advice::SetExpandable | Advice::TryExpandable | Advice::UpgradeForExpandable => {
            known.fragmentation_remedy(figures).map_or(advice, remedy)
        }
        _ => advice,
    };
    let mut advice: Vec<_> =
        by_cause.filter(|&(cause, _)| !is_replaced(cause)).map(adapted).collect();
    let leads = is_general(oom.cause) || known.blames_engine(figures, oom.cause);
    let at = if leads { 0 } else { advice.len().min(1) };
    advice.splice(at..at, known.remedies(figures).into_iter().map(remedy));
    advice
}
