//! Graph capture, in CUDA's relaxed mode.

use vramsim_core::Stream;
use vramsim_core::device::DeviceResult;

use super::probes;
use super::rig::{MIB, Rig, Stop};

/// Makes a call during a capture, and says how it went and how the capture then ended.
fn during<T>(
    rig: &Rig,
    call: impl FnOnce(Stream) -> DeviceResult<T>,
) -> Result<[DeviceResult<()>; 2], Stop> {
    let (stream, _) = rig.capturing_stream()?;
    Ok([call(stream).map(drop), rig.end_capture(stream).map(drop)])
}

probes! {
    only_the_capturing_stream_reports_a_capture(rig) {
        let other = rig.create_stream()?;
        let (stream, _) = rig.capturing_stream()?;
        let statuses = [stream, other, Stream::DEFAULT].map(|stream| rig.capture_status(stream).map(|id| id.is_some()));
        rig.end_capture(stream)?;
        (statuses, rig.capture_status(stream))
    }
    a_stream_that_waits_for_captured_work_joins_the_capture(rig) {
        let side = rig.create_stream()?;
        let (stream, address) = rig.capturing_stream()?;
        rig.join(side, stream)?;
        let is_same = rig.capture_status(side)? == rig.capture_status(stream)?;
        rig.write(side, address)?;
        rig.join(stream, side)?;
        (is_same, rig.end_capture(stream).map(drop), rig.capture_status(side))
    }
    the_default_stream_while_a_threads_own_is_captured(rig) {
        let (stream, _) = rig.capturing_stream()?;
        rig.join(Stream::PER_THREAD, stream)?;
        let status = rig.capture_status(Stream::DEFAULT);
        rig.join(stream, Stream::PER_THREAD)?;
        (status, rig.end_capture(stream).map(drop))
    }
    a_stream_follows_anothers_work_only_after_a_join(rig) {
        let side = rig.create_stream()?;
        let (stream, address) = rig.capturing_stream()?;
        rig.join(side, stream)?;
        rig.write(side, address)?;
        let frontier = rig.frontier(side)?;
        let before = rig.capture_follows(stream, &frontier);
        rig.join(stream, side)?;
        rig.write(stream, address)?;
        (before, rig.capture_follows(stream, &frontier))
    }
    ending_with_unjoined_work(rig) {
        let side = rig.create_stream()?;
        let (stream, address) = rig.capturing_stream()?;
        rig.join(side, stream)?;
        rig.write(side, address)?;
        (rig.end_capture(stream).err(), rig.capture_status(stream), rig.capture_status(side))
    }
    capturing_the_default_stream(rig) { rig.begin_capture(Stream::DEFAULT).is_ok() }
    beginning_twice(rig) {
        let [begun, ended] = during(rig, |stream| rig.begin_capture(stream))?;
        (begun.is_ok(), ended)
    }
    ending_a_capture_that_never_began(rig) { rig.end_capture(rig.create_stream()?).is_ok() }
    allocating(rig) { during(rig, |_| rig.block(64 * MIB))? }
    asking_for_free_memory(rig) { during(rig, |_| rig.memory_info())? }
    freeing(rig) {
        let address = rig.block(64 * MIB)?;
        during(rig, |_| rig.free(address))?
    }
    mapping_and_unmapping(rig) {
        let (stream, _) = rig.capturing_stream()?;
        (rig.vm()?.unmap(rig.mapped(1)?, 2 * MIB), rig.end_capture(stream).map(drop))
    }
    waiting_for_the_capturing_stream(rig) { during(rig, |stream| rig.synchronize_stream(stream))? }
    waiting_for_the_device(rig) { during(rig, |_| rig.synchronize_device())? }
    waiting_for_another_stream(rig) {
        let other = rig.create_stream()?;
        during(rig, |_| rig.synchronize_stream(other))?
    }
    recording_a_device_event(rig) {
        let (stream, _) = rig.capturing_stream()?;
        [rig.device_event()?.map(drop), rig.end_capture(stream).map(drop)]
    }
    querying_the_capturing_stream(rig) { during(rig, |stream| rig.query_stream(stream))? }
    querying_other_streams(rig) {
        let other = rig.create_stream()?;
        during(rig, |_| rig.query_stream(other).and(rig.query_stream(Stream::DEFAULT)))?
    }
    querying_an_earlier_event(rig) {
        let event = rig.event_on(rig.create_stream()?)?;
        during(rig, |_| rig.query_event(event))?
    }
    querying_a_captured_event(rig) { during(rig, |stream| rig.query_event(rig.event_on(stream)?))? }
    waiting_for_a_captured_event(rig) { during(rig, |stream| rig.synchronize_event(rig.event_on(stream)?))? }
    depending_on_work_outside_the_capture(rig) {
        let event = rig.event_on(rig.create_stream()?)?;
        during(rig, |stream| rig.stream_wait_event(stream, event))?
    }
    merging_two_captures(rig) {
        let (other, _) = rig.capturing_stream()?;
        during(rig, |stream| rig.join(stream, other))?
    }
    a_spoiled_capture_refuses_work_until_it_is_ended(rig) {
        let (stream, address) = rig.capturing_stream()?;
        let _ = rig.synchronize_stream(stream);
        let spoiled = (rig.write(stream, address), rig.capture_status(stream).map(|id| id.is_some()));
        let _ = rig.end_capture(stream);
        (spoiled, rig.write(stream, address), rig.synchronize_stream(stream))
    }
    a_spoiled_capture_loses_its_id(rig) {
        let (stream, _) = rig.capturing_stream()?;
        let before = rig.frontier(stream).and_then(|_| Ok(rig.capture_status(stream)?))?;
        let _ = rig.synchronize_stream(stream);
        (rig.capture_status(stream)? == before, rig.capture_frontier(stream).map(drop))
    }
    destroying_the_capturing_stream(rig) { during(rig, |stream| rig.destroy_stream(stream))? }
    querying_an_event_of_a_capture_that_has_ended(rig) {
        let (stream, _) = rig.capturing_stream()?;
        let event = rig.event_on(stream)?;
        rig.end_capture(stream)?;
        rig.query_event(event)
    }
    a_launch_is_queued_behind_its_stream_and_outlives_its_graph(rig) {
        let (stream, _) = rig.capturing_stream()?;
        let graph = rig.end_capture(stream)?;
        rig.launch_graph(graph, stream)?;
        rig.synchronize_stream(stream)?;
        rig.hold_stream(stream)?;
        rig.launch_graph(graph, stream)?;
        let event = rig.event_on(stream)?;
        (rig.query_event(event), rig.destroy_graph(graph), rig.synchronize_event(event), rig.launch_graph(graph, stream))
    }
}
