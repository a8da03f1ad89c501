//! `vramsim scenario`.

use crate::support::*;

/// Runs a line in a folder that holds scenarios with these names and steps.
fn run_among(line: &str, files: &[(&str, &str)]) -> Outcome {
    let context = TestContext::new();
    for (name, steps) in files {
        let header = if steps.starts_with("backends") { "" } else { "backends native\n" };
        context.write(name, format!("vramsim-scenario 1\n{header}{steps}"));
    }
    context.run(line)
}

#[test]
fn a_run_in_which_everything_is_skipped_is_not_a_pass() {
    let files = [("ours", "alloc a 1M"), ("other", "backends compact\nalloc a 1M")];
    run_among("scenario --backend native other", &files).assert_refused("it is for compact");
    let answer = run_among("scenario --json --backend native ours other", &files).json();
    assert_has!(answer, {"passed": 1, "skipped": 1});
}

#[test]
fn it_finds_scenarios_at_any_depth_and_can_fail_each_call() {
    let files = [("a.scenario", "alloc a 1M"), ("deep/b.scenario", ""), ("notes.txt", "?")];
    let answer = run_among("scenario --json --fail-each-call .", &files).json();
    assert_has!(answer, {"passed": 2, "failed": 0});
    assert!(answer["cases"][0]["runs_with_a_fault"].as_u64().unwrap() >= 8);
}

#[test]
fn an_unmet_expectation_or_a_broken_rule_is_a_no_with_its_line() {
    let files = [
        ("unmet", "alloc a 1M\nexpect stat reserved_bytes = 1M"),
        ("overrun", "alloc a 1K\nread a size 2K"),
    ];
    let ran = run_among("scenario unmet overrun", &files);
    let expected = "FAILED  unmet:4 on native\n        expect stat reserved_bytes = 1M: it is 2M\n";
    assert!(ran.status == 1 && ran.stdout.starts_with(expected), "{}", ran.stdout);
    assert!(ran.stdout.contains("out-of-bounds (the caller's bug)"), "{}", ran.stdout);
    let case = &run_among("scenario --json overrun", &files).json_with(1)["cases"][0];
    assert_has!(case, {"line": 4, "rule": "out-of-bounds"});
}

#[test]
fn bad_input_names_the_file_and_line_and_prints_no_answer() {
    let files = [
        ("good", "alloc a 1M"),
        ("typo", "alloc a 1M\nfre\u{1b}[2J a"),
        ("twice", "alloc a 1M\nfree a\nfree a"),
        ("empty/notes.txt", ""),
    ];
    for (name, message) in [
        ("typo", "typo:4: "),
        ("twice", "twice:5: the block a is gone"),
        ("missing", "cannot read missing"),
        ("empty", "empty has no .scenario file"),
    ] {
        let ran = run_among(&format!("scenario good {name}"), &files);
        ran.assert_refused(message);
        assert!(!ran.stderr.contains('\u{1b}'), "{}", ran.stderr);
    }
}
