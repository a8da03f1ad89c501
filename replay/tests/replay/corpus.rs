//! Recordings as they are: every decision and every statistic must be PyTorch's.

use vramsim_replay::{BoundKind, Options, ReplayError, replay};

use crate::support::{Sample, corpus, exact, samples};

/// An `empty_cache` that releases nothing leaves no mark but this count.
const UNDETERMINED_KEY: &str = "num_sync_all_streams";
/// The workloads whose source never calls `empty_cache` or opens a pool.
const WITHOUT_CALLS: [&str; 8] = [
    "bert_mlm",
    "experts",
    "gpt2_varlen",
    "llama_generate",
    "long_serving",
    "lora_checkpointed",
    "prefetch_streams",
    "resnet_multiscale",
];

fn check(recording: &Sample) {
    let (name, facts) = (&recording.name, recording.facts());
    let replay = exact(name, &recording.snapshot());
    let inferred = &replay.inferred;
    assert_eq!(
        inferred.start.is_some(),
        name.ends_with("truncated") || name.ends_with("ring"),
        "{name}"
    );

    let stats = replay.stats.to_torch_keys();
    let recorded = facts["memory_stats"].as_object().into_iter().flatten();
    assert!(recorded.clone().map(|(key, _)| key).eq(stats.keys()), "{name}: the keys differ");
    for (key, value) in recorded {
        if key == UNDETERMINED_KEY {
            assert!(value.as_i64() >= Some(stats[key]), "{name}: too many calls were inferred");
        } else if inferred.start.is_none() || key.ends_with(".current") {
            assert_eq!(value.as_i64(), Some(stats[key]), "{name}: {key}");
        }
    }

    if WITHOUT_CALLS.iter().any(|workload| facts["workload"] == *workload) {
        assert_eq!((inferred.empty_cache_calls.len(), inferred.pools), (0, 0), "{name}");
    }
    for bound in inferred.bounds.iter().filter(|bound| !bound.varied) {
        if let Some(cap_mib) = facts["cap_mib"].as_u64() {
            // The fraction's rounding can leave the real limit a byte short.
            let is_inside = (0..2).any(|short| bound.bytes.contains(&((cap_mib << 20) - short)));
            assert!(is_inside && bound.kind != BoundKind::Capacity, "{name}: {bound:?}");
        } else {
            let leave_mib = facts["leave_mib"].as_u64().unwrap_or(0);
            let is_below = *bound.bytes.start() <= leave_mib << 20;
            assert!(is_below && bound.kind != BoundKind::Limit, "{name}: {bound:?}");
        }
    }
}

#[test]
fn every_sample_replays_exactly() {
    samples().iter().for_each(check);
}

#[test]
#[ignore = "needs the recordings in VRAMSIM_CORPUS"]
fn every_corpus_recording_replays_exactly() {
    corpus("traces").iter().for_each(check);
}

#[test]
#[ignore = "needs the recordings in VRAMSIM_CORPUS"]
fn every_public_snapshot_in_the_corpus_replays_exactly_or_is_called_inconsistent() {
    for recording in corpus("public-snapshots") {
        let (name, snapshot) = (&recording.name, recording.snapshot());
        for device in snapshot.devices() {
            let replayed = replay(&snapshot, device, &Options::default());
            let divergence =
                replayed.map(|replay| replay.and_then(|replay| replay.first_divergence));
            if name.starts_with("inconsistent") {
                assert!(matches!(divergence, Err(ReplayError::Inconsistent(_))), "{name}");
            } else {
                assert_eq!(divergence, Ok(None), "{name}");
            }
        }
    }
}
