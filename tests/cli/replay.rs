//! `vramsim replay`, as a user runs it.

use std::fs;

use vramsim_core::Action;
use vramsim_traces::{Frame, Snapshot};

use crate::support::*;

fn replay(trace: &str, flags: &[&str]) -> Outcome {
    vramsim(&[&["replay", trace], flags].concat())
}

fn replay_changed(name: &str, flags: &[&str], change: impl FnOnce(&mut Snapshot)) -> Outcome {
    replay(&TestContext::new().changed(name, change), flags)
}

/// Moves the first block after event 5,000, and returns its event.
fn misplace_a_block(snapshot: &mut Snapshot) -> usize {
    let events = &mut snapshot.histories[0];
    let index = (5000..).find(|&index| events[index].action == Action::Alloc).unwrap();
    events[index].address += 512;
    index
}

#[test]
fn exact_replays_read_as_pinned() {
    for name in [
        "gpt2_varlen.default",
        "gpt2_varlen.truncated",
        "lora_checkpointed.tight",
        "experts.small_card_expandable",
        "graphs_and_pools.default",
        "compiled_graphs.default",
    ] {
        let outcome = replay(&sample(name), &[]);
        assert_eq!((outcome.status, outcome.stderr.as_str()), (0, ""));
        insta::assert_snapshot!(name, outcome.stdout);
    }
}

#[test]
fn an_altered_address_shows_both_values_and_the_stack() {
    let outcome = replay_changed("gpt2_varlen.default", &[], |it| _ = misplace_a_block(it));
    assert_eq!(outcome.status, 1);
    insta::assert_snapshot!(outcome.stdout);
}

#[test]
fn json_has_the_agreed_keys() {
    let mut index = 0;
    let outcome = replay_changed("gpt2_varlen.default", &["--json"], |snapshot| {
        index = misplace_a_block(snapshot)
    });
    let device = &outcome.json_with(1)["devices"][0];
    assert_has!(device, {"device": 0, "events": 43533, "exact": false, "memory_stats/num_ooms": 0});
    let divergence = &device["first_divergence"];
    assert_eq!(divergence["event"], index);
    let address = |side: &str| divergence[side]["address"].as_u64().unwrap();
    assert_eq!(address("recorded"), address("computed") + 512);

    let exact = crate::support::device(&["replay", &sample(LORA)]);
    assert_has!(exact, {"exact": true, "first_divergence": null, "memory_stats/num_ooms": 1});
}

#[test]
fn flags_replace_what_is_recorded_or_inferred() {
    let status = |flags: &[&str]| replay(&sample("lora_checkpointed.tight"), flags).status;
    assert_eq!(status(&["--limit", "3826MiB", "--conf", "", "--torch", "2.11.0+cu130"]), 0);
    assert_eq!(status(&["--capacity", "80 GB"]), 0);
    assert_eq!(status(&["--limit", "24G"]), 1);
    assert_eq!(status(&["--capacity", "2GiB"]), 1);
    assert_eq!(status(&["--conf", "expandable_segments:True"]), 1);
}

#[test]
fn standard_input_gives_the_same_answer() {
    let path = sample("prefetch_streams.default");
    let piped = piped(&["replay", "-"], &fs::read(&path).unwrap());
    assert_eq!((piped.status, piped.stdout), (0, replay(&path, &[]).stdout));
}

#[test]
fn a_file_with_no_history_is_summarised() {
    let forget = |snapshot: &mut Snapshot| snapshot.histories.clear();
    let outcome = replay_changed("compiled_graphs.default", &[], forget);
    assert_eq!(outcome.status, 0);
    insta::assert_snapshot!(outcome.stdout);
    let answer = replay_changed("compiled_graphs.default", &["--json"], forget).json();
    assert_has!(answer["devices"][0], {"events": 0, "compared": false, "exact": false});
}

#[test]
fn each_device_with_data_is_reported_unless_one_is_chosen() {
    let onto_two_devices = |snapshot: &mut Snapshot| {
        let (history, mut copies) = (snapshot.histories[0].clone(), snapshot.segments.clone());
        copies.iter_mut().for_each(|segment| segment.device.0 = 2);
        snapshot.segments.extend(copies);
        snapshot.histories = vec![history.clone(), Vec::new(), history];
    };
    let devices = |flags: &[&str]| {
        let outcome = replay_changed("cudnn_benchmark.cap2g", flags, onto_two_devices);
        let headings = outcome.stdout.lines().filter(|line| line.starts_with("Device"));
        headings.map(|line| line[..15].to_owned()).collect::<Vec<_>>()
    };
    assert_eq!(devices(&[]), ["Device 0: exact", "Device 2: exact"]);
    assert_eq!(devices(&["--device", "2"]), ["Device 2: exact"]);
}

#[test]
fn other_files_are_named_for_what_they_are() {
    let whole = fs::read(sample("gpt2_varlen.default")).unwrap();
    for (bytes, expected) in [
        (&whole[..whole.len() / 2], "cut off"),
        (b"".as_slice(), "an empty file"),
        (b"\x80\x02cos\nsystem\nq\x00.", "os.system"),
        (br#"{"schemaVersion": 1, "traceEvents": []}"#, "profiler trace"),
    ] {
        let outcome = replay(&TestContext::new().write("run.pickle", bytes), &[]);
        outcome.assert_refused(expected);
        outcome.assert_refused("run.pickle");
        outcome.assert_refused("PyTorch memory snapshot");
    }
}

#[test]
fn an_inconsistent_file_is_bad_input() {
    let outcome = replay_changed("cudnn_benchmark.default", &[], |it| _ = it.segments.remove(0));
    outcome.assert_refused("inconsistent");
}

#[test]
fn text_from_the_file_cannot_steer_the_terminal() {
    let outcome = replay_changed("gpt2_varlen.default", &[], |snapshot| {
        let index = misplace_a_block(snapshot);
        let frame = Frame::new("\u{1b}[2Jtrain.py", 1, "step\nDevice 0: exact");
        snapshot.histories[0][index].stack = snapshot.stacks.intern([frame]);
    });
    outcome.assert_says(1, r"\u{1b}[2Jtrain.py:1 step\nDevice 0: exact");
}
