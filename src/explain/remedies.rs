//! The settings that were tried on a recording, and which of them to use.

use serde::Serialize;

use super::oom::Oom;
use super::wording::{NEED_LESS, mib_range};
use crate::job::{Place, Size, SizeSource};
use crate::text::{Mebibytes, grouped};
use crate::tune::{self, Candidate};
use crate::whatif::DRIVER_POOL_ERROR;

/// A change of less than this share is no change.
const NOTABLE: f64 = 0.02;
const GREEDY: f64 = 1.25;
const LATER_STEPS: &str = " The recording ends at the failure, so later steps may need more.";

/// How a remedy compares with the recorded settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Effect {
    /// It fits where they do not, or needs less.
    Better,
    /// It makes no real difference.
    Same,
    /// It fails where they fit, needs more, or peaks far higher.
    Worse,
    /// These are the recorded settings.
    Recorded,
}

/// One settings string, tried on the recorded requests.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Remedy {
    /// How it did.
    #[serde(flatten)]
    pub outcome: Candidate,
    /// What that comes to.
    pub effect: Effect,
}

/// What the remedies were tried under.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Trial {
    /// The device whose results are listed.
    #[serde(flatten)]
    pub place: Place,
    /// The size of the device.
    pub size: Size,
    /// The line that applies the first remedy, if that is worth doing.
    pub command: Option<String>,
    /// What vramsim's own allocator would do. It is no remedy, since PyTorch does not have it.
    pub compact: Option<Candidate>,
    /// What limits the results, in sentences.
    pub caveats: Vec<String>,
}

fn effect(candidate: &Candidate, recorded: &Candidate) -> Effect {
    let ratio = |of: fn(&Candidate) -> u64| of(candidate) as f64 / of(recorded).max(1) as f64;
    let (need, peak) = (ratio(|it| it.min_capacity), ratio(|it| it.peak_reserved));
    let rank = |it: &Candidate| (it.fits, it.fits && !it.borderline);
    let is_peak_telling = candidate.fits && recorded.fits;
    match rank(candidate).cmp(&rank(recorded)) {
        _ if candidate == recorded => Effect::Recorded,
        std::cmp::Ordering::Greater => Effect::Better,
        std::cmp::Ordering::Less => Effect::Worse,
        // Needing a little less is no gain for a job that then holds on to far more.
        _ if is_peak_telling && peak > GREEDY => Effect::Worse,
        _ if need < 1.0 - NOTABLE => Effect::Better,
        _ if need > 1.0 + NOTABLE => Effect::Worse,
        _ if is_peak_telling && peak < 1.0 - NOTABLE => Effect::Better,
        _ if is_peak_telling && peak > 1.0 + NOTABLE => Effect::Worse,
        _ => Effect::Same,
    }
}

pub(super) fn ranked(device: &tune::DeviceReport) -> Vec<Remedy> {
    let recorded = &device.recorded;
    let unlisted = (!device.candidates.contains(recorded)).then_some(recorded);
    let remedy = |outcome: &Candidate| Remedy {
        outcome: outcome.clone(),
        effect: effect(outcome, recorded),
    };
    device.candidates.iter().chain(unlisted).map(remedy).collect()
}

pub(super) fn name(conf: &str) -> &str {
    if conf.is_empty() { "no settings" } else { conf }
}

/// Whether the best remedy gets past a recorded failure with too little room for the job to finish.
pub(super) fn is_narrow(device: &tune::DeviceReport) -> bool {
    let is_near =
        |bound_bytes: u64| device.best().min_capacity as f64 > bound_bytes as f64 * (1.0 - NOTABLE);
    device.recording_cut_short
        && device.best().fits
        && device.size.bound_bytes().is_some_and(is_near)
}

/// What to say if vramsim's allocator gets the job through and no setting of PyTorch's is sure to.
pub(super) fn advise_compact(report: &tune::Report, device: &tune::DeviceReport) -> Option<String> {
    let is_sure = |it: &Candidate| it.fits && !it.borderline && !it.estimate;
    let devices = || report.devices.iter();
    let is_needed = devices().any(|device| !device.recorded.fits && !is_sure(device.best()));
    let helps = devices().all(|device| device.compact.as_ref().is_some_and(is_sure));
    let compact = device.compact.as_ref().filter(|_| is_needed && helps)?;
    let verb = if device.cut.is_some() { "gets past this point" } else { "fits" };
    Some(format!(
        "Run on vramsim's allocator: call vramsim.install() before the job uses CUDA. The job then \
         needs {}, and {verb}.",
        Mebibytes(compact.min_capacity)
    ))
}

/// What to do about the settings, and whether that means changing them.
pub(super) fn advise(
    report: &tune::Report,
    device: &tune::DeviceReport,
    failure: Option<&Oom>,
) -> (String, bool) {
    let (best, recorded) = (device.best(), &device.recorded);
    let (needs, needed) = (Mebibytes(best.min_capacity), Mebibytes(recorded.min_capacity));
    let (name, bound) = (name(&best.conf), device.size.bound_bytes());
    let gains =
        |device: &tune::DeviceReport| effect(device.best(), &device.recorded) == Effect::Better;
    let all_fitted = report.devices.iter().all(|device| device.recorded.fits);
    let limit_range = failure
        .and_then(|oom| oom.limit_range)
        .filter(|_| device.size.source == SizeSource::Recording);
    let later = if device.recording_cut_short { LATER_STEPS } else { "" };
    let given = bound.filter(|_| device.size.source == SizeSource::Given).map(Mebibytes);
    let verb = match (all_fitted, device.cut) {
        (true, Some(_)) => "gets past this point",
        (true, None) => "fits",
        (false, _) => "would not fit",
    };
    let as_it_is = given
        .filter(|_| all_fitted || failure.is_none())
        .map(|bound| format!("As it is, the job {verb} in {bound}. "));
    let is_within_error = |bound: Mebibytes| {
        best.estimate && needs.0 as f64 * (1.0 + DRIVER_POOL_ERROR) > bound.0 as f64
    };
    let (text, is_change) = match (bound.map(Mebibytes), limit_range) {
        (_, Some(range)) if !report.fits && best.min_capacity <= range[1] && best != recorded => {
            let range = mib_range(range);
            let text = format!(
                "Try {name}. The job then needs {needs} instead of {needed}, and the snapshot shows only \
                 that the limit is {range}: pass the error text too, or --limit, for a sure answer.{later}"
            );
            (text, true)
        }
        (Some(bound), _) if !report.fits => {
            let in_use = Mebibytes(device.peak_requested);
            let why = if device.peak_requested > limit_range.map_or(bound.0, |range| range[1]) {
                format!(
                    "No setting can help: the tensors alone need {in_use}, and there is {}.",
                    limit_range.map_or(bound.to_string(), mib_range)
                )
            } else {
                format!("No setting that was tried fits in {bound}: with {name} it needs {needs}.")
            };
            (format!("{why} {NEED_LESS}"), false)
        }
        (Some(bound), _) if !all_fitted && is_within_error(bound) => {
            let text = format!(
                "No setting is sure to fit in {bound}: only {name} might, by a rough estimate. {NEED_LESS}"
            );
            (text, false)
        }
        (Some(bound), _) if !all_fitted => {
            let is_sure = !(best.borderline || best.estimate);
            let doubt = if !is_sure {
                "probably "
            } else if is_narrow(device) {
                "only just "
            } else {
                ""
            };
            let spare = grouped(bound.0.saturating_sub(best.min_capacity) >> 20);
            let verb = if device.cut.is_some() { "gets past this point" } else { "fits" };
            (
                format!(
                    "Use {name}. The job then {doubt}{verb}, with {spare} MiB to spare: it needs {needs} instead of {needed}.{later}"
                ),
                true,
            )
        }
        _ if report.devices.iter().any(gains) => {
            let (peak, was) = (Mebibytes(best.peak_reserved), Mebibytes(recorded.peak_reserved));
            (
                format!(
                    "Use {name}. The job then peaks at {peak} instead of {was}, and fits in {needs} instead of {needed}.{later}"
                ),
                true,
            )
        }
        _ => (
            format!(
                "Keep the settings: none that was tried does better. The job needs {needed}.{later}"
            ),
            false,
        ),
    };
    (as_it_is.unwrap_or_default() + &text, is_change)
}
