//! The five founding incidents, each with its original fault put back around the allocator.
#![cfg(test)]

mod back_end;
mod overrun;
mod pool_count;
mod teardown;
mod workspace;

use std::path::Path;

use vramsim_sim::Rule;
use vramsim_sim::run::{Failure, Verdict, run, run_with};
use vramsim_sim::scenario::Scenario;
use vramsim_sim::simulate::run_seed;
use vramsim_sim::subject::{Build, shipped};

/// How a scenario in `scenarios/incidents` fails with the fault. Without it, it must pass.
#[track_caller]
fn failure_of(name: &str, faulty: &Build<'_>) -> Failure {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("scenarios/incidents");
    let bytes = std::fs::read(folder.join(format!("{name}.scenario"))).unwrap();
    let scenario = Scenario::from_bytes(&bytes).unwrap();
    assert_eq!(run(&scenario, "native").verdict, Verdict::Passed);
    run_with(&scenario, "native", faulty).failure().expect("the fault went unseen").clone()
}

#[track_caller]
fn assert_breaks(failure: &Failure, rule: Rule, step: &str) {
    let found = (failure.violation().map(|violation| violation.rule), failure.step.as_deref());
    assert_eq!(found, (Some(rule), Some(step)), "{failure}");
}

/// Seeded programs, which know nothing of the incident, find the fault too.
#[track_caller]
fn assert_seeds_find(rule: Rule, faulty: &Build<'_>) {
    let seed = (0..500).find(|&seed| run_seed(seed, faulty).1.broken_rule() == Some(rule));
    let seed = seed.expect("no seed found the fault");
    assert_eq!(run_seed(seed, &shipped).1.verdict, Verdict::Passed);
}
