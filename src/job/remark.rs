//! Advice and caveats as an answer lists them.

use serde::Serialize;

use super::Place;
use crate::caveat::Caveat;

/// A caveat or a piece of advice as an answer lists it: with its sentence and its device.
#[derive(Clone, Debug, derive_more::Display, PartialEq, Serialize)]
#[display("{text}")]
#[non_exhaustive]
pub struct Remark<T> {
    /// Its kind and its numbers.
    #[serde(flatten)]
    pub value: T,
    /// Its sentence.
    pub text: String,
    /// The device, unless it is about the whole job.
    #[serde(flatten)]
    pub place: Option<Place>,
}

pub(crate) fn remarks<T: std::fmt::Display>(
    values: impl IntoIterator<Item = T>,
    place: Option<&Place>,
) -> Vec<Remark<T>> {
    let remark = |value: T| Remark { text: value.to_string(), value, place: place.cloned() };
    values.into_iter().map(remark).collect()
}

/// Each device's caveats, with those about the whole job listed once.
pub(crate) fn remarks_by_device<'a>(
    devices: impl Iterator<Item = (&'a Place, &'a [Caveat])>,
) -> Vec<Remark<Caveat>> {
    let mut all = Vec::new();
    for (index, (place, caveats)) in devices.enumerate() {
        let (of_job, own): (Vec<_>, Vec<_>) =
            caveats.iter().cloned().partition(Caveat::is_about_job);
        all.extend(remarks(of_job.into_iter().filter(|_| index == 0), None));
        all.extend(remarks(own, Some(place)));
    }
    all
}
