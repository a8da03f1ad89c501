//! Seeded runs, shrinking and the sweep of faults.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use proptest::prelude::*;
use vramsim_core::DeviceApi;
use vramsim_sim::run::{Verdict, run, run_with};
use vramsim_sim::scenario::Scenario;
use vramsim_sim::simulate::{Plan, Shard, Summary, fail_each_call, run_seed, simulate};
use vramsim_sim::subject::{Command, Handles, Reply, Subject, shipped, tampered};
use vramsim_sim::{Path, Rule};

use crate::{any_program, scenario, seeded};

fn whole(plan: &Plan) -> Summary {
    simulate(plan, &shipped, &|_| true)
}

#[test]
fn seeded_runs_end_clean_and_reach_every_rare_path() {
    let summary = whole(&Plan::new(0, 300));
    assert!(summary.bugs.is_empty() && summary.unrun == 0, "{:?}", summary.bugs);
    for &path in Path::ALL {
        assert!(summary.paths.count(path) > 0, "no run reached {path}");
    }
}

#[test]
fn every_program_of_three_steps_ends_clean() {
    let summary = whole(&Plan::exhaustive(3, None));
    assert!(summary.bugs.is_empty() && summary.unrun == 0, "{:?}", summary.bugs);
    for path in [Path::UndeclaredUse, Path::WaitedWhenRefused, Path::ProgramHung] {
        assert!(summary.paths.count(path) > 0, "no program reached {path}");
    }
}

#[test]
fn the_digest_depends_on_the_seeds_and_not_on_the_threads() {
    let mut plan = Plan::new(7, 20);
    let alone = whole(&plan);
    plan.jobs = NonZeroUsize::new(5).unwrap();
    let together = whole(&plan);
    assert_eq!((alone.digest, alone.paths), (together.digest, together.paths));
    assert_ne!(run_seed(7, &shipped).1.digest, run_seed(8, &shipped).1.digest);
}

#[test]
fn shards_add_up_to_the_whole_counting_from_either_end() {
    let mut plan = Plan::new(u64::MAX - 3, 10);
    let all = whole(&plan);
    for indices in [0..3, 1..4] {
        let (mut runs, mut digest) = (0, 0_u64);
        for index in indices {
            plan.shard = format!("{index}/3").parse().unwrap();
            let shard = whole(&plan);
            (runs, digest) = (runs + shard.runs, digest.wrapping_add(shard.digest));
        }
        assert_eq!((runs, digest), (10, all.digest));
    }
    assert!(["4/3", "0/0", "1", "-1/3"].iter().all(|text| text.parse::<Shard>().is_err()));
}

#[test]
fn a_search_that_is_stopped_has_run_the_first_seeds() {
    let mut plan = Plan::new(0, u64::MAX);
    plan.jobs = NonZeroUsize::new(3).unwrap();
    let stopped = simulate(&plan, &shipped, &|summary| summary.runs < 5);
    assert!((5..8).contains(&stopped.runs));
    assert_eq!(stopped.digest, whole(&Plan::new(0, stopped.runs)).digest);
}

#[test]
fn a_seeds_transcript_is_a_scenario_that_does_the_same() {
    for seed in 0..100 {
        let (empty, report) = run_seed(seed, &shipped);
        let text = Scenario::new(empty.setup.clone(), report.transcript).to_string();
        let again = run(&Scenario::parse(&text).unwrap(), &empty.setup.backends[0]);
        assert_eq!(again.digest, report.digest, "seed {seed}");
    }
}

#[test]
fn a_planted_bug_is_found_and_shrunk_to_a_few_lines() {
    let build = tampered(|real: &mut Handles, command: &Command| match command {
        Command::Record { .. } => Ok(Reply::Done),
        _ => real.call(command),
    });
    let summary = simulate(&Plan::new(0, 20), &build, &|_| true);
    let bug = summary.bugs.iter().find(|bug| bug.finding.violation.rule == Rule::EarlyReuse);
    let (bug, printed) = bug.map(|bug| (bug, bug.finding.scenario.to_string())).unwrap();
    assert_eq!(run_seed(bug.seed, &build).1.broken_rule(), Some(Rule::EarlyReuse));
    let shrunk = Scenario::parse(&printed).unwrap();
    assert!(shrunk.steps.len() <= 8, "{shrunk}");
    let backend = &shrunk.setup.backends[0];
    assert_eq!(run_with(&shrunk, backend, &build).broken_rule(), Some(Rule::EarlyReuse));
    assert_eq!(run(&shrunk, backend).verdict, Verdict::Passed);
}

#[test]
fn a_bug_that_does_not_come_back_is_still_reported() {
    static HAS_STRUCK: AtomicBool = AtomicBool::new(false);
    let build = tampered(|real: &mut Handles, command: &Command| {
        assert!(HAS_STRUCK.swap(true, Relaxed), "only once");
        real.call(command)
    });
    let bugs = simulate(&Plan::new(3, 2), &build, &|_| true).bugs;
    let found: Vec<_> = bugs.iter().map(|bug| (bug.seed, bug.finding.violation.rule)).collect();
    assert_eq!(found, [(3, Rule::Panic)]);
}

#[test]
fn the_sweep_finds_a_leak_that_only_one_failed_call_shows() {
    let build = tampered(|real: &mut Handles, command: &Command| {
        if matches!(command, Command::Poll { .. }) {
            let event = real.device().create_event()?;
            real.device().query_event(event)?;
            real.device().destroy_event(event)?;
        }
        real.call(command)
    });
    let program = scenario("set-device 0; alloc a 1M; poll; free a");
    assert_eq!(run_with(&program, "native", &build).verdict, Verdict::Passed);
    let finding = fail_each_call(&program, "native", &build).finding.unwrap();
    assert_eq!(finding.violation.rule, Rule::Leak);
    assert!(finding.scenario.to_string().contains("fail any once"), "{}", finding.scenario);

    let clean = fail_each_call(&program, "native", &shipped);
    assert!(clean.finding.is_none() && clean.driver_calls > 0);
    assert_eq!(clean.runs, 4 * clean.driver_calls);
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn any_operations_are_a_correct_program_that_passes(program in any_program()) {
        prop_assert_eq!(run(&program, &program.setup.backends[0]).verdict, Verdict::Passed);
    }
}

/// Random programs are too short to reach the bound on old mappings.
#[test]
fn compact_keeps_every_rule_at_the_bound_on_its_old_mappings() {
    let mut random = oorandom::Rand32::new(1);
    let mut lines = String::from("generated; undeclared-uses; devices 4G; stream s");
    for step in 0..12_000 {
        let (block, size_kib) = (random.rand_range(0..12), random.rand_range(1024..200 << 10));
        let on = if block == 0 { "on s" } else { "" };
        let first = if step < 12 { step } else { block };
        let free = if step < 12 { String::new() } else { format!("; free b{block}") };
        lines += &format!("{free}; alloc b{first} {size_kib}K {on}; write b{first} {on}");
        lines += match step {
            8000 => "; fail map once after 40",
            9000 => "; stop-faults; limit 1800M",
            11_000 => "; limit none; empty-cache",
            _ => "",
        };
    }
    assert_eq!(run(&crate::scenario(&lines), "compact").verdict, Verdict::Passed);
}
