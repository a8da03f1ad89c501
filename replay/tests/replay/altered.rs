//! Replay must be able to fail: a wrong event, setting or size shows where it first matters.

use vramsim_core::{Action, BlockState, Settings, Tag};
use vramsim_replay::{Difference, Options, ReplayError};
use vramsim_traces::{Snapshot, TraceEvent};

use crate::support::{divergence_under, replayed, sample, samples, spread, try_replay};

fn indexes_of(snapshot: &Snapshot, action: Action) -> Vec<usize> {
    let events = snapshot.histories[0].iter().enumerate();
    events.filter(|(_, event)| event.action == action).map(|(index, _)| index).collect()
}

fn divergence(snapshot: &Snapshot) -> Option<usize> {
    divergence_under(snapshot, |_| {})
}

#[test]
fn one_altered_address_diverges_at_that_event() {
    for recording in samples() {
        let whole = recording.snapshot();
        let allocs = indexes_of(&whole, Action::Alloc);
        for (round, position) in spread(allocs.len(), 4).enumerate() {
            let (index, mut snapshot) = (allocs[position], whole.clone());
            let original = whole.histories[0][index];
            let of_another_block = whole.histories[0][allocs[position / 2]].address;
            let altered =
                [original.address + 512, of_another_block, 4096, original.address ^ (2 << 20)]
                    [round % 4];
            if altered == original.address {
                continue;
            }
            snapshot.histories[0][index].address = altered;

            let context = format!("{} at {index}, round {round}", recording.name);
            let divergence = try_replay(&snapshot, &Options::default())
                .expect(&context)
                .first_divergence
                .expect(&context);
            let Difference::Event { recorded: Some(recorded), computed: Some(computed) } =
                divergence.difference
            else {
                panic!("{context}: {divergence:?}");
            };
            let found = (divergence.event, divergence.stack, recorded.address, computed.address);
            let expected = (index, original.stack, Some(altered), Some(original.address));
            assert_eq!(found, expected, "{context}");
        }
    }
}

#[test]
fn a_block_moved_together_with_its_free_diverges_too() {
    let mut snapshot = sample("gpt2_varlen.default");
    let events = &mut snapshot.histories[0];
    let is_brief = |index: &usize| {
        events[*index].action == Action::Alloc
            && events[index + 1].address == events[*index].address
    };
    let index = (5000..).find(is_brief).unwrap();
    events[index..index + 3].iter_mut().for_each(|event| event.address += 512);

    let divergence = replayed(&snapshot).first_divergence.unwrap();
    assert_eq!(divergence.event, index);
    assert_ne!(divergence.stack, Tag::NONE);
}

#[test]
fn a_block_moved_onto_one_from_before_the_history_diverges_at_that_event() {
    let whole = sample("gpt2_varlen.truncated");
    let (events, allocs) = (&whole.histories[0], indexes_of(&whole, Action::Alloc));
    for index in spread(allocs.len(), 12).map(|position| allocs[position]) {
        let is_same_size = |event: &&TraceEvent| {
            event.size_bytes == events[index].size_bytes && event.address != events[index].address
        };
        let Some(other) = events[index..].iter().find(is_same_size) else { continue };
        let mut snapshot = whole.clone();
        snapshot.histories[0][index].address = other.address;
        assert_eq!(divergence(&snapshot), Some(index));
    }
}

#[test]
fn a_failure_that_the_allocator_would_not_have_had_diverges() {
    let mut snapshot = sample("gpt2_varlen.default");
    let index = indexes_of(&snapshot, Action::SegmentAlloc)[40];
    let oom = TraceEvent::new(Action::Oom, 50 << 30, 200 << 20, Default::default());
    snapshot.histories[0].insert(index, oom);
    assert_eq!(divergence(&snapshot), Some(index));
}

#[test]
fn a_missing_or_resized_segment_diverges_at_that_event() {
    for name in ["gpt2_varlen.default", "lora_checkpointed.tight"] {
        let whole = sample(name);
        let index = indexes_of(&whole, Action::SegmentAlloc)[60];
        let (mut missing, mut resized) = (whole.clone(), whole);
        missing.histories[0].remove(index);
        resized.histories[0][index].size_bytes -= 512;
        for snapshot in [missing, resized] {
            assert_eq!(divergence(&snapshot), Some(index), "{name}");
        }
    }
}

#[test]
fn a_start_state_that_the_flags_rule_out_diverges() {
    let truncated = sample("gpt2_varlen.truncated");
    assert!(
        divergence_under(&truncated, |options| options.capacity_bytes = Some(100 << 20)).is_some()
    );

    let mut expandable = sample("churn.expandable");
    expandable.histories[0].drain(..5000);
    let other_pages = Settings::parse("expandable_segments:True,large_segment_size_mb:64").ok();
    assert!(divergence_under(&expandable, |options| options.settings = other_pages).is_some());
}

#[test]
fn wrong_settings_diverge() {
    for (name, conf) in [
        ("gpt2_varlen.default", "expandable_segments:True"),
        ("gpt2_varlen.default", "max_split_size_mb:128"),
        ("gpt2_varlen.default", "roundup_power2_divisions:4"),
        ("gpt2_varlen.default", "large_segment_size_mb:32"),
        ("gpt2_varlen.truncated", "roundup_power2_divisions:4"),
        ("gpt2_varlen.truncated", "max_split_size_mb:32"),
        ("churn.expandable", ""),
        ("churn.cap_split64", ""),
        ("bert_mlm.cap_gc", ""),
        ("graphs_and_pools.default", "max_split_size_mb:20"),
        ("compiled_graphs.default", "expandable_segments:True"),
    ] {
        let settings = Settings::parse(conf).ok();
        let divergence = divergence_under(&sample(name), |options| options.settings = settings);
        assert!(divergence.is_some(), "{name}: {conf}");
    }
}

#[test]
fn the_right_settings_rescue_a_file_that_records_none() {
    let mut snapshot = sample("churn.cap_split64");
    snapshot.settings = None;
    assert!(replayed(&snapshot).first_divergence.is_some());
    let settings = Settings::parse("max_split_size_mb:64").ok();
    assert_eq!(divergence_under(&snapshot, |options| options.settings = settings), None);
}

#[test]
fn the_inferred_interval_is_exactly_the_limits_that_replay() {
    for name in ["lora_checkpointed.tight", "bert_mlm.cap_gc", "churn.cap_split64"] {
        let snapshot = sample(name);
        let (low, high) = replayed(&snapshot).inferred.bounds[0].bytes.clone().into_inner();
        let diverges = |limit_bytes| {
            divergence_under(&snapshot, |options| options.limit_bytes = Some(limit_bytes)).is_some()
        };
        let limits = [low - 1, low, high, high + 1];
        assert_eq!(limits.map(diverges), [true, false, false, true], "{name}");
    }
}

#[test]
fn a_capacity_decides_whether_the_request_fails() {
    let snapshot = sample("experts.small_card_expandable");
    let (low, high) = replayed(&snapshot).inferred.bounds[0].bytes.clone().into_inner();
    let under = |bytes| divergence_under(&snapshot, |options| options.capacity_bytes = Some(bytes));
    assert_eq!([low, high].map(under), [None, None]);
    assert!(under(low / 2).is_some() && under(high * 2).is_some());
}

#[test]
fn a_final_state_that_the_events_do_not_lead_to_diverges_at_the_end() {
    let mut snapshot = sample("cudnn_benchmark.default");
    let segment = snapshot
        .segments
        .iter_mut()
        .find(|segment| segment.blocks[0].state == BlockState::Free)
        .unwrap();
    let mut rest = segment.blocks[0];
    (rest.address, rest.size_bytes) = (rest.address + 512, rest.size_bytes - 512);
    segment.blocks[0].size_bytes = 512;
    segment.blocks.insert(1, rest);

    let divergence = replayed(&snapshot).first_divergence.unwrap();
    assert_eq!(divergence.event, snapshot.histories[0].len());
    assert!(matches!(divergence.difference, Difference::FinalState { .. }));
}

#[test]
fn a_file_that_contradicts_itself_says_how() {
    type Damage = fn(&mut Snapshot);
    let cases: [(Damage, &str); 6] = [
        (|snapshot| snapshot.segments[0].stream.0 += 1, "another stream or type"),
        (
            |snapshot| snapshot.segments[1].address = snapshot.segments[0].address,
            "overlaps the one before",
        ),
        (|snapshot| snapshot.segments[0].blocks.clear(), "add up to 0 bytes"),
        (|snapshot| drop(snapshot.segments.remove(0)), "missing from the final segments"),
        (|snapshot| snapshot.histories[0][0].size_bytes = 1 << 47, "which no device has"),
        (
            |snapshot| {
                let index = indexes_of(snapshot, Action::FreeRequested)[0];
                snapshot.histories[0][index].size_bytes += 1;
            },
            "names a block of",
        ),
    ];
    for (damage, expected) in cases {
        let mut snapshot = sample("cudnn_benchmark.default");
        damage(&mut snapshot);
        match try_replay(&snapshot, &Options::default()) {
            Err(ReplayError::Inconsistent(problem)) => {
                assert!(problem.contains(expected), "{problem}")
            }
            other => panic!("{expected}: {:?}", other.map(|replay| replay.first_divergence)),
        }
    }
}
