//! Threads, contexts, sticky errors, fork, shutdown and copies.

use crate::*;

#[test]
fn a_thread_starts_with_no_current_device() -> Outcome {
    let sim = builder().build();
    assert_eq!((sim.device_count()?, sim.current_device()?), (2, CurrentDevice::None));
    assert_eq!(sim.allocate(MIB), Err(NoCurrentDevice));
    assert_eq!(sim.synchronize_stream(Stream::DEFAULT), Err(NoCurrentDevice));
    assert_eq!(sim.touched_devices(), []);
    Ok(())
}

#[test]
fn a_foreign_context_is_kept_and_never_used() -> Outcome {
    let sim = sim()?;
    sim.set_current_device(CurrentDevice::Foreign(9))?;
    assert_eq!(sim.current_device()?, CurrentDevice::Foreign(9));
    assert_eq!(sim.allocate(MIB), Err(NoCurrentDevice));
    Ok(())
}

#[test]
fn each_logical_thread_has_its_own_current_device() -> Outcome {
    let sim = sim()?;
    sim.switch_thread(ThreadId(5));
    assert_eq!((sim.thread_id(), sim.current_device()?), (ThreadId(5), CurrentDevice::None));
    choose(&sim, SECOND)?;
    sim.switch_thread(ThreadId(0));
    assert_eq!(sim.current_device()?, CurrentDevice::Device(FIRST));
    sim.switch_thread(ThreadId(5));
    assert_eq!(sim.current_device()?, CurrentDevice::Device(SECOND));
    Ok(())
}

#[test]
fn a_context_costs_memory_once_when_its_device_is_first_chosen() -> Outcome {
    let sim = builder().context_bytes(520 * MIB).build();
    choose(&sim, SECOND)?;
    choose(&sim, SECOND)?;
    assert_eq!(sim.touched_devices(), [SECOND]);
    assert_eq!((sim.used_bytes(FIRST), sim.used_bytes(SECOND)), (0, 520 * MIB));
    sim.set_outside_bytes(FIRST, 600 * MIB);
    assert_eq!(choose(&sim, FIRST), Err(OutOfMemory));
    assert_eq!(sim.touched_devices(), [SECOND]);
    Ok(())
}

#[test]
fn a_sticky_error_fails_later_calls_in_its_own_context_alone() -> Outcome {
    let sim = sim()?;
    let (address, event) = (sim.allocate(MIB)?, sim.create_event()?);
    let (handle, pool) = (sim.create_physical(PAGE)?, sim.create_pool()?);
    sim.launch(Stream::DEFAULT, &write(8, 8))?;
    assert_eq!(sim.synchronize_event(mark(&sim, Stream::DEFAULT)?), Err(FAULTED));
    sim.raise_sticky_error(FIRST, 1);
    assert_eq!(sim.allocate(2 * GIB), Err(FAULTED));
    choose(&sim, SECOND)?;
    sim.allocate(MIB)?;
    assert_eq!(sim.free(address), Err(FAULTED));
    assert_eq!(sim.query_event(event), Err(FAULTED));
    assert_eq!((sim.release_physical(handle), sim.trim_pool(pool, 0)), (Ok(()), Ok(())));
    Ok(())
}

#[test]
fn after_a_fork_the_process_id_differs_and_calls_fail_and_are_counted() -> Outcome {
    let sim = sim()?;
    let (address, parent) = (sim.allocate(MIB)?, sim.process_id());
    sim.fork();
    assert_ne!(sim.process_id(), parent);
    assert_eq!(sim.calls_after_fork(), 0);
    assert_eq!((sim.free(address), sim.create_stream()), (Err(Forked), Err(Forked)));
    assert_eq!((sim.calls_after_fork(), sim.used_bytes(FIRST)), (2, MIB));
    Ok(())
}

#[test]
fn after_shutdown_every_call_fails() -> Outcome {
    let sim = sim()?;
    let address = sim.allocate(MIB)?;
    sim.shut_down();
    assert_eq!((sim.free(address), sim.device_count()), (Err(ShutDown), Err(ShutDown)));
    Ok(())
}

#[test]
fn a_clone_shares_the_driver_and_a_duplicate_does_not() -> Outcome {
    let sim = sim()?;
    let (stream, event) = held_stream(&sim)?;
    let copy = sim.duplicate();
    sim.clone().allocate(MIB)?;
    copy.synchronize_stream(stream)?;
    assert_eq!((sim.used_bytes(FIRST), copy.used_bytes(FIRST)), (MIB, 0));
    assert!(copy.query_event(event)? && !sim.query_event(event)?);
    copy.fork();
    assert_ne!(copy.process_id(), sim.process_id());
    Ok(())
}
