//! An allocator that takes another stream's idle memory behind a wait for the whole device.

use std::collections::HashMap;

use vramsim_core::device::{CurrentDevice, DeviceResult};
use vramsim_core::{Backend, DeviceApi, DeviceStream, Result};
use vramsim_sim::run::{Report, Verdict, run_with};
use vramsim_sim::scenario::Scenario;
use vramsim_sim::simulate::{Plan, run_seed, simulate};
use vramsim_sim::subject::{Command, Handles, Reply, Subject, shipped, tampered};
use vramsim_sim::{Rule, Watched};

fn wait_for_device(device: &Watched, user: DeviceStream) -> DeviceResult {
    let callers = device.current_device()?;
    device.set_current_device(CurrentDevice::Device(user.device))?;
    let waited = device.create_event().and_then(|event| {
        let recorded = device.record_device_event(event);
        let waited = recorded.and_then(|()| device.stream_wait_event(user.stream, event));
        device.destroy_event(event).and(waited)
    });
    device.set_current_device(callers).and(waited)
}

/// Waits in a request that misses the cache, if the last block that was freed is another stream's.
fn waiting_for_idle_memory() -> impl FnMut(&mut Handles, &Command) -> Result<Reply> + Clone + Sync {
    let (mut streams, mut idle) = (HashMap::new(), None::<DeviceStream>);
    move |real, command| match *command {
        Command::Allocate { block, request } => {
            let user = request.stream;
            let reserved = |real: &Handles| {
                Some(real.allocator()?.stats(user.device).ok()?.reserved_bytes.all.current)
            };
            let before = reserved(real);
            let reply = real.call(command)?;
            streams.insert(block, user);
            if reserved(real) > before
                && idle.is_some_and(|it| it.device == user.device && it != user)
            {
                let _ = wait_for_device(real.device(), user);
            }
            Ok(reply)
        }
        Command::Free { block } => {
            idle = streams.remove(&block);
            real.call(command)
        }
        _ => real.call(command),
    }
}

const FAULTS: [(Rule, &str); 3] = [
    (Rule::Deadlock, include_str!("../../scenarios/waits/receive-posted-early.scenario")),
    (
        Rule::AddedWait,
        include_str!("../../scenarios/waits/compute-beside-a-long-transfer.scenario"),
    ),
    (Rule::SpoiledCapture, include_str!("../../scenarios/waits/another-librarys-capture.scenario")),
];

fn report_on(text: &str) -> Report {
    run_with(&Scenario::parse(text).unwrap(), "compact", &tampered(waiting_for_idle_memory()))
}

#[test]
fn each_scenario_shows_its_fault() {
    for (rule, text) in FAULTS {
        assert_eq!(report_on(text).broken_rule(), Some(rule));
    }
}

#[test]
fn a_deadlock_is_reported_with_its_cycle_of_waits() {
    let report = report_on(FAULTS[0].1);
    assert_eq!(
        report.failure().unwrap().violation().unwrap().message,
        "the send on stream 0 of device 0, behind the allocator's stream_wait_event, waits for the \
         receive activations on stream 0x550000000020 of device 0, which waits for that send"
    );
}

#[test]
fn seeds_find_each_fault() {
    let faulty = tampered(waiting_for_idle_memory());
    for (rule, _) in FAULTS {
        let seed = (0..2000).find(|&seed| run_seed(seed, &faulty).1.broken_rule() == Some(rule));
        let seed = seed.unwrap_or_else(|| panic!("no seed found {rule}"));
        println!("{rule}: seed {seed}");
        assert_eq!(run_seed(seed, &shipped).1.verdict, Verdict::Passed);
    }
}

#[test]
fn the_programs_of_three_steps_show_the_wait() {
    let plan = Plan::exhaustive(3, Some(Backend::Native));
    let bugs = simulate(&plan, &tampered(waiting_for_idle_memory()), &|_| true).bugs;
    let rules: Vec<_> = bugs.iter().map(|bug| bug.finding.violation.rule).collect();
    assert_eq!(rules, [Rule::AddedWait]);
}
