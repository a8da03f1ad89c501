//! `vramsim whatif` and `vramsim tune`, as a user runs them.

use serde_json::Value;

use crate::support::*;

const LORA: &str = "@lora_checkpointed.tight";
const GPT2: &str = "@gpt2_varlen.default";

fn whatif(arguments: &[&str]) -> Value {
    device(&[&["whatif"], arguments].concat())
}

fn text(arguments: &[&str]) -> String {
    vramsim(arguments).stdout
}

#[test]
fn with_nothing_changed_the_peak_is_the_recorded_one() {
    for name in ["gpt2_varlen.truncated", "prefetch_streams.default", "switch_expandable.default"] {
        let answer = whatif(&[&sample(name)]);
        assert_eq!(answer["memory_stats"][PEAK], answer["recorded_peak_reserved"], "{name}");
    }
}

#[test]
fn other_settings_give_the_peaks_that_an_h100_reached() {
    for (conf, real_mib) in
        [("expandable_segments:True", 6504), ("roundup_power2_divisions:4", 6978)]
    {
        assert_eq!(whatif(&[GPT2, "--conf", conf])["memory_stats"][PEAK], real_mib * MIB, "{conf}");
    }
    let pooled = whatif(&[GPT2, "--conf", "backend:cudaMallocAsync"]);
    assert!(
        pooled["estimate"] == true && range(&pooled["peak_reserved_range"]).contains(&(6656 * MIB))
    );
}

#[test]
fn every_sample_runs_under_every_back_end_on_a_card_that_is_too_small() {
    for name in [
        "compiled_graphs.default",
        "graph_streams.reuse",
        "graphs_and_pools.expandable",
        "gpt2_varlen.truncated",
    ] {
        for conf in ["", "expandable_segments:True", "backend:cudaMallocAsync", "backend:compact"] {
            let path = sample(name);
            vramsim(&["whatif", &path, "--conf", conf, "--capacity=3MiB"]).assert_says(1, " 3 MiB");
        }
    }
}

#[test]
fn the_size_that_is_said_to_do_does() {
    let answer = whatif(&[GPT2, "--gpu", "RTX 3070", "--limit", "4GiB"]);
    assert_eq!(answer["fits"], false);
    let needed = answer["min_capacity"].to_string();
    assert_eq!(vramsim(&["whatif", GPT2, "--limit", &needed]).status, 0);
}

#[test]
fn a_recording_that_ends_in_an_oom_says_so_in_each_verdict() {
    insta::assert_snapshot!(text(&["whatif", LORA, "--conf", "expandable_segments:True"]));
    insta::assert_snapshot!(text(&["tune", LORA]));
    assert_eq!(whatif(&[LORA])["recording_cut_short"], true);
    assert_eq!(whatif(&["@churn.cap_split64"])["recording_cut_short"], false);
}

#[test]
fn scaling_a_site_changes_what_is_requested() {
    let requested =
        |flags: &[&str]| whatif(&[&[GPT2], flags].concat())["peak_requested"].as_u64().unwrap();
    let (whole, half) = (requested(&[]), requested(&["--scale", "cross_entropy=50%"]));
    assert!(requested(&["--drop", "cross_entropy"]) < half && half < whole);
}

#[test]
fn the_simulated_run_is_a_snapshot_that_replays_exactly() {
    let context = TestContext::new();
    let written = context.path("out.pickle");
    let predicted = whatif(&[GPT2, "--conf", "max_split_size_mb:128", "-o", &written]);
    let replayed = vramsim(&["replay", &written, "--json"]).json();
    assert_eq!(replayed["devices"][0]["memory_stats"][PEAK], predicted["memory_stats"][PEAK]);
    vramsim(&["whatif", &written, "-o", &written]).assert_refused("is the input");
}

#[test]
fn tune_respects_what_is_ruled_out() {
    let answer = ask(&["tune", LORA, "--no-expandable", "--no-async", "--shell", "fish"]);
    let candidates = answer["devices"][0]["candidates"].to_string();
    assert_eq!(answer["fits"], true);
    assert!(!candidates.contains("expandable") && !candidates.contains("Async"));
    assert_says(&answer["command"], "set -gx PYTORCH_CUDA_ALLOC_CONF max_split");
}

#[test]
fn no_setting_is_ruled_out_unless_the_size_is_known_and_the_job_would_fail() {
    const NONE_HELPS: &str = "No setting can help";
    const MAY_SURVIVE: &str = "the job may survive that.";
    let scaled = "whatif @lora_checkpointed.tight --scale workloads.py=1.2";
    for (line, verdict) in [
        ("tune @lora_checkpointed.tight --limit 2GiB", NONE_HELPS),
        (&format!("{scaled} --limit 3498MiB"), NONE_HELPS),
        (scaled, "The real size may be up to 3,89"),
        ("whatif @pool_options.cap --limit=1164MiB", MAY_SURVIVE),
        ("tune @pool_options.cap --limit=1164MiB", MAY_SURVIVE),
        ("whatif @pool_options.cap --limit=4MiB", NONE_HELPS),
    ] {
        let said = vramsim(&words(line));
        said.assert_says(1, verdict);
        if verdict != NONE_HELPS {
            said.assert_omits("No setting can");
        }
    }
}

#[test]
fn a_folder_is_one_job_with_its_worst_rank_first() {
    let context = TestContext::new();
    std::fs::copy(sample("graph_training.default"), context.path("rank0.pickle")).unwrap();
    std::fs::copy(sample("lora_checkpointed.tight"), context.path("rank1.pickle")).unwrap();
    context.write("notes.txt", "not a snapshot");
    let path = &context.path("");
    let answer = ask(&["tune", path, "--limit", "3400MiB"]);
    let devices = list(&answer["devices"]);
    assert_eq!(
        Vec::from_iter(devices.iter().map(|it| &it["file"])),
        ["rank1.pickle", "rank0.pickle"]
    );
    assert!(devices.iter().all(|device| device["candidates"][0]["conf"] == answer["conf"]));
}

#[test]
fn settings_that_the_back_end_does_not_use_are_named() {
    let conf =
        "backend:compact,max_split_size_mb:64,roundup_power2_divisions:4,large_segment_size_mb:32";
    let said = text(&["whatif", LORA, "--conf", conf]);
    let wanted = "max_split_size_mb and large_segment_size_mb do nothing under backend:compact";
    assert!(said.contains(wanted), "{said}");
}

#[test]
fn the_need_at_the_recorded_oom_follows_an_edit() {
    let answer = whatif(&[LORA, "--scale", "workloads.py=1.25"]);
    assert_eq!(answer["cut"]["needed"], answer["peak_requested"]);
}

#[test]
fn a_limit_that_was_set_part_way_is_said_to_hold_from_the_start() {
    let said = text(&["whatif", "@late_limit.default"]);
    assert!(said.contains("The size changed during the recording"), "{said}");
}

#[test]
fn a_history_of_compact_is_read_back_with_all_its_requests() {
    let context = TestContext::new();
    let path = context.path("compact.pickle");
    let written = whatif(&["@many_pools.default", "--conf", "backend:compact", "-o", &path]);
    assert_eq!(whatif(&[&path])["peak_requested"], written["peak_requested"]);
}
