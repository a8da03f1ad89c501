//! What is inferred must be what the recorded program did.

use vramsim_core::{Action, Allocator, DeviceId, Settings, Tag, TorchVersion};
use vramsim_replay::{BoundKind, Inferred, Options};
use vramsim_sim::SimDevice;
use vramsim_traces::{Snapshot, TraceEvent};

use crate::support::{exact, sample, try_replay};

fn inferred(name: &str) -> Inferred {
    exact(name, &sample(name)).inferred
}

fn without_stacks(name: &str) -> Snapshot {
    let mut snapshot = sample(name);
    snapshot.histories[0].iter_mut().for_each(|event| event.stack = Tag::NONE);
    snapshot
}

#[test]
fn four_graphs_and_a_pool_entered_twice_are_six_scopes_of_two_pools() {
    for name in ["graphs_and_pools.default", "graphs_and_pools.expandable"] {
        let inferred = inferred(name);
        assert_eq!(
            (inferred.pools, inferred.pool_scopes.len(), inferred.pool_releases.len()),
            (2, 6, 2)
        );
        assert_eq!(inferred.bounds, []);
    }
}

#[test]
fn two_captures_of_a_training_step_are_two_scopes() {
    assert_eq!(inferred("graph_training.default").pool_scopes.len(), 2);
}

#[test]
fn reuse_within_a_capture_is_one_scope_and_no_call() {
    let inferred = inferred("graph_streams.reuse");
    assert_eq!((inferred.pool_scopes.len(), inferred.empty_cache_calls.len()), (1, 0));
}

#[test]
fn a_pool_that_never_splits_is_recognised() {
    assert_eq!(inferred("pool_options.cap").no_split_pools, 1);
}

#[test]
fn each_benchmark_search_is_one_empty_cache_with_or_without_stacks() {
    for name in ["cudnn_benchmark.default", "cudnn_benchmark.cap2g"] {
        assert_eq!(inferred(name).empty_cache_calls.len(), 3, "{name}");
        assert_eq!(
            exact(name, &without_stacks(name)).inferred.empty_cache_calls.len(),
            3,
            "{name}"
        );
    }
}

#[test]
fn a_restore_is_found_with_or_without_its_frame() {
    let name = "compiled_graphs.default";
    assert_eq!(inferred(name).checkpoint_restores, [1913]);
    assert_eq!(exact(name, &without_stacks(name)).inferred.checkpoint_restores, [1913]);
}

#[test]
fn free_memory_at_an_oom_tells_a_limit_from_a_small_card() {
    assert_eq!(inferred("lora_checkpointed.tight").bounds[0].kind, BoundKind::Limit);
    assert_eq!(inferred("experts.small_card_expandable").bounds[0].kind, BoundKind::Capacity);
}

#[test]
fn a_limit_set_below_what_was_already_reserved_is_reported_as_changing() {
    let bound = &inferred("late_limit.default").bounds[0];
    assert_eq!((bound.kind, bound.varied), (BoundKind::Limit, true));
    assert_eq!(bound.bytes, 700 << 20..=(1050 << 20) - 1);
}

#[test]
fn expandable_segments_turned_on_part_way_are_followed() {
    assert_eq!(inferred("switch_expandable.default").expandable_switches.len(), 1);
}

#[test]
fn a_history_without_one_of_the_two_free_events_replays() {
    for skipped in [Action::FreeRequested, Action::FreeCompleted] {
        let mut snapshot = sample("lora_checkpointed.tight");
        snapshot.histories[0].retain(|event| event.action != skipped);
        assert_eq!(exact("skipped", &snapshot).stats.num_ooms, 1);
    }
}

#[test]
fn delayed_frees_replay_without_their_free_requested_events() {
    let mut snapshot = sample("churn.expandable");
    snapshot.histories[0].retain(|event| event.action != Action::FreeRequested);
    exact("skipped", &snapshot);
}

#[test]
fn a_bound_that_no_failure_proves_comes_with_the_other_reading() {
    let mut snapshot = sample("lora_checkpointed.tight");
    assert_eq!(exact("whole", &snapshot).inferred.extra_calls_if_unbounded, None);

    let events = &mut snapshot.histories[0];
    let oom = events.iter().position(|event| event.action == Action::Oom).unwrap();
    events.truncate(
        events[..oom].iter().rposition(|event| event.action == Action::Alloc).unwrap() + 1,
    );
    snapshot.segments.clear();
    let replay = exact("before the OOM", &snapshot);
    assert_eq!(
        (replay.stats.num_alloc_retries, replay.inferred.extra_calls_if_unbounded),
        (2, Some(2))
    );
}

#[test]
fn a_recorded_key_of_a_newer_release_is_left_out() {
    let mut snapshot = sample("churn.cap_split64");
    snapshot.settings.as_mut().unwrap().raw_conf = "pinned_future:8, max_split_size_mb:64".into();
    exact("newer", &snapshot);
    assert_eq!(vramsim_replay::recorded_settings(&snapshot).1, ["pinned_future"]);
}

#[test]
fn snapshot_markers_and_a_missing_final_state_change_nothing() {
    let mut snapshot = sample("churn.expandable");
    let stats = exact("whole", &snapshot).stats;
    let marker = TraceEvent::new(Action::Snapshot, 0, 0, Default::default());
    let free = snapshot.histories[0].iter().position(|event| event.action == Action::FreeRequested);
    snapshot.histories[0].insert(free.unwrap(), marker);
    snapshot.histories[0].push(marker);
    snapshot.segments.clear();
    assert_eq!(exact("stripped", &snapshot).stats, stats);
}

#[test]
fn a_later_release_is_recognised_by_how_it_breaks_ties() {
    let (device, version) = (DeviceId(0), TorchVersion::new(2, 12));
    let allocator = Allocator::new(
        SimDevice::builder().build(),
        Settings::default().with_torch_version(version),
    )
    .unwrap();
    allocator.record_history(device, usize::MAX).unwrap();
    // The simulated driver places the older of these two segments at the higher address.
    drop([(); 2].map(|()| allocator.allocate(64 << 20, device.default_stream()).unwrap()));
    let _held = allocator.allocate(64 << 20, device.default_stream()).unwrap();
    let (mut events, mut snapshot) = (Vec::new(), Snapshot::default());
    allocator.drain_history(device, &mut events).unwrap();
    let recorded = events
        .iter()
        .map(|event| TraceEvent::new(event.action, event.address, event.size_bytes, event.stream));
    snapshot.histories.push(recorded.collect());
    snapshot.segments = allocator.segments(device).unwrap();

    assert_eq!(exact("ties", &snapshot).inferred.torch_version, Some(version));
}

#[test]
fn one_pass_gives_what_two_do() {
    for recording in crate::support::samples() {
        let snapshot = recording.snapshot();
        let mut options = Options::default();
        // Any option calls for the second pass. This one changes nothing.
        options.capacity_bytes = Some(1 << 41);
        let one = exact(&recording.name, &snapshot);
        if one.inferred.bounds.is_empty() {
            let two = try_replay(&snapshot, &options).unwrap();
            assert_eq!(two.first_divergence, None, "{}", recording.name);
            assert_eq!((one.stats, one.inferred), (two.stats, two.inferred), "{}", recording.name);
        }
    }
}

#[test]
fn a_recorded_list_of_divisions_is_read_as_its_release_read_it() {
    let (conf, version) = ("roundup_power2_divisions:[4:8,>:2]", TorchVersion::new(2, 8));
    let settings = Settings::parse_as_torch(conf, version).unwrap();
    let allocator = Allocator::new(SimDevice::builder().build(), settings).unwrap();
    let mut recorder = vramsim_traces::Recorder::default();
    recorder.record(&allocator, usize::MAX).unwrap();
    let request = vramsim_core::Request::new(
        (4 << 20) + 1,
        DeviceId(0).stream(vramsim_core::Stream::DEFAULT),
    );
    for _ in 0..2 {
        allocator.raw().allocate(request).unwrap();
    }
    let snapshot = recorder.snapshot(&allocator, conf).unwrap();
    let mut options = Options::default();
    assert!(!try_replay(&snapshot, &options).is_ok_and(|today| today.first_divergence.is_none()));
    options.torch_version = Some(version);
    assert_eq!(try_replay(&snapshot, &options).unwrap().first_divergence, None);
}
