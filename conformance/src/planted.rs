//! The suite's check of itself: a fault planted in the device must make a case fail.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use crate::case::{OVERWRITTEN, Stop, TestCase};
use crate::tested::{Flaw, TestDevice};
use crate::{Case, Status, contract, data, modes, programs};

/// A kind of case, and what its message says when it catches a fault.
type Detector = (&'static str, &'static str);

const DATA: Detector = ("the_data", OVERWRITTEN);
const CONTRACT: Detector = ("the_contract", "where CUDA answers");
const SCENARIO: Detector = ("a_scenario", "expect different");

pub(crate) fn cases() -> [TestCase; 7] {
    let early = ("early_events", Flaw::EarlyEvents);
    let overlapping = ("overlapping_allocations", Flaw::OverlappingAllocations);
    [
        plant(early, DATA, "a_reader_that_is_held_back/native"),
        plant(early, CONTRACT, "an_event_behind_held_work_finishes_after_it"),
        plant(overlapping, DATA, "neighbours/native"),
        plant(overlapping, CONTRACT, "live_allocations_never_overlap"),
        plant(early, SCENARIO, "record-by-an-inner-address/native"),
        plant(("early_streams", Flaw::EarlyStreams), DATA, "no_wait_for_a_held_stream/declared"),
        plant(
            ("empty_device_events", Flaw::EmptyDeviceEvents),
            DATA,
            "an_undeclared_use/undeclared",
        ),
    ]
}

/// Passes if the case whose name ends in `suffix` fails under the flaw, and for the right reason.
fn plant((name, flaw): (&str, Flaw), (by, symptom): Detector, suffix: &'static str) -> TestCase {
    let run = move |device| {
        let cases = data::cases().chain(modes::cases()).chain(contract::cases());
        let mut cases = cases.chain(programs::scenarios());
        let case = cases.find(|case| case.name.ends_with(suffix));
        let case = case.ok_or_else(|| Stop::Failed(format!("there is no case {suffix}")))?;
        let run = || (case.run)(Arc::new(TestDevice::new(device, Some(flaw))));
        let Case { status, message, .. } = match catch_unwind(AssertUnwindSafe(run)) {
            Ok(result) => result,
            // In a debug build, the allocator's own invariants catch an overlap before any kernel runs.
            Err(panic) if is_overlap(&*panic) => return Ok(()),
            Err(panic) => resume_unwind(panic),
        };
        match (status, message.unwrap_or_default()) {
            (Status::Failed, message) if message.contains(symptom) => Ok(()),
            (Status::Skipped, _) => Err(Stop::Lacks("what the case that it spoils needs")),
            (Status::Passed, _) => Err(Stop::Failed("the planted fault went unnoticed".to_owned())),
            (_, message) => Err(Stop::Failed(format!("the case stopped elsewhere: {message}"))),
        }
    };
    TestCase::new(format!("planted/{name}/by_{by}"), run).misusing(true)
}

fn is_overlap(panic: &dyn Any) -> bool {
    panic.downcast_ref::<String>().is_some_and(|message| message.starts_with("segments overlap"))
}
