//! Histories that begin mid-run, made by dropping the start of real ones as a full ring does.

use vramsim_core::Action;
use vramsim_replay::Options;

use crate::support::{Sample, corpus, exact, sample, samples, spread, try_replay};

/// Describes each cut from which the recording does not replay exactly.
fn failed_cuts(recording: &Sample, cuts: usize) -> Vec<String> {
    let whole = recording.snapshot();
    let length = whole.histories.first().map_or(0, Vec::len);
    // The ages that garbage collection goes by cannot be rebuilt.
    let collects =
        whole.settings.as_ref().is_some_and(|settings| settings.conf().contains("garbage"));
    if collects || !(2..100_000).contains(&length) || recording.name.starts_with("inconsistent") {
        return Vec::new();
    }
    let failure = |cut: usize| {
        let mut snapshot = whole.clone();
        snapshot.histories[0].drain(..cut);
        let outcome =
            try_replay(&snapshot, &Options::default()).map(|replay| replay.first_divergence);
        (outcome != Ok(None)).then(|| format!("{} from event {cut}: {outcome:x?}", recording.name))
    };
    spread(length, cuts).filter_map(failure).collect()
}

fn check_cuts(recordings: &[Sample], cuts: usize) {
    let failures: Vec<_> =
        recordings.iter().flat_map(|recording| failed_cuts(recording, cuts)).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn every_sample_replays_exactly_from_any_event() {
    check_cuts(&samples(), 6);
}

#[test]
#[ignore = "needs the recordings in VRAMSIM_CORPUS"]
fn every_corpus_recording_replays_exactly_from_any_event() {
    check_cuts(&corpus("traces"), 3);
    check_cuts(&corpus("public-snapshots"), 10);
}

#[test]
fn the_start_state_is_what_the_dropped_events_left() {
    let mut snapshot = sample("gpt2_varlen.default");
    let cut = (9000..)
        .find(|&index| snapshot.histories[0][index].action == Action::FreeRequested)
        .unwrap();
    let dropped: Vec<_> = snapshot.histories[0].drain(..cut).collect();
    let of = |action| dropped.iter().filter(move |event| event.action == action);

    let start = exact("cut", &snapshot).inferred.start.unwrap();

    assert_eq!(start.segments, of(Action::SegmentAlloc).count());
    assert_eq!(
        start.reserved_bytes,
        of(Action::SegmentAlloc).map(|event| event.size_bytes).sum::<u64>()
    );
    assert_eq!(start.blocks, of(Action::Alloc).count() - of(Action::FreeCompleted).count());
}

#[test]
fn a_history_of_one_event_replays() {
    let mut snapshot = sample("prefetch_streams.default");
    let last = snapshot.histories[0].len() - 1;
    snapshot.histories[0].drain(..last);
    assert_eq!(exact("one event", &snapshot).events, 1);
}
