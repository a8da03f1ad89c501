//! Each mistake is found and named, and each way to mend it passes.

use vramsim_portable::{Buffer, Cause, Check, Device, Operation, Result, Simulated, Stream, check};

type Side = Stream<Simulated>;

/// The source line that an operation names.
fn line(operation: Operation) -> &'static str {
    assert_eq!(operation.location.file(), file!());
    include_str!("races.rs").lines().nth(operation.location.line() as usize - 1).unwrap()
}

fn lend(
    gpu: &Simulated,
    before_drop: impl Fn(&Buffer<u32, Simulated>, &Side, &Side) -> Result,
) -> Result {
    let (main, side) = (gpu.new_stream()?, gpu.new_stream()?);
    let input = main.alloc_zeros::<u32>(1 << 20)?;
    side.wait_stream(&main)?;
    let _output = side.clone_dtod(&input)?;
    before_drop(&input, &main, &side)?;
    drop(input);
    main.alloc_zeros::<u32>(1 << 20).map(drop)
}

#[test]
fn a_forgotten_record_stream_names_both_uses_under_each_back_end() {
    for conf in ["", "expandable_segments:True", "backend:compact", "backend:cudaMallocAsync"] {
        let failure = Check::default().settings(conf).run(|gpu| lend(gpu, |_, _, _| Ok(())));
        let failure = failure.unwrap_err();
        let Cause::MissingRecordStream(first, Some(second)) = failure.cause else {
            panic!("{failure}")
        };
        assert!(line(first).contains("side.clone_dtod") && line(second).contains(".map(drop)"));
        assert_eq!((first.stream, first.is_write, second.stream), (2, false, 1));
        let message = format!("{failure:?}");
        let seed = format!("VRAMSIM_SEED={}", failure.seed.unwrap());
        for part in [seed, first.location.to_string(), second.location.to_string()] {
            assert!(message.contains(&part), "{message}");
        }
    }
}

#[test]
fn any_order_between_the_use_and_the_drop_will_do() {
    check(|gpu| lend(gpu, |input, _, side| input.record_stream(side))).unwrap();
    check(|gpu| lend(gpu, |_, main, side| main.wait_stream(side))).unwrap();
    check(|gpu| lend(gpu, |_, _, side| side.synchronize())).unwrap();
    check(|gpu| lend(gpu, |_, _, side| side.record_event()?.synchronize())).unwrap();
    check(|gpu| lend(gpu, |_, _, _| gpu.synchronize())).unwrap();
    let through_a_third = |input: &Buffer<_, _>, side: &Side, third: Side| {
        third.wait_stream(side).and(input.record_stream(&third))
    };
    check(|gpu| lend(gpu, |input, _, side| through_a_third(input, side, gpu.new_stream()?)))
        .unwrap();
    let poll = |_: &Buffer<_, _>, _: &Side, side: &Side| {
        let event = side.record_event()?;
        while !event.is_finished()? {}
        Ok(())
    };
    check(|gpu| lend(gpu, poll)).unwrap();
}

#[test]
fn recording_or_awaiting_the_wrong_stream_does_not() {
    check(|gpu| lend(gpu, |input, _, _| input.record_stream(&gpu.new_stream()?))).unwrap_err();
    check(|gpu| lend(gpu, |_, main, side| side.wait_stream(main))).unwrap_err();
    check(|gpu| lend(gpu, |_, main, _| main.synchronize())).unwrap_err();
}

#[test]
fn a_drop_under_a_use_fails_even_if_nothing_takes_the_memory() {
    let failure = check(|gpu| {
        let (main, side) = (gpu.new_stream()?, gpu.new_stream()?);
        let input = main.clone_htod(&[1u8])?;
        side.wait_stream(&main)?;
        side.launch(&[input.read()], |_| Ok(()))
    });
    assert!(matches!(failure.unwrap_err().cause, Cause::MissingRecordStream(_, None)));
}

#[test]
fn a_wait_for_an_event_covers_only_the_work_before_it() {
    let failure = check(|gpu| {
        let (main, side) = (gpu.new_stream()?, gpu.new_stream()?);
        let mut input = main.alloc_zeros::<u32>(1)?;
        let too_early = main.record_event()?;
        main.memcpy_htod(&[7], &mut input)?;
        side.wait_event(&too_early)?;
        side.clone_dtoh(&input)
    });
    let Cause::MissingWait(first, second) = failure.unwrap_err().cause else { panic!() };
    assert!(line(first).contains("memcpy_htod") && line(second).contains("clone_dtoh"));
}

#[test]
fn only_overlapping_uses_with_a_write_conflict() {
    let run = |is_write: [bool; 2], second: std::ops::Range<usize>| {
        check(|gpu| {
            let streams = [gpu.new_stream()?, gpu.new_stream()?];
            let mut buffer = streams[0].alloc_zeros::<u32>(8)?;
            gpu.synchronize()?;
            for ((stream, is_write), range) in
                streams.iter().zip(is_write).zip([0..4, second.clone()])
            {
                let whole = if is_write { buffer.write() } else { buffer.read() };
                stream.launch(&[whole.slice(range)?], |_| Ok(()))?;
            }
            gpu.synchronize()
        })
    };
    run([false, false], 0..4).unwrap();
    run([true, true], 4..8).unwrap();
    run([true, true], 2..2).unwrap();
    for is_write in [[false, true], [true, false], [true, true]] {
        assert!(matches!(run(is_write, 3..8).unwrap_err().cause, Cause::MissingWait(..)));
    }
}

#[test]
fn a_use_after_the_drop_names_the_memorys_next_owner() {
    let failure = check(|gpu| {
        let stream = gpu.new_stream()?;
        let dangling = stream.alloc_zeros::<u32>(4)?.write();
        let _next = stream.clone_htod(&[1u32; 4])?;
        stream.launch(&[dangling], |_| Ok(()))
    });
    let Cause::UseAfterFree(first, Some(second)) = failure.unwrap_err().cause else { panic!() };
    assert!(line(first).contains("[dangling]") && line(second).contains("_next"));
}
