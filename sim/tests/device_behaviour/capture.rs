//! Graph capture and launch.

use crate::*;

fn capturing(sim: &SimDevice) -> DeviceResult<Stream> {
    let stream = sim.create_stream()?;
    sim.begin_capture(stream).map(|_| stream)
}

/// Makes `later` wait for what `earlier`, a stream of the current device, has so far.
fn follow(sim: &SimDevice, later: Stream, earlier: Stream) -> Outcome {
    sim.stream_wait_event(later, mark(sim, earlier)?)
}

fn fork(sim: &SimDevice, origin: Stream) -> DeviceResult<Stream> {
    let side = sim.create_stream()?;
    follow(sim, side, origin).map(|()| side)
}

/// Checks that a call is forbidden, and that the capture can then only be ended.
fn assert_spoils(call: impl Fn(&SimDevice, Stream) -> Outcome) -> Outcome {
    let sim = sim()?;
    let stream = capturing(&sim)?;
    assert_eq!(call(&sim, stream), Err(CaptureForbids));
    assert!(sim.capture_status(stream)?.is_some());
    assert_eq!(sim.launch(stream, &[]), Err(CaptureInvalidated));
    assert_eq!(sim.end_capture(stream), Err(CaptureInvalidated));
    assert_eq!(sim.capture_status(stream)?, None);
    sim.launch(stream, &[])
}

#[test]
fn captured_kernels_run_at_each_launch_and_not_before() -> Outcome {
    let sim = sim()?;
    let stream = capturing(&sim)?;
    let address = sim.allocate(MIB)?;
    sim.launch(stream, &write(address, MIB))?;
    let graph = sim.end_capture(stream)?;
    sim.launch_graph(graph, Stream::DEFAULT)?;
    sim.free(address)?;
    sim.synchronize_device()?;
    sim.launch_graph(graph, stream)?;
    sim.destroy_graph(graph)?;
    assert_eq!(sim.launch_graph(graph, stream), Err(InvalidHandle));
    assert_eq!(sim.destroy_graph(graph), Err(InvalidHandle));
    assert_eq!(sim.synchronize_stream(stream), Err(FAULTED));
    Ok(())
}

#[test]
fn a_capture_can_fork_to_another_device_whose_kernels_run_there() -> Outcome {
    let sim = sim()?;
    let origin = capturing(&sim)?;
    let forked = mark(&sim, origin)?;
    choose(&sim, SECOND)?;
    let (side, address) = (sim.create_stream()?, sim.allocate(MIB)?);
    sim.stream_wait_event(side, forked)?;
    sim.launch(side, &write(address, MIB))?;
    follow(&sim, origin, side)?;
    let graph = sim.end_capture(origin)?;
    let run = || sim.launch_graph(graph, origin).and_then(|()| sim.synchronize_stream(origin));
    run()?;
    sim.free(address)?;
    assert_eq!(run(), Err(FAULTED));
    Ok(())
}

#[test]
fn a_stream_follows_anothers_nodes_only_after_a_join() -> Outcome {
    let sim = sim()?;
    let origin = capturing(&sim)?;
    assert_eq!(sim.capture_frontier(origin)?, []);
    let side = fork(&sim, origin)?;
    sim.launch(side, &[])?;
    sim.launch(origin, &[])?;
    let both = [sim.capture_frontier(side)?, sim.capture_frontier(origin)?].concat();
    assert!(sim.capture_follows(origin, &both[1..])? && !sim.capture_follows(origin, &both)?);
    follow(&sim, origin, side)?;
    assert_eq!(sim.capture_frontier(origin)?, both);
    sim.launch(origin, &[])?;
    sim.launch(origin, &[])?;
    assert_eq!(sim.capture_frontier(origin)?.len(), 1);
    assert!(sim.capture_follows(origin, &both)? && !sim.capture_follows(side, &both)?);
    Ok(())
}

#[test]
fn a_stream_that_is_not_capturing_has_no_frontier_and_no_end() -> Outcome {
    let sim = sim()?;
    let stream = sim.create_stream()?;
    assert_eq!(sim.capture_frontier(stream), Err(InvalidValue));
    assert_eq!(sim.capture_follows(stream, &[]), Err(InvalidValue));
    assert_eq!(sim.end_capture(stream), Err(InvalidValue));
    Ok(())
}

#[test]
fn memory_calls_and_other_streams_leave_a_capture_intact() -> Outcome {
    let sim = sim()?;
    let stream = capturing(&sim)?;
    sim.free(sim.allocate(MIB)?)?;
    let range = sim.reserve_addresses(PAGE)?;
    sim.map(range, PAGE, sim.create_physical(PAGE)?)?;
    sim.grant_access(range, PAGE)?;
    sim.unmap(range, PAGE)?;
    sim.synchronize_event(busy_stream(&sim)?.1)?;
    choose(&sim, SECOND)?;
    sim.synchronize_device()?;
    assert!(sim.end_capture(stream).is_ok());
    Ok(())
}

#[test]
fn a_dependency_across_the_edge_of_a_capture_spoils_it() -> Outcome {
    assert_spoils(|sim, stream| follow(sim, stream, Stream::DEFAULT))?;
    assert_spoils(|sim, stream| follow(sim, Stream::DEFAULT, stream))
}

#[test]
fn merging_two_captures_spoils_both() -> Outcome {
    assert_spoils(|sim, stream| follow(sim, stream, capturing(sim)?))?;
    assert_spoils(|sim, stream| follow(sim, capturing(sim)?, stream))
}

#[test]
fn ending_a_capture_on_a_forked_stream_spoils_it() -> Outcome {
    assert_spoils(|sim, stream| sim.end_capture(fork(sim, stream)?).map(drop))
}

#[test]
fn launching_a_graph_into_a_capture_spoils_it() -> Outcome {
    assert_spoils(|sim, stream| sim.launch_graph(sim.end_capture(capturing(sim)?)?, stream))
}

#[test]
fn an_event_from_an_ended_capture_must_be_recorded_again() -> Outcome {
    let sim = sim()?;
    let stream = capturing(&sim)?;
    let event = mark(&sim, stream)?;
    sim.end_capture(stream)?;
    assert_eq!(sim.query_event(event), Err(InvalidValue));
    assert_eq!(sim.stream_wait_event(stream, event), Err(InvalidValue));
    sim.record_event(event, stream)?;
    assert!(sim.query_event(event)?);
    Ok(())
}

#[test]
fn a_capture_ends_even_on_a_faulted_device() -> Outcome {
    let sim = sim()?;
    let origin = capturing(&sim)?;
    let forked = mark(&sim, origin)?;
    choose(&sim, SECOND)?;
    let side = sim.create_stream()?;
    sim.stream_wait_event(side, forked)?;
    sim.raise_sticky_error(FIRST, ILLEGAL_ADDRESS);
    assert_eq!(sim.end_capture(origin), Err(FAULTED));
    assert_eq!(sim.capture_status(side)?, None);
    Ok(())
}
