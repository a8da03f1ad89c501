//! `vramsim scenario`.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::builder::PossibleValuesParser;
use serde::Serialize;
use vramsim_sim::run::{Cause, Failure, Verdict};
use vramsim_sim::scenario::{Scenario, available_backends};
use vramsim_sim::simulate::{fail_each_call, shrink};
use vramsim_sim::subject::shipped;
use walkdir::WalkDir;

use super::simulate::without_panic_messages;
use super::terminal::Terminal;
use crate::Printable;

/// A larger file is something else, such as a snapshot given to the wrong command.
const LARGEST_FILE_BYTES: u64 = 64 << 20;

#[derive(clap::Args)]
pub struct Arguments {
    /// Scenario files, folders with .scenario files at any depth, or - for standard input.
    #[arg(required = true, value_name = "FILE")]
    scenarios: Vec<PathBuf>,
    /// Run on this back end only [default: each that the scenario is for].
    #[arg(long, value_parser = PossibleValuesParser::new(available_backends()))]
    backend: Option<String>,
    /// Also fail each driver call in turn, once and permanently, and check every rule.
    #[arg(long)]
    fail_each_call: bool,
}

pub fn run(arguments: &Arguments, terminal: &Terminal) -> Result<bool> {
    // Every file is read first, so that a mistake in the last does not wait for the others' runs.
    let mut scenarios = Vec::new();
    for path in &arguments.scenarios {
        let files = if path.is_dir() { files_under(path)? } else { vec![path.clone()] };
        ensure!(!files.is_empty(), "{} has no .scenario file", path.display());
        for file in files {
            scenarios.push((read(&file)?, file.display().to_string()));
        }
    }
    let mut cases = Vec::new();
    for (scenario, file) in &scenarios {
        let backends = scenario.setup.backends_to_run();
        match arguments.backend.as_deref() {
            Some(only) if !backends.contains(&only) => {
                let message = Some(format!("it is for {}", backends.join(" and ")));
                cases.push(Case { message, ..Case::new(file, only, Status::Skipped) });
            }
            only => {
                for backend in only.map_or(backends, |only| vec![only]) {
                    let check = || check(scenario, file, backend, arguments.fail_each_call);
                    cases.push(without_panic_messages(check)?);
                }
            }
        }
    }
    let count = |status| cases.iter().filter(|case| case.status == status).count();
    let [passed, failed, skipped] = [Status::Passed, Status::Failed, Status::Skipped].map(count);
    // A script would take an exit status of 0 to mean that something was checked.
    if let Some(Case { file, backend, message, .. }) =
        cases.first().filter(|_| passed + failed == 0)
    {
        let why = message.as_deref().unwrap_or_default();
        bail!("every scenario was skipped, such as {file} on {backend}: {why}");
    }
    Ok(terminal.print(Answer { passed, failed, skipped, cases })?.failed == 0)
}

/// A folder counts only if it holds scenarios, since a program such as `python` may share its name.
pub(super) fn is_scenario(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "scenario")
        || path.is_dir() && files_under(path).is_ok_and(|files| !files.is_empty())
}

/// In order of name. Links to folders are not followed, since they can form a circle.
fn files_under(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = WalkDir::new(folder).sort_by_file_name().into_iter();
    let entries = entries.collect::<Result<Vec<_>, _>>();
    let entries = entries.with_context(|| format!("cannot read {}", folder.display()))?;
    let files = entries.into_iter().filter(|it| !it.file_type().is_dir()).map(|it| it.into_path());
    Ok(files.filter(|path| path.extension().is_some_and(|it| it == "scenario")).collect())
}

fn read(path: &Path) -> Result<Scenario> {
    let (name, mut bytes) = (path.display(), Vec::new());
    let mut read_from =
        |input: &mut dyn Read| input.take(LARGEST_FILE_BYTES + 1).read_to_end(&mut bytes);
    let size_bytes = if path == Path::new("-") {
        read_from(&mut std::io::stdin())
    } else {
        File::open(path).and_then(|mut file| read_from(&mut file))
    };
    let size_bytes = size_bytes.with_context(|| format!("cannot read {name}"))?;
    ensure!(size_bytes as u64 <= LARGEST_FILE_BYTES, "{name} is too large to be a scenario");
    Scenario::from_bytes(&bytes)
        .map_err(|error| anyhow!("{name}:{}: {}", error.line, error.problem))
}

/// Runs a scenario on one back end. A step that cannot run is bad input and not an answer.
fn check(scenario: &Scenario, file: &str, backend: &str, fails_each_call: bool) -> Result<Case> {
    let report = vramsim_sim::run::run(scenario, backend);
    let case = |status| Case::new(file, backend, status);
    Ok(match &report.verdict {
        Verdict::Skipped(reason) => Case { message: Some(reason.clone()), ..case(Status::Skipped) },
        Verdict::Failed(Failure { line: Some(line), cause: Cause::Unrunnable(why), .. }) => {
            return Err(anyhow!("{file}:{line}: {why}"));
        }
        Verdict::Failed(failure @ Failure { line, step, cause, .. }) => {
            let rule = failure.violation().map(|violation| violation.rule);
            let is_allocators = rule.is_some_and(|rule| !rule.blames_caller());
            let finding = is_allocators.then(|| shrink(scenario, backend, &report, &shipped));
            Case {
                line: *line,
                rule: rule.map(|rule| rule.name()),
                message: Some(format!("{}: {cause}", step.as_deref().unwrap_or("cleaning up"))),
                shrunk: finding.flatten().map(|finding| finding.scenario.to_string()),
                ..case(Status::Failed)
            }
        }
        Verdict::Passed if fails_each_call => {
            let sweep = fail_each_call(scenario, backend, &shipped);
            let finding = sweep.finding.as_ref();
            Case {
                runs_with_a_fault: Some(sweep.runs),
                rule: finding.map(|finding| finding.violation.rule.name()),
                message: finding.map(|finding| format!("with a fault: {}", finding.violation)),
                shrunk: finding.map(|finding| finding.scenario.to_string()),
                ..case(if finding.is_some() { Status::Failed } else { Status::Passed })
            }
        }
        Verdict::Passed => case(Status::Passed),
    })
}

#[derive(Serialize)]
struct Answer {
    passed: usize,
    failed: usize,
    skipped: usize,
    cases: Vec<Case>,
}

#[derive(Clone, Copy, Default, derive_more::Display, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    #[display("ok")]
    Passed,
    #[display("FAILED")]
    Failed,
    #[default]
    #[display("skipped")]
    Skipped,
}

#[derive(Default, Serialize)]
struct Case {
    file: String,
    backend: String,
    status: Status,
    line: Option<usize>,
    rule: Option<&'static str>,
    message: Option<String>,
    /// A short scenario that breaks the same rule.
    shrunk: Option<String>,
    runs_with_a_fault: Option<u64>,
}

impl Case {
    fn new(file: &str, backend: &str, status: Status) -> Self {
        Self { file: file.to_owned(), backend: backend.to_owned(), status, ..Self::default() }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let status = self.status.to_string();
        let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
        write!(f, "{status:<8}{}{line} on {}", Printable(&self.file), self.backend)?;
        match (&self.message, self.runs_with_a_fault) {
            (Some(message), _) => writeln!(f, "\n        {}", Printable(message))?,
            (None, Some(runs)) => writeln!(f, ", and in {runs} runs with a fault")?,
            (None, None) => writeln!(f)?,
        }
        if let Some(shrunk) = &self.shrunk {
            writeln!(f, "\n# To reproduce, save this and give it to: vramsim scenario")?;
            shrunk.lines().chain([""]).try_for_each(|line| writeln!(f, "{}", Printable(line)))?;
        }
        Ok(())
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.cases.iter().try_for_each(|case| case.fmt(f))?;
        writeln!(f, "{} passed, {} failed, {} skipped", self.passed, self.failed, self.skipped)
    }
}
