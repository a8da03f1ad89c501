//! `vramsim conform`, as a user runs it.

use crate::support::*;

fn conform(flags: &[&str]) -> Outcome {
    vramsim(&[&["conform"], flags].concat())
}

#[test]
fn results_come_as_json_and_junit() {
    let context = TestContext::new();
    let junit = context.path("report.xml");
    let report =
        conform(&["--on", "sim", "--only", "memory/freeing_null", "--json", "--junit", &junit])
            .json();
    assert_eq!(
        ["passed", "failed", "skipped"].map(|key| report[key].as_u64()),
        [Some(1), Some(0), Some(0)]
    );
    let xml = std::fs::read_to_string(junit).unwrap();
    assert!(xml.contains("<testcase name=\"contract/memory/freeing_null\" time="), "{xml}");
}

#[test]
fn cuda_without_a_gpu_is_an_error_and_not_a_pass() {
    conform(&["--on", "cuda"]).assert_refused("NVIDIA driver");
}

#[test]
fn a_filter_that_matches_nothing_is_an_error() {
    assert_eq!(conform(&["--on", "sim", "--only", "nothing like it"]).status, 2);
}

#[test]
#[cfg(target_os = "linux")]
fn the_incidents_that_take_a_process_run_in_children() {
    let library =
        std::env::current_exe().unwrap().with_file_name("libvramsim_conformance_library.so");
    let library = library.to_str().unwrap();
    let output = conform(&["--on", "sim", "--only", "process/", "--library", library]);
    output.assert_says(0, " 0 failed, 0 skipped");
}

#[test]
#[cfg(target_os = "linux")]
fn a_child_that_fails_fails_its_case() {
    let output = conform(&["--on", "sim", "--only", "library_unloaded", "--library", "Cargo.toml"]);
    output.assert_says(1, "cannot be loaded");
}
