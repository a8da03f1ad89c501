//! The settings that were tried, as `explain` lists them.

use serde::Serialize;

use crate::search::{Candidate, DeviceReport, Effect};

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

/// A device's candidates with their effects, best first.
pub(crate) fn remedies(device: &DeviceReport) -> Vec<Remedy> {
    let is_listed = device.effects.contains(&Effect::Recorded);
    let unlisted = (!is_listed).then_some((&device.recorded, &Effect::Recorded));
    let all = device.candidates.iter().zip(&device.effects).chain(unlisted);
    all.map(|(outcome, &effect)| Remedy { outcome: outcome.clone(), effect }).collect()
}
