//! `vramsim simulate`.

use serde_json::Value;

use crate::support::*;

fn simulate(arguments: &str) -> Value {
    TestContext::new().run(&format!("simulate --json {arguments}")).json()
}

#[test]
fn simulate_answers_alike_in_every_process_and_with_any_threads() {
    let answer = simulate("--seed 5 --runs 12 --jobs 1");
    assert_eq!(answer, simulate("--seed 5 --runs 12 --jobs 4"));
    assert_has!(answer, {"runs": 12, "violations": []});
    assert!(answer["operations"].as_u64().unwrap() > 5000);
    assert!(answer["paths"]["oom-from-driver"].as_u64().unwrap() > 0);
    assert_ne!(answer["digest"], simulate("--seed 6 --runs 12")["digest"]);
    let text = TestContext::new().run("simulate --seed 5 --runs 12").stdout;
    assert!(text.contains(answer["digest"].as_str().unwrap()) && text.contains("oom-at-limit"));
}

#[test]
fn a_shard_runs_its_share_and_a_time_budget_ends_the_search() {
    let shard = simulate("--seed 10 --runs 3 --shard 1/2");
    assert_eq!(shard, simulate("--seed 11 --runs 1"));
    assert_eq!(simulate("--time 0s --jobs 1")["runs"], 1);
}

#[test]
fn a_shard_with_no_seeds_says_so() {
    let ran = TestContext::new().run("simulate --runs 3 --shard 5/8");
    assert!(ran.status == 0 && ran.stderr.contains("no seed falls"), "{}", ran.stderr);
}

#[test]
fn a_back_end_can_be_forced() {
    assert_ne!(simulate("--runs 6 --backend native"), simulate("--runs 6 --backend compact"));
}

#[test]
fn every_short_program_can_be_run() {
    assert_has!(simulate("--exhaustive 1"), {"runs": 96, "violations": []});
    assert_has!(simulate("--exhaustive 2 --backend native"), {"runs": 512});
    assert_eq!(TestContext::new().run("simulate --exhaustive 16").status, 2);
}

#[test]
fn a_time_budget_has_any_unit_or_none() {
    for time in ["90", "1.5h", "10M", "2min"] {
        assert_eq!(simulate(&format!("--runs 1 --time {time}"))["runs"], 1);
    }
}
