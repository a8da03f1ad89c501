//! Many seeded runs, on many threads, with a result that does not depend on how many.

use std::cmp::min_by_key;
use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::str::FromStr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use vramsim_core::Backend;

use super::generate::run_seed_on;
use super::{Finding, enumerate, shrink};
use crate::check::{Paths, Rule};
use crate::digest::Digest;
use crate::run::{Report, Verdict, run_with};
use crate::scenario::Scenario;
use crate::subject::Build;

/// One of several disjoint shares of the seeds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    index: u64,
    count: u64,
}

/// Why text is not a [`Shard`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("write a shard as I/N, such as 2/8, with I from 1 to N or from 0 to N-1")]
pub struct ParseShardError;

impl FromStr for Shard {
    type Err = ParseShardError;

    /// Shard N of N is shard 0, so a job array may count from either 0 or 1.
    fn from_str(text: &str) -> Result<Self, ParseShardError> {
        let number = |text: &str| text.trim().parse::<u64>().map_err(|_| ParseShardError);
        let (index, count) = text.split_once('/').ok_or(ParseShardError)?;
        match (number(index)?, number(count)?) {
            (index, count @ 1..) if index <= count => Ok(Self { index: index % count, count }),
            _ => Err(ParseShardError),
        }
    }
}

/// Which seeds to run, and on how many threads.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// The first seed. The others follow it, wrapping around.
    pub seed: u64,
    /// How many seeds there are over all shards.
    pub runs: u64,
    /// Which of them to run here.
    pub shard: Shard,
    /// How many threads to use.
    pub jobs: NonZeroUsize,
    /// The back end of every run. By default each seed picks its own.
    pub backend: Option<Backend>,
    /// If set, a seed is the number of one of the programs that have so many steps.
    pub steps: Option<u32>,
}

impl Plan {
    /// All of the seeds, on one thread.
    pub fn new(seed: u64, runs: u64) -> Self {
        Self {
            seed,
            runs,
            shard: Shard { index: 0, count: 1 },
            jobs: NonZeroUsize::MIN,
            backend: None,
            steps: None,
        }
    }

    /// Every program of so many steps, at most [`super::MOST_STEPS`], on one back end or on all.
    pub fn exhaustive(steps: u32, backend: Option<Backend>) -> Self {
        Self {
            backend,
            steps: Some(steps),
            ..Self::new(0, enumerate::program_count(steps, backend))
        }
    }

    fn run(&self, seed: u64, build: &Build<'_>) -> (Scenario, Report) {
        let Some(steps) = self.steps else { return run_seed_on(seed, self.backend, build) };
        let scenario = enumerate::program(seed, steps, self.backend);
        let report = run_with(&scenario, &scenario.setup.backends[0], build);
        (scenario, report)
    }

    /// How many runs fall to this shard.
    pub fn runs_in_shard(&self) -> u64 {
        self.runs.saturating_sub(self.shard.index).div_ceil(self.shard.count)
    }

    fn seed_at(&self, position: u64) -> u64 {
        self.seed.wrapping_add(self.shard.index + position * self.shard.count)
    }
}

/// A rule that some runs broke.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Bug {
    /// The first seed that breaks it.
    pub seed: u64,
    /// How many runs broke it.
    pub runs: u64,
    /// That seed's program, shrunk.
    pub finding: Finding,
}

/// What a plan came to.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Summary {
    /// How many runs there were.
    pub runs: u64,
    /// How many of them never started, because the allocator could not be built.
    pub unrun: u64,
    /// How many operations they checked. Skipped ones and the clean-up do not count.
    pub operations: u64,
    /// The wrapping sum of the runs' fingerprints, so the digests of shards add up to the whole's.
    pub digest: u64,
    /// The rare paths that they reached.
    pub paths: Paths,
    /// One for each rule that was broken.
    pub bugs: Vec<Bug>,
}

#[derive(Default)]
struct Tally {
    summary: Summary,
    /// The first run that broke each rule, and how many did. The run is kept, since an allocator
    /// that is not deterministic may pass when its seed is run again.
    broken: BTreeMap<Rule, (Run, u64)>,
}

struct Run {
    position: u64,
    seed: u64,
    scenario: Scenario,
    report: Report,
}

impl Tally {
    fn add(&mut self, run: Run) {
        let report = &run.report;
        let mut digest = Digest(report.digest);
        digest.add(run.seed);
        self.summary.runs += 1;
        self.summary.operations += report.transcript.len() as u64;
        self.summary.digest = self.summary.digest.wrapping_add(digest.0);
        self.summary.paths += &report.paths;
        self.summary.unrun +=
            u64::from(report.verdict != Verdict::Passed && report.broken_rule().is_none());
        if let Some(rule) = report.broken_rule() {
            let entry = match self.broken.remove(&rule) {
                Some((first, runs)) => (min_by_key(first, run, |run| run.position), runs + 1),
                None => (run, 1),
            };
            self.broken.insert(rule, entry);
        }
    }
}

/// Runs a plan's seeds in order, for as long as `goes_on` says so of the totals after each run.
pub fn simulate(
    plan: &Plan,
    build: &Build<'_>,
    goes_on: &(dyn Fn(&Summary) -> bool + Sync),
) -> Summary {
    let (next, tally) = (AtomicU64::new(0), Mutex::new(Tally::default()));
    let claim = || {
        let advance = |position: u64| (position < plan.runs_in_shard()).then(|| position + 1);
        next.fetch_update(Relaxed, Relaxed, advance).ok()
    };
    let work = || {
        while let Some(position) = claim() {
            let seed = plan.seed_at(position);
            let (scenario, report) = plan.run(seed, build);
            let mut tally = tally.lock().unwrap_or_else(PoisonError::into_inner);
            tally.add(Run { position, seed, scenario, report });
            if !goes_on(&tally.summary) {
                next.store(u64::MAX, Relaxed);
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..plan.runs_in_shard().min(plan.jobs.get() as u64) {
            // With fewer threads the result is the same, only later.
            if std::thread::Builder::new().spawn_scoped(scope, work).is_err() {
                break;
            }
        }
        work();
    });
    let Tally { summary, broken } = tally.into_inner().unwrap_or_else(PoisonError::into_inner);
    let bug = |(first, runs)| examine(first, runs, build);
    Summary { bugs: broken.into_values().filter_map(bug).collect(), ..summary }
}

fn examine(first: Run, runs: u64, build: &Build<'_>) -> Option<Bug> {
    let Run { seed, scenario, report, .. } = first;
    let backend = scenario.setup.backends_to_run().first()?.to_string();
    Some(Bug { seed, runs, finding: shrink(&scenario, &backend, &report, build)? })
}
