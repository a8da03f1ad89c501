//! The one rule for whether settings are better than the recorded ones.

use std::cmp::Ordering;

use serde::Serialize;

use crate::search::{Candidate, DeviceReport};

/// A relative change below this counts as no change.
pub(super) const NOTABLE: f64 = 0.02;
/// A peak this many times the recorded one outweighs needing a little less.
const FAR_HIGHER: f64 = 1.25;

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
    /// How that compares with the recorded settings.
    pub effect: Effect,
}

fn effect(candidate: &Candidate, recorded: &Candidate) -> Effect {
    let ratio = |of: fn(&Candidate) -> u64| of(candidate) as f64 / of(recorded).max(1) as f64;
    let (need, peak) = (ratio(|it| it.min_capacity), ratio(|it| it.peak_reserved));
    let rank = |it: &Candidate| (it.fits, it.fits && !it.borderline);
    // A run that fails peaks at whatever size it was given.
    let both_fit = candidate.fits && recorded.fits;
    match rank(candidate).cmp(&rank(recorded)) {
        _ if candidate == recorded => Effect::Recorded,
        Ordering::Greater => Effect::Better,
        Ordering::Less => Effect::Worse,
        _ if both_fit && peak > FAR_HIGHER => Effect::Worse,
        _ if need < 1.0 - NOTABLE => Effect::Better,
        _ if need > 1.0 + NOTABLE => Effect::Worse,
        _ if both_fit && peak < 1.0 - NOTABLE => Effect::Better,
        _ if both_fit && peak > 1.0 + NOTABLE => Effect::Worse,
        _ => Effect::Same,
    }
}

/// Whether the best settings are better than the recorded ones on any device.
pub(super) fn is_worth_changing(devices: &[DeviceReport]) -> bool {
    devices.iter().any(|device| effect(device.best(), &device.recorded) == Effect::Better)
}

/// The candidates of one of the `devices` with their effects, best first.
pub(crate) fn remedies(devices: &[DeviceReport], device: &DeviceReport) -> Vec<Remedy> {
    let (recorded, is_worth_changing) = (&device.recorded, is_worth_changing(devices));
    let remedy = |outcome: &Candidate| {
        let effect = match effect(outcome, recorded) {
            // The best candidate gains nothing and this one ranks lower, so its gain is only noise.
            Effect::Better if !is_worth_changing => Effect::Same,
            effect => effect,
        };
        Remedy { outcome: outcome.clone(), effect }
    };
    let unlisted = (!device.candidates.contains(recorded)).then_some(recorded);
    device.candidates.iter().chain(unlisted).map(remedy).collect()
}
