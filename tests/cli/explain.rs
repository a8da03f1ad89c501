//! `vramsim explain` on snapshots, alone and with their error text.

use std::fs;

use serde_json::{Value, json};
use vramsim_core::{Action, DeviceId, Stream};
use vramsim_traces::{Annotation, Frame, Snapshot, Stage, TraceEvent};

use crate::support::*;

#[test]
fn fragmentation_is_blamed_with_the_limit_and_a_remedy_that_ran() {
    let answer = explain(&[&sample(LORA)]);
    let oom = &answer["ooms"][0];
    assert_has!(oom, {"cause": "fragmentation", "also": ["limit"], "survived": false});
    assert!(range(&oom["limit_range"]).contains(&(3826 * MIB)));
    let is_expandable = |remedy: &&Value| remedy["conf"] == "expandable_segments:True";
    assert_eq!(list(&answer["remedies"]).iter().find(is_expandable).unwrap()["fits"], true);
    assert_says(&answer["next"][0], "later steps may need more");
    // The backward pass's cuBLAS workspace sits in a segment that once held the logits.
    let pin = &oom["moment"]["pins"][0];
    assert_has!(pin, {"bytes": 32 * MIB, "pinned": 470 * MIB, "site/probable_workspace": true});
}

#[test]
fn the_error_text_gives_the_limit() {
    let answer = explain(&[&sample(LORA), &error_of(LORA)]);
    let [oom] = list(&answer["ooms"]) else { unreachable!("the two are one failure") };
    assert!(oom["limit"].as_u64().unwrap().abs_diff(3826 * MIB) < 6 * MIB);
    assert_eq!(oom["limit_range"], Value::Null);
    let tried_bytes = answer["trial"]["size"]["limit"].as_u64().unwrap();
    assert!((3815 * MIB..=3826 * MIB).contains(&tried_bytes));
}

#[test]
fn every_sample_agrees_with_pytorchs_own_counts() {
    let folder = format!("{}/traces/samples", env!("CARGO_MANIFEST_DIR"));
    let names =
        fs::read_dir(folder).unwrap().map(|file| file.unwrap().file_name().into_string().unwrap());
    for name in names.filter_map(|file| Some(file.strip_suffix(".json")?.to_owned())) {
        let facts = facts_of(&name);
        let (answer, stats) = (explain(&[&sample(&name)]), &facts["memory_stats"]);
        let device = &answer["devices"][0];
        crate::advice::assert_consistent(&answer);
        assert!(!answer["notes"].to_string().contains("could be tried"), "{name}");
        assert_eq!(device["failures"], stats["num_ooms"], "{name}");
        assert_eq!(device["peak_reserved"], stats["reserved_bytes.all.peak"], "{name}");
        let mut parts = device["peak"]["breakdown"].as_object().unwrap().clone();
        assert_eq!(parts.remove("reserved").unwrap(), device["peak_reserved"], "{name}");
        let sum: u64 = parts.values().map(|part| part.as_u64().unwrap()).sum();
        assert_eq!(sum, device["peak_reserved"], "{name}");
        assert!(device["growth"].is_null() || device["steps"] == json!([]), "{name} does not leak");
        if let Some(error) = facts["oom"].as_str() {
            let (recorded, told) =
                (list(&answer["ooms"]).last().unwrap(), &explain(&[error])["ooms"][0]);
            for key in ["allocated", "unused", "free"] {
                let [recorded, told] = [recorded, told].map(|oom| oom[key].as_u64().unwrap());
                assert!(recorded.abs_diff(told) < 6 * MIB, "{name}: {key}");
            }
        }
    }
}

#[test]
fn the_benchmarks_workspace_is_named() {
    let answer = explain(&[&sample("cudnn_benchmark.default")]);
    assert_says(&answer["verdict"], "32.38 GiB was a workspace for cudnn.benchmark");
    assert_eq!(answer["devices"][0]["spikes"][0]["site"]["library"]["name"], "_conv_forward");
    assert_eq!(kinds(&answer["advice"]), ["ignore-benchmark-spike"]);
}

#[test]
fn a_search_for_a_workspace_is_not_a_failure_of_the_job() {
    let answer = explain(&[&sample("cudnn_benchmark.cap2g")]);
    assert_says(&answer["verdict"], "did not run out of memory");
    for oom in list(&answer["ooms"]) {
        assert_has!(oom, {"survived": true, "workspace_search": true});
    }
}

#[test]
fn there_is_no_line_to_paste_when_no_setting_can_help() {
    for (line, advice) in [
        ("@graph_training.default --capacity 20MiB", "No setting can help"),
        // On an H100, expandable segments really failed under this limit.
        ("@bert_mlm.cap_gc --limit 6181MiB", "No setting"),
    ] {
        let answer = explain(&words(line));
        assert_says(&answer["next"][0], advice);
        assert_eq!(answer["trial"]["command"], Value::Null);
    }
}

#[test]
fn a_snapshot_with_no_history_is_explained_from_its_segments() {
    let context = TestContext::new();
    let answer = explain(&[&context.changed(LORA, |snapshot| snapshot.histories.clear())]);
    assert_says(&answer["verdict"], "no history");
    let state = &answer["devices"][0]["peak"];
    assert_has!(state, {"breakdown/reserved": 3154 * MIB, "pins/0/pinned": 470 * MIB});
}

#[test]
fn a_history_that_diverges_is_explained_and_said_to() {
    let context = TestContext::new();
    let path = context.changed(LORA, |snapshot| {
        snapshot.settings.as_mut().unwrap().roundup_power2_divisions = Some([2; 16]);
    });
    let answer = explain(&[&path]);
    let (device, oom) = (&answer["devices"][0], &answer["ooms"][0]);
    assert!(device["first_divergence"].is_u64());
    assert_has!(device, {"peak/exact": false, "peak_reserved": 3498 * MIB});
    assert_has!(oom["moment"], {"pins": [], "breakdown/reserved": 3154 * MIB});
    assert_eq!(oom["cause"], "fragmentation");
}

#[test]
fn the_rank_that_failed_comes_first_with_its_log() {
    let context = TestContext::new();
    fs::copy(sample("graph_training.default"), context.path("rank0.pickle.xz")).unwrap();
    fs::copy(sample("bert_mlm.cap_gc"), context.path("rank1.pickle.xz")).unwrap();
    context.write("job.out", format!("[rank1]: {}", error_of("bert_mlm.cap_gc")));
    let answer = explain(&[&context.path("")]);
    let ranks: Vec<_> = list(&answer["devices"]).iter().map(|device| &device["rank"]).collect();
    assert_eq!(ranks, [1, 0]);
    assert_eq!(json!([list(&answer["ooms"]).len(), answer["ooms"][0]["rank"]]), json!([1, 1]));
    assert_has!(answer["trial"], {"rank": 1, "file": "rank1.pickle.xz"});
}

#[test]
fn a_first_request_that_is_too_large_gets_no_setting() {
    let mut snapshot = Snapshot::default();
    snapshot.histories.push(vec![TraceEvent::new(Action::Oom, 8 << 30, 64 << 30, Stream::DEFAULT)]);
    let answer = explain_built(&snapshot);
    assert_eq!(json!([answer["ooms"][0]["cause"], answer["remedies"]]), json!(["too-large", []]));
    assert_says(&answer["notes"][0], "If that is well over 8.00 GiB");
}

fn explain_built(snapshot: &Snapshot) -> Value {
    let mut pickle = Vec::new();
    vramsim_traces::write(snapshot, &mut pickle).unwrap();
    piped(&["explain", "--json", "-"], &pickle).json()
}

/// Eight steps, each of which keeps a new segment and frees another.
fn leaking_job() -> Snapshot {
    let mut snapshot = Snapshot::default();
    snapshot.segments_missing = true;
    let [kept, passing] =
        [12, 20].map(|line| snapshot.stacks.intern([Frame::new("train.py", line, "step")]));
    let mut history = Vec::new();
    for step in 0..8 {
        let mut push = |action, index: u64, stack| {
            let mut event =
                TraceEvent::new(action, (1 << 40) + index * 32 * MIB, 16 * MIB, Stream::DEFAULT);
            (event.stack, event.time_us) = (stack, 10 * step + 1);
            history.push(event);
        };
        if step == 0 {
            push(Action::SegmentAlloc, 0, passing);
        }
        push(Action::Alloc, 0, passing);
        push(Action::SegmentAlloc, step + 1, kept);
        push(Action::Alloc, step + 1, kept);
        push(Action::FreeRequested, 0, passing);
        push(Action::FreeCompleted, 0, passing);
        let mark = |at, stage| Annotation::new(DeviceId(0), at, "Optimizer.step#SGD.step", stage);
        let marks = [mark(10 * step + 5, Stage::Start), mark(10 * step + 6, Stage::End)];
        snapshot.annotations.extend(marks);
    }
    snapshot.histories.push(history);
    snapshot
}

#[test]
fn tensors_that_pile_up_are_traced_to_their_line() {
    let verdict = &explain_built(&leaking_job())["verdict"];
    assert_says(verdict, "96.00 MiB more over 6 steps, most of all from train.py:12 step");
}

#[test]
fn a_recording_that_ends_in_an_oom_is_never_said_to_fit() {
    let answer = explain(&[&sample(LORA), "--gpu", "T4"]);
    assert_says(&answer["next"][0], "As it is, the job gets past this point in");
}

#[test]
fn a_history_that_lacks_the_failure_does_not_vouch_for_the_settings() {
    let message = "CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 23.64 GiB total capacity; \
        17.00 GiB already allocated; 1.10 GiB free; 22.00 GiB reserved in total by PyTorch)";
    let answer = explain(&[&sample("graphs_and_pools.default"), message]);
    assert_says(&answer["next"][0], "expandable_segments:True");
    assert!(!answer["next"].to_string().contains("Keep the settings"), "{}", answer["next"]);
}

#[test]
fn a_history_that_can_be_followed_only_in_part_gets_no_prediction() {
    let context = TestContext::new();
    let path = context.changed(LORA, |snapshot| {
        snapshot.settings.as_mut().unwrap().roundup_power2_divisions = Some([2; 16]);
        let history = &mut snapshot.histories[0];
        let held = history.iter().find(|event| event.action == Action::SegmentAlloc).unwrap();
        let again = TraceEvent::new(held.action, held.address, held.size_bytes, held.stream);
        history.insert(9000, again);
    });
    let batch = format!("2={path}");
    for arguments in [&["whatif", &path][..], &["tune", &path], &["fit", "--batch", &batch]] {
        vramsim(arguments).assert_refused("cannot be followed past event");
    }
    assert_eq!(explain(&[&path])["remedies"], json!([]));
}
