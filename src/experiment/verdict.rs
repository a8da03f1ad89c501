//! Whether a job fits, and how sure that is. Every command takes its answer from here.

use derive_more::Display;
use serde::Serialize;
use vramsim_core::{Result, SizeClass};
use vramsim_replay::Step;
use vramsim_traces::MAX_DEVICE_BYTES;

use super::{DRIVER_POOL_ERROR, Experiment, Outcomes};
use crate::job::Gap;

/// Whether a job fits, as every command says it. Best first.
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Verdict {
    /// No request fails in any trial, and the recording is whole.
    #[display("yes")]
    Fits,
    /// The same, up to the end of a recording that is cut short.
    #[display("so far")]
    FitsSoFar,
    /// A request fails in a minority of the trials, or an estimate leaves little room.
    #[display("probably")]
    ProbablyFits,
    /// The recorded requests fit, but the recording lacks some of the job.
    #[display("maybe")]
    MayFit,
    /// Requests fail, but only ones that the job can do without.
    #[display("may survive")]
    MaySurvive,
    /// A request fails in most of the trials, or for a reason that the whole job may not have.
    #[display("unlikely")]
    ProbablyFails,
    /// A request fails in every trial.
    #[display("no")]
    Fails,
}

/// A verdict, and the parts that it is made of.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Judgement {
    pub verdict: Verdict,
    /// Whether the recorded requests fit.
    pub fits: bool,
    /// Whether that is a close call.
    pub is_close: bool,
    /// Whether the real job may do the opposite, for that reason or for want of a whole recording.
    pub borderline: bool,
}

impl Experiment<'_> {
    pub fn judge(&self, outcomes: &Outcomes) -> Result<Judgement> {
        let (fits, gaps) = (outcomes.fits(), &self.run.gaps);
        let could_fit = self.could_fit();
        let is_close = outcomes.disagree() || could_fit && self.is_within_error(fits)?;
        let is_in_doubt = match fits {
            true => Gap::before_end(gaps).is_some(),
            // The whole job would not have come to the same blocks, or not in the same places.
            false => {
                let differs = gaps.iter().any(|gap| matches!(gap, Gap::Start | Gap::SkippedWork));
                differs && could_fit && !outcomes.is_as_recorded
            }
        };
        let borderline = is_close || is_in_doubt;
        let verdict = match fits {
            true if is_in_doubt => Verdict::MayFit,
            true if is_close => Verdict::ProbablyFits,
            true if self.run.is_cut_short() => Verdict::FitsSoFar,
            true => Verdict::Fits,
            false if self.may_survive(outcomes)? => Verdict::MaySurvive,
            false if borderline => Verdict::ProbablyFails,
            false => Verdict::Fails,
        };
        Ok(Judgement { verdict, fits, is_close, borderline })
    }

    /// Whether requests fail although there is memory for them. Each expandable segment reserves
    /// addresses for more than the whole device, and a process has only so many.
    pub fn is_out_of_addresses(&self, outcomes: &Outcomes) -> bool {
        if outcomes.fits() || !self.settings.expandable_segments() || self.is_estimate() {
            return false;
        }
        let sizes = self.program.entries.iter().filter_map(|entry| match entry.step {
            Step::Allocate { size_bytes, .. } => Some(size_bytes),
            _ => None,
        });
        let held = self.program.start.iter().flat_map(|segment| segment.layout.requested_sizes());
        let sizes = sizes.chain(held.map(|(_, size_bytes)| size_bytes));
        let size_bytes = self.size.bound_bytes().unwrap_or(u64::MAX).min(MAX_DEVICE_BYTES);
        // Twice over, for the rounding to a size class and to pages.
        let page_bytes = self.settings.page_bytes(SizeClass::Large);
        let growth_bytes = sizes.fold(page_bytes, u64::max).saturating_mul(2);
        self.could_fit() && outcomes.peak_bytes().saturating_add(growth_bytes) < size_bytes
    }

    /// Whether the only requests that fail are ones that the recorded job went on without, or that
    /// seem to be a search for a workspace.
    fn may_survive(&self, outcomes: &Outcomes) -> Result<bool> {
        let (run, (seed, typical)) = (self.run, outcomes.typical());
        let is_optional = |event: &usize| {
            run.survived_failures.contains(event) || run.possible_searches.contains(event)
        };
        let so_far = run.fatal_oom.is_none() && typical.failures.iter().all(is_optional);
        if !(so_far && self.stops_at_failure) {
            return Ok(so_far);
        }
        let mut trial = self.trial(seed, self.size);
        trial.most_failures = self.most_failures();
        Ok(trial.run(&self.program)?.failures.iter().all(is_optional))
    }

    /// Whether the answer is an estimate that its own error could overturn.
    fn is_within_error(&self, fits: bool) -> Result<bool> {
        let Some(size_bytes) = self.size.bound_bytes() else { return Ok(false) };
        let factor = (1.0 + DRIVER_POOL_ERROR).powi(if fits { -1 } else { 1 });
        let other_bytes = (size_bytes as f64 * factor) as u64;
        Ok(self.is_estimate() && self.peak_within(other_bytes, 0..1)?.is_some() != fits)
    }
}
