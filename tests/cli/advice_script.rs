//! Whether `benches/advice_on_gpu.py` notices a wrong prediction. `tests/support/fake_gpu.py` stands
//! in for the GPU, and works out what fits by its own arithmetic.

use std::process::Command;

use crate::support::{Outcome, TestContext, VRAMSIM, run};

fn script(child: &str) -> Outcome {
    let context = TestContext::new();
    let arguments = ["benches/advice_on_gpu.py", VRAMSIM, &context.path("out"), "--child", child];
    run(Command::new("python3").args(arguments), b"")
}

/// The claims that the script says were missed, on a GPU with this share of the memory asked for.
fn missed_with(share: f64) -> Vec<String> {
    let outcome = script(&format!("python3 tests/support/fake_gpu.py '{VRAMSIM}' {share}"));
    let missed = outcome.stdout.lines().filter_map(|line| line.strip_prefix("MISSED  "));
    let missed: Vec<_> = missed.map(str::to_owned).collect();
    assert_eq!(outcome.status, i32::from(!missed.is_empty()), "{outcome:#?}");
    missed
}

#[test]
#[ignore = "needs python3"]
fn the_python_script_reports_a_gpu_with_less_or_more_memory_than_predicted() {
    let count = |missed: Vec<String>, end| {
        missed.iter().filter(|claim| claim.starts_with("fit says") && claim.ends_with(end)).count()
    };
    assert_eq!(missed_with(1.0), [""; 0]);
    assert_eq!(count(missed_with(0.8), "passed"), 2);
    assert_eq!(count(missed_with(1.3), "failed"), 4);
}

#[test]
#[ignore = "needs python3"]
fn the_python_script_takes_a_crash_as_confirming_nothing() {
    let outcome = script("python3 -c 1/0");
    outcome.assert_says(1, "ZeroDivisionError");
    outcome.assert_omits("held");
}
