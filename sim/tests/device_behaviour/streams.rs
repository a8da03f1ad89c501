//! Streams, events, and the order in which work finishes.

use std::collections::BTreeSet;

use crate::*;

#[test]
fn waiting_for_an_event_runs_only_the_work_before_it() -> Outcome {
    let sim = sim()?;
    let ((stream, first), (_, unrelated)) = (held_stream(&sim)?, busy_stream(&sim)?);
    sim.launch(stream, &[])?;
    let second = mark(&sim, stream)?;
    sim.synchronize_event(first)?;
    assert!(sim.query_event(first)? && !sim.query_event(second)? && !sim.query_event(unrelated)?);
    Ok(())
}

#[test]
fn finishing_a_stream_ends_its_holds_and_no_others() -> Outcome {
    let sim = sim()?;
    let ((stream, event), (_, other)) = (held_stream(&sim)?, held_stream(&sim)?);
    sim.finish_stream(FIRST.stream(stream))?;
    assert!(sim.query_event(event)? && !sim.query_event(other)?);
    Ok(())
}

#[test]
fn a_hold_stops_progress_until_it_is_released() -> Outcome {
    let sim = start(builder().progress(Progress::Immediate))?;
    let ((stream, held), (_, busy)) = (held_stream(&sim)?, busy_stream(&sim)?);
    assert!(sim.query_event(busy)? && !sim.query_event(held)?);
    sim.release_stream(stream)?;
    sim.hold_stream(stream)?;
    assert!(sim.query_event(held)? && !sim.query_event(mark(&sim, stream)?)?);
    Ok(())
}

#[test]
fn released_work_finishes_later_and_not_at_once() -> Outcome {
    let sim = sim()?;
    let (stream, event) = held_stream(&sim)?;
    sim.release_stream(stream)?;
    assert!(!sim.query_event(event)?);
    sim.advance(1);
    assert!(sim.query_event(event)?);
    Ok(())
}

#[test]
fn the_host_follows_a_very_long_chain_of_waits() -> Outcome {
    let sim = sim()?;
    let (_, first) = held_stream(&sim)?;
    let mut last = first;
    for _ in 0..100_000 {
        let stream = sim.create_stream()?;
        sim.stream_wait_event(stream, last)?;
        last = mark(&sim, stream)?;
    }
    sim.synchronize_event(last)?;
    assert!(sim.query_event(first)?);
    Ok(())
}

/// The order in which four streams finish a kernel each.
fn finishing_order(seed: u64) -> DeviceResult<Vec<usize>> {
    let progress = Progress::Seeded { steps_per_100_calls: 5 };
    let sim = start(builder().seed(seed).progress(progress))?;
    let held: Vec<_> = (0..4).map(|_| held_stream(&sim)).collect::<Result<_, _>>()?;
    held.iter().try_for_each(|&(stream, _)| sim.release_stream(stream))?;
    let mut order = Vec::new();
    for (index, &(_, event)) in held.iter().enumerate().cycle().take(1000) {
        if !order.contains(&index) && sim.query_event(event)? {
            order.push(index);
        }
    }
    Ok(order)
}

#[test]
fn the_seed_picks_the_order_in_which_streams_finish() -> Outcome {
    assert_eq!(finishing_order(7)?, finishing_order(7)?);
    let orders: BTreeSet<_> = (0..300).map(finishing_order).collect::<Result<_, _>>()?;
    assert!(orders.iter().all(|order| order.len() == 4));
    assert_eq!(orders.len(), 24);
    Ok(())
}

#[test]
fn a_destroyed_event_is_refused() -> Outcome {
    let sim = sim()?;
    let (stream, event) = busy_stream(&sim)?;
    assert_eq!(sim.resources().events, 1);
    sim.destroy_event(event)?;
    assert_eq!(sim.resources().events, 0);
    assert_eq!(sim.query_event(event), Err(InvalidHandle));
    assert_eq!(sim.stream_wait_event(stream, event), Err(InvalidHandle));
    assert_eq!(sim.destroy_event(event), Err(InvalidHandle));
    Ok(())
}

#[test]
fn a_destroyed_stream_is_refused_and_its_work_still_runs() -> Outcome {
    let sim = sim()?;
    let (stream, event) = busy_stream(&sim)?;
    sim.launch(stream, &write(8, 8))?;
    sim.destroy_stream(stream)?;
    assert_eq!(sim.launch(stream, &[]), Err(InvalidHandle));
    assert!(!sim.query_event(event)?);
    assert_eq!(sim.synchronize_device(), Err(FAULTED));
    Ok(())
}

#[test]
fn the_default_stream_cannot_be_destroyed() -> Outcome {
    assert_eq!(sim()?.destroy_stream(Stream::DEFAULT), Err(InvalidHandle));
    Ok(())
}

#[test]
fn adopting_a_stream_again_keeps_its_work_unless_it_was_destroyed() -> Outcome {
    let (sim, stream) = (sim()?, Stream(0x55aa));
    assert_eq!(sim.hold_stream(stream), Err(InvalidHandle));
    sim.adopt_stream(FIRST.stream(stream))?;
    sim.hold_stream(stream)?;
    sim.adopt_stream(FIRST.stream(stream))?;
    let old = mark(&sim, stream)?;
    sim.destroy_stream(stream)?;
    sim.adopt_stream(FIRST.stream(stream))?;
    assert!(sim.query_event(mark(&sim, stream)?)? && !sim.query_event(old)?);
    Ok(())
}

#[test]
fn a_handle_that_two_devices_adopted_means_the_current_ones() -> Outcome {
    let (sim, stream) = (sim()?, Stream(7));
    sim.adopt_stream(FIRST.stream(stream))?;
    sim.adopt_stream(SECOND.stream(stream))?;
    sim.hold_stream(stream)?;
    choose(&sim, SECOND)?;
    assert!(sim.query_event(mark(&sim, stream)?)?);
    assert_eq!(sim.adopt_stream(DeviceId(2).stream(stream)), Err(InvalidDevice));
    Ok(())
}

#[test]
fn a_created_stream_never_takes_an_adopted_handle() -> Outcome {
    let sim = sim()?;
    let next = sim.duplicate().create_stream()?;
    sim.adopt_stream(SECOND.stream(next))?;
    assert_ne!(sim.create_stream()?, next);
    Ok(())
}
