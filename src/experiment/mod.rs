//! Runs a recording's requests under chosen settings and a chosen size.
//!
//! Real runs differ in the addresses that the driver returns and in when streams finish, so an
//! experiment is several trials that vary both.

mod caveats;
mod edit;

use std::borrow::Cow;

use derive_more::Display;
pub use edit::{Edit, ParseEditError};
use rayon::prelude::*;
use serde::Serialize;
use vramsim_core::{Backend, Error, Settings};
use vramsim_replay::{Program, Step, Trial, TrialResult};

use crate::job::{JobError, Run, Size, SizeSource};

/// The relative error that is assumed for the simulated pool of `cudaMallocAsync`.
pub(crate) const DRIVER_POOL_ERROR: f64 = 0.1;
const MIB: u64 = 1 << 20;

type Result<T, E = Error> = std::result::Result<T, E>;

/// Whether a job fits, as every command says it.
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Verdict {
    /// No request fails in any trial.
    #[display("yes")]
    Fits,
    /// A request fails in a minority of the trials.
    #[display("probably")]
    ProbablyFits,
    /// A request fails, but the recording shows that the job can go on after that.
    #[display("may survive")]
    MaySurvive,
    /// A request fails in most of the trials.
    #[display("unlikely")]
    ProbablyFails,
    /// A request fails in every trial.
    #[display("no")]
    Fails,
}

impl Verdict {
    pub(crate) fn new(fits: bool, is_borderline: bool) -> Self {
        match (fits, is_borderline) {
            (true, false) => Self::Fits,
            (true, true) => Self::ProbablyFits,
            (false, true) => Self::ProbablyFails,
            (false, false) => Self::Fails,
        }
    }
}

/// What stays the same from one trial to the next.
#[derive(Clone)]
pub(crate) struct Experiment<'a> {
    pub run: &'a Run<'a>,
    pub program: Cow<'a, Program>,
    pub conf: String,
    pub settings: Settings,
    pub size: Size,
    /// Whether the program's sizes are no longer the recorded ones.
    pub is_edited: bool,
}

/// The trials of one experiment.
pub(crate) struct Outcomes {
    /// By seed.
    results: Vec<TrialResult>,
    /// Whether nothing was changed. The first trial is then the recorded run, and decides the verdict.
    is_as_recorded: bool,
}

impl<'a> Experiment<'a> {
    /// With no `conf`, the settings are the recorded ones.
    pub fn new(run: &'a Run<'a>, conf: Option<&str>, size: Size) -> Result<Self, JobError> {
        let settings =
            conf.map_or_else(|| Ok(run.settings.clone()), |it| run.parse_settings(it))?;
        let mut program = Cow::Borrowed(&run.replay.program);
        let is_switch = |step: &Step| matches!(step, Step::SetExpandable(_));
        if settings != run.settings && program.entries.iter().any(|it| is_switch(&it.step)) {
            program.to_mut().entries.retain(|entry| !is_switch(&entry.step));
        }
        let conf = conf.unwrap_or(&run.conf).to_owned();
        Ok(Self { run, program, size: size.under(&settings), conf, settings, is_edited: false })
    }

    /// Whether the figures are rough, because the driver and not the allocator places blocks.
    pub fn is_estimate(&self) -> bool {
        self.settings.backend() == Backend::CudaMallocAsync
    }

    pub fn verdict(&self, outcomes: &Outcomes) -> Verdict {
        match outcomes.fits() {
            false if self.may_survive_failures() => Verdict::MaySurvive,
            fits => Verdict::new(fits, outcomes.is_borderline()),
        }
    }

    fn is_recorded_allocator(&self) -> bool {
        self.settings == self.run.settings && matches!(self.program, Cow::Borrowed(_))
    }

    pub fn trial(&self, seed: u64, size: Size) -> Trial<'a> {
        let kind = |settings: &Settings| (settings.backend(), settings.expandable_segments());
        let mut trial = Trial::new(self.settings.clone());
        (trial.capacity_bytes, trial.limit_bytes, trial.seed) = (size.capacity, size.limit, seed);
        let is_native = !self.run.replay.is_of_compact();
        trial.addresses_from = (seed == 0 && is_native && self.is_recorded_allocator())
            .then(|| self.run.snapshot.history(self.run.device));
        // Placing a mid-run history's first blocks anew hides their fragmentation, so the recorded
        // layout is kept wherever these settings can hold it.
        trial.keeps_start_layout =
            kind(&self.settings) == kind(&self.run.settings) && is_native && !self.is_edited;
        trial
    }

    /// `wanted`, or 1 if all trials would be alike. The driver's addresses matter only to plain
    /// segments, and timing only where frees wait for a stream.
    fn useful_trials(&self, wanted: usize) -> usize {
        let has_ties =
            self.settings.backend() == Backend::Native && !self.settings.expandable_segments();
        let has_timing =
            || self.program.entries.iter().any(|entry| matches!(entry.step, Step::Finish(_)));
        if has_ties || has_timing() { wanted } else { 1 }
    }

    pub fn outcomes(&self, trials: usize) -> Result<Outcomes> {
        let seeds = (0..self.useful_trials(trials) as u64).into_par_iter();
        let results = seeds.map(|seed| self.trial(seed, self.size).run(&self.program));
        let is_recorded_size = self.size.source != SizeSource::Given;
        Ok(Outcomes {
            results: results.collect::<Result<_>>()?,
            is_as_recorded: is_recorded_size && self.is_recorded_allocator(),
        })
    }

    /// One trial with unlimited memory in which streams finish at once, so that no free is pending.
    pub fn unbounded(&self) -> Result<TrialResult> {
        self.trial(Trial::PROMPT_SEED, Size::default()).run(&self.program)
    }

    /// The smallest capacity or limit at which all `trials` fit, with a relative error of up to
    /// `tolerance`. Fitting is not monotonic, so a size just above it can still fail.
    pub fn least_size_bytes(&self, trials: usize, tolerance: f64) -> Result<u64> {
        let seeds = 0..self.useful_trials(trials) as u64;
        let fits = |size_bytes| -> Result<bool> {
            for seed in seeds.clone() {
                let mut trial = self.trial(seed, self.size.resized(size_bytes));
                trial.stops_at_failure = true;
                if trial.run(&self.program)?.first_failure.is_some() {
                    return Ok(false);
                }
            }
            Ok(true)
        };
        let unbounded = self.unbounded()?.stats;
        let mut low = unbounded.requested_bytes.all.peak / MIB;
        // Most jobs need little more than they hold, so the search works up from there.
        let mut step = (low / 16).max(2);
        let mut high = low + step;
        while !fits(high * MIB)? && high < 4 * (unbounded.reserved_bytes.all.peak / MIB + 64) {
            step *= 2;
            (low, high) = (high, high + step);
        }
        while (high - low) as f64 > (tolerance * high as f64).max(2.0) {
            let middle = low.midpoint(high);
            *if fits(middle * MIB)? { &mut high } else { &mut low } = middle;
        }
        Ok(high * MIB)
    }
}

impl Outcomes {
    pub fn count(&self) -> usize {
        self.results.len()
    }

    pub fn fitting(&self) -> usize {
        self.results.iter().filter(|result| result.first_failure.is_none()).count()
    }

    /// The majority's answer, or the recording's where nothing was changed.
    pub fn fits(&self) -> bool {
        if self.is_as_recorded {
            return self.results[0].first_failure.is_none();
        }
        2 * self.fitting() > self.count()
    }

    pub fn is_borderline(&self) -> bool {
        (1..self.count()).contains(&self.fitting())
    }

    /// The seed and result of the trial to report: of those that agree with the verdict,
    /// the one with the median peak.
    pub fn typical(&self) -> (u64, &TrialResult) {
        let fits = self.fits();
        let mut agreeing: Vec<_> = (0..).zip(&self.results).collect();
        agreeing.retain(|(_, result)| result.first_failure.is_none() == fits);
        if !self.is_as_recorded {
            agreeing.sort_by_key(|(_, result)| result.stats.reserved_bytes.all.peak);
        }
        agreeing[if self.is_as_recorded { 0 } else { agreeing.len() / 2 }]
    }

    pub fn peak_range(&self) -> [u64; 2] {
        let peaks = || self.results.iter().map(|result| result.stats.reserved_bytes.all.peak);
        [peaks().min().unwrap_or(0), peaks().max().unwrap_or(0)]
    }
}
