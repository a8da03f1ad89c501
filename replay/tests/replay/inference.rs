//! What is inferred must be what the recorded program did.

use vramsim_core::{Action, Allocator, Block, DeviceId, Settings, Tag, TorchVersion};
use vramsim_replay::{BoundKind, Inferred, Options};
use vramsim_sim::SimDevice;
use vramsim_traces::{DetailsId, Recorder, Snapshot, TraceEvent};

use crate::support::{divergence_under, exact, sample, try_replay};

fn inferred(name: &str) -> Inferred {
    exact(name, &sample(name)).inferred
}

fn without_stacks(name: &str) -> Snapshot {
    let mut snapshot = sample(name);
    snapshot.histories[0].iter_mut().for_each(|event| event.stack = Tag::NONE);
    snapshot
}

#[test]
fn graphs_and_pools_are_as_many_scopes_as_the_program_opened() {
    // Four graphs share one pool, and another pool is entered twice.
    for name in ["graphs_and_pools.default", "graphs_and_pools.expandable"] {
        let Inferred { pools, pool_scopes, pool_releases, bounds, .. } = inferred(name);
        assert_eq!((pools, pool_scopes.len(), pool_releases.len(), bounds.len()), (2, 6, 2, 0));
    }
    assert_eq!(inferred("graph_training.default").pool_scopes.len(), 2);
    // To reuse a block within a capture is neither another scope nor a call.
    let reuse = inferred("graph_streams.reuse");
    assert_eq!((reuse.pool_scopes.len(), reuse.empty_cache_calls.len()), (1, 0));
}

#[test]
fn a_pool_that_never_splits_is_recognised() {
    assert_eq!(inferred("pool_options.cap").no_split_pools, 1);
}

#[test]
fn each_benchmark_search_is_one_empty_cache_with_or_without_stacks() {
    for name in ["cudnn_benchmark.default", "cudnn_benchmark.cap2g"] {
        for snapshot in [sample(name), without_stacks(name)] {
            assert_eq!(exact(name, &snapshot).inferred.empty_cache_calls.len(), 3, "{name}");
        }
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
    for (name, skipped) in [
        ("lora_checkpointed.tight", Action::FreeRequested),
        ("lora_checkpointed.tight", Action::FreeCompleted),
        // This one has delayed frees.
        ("churn.expandable", Action::FreeRequested),
    ] {
        let mut snapshot = sample(name);
        let ooms = exact(name, &snapshot).stats.num_ooms;
        snapshot.histories[0].retain(|event| event.action != skipped);
        assert_eq!(exact(name, &snapshot).stats.num_ooms, ooms);
    }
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

/// What an allocator with these settings records of `requests`, whose blocks are still held.
fn recorded<T>(
    conf: &str,
    settings: Settings,
    requests: impl FnOnce(&dyn Fn(u64) -> Block<SimDevice>) -> T,
) -> Snapshot {
    let allocator = Allocator::new(SimDevice::builder().build(), settings).unwrap();
    let mut recorder = Recorder::default();
    recorder.record(&allocator, usize::MAX).unwrap();
    let _held = requests(&|bytes| allocator.allocate(bytes, DeviceId(0).default_stream()).unwrap());
    recorder.snapshot(&allocator, conf).unwrap()
}

#[test]
fn a_later_release_is_recognised_by_how_it_breaks_ties() {
    let version = TorchVersion::new(2, 13);
    let mut snapshot = recorded("", Settings::default().with_torch_version(version), |allocate| {
        // The simulated driver places the older of these two segments at the higher address.
        drop([64 << 20; 2].map(allocate));
        allocate(64 << 20)
    });
    // Events that name their pools would give the release away.
    snapshot.histories[0].iter_mut().for_each(|event| event.details = DetailsId::NONE);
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
    let snapshot = recorded(conf, settings, |allocate| [(4 << 20) + 1; 2].map(allocate));
    let today = try_replay(&snapshot, &Options::default());
    assert!(!today.is_ok_and(|replay| replay.first_divergence.is_none()));
    assert_eq!(divergence_under(&snapshot, |options| options.torch_version = Some(version)), None);
}
