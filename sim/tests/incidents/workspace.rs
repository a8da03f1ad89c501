//! Incident 4: a library is offered all that is free, and its workspace is an ordinary block.

use vramsim_core::device::CurrentDevice;
use vramsim_core::{DeviceApi, Purpose, Request, Result};
use vramsim_sim::Rule;
use vramsim_sim::subject::{Command, Handles, Reply, Subject, tampered};

use crate::{assert_breaks, assert_seeds_find, failure_of};

const INCIDENT: &str = "4-workspace-that-ate-the-card";

fn offering_all_that_is_free(real: &mut Handles, command: &Command) -> Result<Reply> {
    let reply = real.call(command)?;
    let (Command::OfferWorkspace { stream }, Reply::Number(_)) = (command, &reply) else {
        return Ok(reply);
    };
    let (device, callers) = (real.device(), real.device().current_device()?);
    device.set_current_device(CurrentDevice::Device(stream.device))?;
    let memory = device.memory_info();
    device.set_current_device(callers)?;
    Ok(Reply::Number(memory?.free_bytes))
}

/// Treats the chosen requests as ordinary ones.
fn ordinary_if(is_chosen: bool, real: &mut Handles, command: &Command) -> Result<Reply> {
    match *command {
        Command::Allocate { block, request } if is_chosen => {
            real.call(&Command::Allocate { block, request: request.for_purpose(Purpose::Ordinary) })
        }
        _ => real.call(command),
    }
}

#[test]
fn an_offer_of_all_that_is_free_breaks_the_workspace_rule() {
    let faulty = tampered(offering_all_that_is_free);
    let failure = failure_of(INCIDENT, &faulty);
    assert_breaks(&failure, Rule::Workspace, "offer large");
    assert!(failure.to_string().contains("47.96 GiB was offered"), "{failure}");
    assert_seeds_find(Rule::Workspace, &faulty);
}

#[test]
fn a_workspace_left_in_the_cache_is_noticed() {
    let failure = failure_of(INCIDENT, &tampered(|real, command| ordinary_if(true, real, command)));
    assert_eq!(failure.step.as_deref(), Some("expect held = 40M"), "{failure}");
}

#[test]
fn a_speculative_request_that_flushes_and_counts_as_an_oom_is_noticed() {
    let faulty = tampered(|real, command| {
        let is_greedy = |request: &Request| request.size_bytes > 8 << 30;
        let is_greedy = matches!(command, Command::Allocate { request, .. } if is_greedy(request));
        ordinary_if(is_greedy, real, command)
    });
    let failure = failure_of(INCIDENT, &faulty);
    assert_eq!(failure.violation().map(|found| found.rule), Some(Rule::Statistics), "{failure}");
    assert!(failure.step.unwrap().starts_with("workspace greedy"));
}
