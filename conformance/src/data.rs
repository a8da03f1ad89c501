//! The data: kernels fill each block with a word of its own, and check it before the free.

use oorandom::Rand32;
use vramsim_core::device::{AccessKind, CurrentDevice};
use vramsim_core::{PoolOptions, Stream};

use crate::case::{BACK_ENDS, DEVICE, Fixture, MIB, Outcome, TestCase, ensure, on_another_thread};

type Check = fn(&Fixture) -> Outcome;

const CHECKS: [(&str, Check); 8] = [
    ("neighbours", neighbours),
    ("reuse_in_stream_order", reuse_in_stream_order),
    ("a_reader_that_is_held_back", a_reader_that_is_held_back),
    ("a_flush_under_a_held_reader", a_flush_under_a_held_reader),
    ("graph_replays", graph_replays),
    ("remapping_around_live_blocks", remapping_around_live_blocks),
    ("churn_on_three_streams", churn_on_three_streams),
    ("the_default_streams_of_two_threads", the_default_streams_of_two_threads),
];

pub(crate) fn cases() -> impl Iterator<Item = TestCase> {
    CHECKS.into_iter().flat_map(|(name, check)| {
        BACK_ENDS.map(|(back_end, settings)| {
            TestCase::new(format!("data/{name}/{back_end}"), move |device| {
                Fixture::new(device, settings)?.check_patterns(check)
            })
        })
    })
}

fn neighbours(fixture: &Fixture) -> Outcome {
    let on = fixture.stream()?;
    let sizes = [512, 1000, MIB, MIB + 512, 3 * MIB, 9 * MIB, 21 * MIB, 64 * MIB];
    let filled = (1..).zip(sizes.repeat(2)).map(|(word, size)| fixture.filled(size, on, word));
    let blocks = filled.collect::<Outcome<Vec<_>>>()?;
    (1..).zip(&blocks).try_for_each(|(word, block)| fixture.verify(block, on, word))
}

fn reuse_in_stream_order(fixture: &Fixture) -> Outcome {
    let on = fixture.stream()?;
    fixture.device().hold_stream(on.stream)?;
    (1..=8).try_for_each(|word| fixture.verify(&fixture.filled(16 * MIB, on, word)?, on, word))
}

/// Frees a block whose check waits on a held stream, runs `meanwhile`, and overwrites a new one.
fn with_held_reader(fixture: &Fixture, meanwhile: impl FnOnce() -> Outcome) -> Outcome {
    let (own, side) = (fixture.stream()?, fixture.stream()?);
    let lent = fixture.filled(16 * MIB, own, 1)?;
    fixture.join(side, own)?;
    fixture.device().hold_stream(side.stream)?;
    fixture.verify(&lent, side, 1)?;
    lent.record_stream(side)?;
    lent.free()?;
    meanwhile()?;
    let next = fixture.filled(16 * MIB, own, 2)?;
    fixture.device().synchronize_stream(own.stream)?;
    fixture.device().release_stream(side.stream)?;
    fixture.verify(&next, own, 2)
}

fn a_reader_that_is_held_back(fixture: &Fixture) -> Outcome {
    with_held_reader(fixture, || Ok(()))
}

fn a_flush_under_a_held_reader(fixture: &Fixture) -> Outcome {
    with_held_reader(fixture, || Ok(fixture.allocator.empty_cache()?))
}

/// One handle names both streams, so a block that one frees must not serve the other.
fn the_default_streams_of_two_threads(fixture: &Fixture) -> Outcome {
    let (device, on) = (fixture.device(), DEVICE.stream(Stream::PER_THREAD));
    let first = fixture.filled(16 * MIB, on, 1)?;
    device.synchronize_stream(on.stream)?;
    device.hold_stream(on.stream)?;
    fixture.verify(&first, on, 1)?;
    first.free()?;
    let second = on_another_thread(|| {
        device.set_current_device(CurrentDevice::Device(DEVICE))?;
        let second = fixture.filled(16 * MIB, on, 2)?;
        Ok(device.synchronize_stream(on.stream).map(|()| second)?)
    })?;
    device.synchronize_stream(on.stream)?;
    fixture.verify(&second, on, 2)?;
    // The block outlives its stream.
    second.record_stream(on)?;
    second.free()?;
    Ok(fixture.allocator.empty_cache()?)
}

/// A graph reuses its own memory within the capture, and other work goes on between its launches.
fn graph_replays(fixture: &Fixture) -> Outcome {
    let (device, on) = (fixture.device(), fixture.stream()?);
    let pool = fixture.allocator.create_pool(PoolOptions::default())?;
    let input = fixture.filled(4 * MIB, on, 1)?;
    device.begin_capture(on.stream)?;
    let scope = pool.enter_capture(on)?;
    fixture.verify(&input, on, 1)?;
    (2..5).try_for_each(|word| fixture.verify(&fixture.filled(24 * MIB, on, word)?, on, word))?;
    let output = fixture.filled(6 * MIB, on, 5)?;
    let graph = device.end_capture(on.stream)?;
    drop(scope);
    for word in 6..9 {
        fixture.allocator.empty_cache()?;
        let bystander = fixture.filled(18 * MIB, on, word)?;
        fixture.launch(AccessKind::Fill(0), &output, on)?;
        device.launch_graph(graph, on.stream)?;
        fixture.verify(&output, on, 5)?;
        fixture.verify(&bystander, on, word)?;
    }
    Ok(device.destroy_graph(graph)?)
}

fn remapping_around_live_blocks(fixture: &Fixture) -> Outcome {
    let on = fixture.stream()?;
    let mut kept = Vec::new();
    for round in 0..3 {
        let gaps = (0..4).map(|index| {
            let gap = fixture.filled((70 + 11 * round) * MIB, on, 0)?;
            let word = 1 + 4 * round as u32 + index;
            kept.push((fixture.filled(13 * MIB, on, word)?, word));
            Ok(gap)
        });
        drop(gaps.collect::<Outcome<Vec<_>>>()?);
        let reserved_bytes = || fixture.allocator.stats(on.device).map(|s| s.reserved_bytes.all);
        fixture.allocator.empty_cache()?;
        let reserved = reserved_bytes()?;
        ensure(reserved.current < reserved.peak, "emptying the cache released nothing")?;
    }
    kept.iter().try_for_each(|(block, word)| fixture.verify(block, on, *word))
}

/// Random blocks, half of them checked on another stream, which is sometimes held.
fn churn_on_three_streams(fixture: &Fixture) -> Outcome {
    let (device, mut random) = (fixture.device(), Rand32::new(1));
    let streams = [fixture.stream()?, fixture.stream()?, fixture.stream()?];
    let mut live = [const { None }; 32];
    for word in 1..=600 {
        let mut pick = |count: usize| random.rand_range(0..count as u32) as usize;
        let size_bytes = (512 + pick(512) as u64) << pick(16);
        let new = (fixture.filled(size_bytes, streams[pick(3)], word)?, word);
        if let Some((old, word)) = live[pick(live.len())].replace(new) {
            let reader = if pick(2) == 0 { old.stream() } else { streams[pick(3)] };
            fixture.join(reader, old.stream())?;
            fixture.verify(&old, reader, word)?;
            old.record_stream(reader)?;
        }
        match pick(100) {
            0 => fixture.allocator.empty_cache()?,
            1..3 => device.hold_stream(streams[pick(3)].stream)?,
            3..20 => device.release_stream(streams[pick(3)].stream)?,
            _ => {}
        }
    }
    live.iter().flatten().try_for_each(|(block, word)| fixture.verify(block, block.stream(), *word))
}
