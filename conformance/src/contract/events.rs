//! Streams and events.

use vramsim_core::Stream;

use super::probes;
use super::rig::FIRST;
use crate::case::on_another_thread;

probes! {
    an_unrecorded_event_counts_as_finished(rig) {
        let event = rig.create_event()?;
        (rig.query_event(event), rig.synchronize_event(event), rig.stream_wait_event(rig.create_stream()?, event))
    }
    an_event_behind_held_work_finishes_after_it(rig) {
        let stream = rig.held_stream()?;
        let event = rig.event_on(stream)?;
        let while_held = rig.query_event(event);
        rig.release_stream(stream)?;
        rig.synchronize_event(event)?;
        (while_held, rig.query_event(event))
    }
    an_event_ahead_of_held_work_is_not_delayed(rig) {
        let stream = rig.create_stream()?;
        let ahead = rig.event_on(stream)?;
        rig.synchronize_event(ahead)?;
        rig.hold_stream(stream)?;
        (rig.query_event(ahead), rig.query_event(rig.event_on(stream)?))
    }
    recording_again_moves_an_event(rig) {
        let (idle, held) = (rig.create_stream()?, rig.held_stream()?);
        let (event, witness) = (rig.event_on(held)?, rig.event_on(held)?);
        rig.record_event(event, idle)?;
        rig.synchronize_event(event)?;
        (rig.query_event(event), rig.query_event(witness))
    }
    a_wait_is_for_the_recording_at_its_time(rig) {
        let (waiter, idle) = (rig.create_stream()?, rig.create_stream()?);
        let event = rig.event_on(rig.held_stream()?)?;
        rig.stream_wait_event(waiter, event)?;
        rig.record_event(event, idle)?;
        rig.query_event(rig.event_on(waiter)?)
    }
    waits_chain_through_streams(rig) {
        let (middle, last, held) = (rig.create_stream()?, rig.create_stream()?, rig.held_stream()?);
        rig.join(middle, held)?;
        rig.join(last, middle)?;
        let (origin, end) = (rig.event_on(held)?, rig.event_on(last)?);
        let while_held = rig.query_event(end);
        rig.synchronize_stream(last)?;
        (while_held, rig.query_event(end), rig.query_event(origin).is_ok())
    }
    waiting_for_one_stream_leaves_the_others_running(rig) {
        let other = rig.create_stream()?;
        let event = rig.event_on(rig.held_stream()?)?;
        rig.synchronize_stream(other)?;
        rig.synchronize_stream(Stream::DEFAULT)?;
        rig.query_event(event)
    }
    waiting_for_the_device_finishes_every_stream(rig) {
        let events = [rig.event_on(rig.held_stream()?)?, rig.event_on(rig.held_stream()?)?];
        rig.synchronize_device()?;
        events.map(|event| rig.query_event(event))
    }
    a_destroyed_event_still_orders_the_stream_that_waits_for_it(rig) {
        let waiter = rig.create_stream()?;
        let event = rig.event_on(rig.held_stream()?)?;
        rig.stream_wait_event(waiter, event)?;
        (rig.destroy_event(event), rig.query_event(rig.event_on(waiter)?))
    }
    a_destroyed_streams_work_goes_on(rig) {
        let stream = rig.held_stream()?;
        let event = rig.event_on(stream)?;
        (rig.destroy_stream(stream), rig.query_event(event), rig.synchronize_event(event))
    }
    the_heir_to_a_destroyed_streams_handle_runs_after_it(rig) {
        let stream = rig.held_stream()?;
        let event = rig.event_on(stream)?;
        rig.destroy_stream(stream)?;
        let heir = rig.create_stream()?;
        let overtakes = heir == stream && rig.query_event(rig.event_on(heir)?)?;
        (overtakes, rig.synchronize_event(event))
    }
    a_stream_is_busy_until_its_work_has_finished(rig) {
        let stream = rig.held_stream()?;
        let while_held = rig.query_stream(stream);
        rig.synchronize_stream(stream)?;
        (while_held, rig.query_stream(stream))
    }
    a_stream_that_only_waits_is_busy(rig) {
        let (waiter, idle) = (rig.create_stream()?, rig.create_stream()?);
        rig.join(waiter, rig.held_stream()?)?;
        rig.synchronize_stream(idle)?;
        (rig.query_stream(waiter), rig.query_stream(idle))
    }
    a_device_event_finishes_after_every_stream(rig) {
        let streams = [rig.held_stream()?, rig.held_stream()?];
        let event = rig.device_event()??;
        rig.synchronize_stream(streams[0])?;
        let while_one_is_held = rig.query_event(event);
        rig.release_stream(streams[1])?;
        rig.synchronize_event(event)?;
        (while_one_is_held, rig.query_event(event))
    }
    a_device_event_delays_only_the_stream_that_waits_for_it(rig) {
        let (waiter, other, held) = (rig.create_stream()?, rig.create_stream()?, rig.held_stream()?);
        rig.stream_wait_event(waiter, rig.device_event()??)?;
        rig.synchronize_event(rig.event_on(other)?)?;
        (rig.query_stream(held), rig.query_event(rig.event_on(waiter)?))
    }
    each_thread_has_a_default_stream_of_its_own(rig) {
        let (device, own) = (&**rig, rig.resolve_stream(Stream::PER_THREAD));
        rig.hold_stream(Stream::PER_THREAD)?;
        let others = on_another_thread(|| {
            device.set_current_device(FIRST)?;
            device.synchronize_stream(Stream::PER_THREAD)?;
            Ok((device.resolve_stream(Stream::PER_THREAD) == own, device.query_stream(Stream::PER_THREAD)))
        })?;
        (others, rig.query_stream(own), rig.synchronize_stream(own), rig.query_stream(Stream::PER_THREAD))
    }
    naming_another_threads_default_stream(rig) {
        let device = &**rig;
        let other = on_another_thread(|| Ok(device.resolve_stream(Stream::PER_THREAD)))?;
        let own = rig.resolve_stream(Stream::PER_THREAD);
        ([own, other].map(|stream| rig.may_have_vanished(stream)), rig.query_stream(other))
    }
    using_a_destroyed_event(rig) {
        let event = rig.create_event()?;
        rig.destroy_event(event)?;
        (rig.query_event(event), rig.record_event(event, Stream::DEFAULT), rig.destroy_event(event))
    }
    using_a_destroyed_stream(rig) {
        let (event, stream) = (rig.create_event()?, rig.create_stream()?);
        rig.destroy_stream(stream)?;
        (rig.record_event(event, stream), rig.synchronize_stream(stream), rig.capture_status(stream))
    }
}
