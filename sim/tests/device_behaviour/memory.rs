//! Plain allocation and its accounting.

use crate::*;

#[test]
fn an_allocation_takes_memory_until_it_is_freed() -> Outcome {
    let sim = sim()?;
    let address = sim.allocate(MIB + 1)?;
    assert_eq!(sim.used_bytes(FIRST), 2 * MIB);
    assert_eq!(sim.memory_info()?, MemoryInfo { free_bytes: GIB - 2 * MIB, total_bytes: GIB });
    assert_eq!(sim.resources().allocations, 1);
    sim.free(address)?;
    assert_eq!((sim.used_bytes(FIRST), sim.resources()), (0, Resources::default()));
    Ok(())
}

#[test]
fn a_request_beyond_free_memory_is_out_of_memory() -> Outcome {
    let sim = sim()?;
    for size_bytes in [GIB + 1, u64::MAX - 512, u64::MAX] {
        assert_eq!(sim.allocate(size_bytes), Err(OutOfMemory));
    }
    sim.allocate(GIB)?;
    assert_eq!(sim.allocate(1), Err(OutOfMemory));
    Ok(())
}

#[test]
fn running_out_of_addresses_takes_no_memory() -> Outcome {
    let sim = start(builder().devices([u64::MAX]))?;
    assert_eq!(sim.allocate(1 << 63), Err(OutOfMemory));
    assert_eq!(sim.used_bytes(FIRST), 0);
    Ok(())
}

#[test]
fn only_the_start_of_a_live_allocation_can_be_freed() -> Outcome {
    let sim = sim()?;
    let address = sim.allocate(MIB)?;
    assert_eq!(sim.free(address + 512), Err(InvalidValue));
    assert_eq!(sim.free(sim.reserve_addresses(PAGE)?), Err(InvalidValue));
    sim.free(address)?;
    assert_eq!(sim.free(address), Err(InvalidValue));
    Ok(())
}

#[test]
fn free_waits_for_the_work_of_the_allocations_device_alone() -> Outcome {
    let sim = sim()?;
    let address = sim.allocate(MIB)?;
    let (stream, here) = held_stream(&sim)?;
    sim.launch(stream, &write(address, MIB))?;
    choose(&sim, SECOND)?;
    let (_, elsewhere) = busy_stream(&sim)?;
    sim.free(address)?;
    assert!(sim.query_event(here)? && !sim.query_event(elsewhere)?);
    Ok(())
}

#[test]
fn other_processes_shrink_free_memory_down_to_zero() -> Outcome {
    let sim = sim()?;
    sim.allocate(GIB / 2)?;
    sim.set_outside_bytes(FIRST, GIB / 4);
    assert_eq!(sim.memory_info()?.free_bytes, GIB / 4);
    sim.set_outside_bytes(FIRST, u64::MAX);
    assert_eq!((sim.memory_info()?.free_bytes, sim.used_bytes(FIRST)), (0, GIB / 2));
    assert_eq!(sim.allocate(1), Err(OutOfMemory));
    sim.set_outside_bytes(FIRST, 0);
    sim.allocate(GIB / 2).map(drop)
}

#[test]
fn each_device_has_its_own_memory() -> Outcome {
    let sim = sim()?;
    sim.allocate(GIB)?;
    choose(&sim, SECOND)?;
    assert_eq!(sim.memory_info()?, MemoryInfo { free_bytes: 2 * GIB, total_bytes: 2 * GIB });
    Ok(())
}

#[test]
fn a_kernel_faults_when_it_leaves_its_devices_memory() -> Outcome {
    let sim = sim()?;
    let address = sim.allocate(MIB)?;
    try_write(&sim, address, MIB)?;
    assert_eq!(try_write(&sim, address, MIB + 1), Err(FAULTED));
    assert_eq!(try_write(&sim, address - 1, 2), Err(FAULTED));
    assert_eq!(try_write(&sim, address, u64::MAX), Err(FAULTED));
    choose(&sim, SECOND)?;
    assert_eq!(try_write(&sim, address, 1), Err(FAULTED));
    Ok(())
}

#[test]
fn an_overrun_into_a_neighbour_does_not_fault() -> Outcome {
    let sim = sim()?;
    let address = sim.allocate(PAGE)?;
    assert_eq!(sim.allocate(PAGE)?, address + PAGE);
    try_write(&sim, address, PAGE + 1)
}

#[test]
fn a_free_that_meets_a_fault_frees_nothing() -> Outcome {
    let sim = sim()?;
    let address = sim.allocate(MIB)?;
    sim.launch(Stream::DEFAULT, &write(8, 8))?;
    assert_eq!(sim.free(address), Err(FAULTED));
    assert_eq!(sim.used_bytes(FIRST), MIB);
    Ok(())
}
