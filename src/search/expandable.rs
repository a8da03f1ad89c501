//! The one setting that is tried on edited requests, which `tune` cannot search.

use super::space::EXPANDABLE;
use crate::experiment::Experiment;
use crate::job::{AllocatorKind, JobError};

/// Whether the requests surely fit if PyTorch's settings are replaced by expandable segments.
pub(crate) fn fits_with_expandable(experiment: &Experiment<'_>) -> Result<bool, JobError> {
    let Experiment { run, settings, program, size, .. } = experiment;
    let is_of_pytorch =
        run.allocator == AllocatorKind::Pytorch && settings.backend().is_in_pytorch();
    if !experiment.could_fit() || !is_of_pytorch || settings.expandable_segments() {
        return Ok(false);
    }
    let mut other = Experiment::new(run, Some(EXPANDABLE), *size)?;
    other.stops_at_failure = true;
    other.edit().clone_from(program);
    other.drop_switches();
    let outcomes = other.outcomes(other.full_trials())?;
    Ok(outcomes.fitting() == outcomes.count())
}
