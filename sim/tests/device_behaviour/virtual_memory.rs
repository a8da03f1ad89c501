//! Reserved ranges, handles and mappings.

use crate::*;

/// A range of four pages whose first two are one mapping that the current device can use.
fn mapped(sim: &SimDevice) -> DeviceResult<(u64, PhysicalHandle)> {
    let (range, handle) = (sim.reserve_addresses(4 * PAGE)?, sim.create_physical(2 * PAGE)?);
    sim.map(range, 2 * PAGE, handle)?;
    sim.grant_access(range, 2 * PAGE).map(|()| (range, handle))
}

#[test]
fn a_released_handles_memory_stays_until_its_last_mapping_goes() -> Outcome {
    let sim = sim()?;
    let (range, handle) = mapped(&sim)?;
    sim.release_physical(handle)?;
    assert_eq!(sim.release_physical(handle), Err(InvalidValue));
    assert_eq!(sim.map(range + 2 * PAGE, 2 * PAGE, handle), Err(InvalidValue));
    assert_eq!((sim.used_bytes(FIRST), sim.resources().handles), (2 * PAGE, 0));
    try_write(&sim, range, PAGE)?;
    sim.unmap(range, 2 * PAGE)?;
    assert_eq!(sim.used_bytes(FIRST), 0);
    Ok(())
}

#[test]
fn a_mapping_needs_reserved_and_unmapped_addresses() -> Outcome {
    let sim = sim()?;
    let (range, handle) = mapped(&sim)?;
    for address in [range, range + PAGE, range + 3 * PAGE, sim.allocate(2 * PAGE)?, GIB] {
        assert_eq!(sim.map(address, 2 * PAGE, handle), Err(InvalidValue));
    }
    Ok(())
}

#[test]
fn unmap_and_grant_take_only_whole_mappings_with_no_gap() -> Outcome {
    let sim = sim()?;
    let (range, _) = mapped(&sim)?;
    sim.map(range + 3 * PAGE, PAGE, sim.create_physical(PAGE)?)?;
    for (offset, pages) in [(0, 1), (PAGE, 1), (0, 3), (0, 4), (2 * PAGE, 2)] {
        assert_eq!(sim.unmap(range + offset, pages * PAGE), Err(InvalidValue));
        assert_eq!(sim.grant_access(range + offset, pages * PAGE), Err(InvalidValue));
    }
    assert_eq!(sim.resources().mappings, 2);
    sim.map(range + 2 * PAGE, PAGE, sim.create_physical(PAGE)?)?;
    sim.unmap(range, 4 * PAGE)?;
    assert_eq!(sim.resources().mappings, 0);
    Ok(())
}

#[test]
fn a_range_is_released_whole_and_empty() -> Outcome {
    let sim = sim()?;
    let (range, _) = mapped(&sim)?;
    assert_eq!(sim.release_addresses(range, 4 * PAGE), Err(InvalidValue));
    sim.unmap(range, 2 * PAGE)?;
    assert_eq!(sim.release_addresses(range, 2 * PAGE), Err(InvalidValue));
    assert_eq!(sim.release_addresses(sim.allocate(PAGE)?, PAGE), Err(InvalidValue));
    assert_eq!(sim.resources().ranges, 1);
    sim.release_addresses(range, 4 * PAGE)?;
    assert_eq!(sim.resources().ranges, 0);
    Ok(())
}

#[test]
fn a_kernel_needs_a_mapping_that_its_device_was_granted() -> Outcome {
    let sim = sim()?;
    let (range, _) = mapped(&sim)?;
    assert_eq!(try_write(&sim, range, 2 * PAGE + 1), Err(FAULTED));
    choose(&sim, SECOND)?;
    assert_eq!(try_write(&sim, range, 1), Err(FAULTED));
    sim.grant_access(range, 2 * PAGE)?;
    try_write(&sim, range, 2 * PAGE)
}

#[test]
fn a_new_mapping_does_not_inherit_access() -> Outcome {
    let sim = sim()?;
    let (range, handle) = mapped(&sim)?;
    sim.unmap(range, 2 * PAGE)?;
    sim.map(range, 2 * PAGE, handle)?;
    assert_eq!(try_write(&sim, range, 1), Err(FAULTED));
    Ok(())
}

#[test]
fn unmap_does_not_wait_so_a_queued_kernel_faults() -> Outcome {
    let sim = sim()?;
    let (range, _) = mapped(&sim)?;
    sim.launch(Stream::DEFAULT, &write(range, PAGE))?;
    sim.unmap(range, 2 * PAGE)?;
    assert_eq!(sim.synchronize_device(), Err(FAULTED));
    Ok(())
}

#[test]
fn a_capability_can_be_absent() -> Outcome {
    let sim = start(builder().virtual_memory(false))?;
    assert!(sim.virtual_memory().is_none() && sim.stream_ordered_pools().is_some());
    assert_eq!(sim.reserve_addresses(PAGE), Err(Unsupported));
    let sim = start(builder().driver_pools(false))?;
    assert!(sim.virtual_memory().is_some() && sim.stream_ordered_pools().is_none());
    assert_eq!(sim.create_pool(), Err(Unsupported));
    Ok(())
}
