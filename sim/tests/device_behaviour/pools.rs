//! Stream-ordered pools.

use crate::*;

const MAIN: Stream = Stream::DEFAULT;

fn with_pool() -> DeviceResult<(SimDevice, DriverPool)> {
    let sim = sim()?;
    sim.create_pool().map(|pool| (sim, pool))
}

#[test]
fn a_freed_block_serves_its_own_stream_at_once() -> Outcome {
    let (sim, pool) = with_pool()?;
    let address = sim.allocate_async(pool, GIB, MAIN)?;
    sim.free_async(address, MAIN)?;
    assert_eq!(sim.allocate_async(pool, MIB, MAIN)?, address);
    assert_eq!(sim.allocate_async(pool, MIB, MAIN)?, address + MIB);
    sim.synchronize_device()?;
    assert_eq!(sim.allocate_async(pool, MIB, MAIN)?, address + 2 * MIB);
    Ok(())
}

#[test]
fn a_freed_block_serves_other_streams_once_the_free_has_run() -> Outcome {
    let (sim, pool) = with_pool()?;
    let (address, other) = (sim.allocate_async(pool, GIB, MAIN)?, sim.create_stream()?);
    sim.free_async(address, MAIN)?;
    assert_eq!(sim.allocate_async(pool, MIB, other), Err(OutOfMemory));
    sim.synchronize_stream(MAIN)?;
    assert_eq!(sim.allocate_async(pool, GIB, other)?, address);
    Ok(())
}

#[test]
fn idle_memory_serves_a_block_at_another_address() -> Outcome {
    let (sim, pool) = with_pool()?;
    let first = sim.allocate_async(pool, GIB / 4, MAIN)?;
    sim.allocate_async(pool, GIB / 4, MAIN)?;
    sim.free_async(first, MAIN)?;
    sim.synchronize_device()?;
    sim.allocate_async(pool, 3 * GIB / 4, MAIN)?;
    assert_eq!(sim.used_bytes(FIRST), GIB);
    Ok(())
}

#[test]
fn trimming_returns_only_idle_memory() -> Outcome {
    let (sim, pool) = with_pool()?;
    sim.allocate_async(pool, MIB, MAIN)?;
    sim.free_async(sim.allocate_async(pool, 3 * PIECE, MAIN)?, MAIN)?;
    let trimmed_to = |keep_bytes| sim.trim_pool(pool, keep_bytes).map(|()| sim.used_bytes(FIRST));
    assert_eq!(trimmed_to(0)?, 4 * PIECE);
    sim.synchronize_device()?;
    assert_eq!(trimmed_to(u64::MAX)?, 4 * PIECE);
    assert_eq!(trimmed_to(2 * PIECE + 1)?, 2 * PIECE);
    assert_eq!(trimmed_to(0)?, PIECE);
    Ok(())
}

#[test]
fn a_destroyed_pool_lasts_until_its_last_free_has_run() -> Outcome {
    let (sim, pool) = with_pool()?;
    let address = sim.allocate_async(pool, MIB, MAIN)?;
    sim.destroy_pool(pool)?;
    assert_eq!(sim.allocate_async(pool, MIB, MAIN), Err(InvalidValue));
    assert_eq!((sim.resources().pools, sim.resources().allocations), (0, 1));
    sim.free_async(address, MAIN)?;
    assert_eq!(sim.used_bytes(FIRST), PIECE);
    sim.synchronize_device()?;
    assert_eq!((sim.used_bytes(FIRST), sim.resources()), (0, Resources::default()));
    Ok(())
}

#[test]
fn a_pool_refuses_bad_sizes_and_addresses() -> Outcome {
    let (sim, pool) = with_pool()?;
    assert_eq!(sim.allocate_async(pool, 0, MAIN), Err(InvalidValue));
    for size_bytes in [GIB + 1, 1 << 63, u64::MAX] {
        assert_eq!(sim.allocate_async(pool, size_bytes, MAIN), Err(OutOfMemory));
    }
    assert_eq!(sim.used_bytes(FIRST), 0);
    let address = sim.allocate_async(pool, MIB, MAIN)?;
    assert_eq!(sim.free_async(address + 512, MAIN), Err(InvalidValue));
    sim.free_async(address, MAIN)?;
    assert_eq!(sim.free_async(address, MAIN), Err(InvalidValue));
    Ok(())
}

#[test]
fn a_block_is_reachable_until_its_free_has_run() -> Outcome {
    let (sim, pool) = with_pool()?;
    let address = sim.allocate_async(pool, 40 * MIB, MAIN)?;
    sim.launch(MAIN, &write(address, 40 * MIB))?;
    sim.free_async(address, MAIN)?;
    sim.synchronize_device()?;
    assert_eq!(try_write(&sim, address, 1), Err(FAULTED));
    Ok(())
}

#[test]
fn memory_allocated_and_freed_in_a_capture_lasts_as_long_as_the_graph() -> Outcome {
    let (sim, pool) = with_pool()?;
    let stream = sim.create_stream()?;
    sim.begin_capture(stream)?;
    let address = sim.allocate_async(pool, MIB, stream)?;
    sim.launch(stream, &write(address, MIB))?;
    sim.free_async(address, stream)?;
    let graph = sim.end_capture(stream)?;
    sim.launch_graph(graph, stream)?;
    sim.destroy_graph(graph)?;
    assert_eq!((sim.used_bytes(FIRST), sim.pool_usage(pool)?.reserved_bytes), (MIB, 0));
    sim.synchronize_device()?;
    assert_eq!(sim.used_bytes(FIRST), 0);
    Ok(())
}

#[test]
fn memory_that_a_capture_does_not_free_outlives_the_graph() -> Outcome {
    let (sim, pool) = with_pool()?;
    let stream = sim.create_stream()?;
    sim.begin_capture(stream)?;
    let address = sim.allocate_async(pool, MIB, stream)?;
    sim.destroy_graph(sim.end_capture(stream)?)?;
    assert_eq!(sim.resources().allocations, 1);
    sim.launch(stream, &write(address, MIB))?;
    sim.free_async(address, stream)?;
    assert_eq!(sim.free_async(address, stream), Err(InvalidValue));
    sim.synchronize_device()?;
    assert_eq!(sim.used_bytes(FIRST), 0);
    Ok(())
}

#[test]
fn a_capture_cannot_free_a_pools_block() -> Outcome {
    let (sim, pool) = with_pool()?;
    let stream = sim.create_stream()?;
    let address = sim.allocate_async(pool, MIB, stream)?;
    sim.begin_capture(stream)?;
    assert_eq!(sim.free_async(address, stream), Err(InvalidValue));
    Ok(())
}
