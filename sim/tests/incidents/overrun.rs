//! Incident 3: a kernel reads past its buffer, and the cache hides it.

use vramsim_core::device::DeviceError;
use vramsim_core::{Allocator, DeviceId, Error, Settings};
use vramsim_sim::Rule;
use vramsim_sim::SimDevice;
use vramsim_sim::run::{Verdict, run};
use vramsim_sim::scenario::Scenario;
use vramsim_sim::subject::{Command, Subject, tampered};

use crate::{assert_breaks, assert_seeds_find, failure_of};

const SAMPLE_BYTES: u64 = 1 << 20;

/// A sort that steps through its indices by `stride`, although they lie side by side.
fn sort(batch: u64, stride: u64, expectations: &str) -> Scenario {
    let size_bytes = batch * SAMPLE_BYTES;
    let read = format!("read indices size {}", size_bytes * stride);
    let text = format!("vramsim-scenario 1\nalloc indices {size_bytes}\n{read}\n{expectations}");
    Scenario::parse(&text).unwrap()
}

fn passes(scenario: &Scenario) -> bool {
    run(scenario, "native").verdict == Verdict::Passed
}

#[test]
fn the_overrun_is_reported_at_every_batch_size() {
    for batch in 1..=13 {
        assert!(passes(&sort(batch, 1, "sync default")), "batch {batch}");
        let report = run(&sort(batch, 2, ""), "native");
        assert_eq!(report.broken_rule(), Some(Rule::OutOfBounds), "batch {batch}");
    }
}

#[test]
fn the_device_alone_notices_it_only_once_it_leaves_the_segment() {
    let unnoticed = "expect violation out-of-bounds\nsync default";
    let noticed = format!("{unnoticed}\nexpect error sticky");
    // Blocks under 10M lie in a 20M segment. From 10M, each has one of its own.
    for batch in 1..=13 {
        let outcome = if batch < 10 { unnoticed } else { &noticed };
        assert!(passes(&sort(batch, 2, outcome)), "batch {batch}");
    }
}

/// The error of a device that really is full.
fn out_of_memory() -> Error {
    let device = SimDevice::builder().devices([1 << 20]).build();
    let allocator = Allocator::new(device, Settings::default()).unwrap();
    allocator.allocate(1 << 30, DeviceId(0).default_stream()).unwrap_err()
}

#[test]
fn a_sticky_error_passed_off_as_out_of_memory_is_a_wrong_outcome() {
    let faulty = tampered(|real, command| match (command, real.call(command)) {
        (Command::Allocate { .. }, Err(Error::Device(DeviceError::Sticky { .. }))) => {
            Err(out_of_memory())
        }
        (_, result) => result,
    });
    let failure = failure_of("3-overrun-that-faults", &faulty);
    assert_breaks(&failure, Rule::WrongOutcome, "alloc activations 1G");
    assert_seeds_find(Rule::WrongOutcome, &faulty);
}
