//! Incident 5: the allocator is destroyed while its blocks live.

use std::collections::HashMap;

use vramsim_core::{DeviceApi, Error, Result};
use vramsim_sim::Rule;
use vramsim_sim::subject::{Command, Handles, Reply, Subject, tampered};

use crate::{assert_breaks, assert_seeds_find, failure_of};

const INCIDENT: &str = "5-allocator-died-first";

#[test]
fn a_free_that_finds_the_allocators_table_gone_is_a_wrong_outcome() {
    let mut places = HashMap::new();
    let faulty = tampered(move |real, command| {
        let reply = real.call(command)?;
        match (command, &reply) {
            (&Command::Allocate { block, request }, &Reply::Block { address, .. }) => {
                places.insert(block, (request.stream.device, address));
            }
            (Command::Free { block }, Reply::Done) if real.allocator().is_none() => {
                let (device, address) = places[block];
                return Err(Error::UnknownAddress { device, address });
            }
            _ => {}
        }
        Ok(reply)
    });
    assert_breaks(&failure_of(INCIDENT, &faulty), Rule::WrongOutcome, "free global");
    assert_seeds_find(Rule::WrongOutcome, &faulty);
}

/// A destructor that gives every segment back, in use or not.
fn taking_its_memory_along(real: &mut Handles, command: &Command) -> Result<Reply> {
    if let (Command::DropAllocator, Some(allocator)) = (command, real.allocator()) {
        for device in allocator.devices() {
            for segment in allocator.segments(device)? {
                real.device().free(segment.address)?;
            }
        }
    }
    real.call(command)
}

#[test]
fn memory_that_goes_with_the_allocator_leaves_live_blocks_unmapped() {
    let failure = failure_of(INCIDENT, &tampered(taking_its_memory_along));
    assert_breaks(&failure, Rule::Unmapped, "drop-allocator");
}
