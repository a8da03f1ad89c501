//! Choosing seeds, and running one again.

use std::process::Command;

use vramsim_portable::{Cause, Check, Device, Error, Result, check};

/// Forgets its wait only where the GPU has kept up with the first piece of work.
fn racy_if_quick(gpu: &impl Device) -> Result {
    let (main, side) = (gpu.new_stream()?, gpu.new_stream()?);
    let mut input = main.alloc_zeros::<u32>(1)?;
    let is_quick = main.record_event()?.is_finished()?;
    main.memcpy_htod(&[1], &mut input)?;
    if !is_quick {
        side.wait_stream(&main)?;
    }
    side.clone_dtoh(&input).map(drop)
}

#[test]
fn a_race_that_needs_one_timing_is_found_and_comes_again_from_its_seed() {
    let failure = check(racy_if_quick).unwrap_err();
    assert!(matches!(failure.cause, Cause::MissingWait(..)), "{failure}");
    assert_eq!(Check::default().seed(failure.seed.unwrap()).run(racy_if_quick), Err(failure));
    let passed = (0..100).filter(|&seed| Check::default().seed(seed).run(racy_if_quick).is_ok());
    assert!((50..95).contains(&passed.count()));
}

#[test]
fn the_environment_chooses_one_seed() {
    let run = |seed| {
        let mut test = Command::new(std::env::current_exe().unwrap());
        let test = test.arg("errors_and_panics_name_their_seed").env("VRAMSIM_SEED", seed);
        String::from_utf8(test.output().unwrap().stdout).unwrap()
    };
    assert!(run("").contains("1 passed"));
    assert!(run("42").contains("seed 42 (backend:compact)"));
    assert!(run("many").contains("VRAMSIM_SEED is not a seed"));
}

#[test]
fn errors_and_panics_name_their_seed() {
    let failure = check(|gpu| gpu.new_stream()?.alloc_zeros::<u64>(usize::MAX)).unwrap_err();
    assert_eq!(failure.seed, Some(0), "{failure}");
    assert!(matches!(failure.cause, Cause::Error(_)));
    let failure = Check::default().seed(u64::MAX).run(|_| -> Result { panic!("oh") }).unwrap_err();
    assert_eq!((failure.seed, failure.cause), (Some(u64::MAX), Cause::Panic("oh".to_owned())));
}

#[test]
fn a_check_that_runs_nothing_fails() {
    for empty in [Check::default().seeds(0), Check::default().settings("backend:none")] {
        assert_eq!(empty.run(|_| Ok::<_, Error>(())).unwrap_err().seed, None);
    }
}
