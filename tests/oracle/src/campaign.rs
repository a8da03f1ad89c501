//! Many programs, each in a process of its own, and what they found.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;
use vramsim_core::TorchVersion;
use vramsim_sim::scenario::Scenario;
use vramsim_sim::simulate::shrink_while;

use crate::checked::first_fault;
use crate::child::isolated;
use crate::differential::{self, Difference, Tally, gist};
use crate::programs::{self, BACKEND};
use crate::pytorch::Release;

/// A program takes milliseconds, so one that takes this long has hung.
const LIMIT_SECONDS: u32 = 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// Both allocators, compared.
    Compare,
    /// PyTorch by itself, under the checker.
    Faults,
}

/// One kind of difference or fault, with the first program that showed it.
#[derive(Serialize)]
pub struct Finding {
    /// A seed or a file.
    pub origin: String,
    pub runs: u64,
    pub detail: String,
    /// The shrunk program.
    pub scenario: String,
}

#[derive(Default, Serialize)]
pub struct Summary {
    #[serde(flatten)]
    pub tally: Tally,
    /// The files whose settings or fault are not this release's.
    pub skipped: Vec<PathBuf>,
    /// The files on which PyTorch failed as they say it does.
    pub confirmed_faults: Vec<String>,
    /// The files on which it passed, as they say that this release does.
    pub mended_faults: Vec<String>,
    pub findings: BTreeMap<String, Finding>,
}

/// A line `# PyTorch 2.11 to 2.12: TEXT` or `# PyTorch 2.11 and later: TEXT`.
struct Claim<'a> {
    first: TorchVersion,
    last: Option<TorchVersion>,
    fault: &'a str,
}

impl<'a> Claim<'a> {
    fn of_line(line: &'a str) -> Option<Self> {
        let (releases, fault) = line.strip_prefix("# PyTorch ")?.split_once(": ")?;
        let (first, last) = match releases.split_once(" to ") {
            Some((first, last)) => (first, Some(last.parse().ok()?)),
            None => (releases.strip_suffix(" and later")?, None),
        };
        Some(Self { first: first.parse().ok()?, last, fault: fault.trim() })
    }
}

pub struct Campaign<'a> {
    pub release: &'a Release,
    pub mode: Mode,
    pub summary: Summary,
}

impl Campaign<'_> {
    /// Runs a scenario file, or those of a folder at any depth.
    pub fn run_path(&mut self, path: &Path) -> Result<()> {
        let name = || path.display().to_string();
        if path.is_dir() {
            let entries = path.read_dir().with_context(name)?.map(|entry| Ok(entry?.path()));
            let mut paths = entries.collect::<Result<Vec<_>>>()?;
            paths.retain(|path| path.is_dir() || path.extension().is_some_and(|e| e == "scenario"));
            paths.sort();
            return paths.iter().try_for_each(|path| self.run_path(path));
        }
        let bytes = std::fs::read(path).with_context(name)?;
        let scenario = Scenario::from_bytes(&bytes).with_context(name)?;
        if !self.release.can_run(&scenario.setup.settings) {
            self.summary.skipped.push(path.to_owned());
            return Ok(());
        }
        let scenario = programs::for_pytorch(scenario, self.release);
        let text = String::from_utf8_lossy(&bytes);
        let claim = text.lines().find_map(Claim::of_line).filter(|_| self.mode == Mode::Compare);
        if let Some(Claim { first, last, fault }) = claim {
            if self.release.version < first {
                self.summary.skipped.push(path.to_owned());
                return Ok(());
            }
            let fault = last.is_none_or(|last| self.release.version <= last).then_some(fault);
            return self.confirm(&scenario, fault, name()).with_context(name);
        }
        self.run(scenario, name()).with_context(name)
    }

    /// Checks a file's claim that PyTorch, by itself, fails with this text, or else no longer fails.
    fn confirm(&mut self, scenario: &Scenario, fault: Option<&str>, origin: String) -> Result<()> {
        let found = self.attempt(scenario, Mode::Faults)?.1.map(|found| found.detail);
        match (fault, &found) {
            (None, None) => self.summary.mended_faults.push(origin),
            (Some(fault), Some(detail)) if detail.contains(fault) => {
                self.summary.confirmed_faults.push(origin);
            }
            _ => {
                let kind = match fault {
                    Some(fault) => format!("PyTorch should fail {origin} with: {fault}"),
                    None => format!("PyTorch should pass {origin}"),
                };
                let detail = found.unwrap_or_else(|| "it has no fault".to_owned());
                let finding = Finding { origin, runs: 1, detail, scenario: scenario.to_string() };
                self.summary.findings.insert(kind, finding);
            }
        }
        Ok(())
    }

    pub fn run_seed(&mut self, seed: u64) -> Result<()> {
        self.run(programs::of_seed(seed, self.release), format!("seed {seed}"))
    }

    fn run(&mut self, mut scenario: Scenario, origin: String) -> Result<()> {
        if self.mode == Mode::Compare {
            scenario = programs::for_both(scenario);
        }
        let (tally, difference) = self.attempt(&scenario, self.mode)?;
        self.summary.tally += &tally;
        let Some(Difference { kind, mut detail }) = difference else { return Ok(()) };
        if let Some(finding) = self.summary.findings.get_mut(&kind) {
            finding.runs += 1;
            return Ok(());
        }
        let mut differs_alike = |candidate: &Scenario| {
            detail = self
                .attempt(candidate, self.mode)
                .ok()?
                .1
                .filter(|found| found.kind == kind)?
                .detail;
            Some(candidate.steps.iter().map(|step| step.op.clone()).collect())
        };
        let shrunk = shrink_while(scenario.clone(), BACKEND, &mut differs_alike);
        let scenario = shrunk.unwrap_or(scenario).to_string();
        self.summary.findings.insert(kind, Finding { origin, runs: 1, detail, scenario });
        Ok(())
    }

    fn attempt(&self, scenario: &Scenario, mode: Mode) -> Result<(Tally, Option<Difference>)> {
        let one_run = || Tally { runs: 1, ..Tally::default() };
        let outcome = isolated(LIMIT_SECONDS, || match mode {
            Mode::Compare => differential::compare(self.release, scenario),
            Mode::Faults => Ok((one_run(), first_fault(self.release, scenario)?)),
        })?;
        Ok(outcome
            .unwrap_or_else(|detail| (one_run(), Some(Difference { kind: gist(&detail), detail }))))
    }
}
