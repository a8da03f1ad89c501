//! The suite passes on the simulator, and can fail.

use std::sync::Arc;

use vramsim_conformance::{Device, Status, Suite};
use vramsim_sim::SimDevice;
use vramsim_sim::SimDeviceBuilder;

fn machine() -> SimDeviceBuilder {
    SimDevice::builder().devices([80 << 30; 2]).os_threads(true)
}

#[test]
fn the_simulator_answers_as_the_gpu_did() {
    let fresh = || Arc::new(machine().build()) as Device;
    let report = Suite::new("the simulator", fresh).run();
    assert!(report.is_conforming(), "{report}");
    // The command's own tests run the cases that need child processes.
    let mut skipped = report.cases.iter().filter(|case| case.status == Status::Skipped);
    assert!(skipped.all(|case| case.name.starts_with("process/")), "{report}");
    let recorded = include_str!("../answers/cuda.txt");
    let recorded = recorded.lines().filter(|line| line.starts_with("contract/"));
    assert!(report.answers().lines().skip(1).eq(recorded), "an answer has no probe");
}

#[test]
fn a_missing_capability_skips_its_cases_and_skipping_alone_is_no_pass() {
    let fresh = || Arc::new(machine().driver_pools(false).build()) as Device;
    let report = Suite::new("no pools", fresh).only("contract/pools").run();
    assert!(report.cases.iter().all(|case| case.status == Status::Skipped));
    assert!(!report.is_conforming());
    assert!(report.junit().contains("<skipped message=\"it needs stream-ordered pools\"/>"));
}

#[test]
fn a_driver_that_refuses_everything_fails() {
    let fresh = || {
        let sim = machine().build();
        sim.shut_down();
        Arc::new(sim) as Device
    };
    let report = Suite::new("<\"broken\">", fresh).only("contract/").run();
    assert_eq!((report.passed, report.skipped), (0, 0));
    assert!(report.junit().contains("name=\"&#60;&#34;broken&#34;&#62;\""));
}
