//! Finds the settings that suit a job best, by running its requests under each.

mod rank;
mod space;
mod table;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rank::Score;
use rayon::prelude::*;
use serde::Serialize;
use space::Choice;
pub(crate) use table::write_table;

use crate::Question;
use crate::caveat::{self, Caveat};
use crate::experiment::{Experiment, Verdict};
use crate::job::{AllocatorKind, FatalOom, JobError, Place, Run, Size, check_runs};

/// How many of the best single settings are tried in pairs.
const PAIRED: usize = 3;
/// About how many trials it takes to find one candidate's smallest size.
const TRIALS_PER_SEARCH: usize = 8;

/// How the candidates do on one device.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DeviceReport {
    /// Which device it is.
    #[serde(flatten)]
    pub place: Place,
    /// The size that was tried.
    pub size: Size,
    /// Whether the recording ends in an OOM, so that nothing is known beyond it.
    pub recording_cut_short: bool,
    /// That OOM.
    #[serde(rename = "cut")]
    pub fatal_oom: Option<FatalOom>,
    /// The bytes that the blocks in use need at their peak, which no setting can lower.
    pub peak_requested: u64,
    /// What the recorded settings do.
    pub recorded: Candidate,
    /// Best first, in an order that all devices share.
    pub candidates: Vec<Candidate>,
    /// What vramsim's own allocator would do, unless virtual memory is ruled out. It is not among
    /// the candidates, since no setting gives it to PyTorch. `None` for a job that is on it already.
    pub compact: Option<Candidate>,
    /// What limits the answer.
    #[serde(serialize_with = "caveat::sentences")]
    pub caveats: Vec<Caveat>,
    /// The most that the real size can be, if `size` is only the least.
    #[serde(skip)]
    pub(crate) most_size_bytes: Option<u64>,
    #[serde(skip)]
    pub(crate) allocator: AllocatorKind,
}

/// One settings string on one device. Sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Candidate {
    /// The string.
    pub conf: String,
    /// Whether no request fails, in most of the trials.
    pub fits: bool,
    /// Whether the trials disagree about that.
    pub borderline: bool,
    /// Both of those in one word, allowing for failures that the job may survive.
    pub verdict: Verdict,
    /// The peak of reserved memory at the size that was tried.
    pub peak_reserved: u64,
    /// The smallest size at which it fits, flushing its cache as often as it must.
    pub min_capacity: u64,
    /// The calls that take memory from the driver or give it back.
    pub driver_calls: u64,
    /// An estimate of the time in them.
    pub driver_time_us: u64,
    /// How often the cache is flushed for a request. Each flush waits for the GPU.
    pub retries: u64,
    /// Whether the figures are an estimate, as under `cudaMallocAsync`.
    pub estimate: bool,
}

/// A choice, and how it does on each run.
struct Tried {
    choice: Choice,
    results: Vec<Candidate>,
}

struct Search<'a> {
    runs: &'a [Run<'a>],
    question: &'a Question,
    /// How many choices the budget allows.
    most_choices: usize,
    /// How many trials each choice gets.
    trials: usize,
    done: AtomicUsize,
    progress: &'a (dyn Fn(usize, usize) + Sync),
}

impl<'a> Search<'a> {
    fn new(
        runs: &'a [Run<'a>],
        question: &'a Question,
        progress: &'a (dyn Fn(usize, usize) + Sync),
    ) -> Self {
        let budget_steps = if question.is_quick { 40_000_000 } else { 200_000_000 };
        let steps: usize = runs.iter().map(|run| run.replay.program.entries.len()).sum();
        let searches = budget_steps / (TRIALS_PER_SEARCH * steps.max(1));
        let most_choices = searches.clamp(4, 26);
        let trials = (searches / most_choices).clamp(1, 5).saturating_sub(1) | 1;
        Self { runs, question, most_choices, trials, done: AtomicUsize::new(0), progress }
    }

    fn size_for(&self, run: &Run<'_>) -> Size {
        self.question.size.unwrap_or(run.size).under(&run.settings)
    }

    fn candidate(&self, run: &Run<'_>, conf: String) -> Result<Candidate, JobError> {
        let changed = Some(conf.as_str()).filter(|&conf| conf != run.conf);
        let experiment = Experiment::new(run, changed, self.size_for(run))?;
        let outcomes = experiment.outcomes(2 * self.trials - 1)?;
        let (_, typical) = outcomes.typical();
        let least_bytes =
            experiment.least_size_bytes(self.trials, if self.trials > 1 { 0.003 } else { 0.01 })?;
        // Fitting is not monotonic, so bisection can end above a size that has just been seen to fit.
        let known_bytes =
            experiment.size.bound_bytes().filter(|_| outcomes.fitting() == outcomes.count());
        Ok(Candidate {
            conf,
            fits: outcomes.fits(),
            borderline: outcomes.is_borderline(),
            verdict: experiment.verdict(&outcomes),
            peak_reserved: typical.stats.reserved_bytes.all.peak,
            min_capacity: least_bytes.min(known_bytes.unwrap_or(u64::MAX)),
            driver_calls: typical.driver_calls,
            driver_time_us: typical.driver_time_us,
            retries: typical.stats.num_alloc_retries,
            estimate: experiment.is_estimate(),
        })
    }

    /// Tries the choices that are new and allowed, as far as the budget goes, and sorts them in.
    fn extend(
        &self,
        tried: &mut Vec<Tried>,
        choices: Vec<Choice>,
        most: usize,
    ) -> Result<(), JobError> {
        let mut fresh: Vec<Choice> = Vec::new();
        for choice in choices {
            let is_new = !fresh.contains(&choice) && tried.iter().all(|old| old.choice != choice);
            let is_valid =
                || self.runs.iter().all(|run| run.parse_settings(&choice.conf_for(run)).is_ok());
            if is_new
                && tried.len() + fresh.len() < most
                && choice.is_allowed(self.question, self.runs[0].allocator)
                && is_valid()
            {
                fresh.push(choice);
            }
        }
        let results = fresh.into_par_iter().map(|choice| {
            let results = self.runs.par_iter().map(|run| self.candidate(run, choice.conf_for(run)));
            let results = results.collect::<Result<_, _>>()?;
            (self.progress)(self.done.fetch_add(1, Relaxed) + 1, self.most_choices);
            Ok(Tried { choice, results })
        });
        tried.extend(results.collect::<Result<Vec<_>, JobError>>()?);
        rank::sort(tried, |tried| Score::of(&tried.results, tried.choice.keys().len()));
        Ok(())
    }

    /// Single settings first, and then the best of them together.
    fn run(&self) -> Result<Vec<Tried>, JobError> {
        let has_limit = self.runs.iter().all(|run| self.size_for(run).limit.is_some());
        let noted = self.runs.iter().map(|run| run.noted.rules).min().flatten();
        let mut first = vec![Choice::recorded_in(&self.runs[0]), Choice::default()];
        first.extend(space::of_compact());
        first.extend(space::singles(has_limit, self.question.torch_version.or(noted)));
        let mut tried = Vec::new();
        self.extend(&mut tried, first, self.most_choices - self.most_choices / 4)?;
        let mut best: Vec<&Choice> = Vec::new();
        for Tried { choice, .. } in tried.iter().filter(|tried| tried.choice.keys().len() == 1) {
            if choice.combines() && best.iter().all(|other| other.keys().ne(choice.keys())) {
                best.push(choice);
            }
        }
        best.truncate(PAIRED);
        let pairs = (0..best.len()).flat_map(|a| (a + 1..best.len()).map(move |b| (a, b)));
        let mut together: Vec<_> = pairs.map(|(a, b)| best[a].and(best[b])).collect();
        together.push(best.iter().fold(Choice::default(), |all, choice| all.and(choice)));
        // Rounding that does badly alone can still help expandable segments.
        let expandable = Choice::of(space::EXPANDABLE);
        together.extend(
            [16, 4].map(|n| expandable.and(&Choice::of(&format!("roundup_power2_divisions:{n}")))),
        );
        self.extend(&mut tried, together, self.most_choices).map(|()| tried)
    }
}

/// Searches in parallel, and returns the devices, worst first. `progress` gets the number of
/// candidates that are done, and the most that there will be.
pub(crate) fn search(
    runs: &[Run<'_>],
    question: &Question,
    progress: impl Fn(usize, usize) + Sync,
) -> Result<Vec<DeviceReport>, JobError> {
    check_runs(runs)?;
    let search = Search::new(runs, question, &progress);
    let tried = search.run()?;
    let devices = runs.iter().enumerate().map(|(index, run)| {
        let candidates = tried.iter().map(|tried| tried.results[index].clone()).collect();
        DeviceReport::new(&search, run, candidates)
    });
    let mut devices = devices.collect::<Result<Vec<_>, _>>()?;
    devices.sort_by_key(|it| (it.best().fits, std::cmp::Reverse(it.best().min_capacity)));
    Ok(devices)
}

impl DeviceReport {
    fn new(
        search: &Search<'_>,
        run: &Run<'_>,
        candidates: Vec<Candidate>,
    ) -> Result<Self, JobError> {
        let own = Choice::recorded_in(run).conf_for(run);
        let recorded = candidates.iter().find(|candidate| candidate.conf == own).cloned();
        let experiment = Experiment::new(run, None, search.size_for(run))?;
        let offers_compact =
            !search.question.rules_out_expandable && run.allocator == AllocatorKind::Pytorch;
        let compact = offers_compact.then(|| search.candidate(run, space::COMPACT.to_owned()));
        let fits = candidates.first().is_some_and(|best| best.fits);
        Ok(Self {
            place: run.place.clone(),
            size: experiment.size,
            recording_cut_short: run.fatal_oom.is_some(),
            fatal_oom: run.fatal_oom,
            peak_requested: experiment.unbounded()?.stats.requested_bytes.all.peak,
            recorded: recorded.map_or_else(|| search.candidate(run, run.conf.clone()), Ok)?,
            candidates,
            compact: compact.transpose()?,
            caveats: experiment.caveats(fits),
            allocator: run.allocator,
            most_size_bytes: experiment.most_size_bytes(),
        })
    }

    /// The first candidate. There always is one, since the default settings are always allowed.
    pub fn best(&self) -> &Candidate {
        self.candidates.first().unwrap_or(&self.recorded)
    }
}
