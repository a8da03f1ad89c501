//! Finds how each request grows with the batch, from recordings at several batches.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::Sample;
use super::align::{Alignment, Side, align};
use super::requests::{Request, given_sizes, requests_of};
use super::scaled_job::SizeModels;
use super::size_model::{Point, SizeModel, Support};
use crate::caveat::{Caveat, that_hold};
use crate::job::JobError;

/// Recordings of one program are alike in over 95% of their requests.
const LEAST_ALIKE: f64 = 0.8;
/// In one model, weights, gradients and most activations keep their size or follow the batch exactly.
const LEAST_EXACT: f64 = 0.2;
/// In any real job, more than this share of the sizes that grow do so in proportion to the batch.
const LEAST_PROPORTIONAL: f64 = 0.05;
/// If more than this share of the inexactly fitted bytes is erratic, all of them are treated so.
const MOST_ERRATIC: f64 = 0.1;
/// A workspace is freed within this many entries of its request.
const WORKSPACE_ENTRIES: usize = 8;
/// A share of all bytes that is too small to warn of.
const NEGLIGIBLE: f64 = 0.02;

/// The sample to scale: that of the largest batch, unless another runs on well beyond it.
pub(super) fn template(samples: &[Sample<'_>]) -> usize {
    let length = |sample: &Sample<'_>| sample.run.program().entries.len();
    let is_whole = |sample: &Sample<'_>| sample.run.fatal_oom.is_none();
    let has_whole = samples.iter().any(is_whole);
    let is_eligible = |sample: &Sample<'_>| is_whole(sample) || !has_whole;
    let longest = samples.iter().filter(|it| is_eligible(it)).map(length).max().unwrap_or(0);
    samples.iter().rposition(|it| is_eligible(it) && length(it) * 10 >= longest * 9).unwrap_or(0)
}

/// `samples` rise by batch.
pub(super) fn models(
    samples: &[Sample<'_>],
    template: usize,
) -> Result<(SizeModels, Vec<Caveat>), JobError> {
    let requests: Vec<_> = samples.iter().map(|sample| requests_of(sample.run)).collect();
    let side = |index: usize| Side { batch: samples[index].batch, requests: &requests[index] };
    let own = side(template);
    let (mut points, mut covered) = (vec![Vec::new(); own.requests.len()], 0);
    for index in 0..samples.len() {
        let other = side(index);
        let partners = if index == template {
            (0..own.requests.len()).map(Some).collect()
        } else {
            let alignment = align(own, other);
            check_one_program(own, other, &alignment)?;
            covered = covered.max(alignment.covered);
            alignment.partners
        };
        for (points, partner) in points.iter_mut().zip(partners) {
            points.extend(partner.map(|at| Point::new(other.batch, other.requests[at].size_bytes)));
        }
    }
    let mut found: Vec<_> = points.iter().map(|points| SizeModel::through(points)).collect();
    let erratic_share = pool_erratic(own, &points, &mut found);
    let unseen_share = share_of(own.requests, |index| found[index].is_none());
    let mut caveats = that_hold([
        (erratic_share > NEGLIGIBLE, Caveat::SizesFollowData { share: erratic_share }),
        (unseen_share > NEGLIGIBLE, Caveat::UnmatchedRequests { share: unseen_share }),
    ]);
    if !found.iter().flatten().any(|(model, _)| model.grows() && model.is_proportional()) {
        caveats.push(Caveat::NothingProportional);
    }
    let is_estimate = !caveats.is_empty();
    let known = Known::new(own, &found);
    let model_for = |(index, request): (usize, &Request)| {
        let model = found[index].map(|(model, _)| model);
        (request.made_at, model.unwrap_or_else(|| known.for_unmatched(request, index >= covered)))
    };
    let models = SizeModels {
        requests: own.requests.iter().enumerate().map(model_for).collect(),
        given: given_models(samples, template, &known),
        is_estimate,
    };
    Ok((models, caveats))
}

fn check_one_program(own: Side<'_>, other: Side<'_>, found: &Alignment) -> Result<(), JobError> {
    let (low, high) = (own.batch.min(other.batch), own.batch.max(other.batch));
    let refuse = |why: String| {
        Err(JobError::BadQuestion(format!("the recordings at batch {low} and {high} {why}")))
    };
    let advice = "record the same code and model twice from the start, changing only the batch";
    let (alike, exact) = (found.alike * 100.0, found.exact * 100.0);
    if found.alike < LEAST_ALIKE {
        return refuse(format!(
            "are not of one program: only {alike:.0}% of their requests line up; {advice}"
        ));
    }
    let pairs = own.requests.iter().zip(&found.partners);
    let pairs = pairs.filter_map(|(request, &at)| Some((request, &other.requests[at?])));
    let surplus: i128 =
        pairs.clone().map(|(a, b)| i128::from(a.size_bytes) - i128::from(b.size_bytes)).sum();
    if surplus == 0 {
        return refuse("ask for the same sizes, so nothing follows the batch".to_owned());
    }
    if (surplus > 0) != (own.batch > other.batch) {
        return refuse("are the wrong way round: the larger batch asks for less".to_owned());
    }
    let sizes = pairs.map(|(a, b)| [a.size_bytes, b.size_bytes]);
    let sizes = sizes.map(|[a, b]| if own.batch < other.batch { [a, b] } else { [b, a] });
    if let Some([first, second]) = other_batches([low, high], sizes) {
        return refuse(format!(
            "contradict those batches: their sizes grow as from batch {first} to {second}, and not \
             as from {low} to {high}; check the batch that each was made at"
        ));
    }
    if found.exact < LEAST_EXACT {
        return refuse(format!(
            "are not of one program: only {exact:.0}% of their sizes stay the same or follow the \
             batch, as if the model had changed; {advice}"
        ));
    }
    Ok(())
}

/// The batches that pairs of sizes show, if next to none follows the stated ones and most follow
/// those. One of the two is taken to be right.
fn other_batches([low, high]: [u64; 2], sizes: impl Iterator<Item = [u64; 2]>) -> Option<[u64; 2]> {
    let (mut growing, mut votes) = (0, BTreeMap::<[u64; 2], usize>::new());
    for [small, large] in sizes.filter(|&[small, large]| 0 < small && small < large) {
        let scaled = |batch: u64, by: u64, over: u64| {
            let product = u128::from(batch) * u128::from(by);
            u64::try_from(product / u128::from(over))
                .ok()
                .filter(|_| product % u128::from(over) == 0)
        };
        let shown = scaled(low, large, small).map(|second| [low, second]);
        let shown = shown.or(scaled(high, small, large).map(|first| [first, high]));
        shown.into_iter().for_each(|batches| *votes.entry(batches).or_default() += 1);
        growing += 1;
    }
    let share = |votes: usize| votes as f64 / f64::from(growing);
    let is_confirmed = share(votes.remove(&[low, high]).unwrap_or(0)) > LEAST_PROPORTIONAL;
    let (batches, most) = votes.into_iter().max_by_key(|&(_, votes)| votes)?;
    (!is_confirmed && share(most) > 0.5).then_some(batches)
}

fn share_of(requests: &[Request], is_counted: impl Fn(usize) -> bool) -> f64 {
    let bytes = |index: usize| requests[index].size_bytes as f64;
    let all = 0..requests.len();
    all.clone().filter(|&index| is_counted(index)).map(bytes).sum::<f64>()
        / all.map(bytes).sum::<f64>().max(1.0)
}

/// Where sizes follow the data, as an expert's share of the tokens does, one request cannot be
/// extrapolated. Their sum can, so each is scaled as the sum is. Returns their share of the bytes.
fn pool_erratic(
    own: Side<'_>,
    points: &[Vec<Point>],
    found: &mut [Option<(SizeModel, Support)>],
) -> f64 {
    let has = |index: usize, wanted| found[index].is_some_and(|(_, support)| support == wanted);
    let erratic = share_of(own.requests, |index| has(index, Support::Erratic));
    let inexact = erratic + share_of(own.requests, |index| has(index, Support::Plausible));
    if erratic <= MOST_ERRATIC * inexact {
        return erratic;
    }
    let is_inexact =
        |&index: &usize| has(index, Support::Erratic) || has(index, Support::Plausible);
    let pooled: Vec<_> = (0..found.len()).filter(is_inexact).collect();
    let most_points = pooled.iter().map(|&index| points[index].len()).max().unwrap_or(0);
    let total = |at: usize| {
        let full = pooled.iter().map(|&index| &points[index]).filter(|it| it.len() == most_points);
        let sum = |a: Point, b: Point| Point { size_bytes: a.size_bytes + b.size_bytes, ..a };
        full.map(|points| points[at]).reduce(sum)
    };
    let Some((low, high)) = total(0).zip(total(most_points - 1)) else { return erratic };
    // Growth that is faster than the batch is noise here, and not a quadratic term.
    let is_steep = high.size_bytes / high.batch > low.size_bytes / low.batch;
    let model =
        if is_steep { SizeModel::proportional(high) } else { SizeModel::through_two(low, high).0 };
    for index in pooled {
        let point = Point::new(own.batch, own.requests[index].size_bytes);
        found[index] = Some((model.rescaled(point), Support::Erratic));
    }
    inexact
}

/// How the matched requests grow, by size and by site, to apply to those in only one recording.
struct Known {
    batch: u64,
    by_size: HashMap<u64, SizeModel>,
    by_site: HashMap<u64, SizeModel>,
    by_both: HashMap<(u64, u64), SizeModel>,
}

impl Known {
    fn new(own: Side<'_>, found: &[Option<(SizeModel, Support)>]) -> Self {
        let models = own.requests.iter().zip(found).rev();
        let models = models.filter_map(|(request, &found)| Some((request, found?.0)));
        let sited = models.clone().filter(|(request, _)| request.site != 0);
        Self {
            batch: own.batch,
            by_size: models.map(|(request, model)| (request.size_bytes, model)).collect(),
            by_site: sited.clone().map(|(request, model)| (request.site, model)).collect(),
            by_both: sited.map(|(it, model)| ((it.site, it.size_bytes), model)).collect(),
        }
    }

    /// Amid paired requests, a new size that is freed at once is a library's workspace. One that
    /// is kept is a tensor, such as a copy that a batch of 1 does not need.
    fn for_unmatched(&self, request: &Request, is_past_the_others: bool) -> SizeModel {
        let point = Point::new(self.batch, request.size_bytes);
        let is_brief = request
            .freed_at
            .is_some_and(|freed_at| freed_at - request.made_at <= WORKSPACE_ENTRIES);
        let is_tensor = !is_brief && request.size_bytes.is_multiple_of(self.batch);
        let same = self.by_both.get(&(request.site, request.size_bytes));
        match same.or(self.by_size.get(&request.size_bytes)) {
            Some(&model) => model,
            None if !is_past_the_others && !is_tensor => SizeModel::constant(point.size_bytes),
            None => self
                .by_site
                .get(&request.site)
                .map_or(SizeModel::proportional(point), |model| model.rescaled(point)),
        }
    }
}

/// Blocks from before the history have no order to align by, so they are matched by size.
fn given_models(samples: &[Sample<'_>], template: usize, known: &Known) -> Vec<SizeModel> {
    let sizes = |sample: &Sample<'_>| -> Vec<u64> {
        given_sizes(&mut sample.run.program().clone()).map(|size| *size).collect()
    };
    let other = &samples[usize::from(template == 0)];
    let others: HashSet<_> = sizes(other).into_iter().collect();
    let model_for = |size_bytes| {
        let point = Point::new(known.batch, size_bytes);
        let models = [SizeModel::constant(point.size_bytes), SizeModel::proportional(point)];
        let seen = models.into_iter().find(|model| others.contains(&model.size_bytes(other.batch)));
        seen.or(known.by_size.get(&size_bytes).copied()).unwrap_or(models[0])
    };
    sizes(&samples[template]).into_iter().map(model_for).collect()
}
