//! Every `.scenario` file under `scenarios/`, at any depth.

use std::path::{Path, PathBuf};

use vramsim_sim::run::{Verdict, run};
use vramsim_sim::scenario::Scenario;
use vramsim_sim::simulate::fail_each_call;
use vramsim_sim::subject::shipped;

fn find(folder: &Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut paths: Vec<_> =
        paths.flat_map(|path| if path.is_dir() { find(&path) } else { vec![path] }).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "scenario"));
    paths.sort();
    paths
}

/// Checks each file on each of its back ends, and reports all the problems at once.
fn check_each(problem_in: impl Fn(&Scenario, &str) -> Option<String>) {
    let paths = find(&Path::new(env!("CARGO_MANIFEST_DIR")).join("scenarios"));
    assert!(!paths.is_empty());
    let mut problems = Vec::new();
    for path in &paths {
        let (name, scenario) =
            (path.display(), Scenario::from_bytes(&std::fs::read(path).unwrap()));
        let scenario = scenario.unwrap_or_else(|error| panic!("{name}: {error}"));
        for backend in scenario.setup.backends_to_run() {
            let problem = problem_in(&scenario, backend);
            problems.extend(problem.map(|problem| format!("{name} on {backend}: {problem}")));
        }
    }
    assert!(problems.is_empty(), "{}", problems.join("\n"));
}

#[test]
fn every_scenario_passes() {
    check_each(|scenario, backend| match run(scenario, backend).verdict {
        Verdict::Passed => None,
        Verdict::Skipped(reason) => Some(format!("it was skipped: {reason}")),
        Verdict::Failed(failure) => Some(failure.to_string()),
    });
}

#[test]
fn every_scenario_survives_the_failure_of_each_driver_call() {
    check_each(|scenario, backend| {
        let finding = fail_each_call(scenario, backend, &shipped).finding?;
        Some(format!("{}\n{}", finding.violation, finding.scenario))
    });
}

#[test]
fn every_scenario_prints_back_to_itself() {
    let steps = |scenario: &Scenario| -> Vec<_> {
        scenario.steps.iter().map(|step| (step.op.clone(), step.backends.clone())).collect()
    };
    check_each(|scenario, _| {
        let reread = Scenario::parse(&scenario.to_string()).unwrap();
        let is_same = reread.setup == scenario.setup && steps(&reread) == steps(scenario);
        (!is_same).then(|| format!("it became\n{reread}"))
    });
}
