//! `vramsim whatif` and `vramsim tune`, as a user runs them.

use serde_json::Value;

use crate::support::*;

const PEAK: &str = "reserved_bytes.all.peak";
const GPT2: &str = "traces/samples/gpt2_varlen.default.pickle.xz";
const LORA: &str = "traces/samples/lora_checkpointed.tight.pickle.xz";

fn whatif(arguments: &[&str]) -> Value {
    device(&[&["whatif"], arguments].concat())
}

fn text(arguments: &[&str]) -> String {
    vramsim(arguments).stdout
}

#[test]
fn with_nothing_changed_the_peak_is_the_recorded_one() {
    for name in ["gpt2_varlen.truncated", "prefetch_streams.default", "switch_expandable.default"] {
        let answer = whatif(&[&format!("traces/samples/{name}.pickle.xz")]);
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
    let [low, high] = [0, 1].map(|end| pooled["peak_reserved_range"][end].as_u64().unwrap());
    assert!(pooled["estimate"] == true && (low..high).contains(&(6656 * MIB)));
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
            let path = format!("traces/samples/{name}.pickle.xz");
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
    assert_eq!(
        whatif(&["traces/samples/churn.cap_split64.pickle.xz"])["recording_cut_short"],
        false
    );
}

#[test]
fn scaling_a_site_changes_what_is_requested() {
    let requested =
        |flags: &[&str]| whatif(&[&[GPT2], flags].concat())["peak_requested"].as_u64().unwrap();
    let (whole, half) = (requested(&[]), requested(&["--scale", "cross_entropy=50%"]));
    assert!(requested(&["--drop", "cross_entropy"]) < half && half < whole);
    vramsim(&["whatif", GPT2, "--drop", "nowhere.py:1"]).assert_refused("nowhere.py:1");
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
    assert!(
        answer["fits"] == true
            && !candidates.contains("expandable")
            && !candidates.contains("Async")
    );
    assert!(
        answer["command"]
            .as_str()
            .unwrap()
            .starts_with("set -gx PYTORCH_CUDA_ALLOC_CONF max_split")
    );
}

#[test]
fn tune_says_when_no_setting_can_help() {
    vramsim(&["tune", LORA, "--limit", "2GiB"]).assert_says(1, "No setting can help");
}

#[test]
fn a_folder_is_one_job_with_its_worst_rank_first() {
    let context = TestContext::new();
    std::fs::copy("traces/samples/graph_training.default.pickle.xz", context.path("rank0.pickle"))
        .unwrap();
    std::fs::copy(LORA, context.path("rank1.pickle")).unwrap();
    std::fs::write(context.path("notes.txt"), "not a snapshot").unwrap();
    let path = &context.path("");
    let answer = ask(&["tune", path, "--limit", "3400MiB"]);
    let devices = answer["devices"].as_array().unwrap();
    assert_eq!(
        devices.iter().map(|device| &device["rank"]).collect::<Vec<_>>(),
        ["rank1.pickle", "rank0.pickle"]
    );
    assert!(devices.iter().all(|device| device["candidates"][0]["conf"] == answer["conf"]));

    std::fs::write(context.path("rank2.pickle"), b"\x80\x04").unwrap();
    assert_eq!(
        vramsim(&["whatif", path]).status,
        2,
        "a rank that cannot be read must not be left out"
    );
}

#[test]
fn a_workspace_that_follows_free_memory_does_not_condemn_the_job() {
    for command in ["whatif", "tune"] {
        let said = text(&[command, "traces/samples/cudnn_benchmark.cap2g.pickle.xz"]);
        assert!(said.lines().next().unwrap().ends_with("the job may survive that."), "{said}");
        assert!(!said.contains("No setting can"), "{said}");
    }
}

#[test]
fn settings_are_not_ruled_out_by_a_size_that_is_only_a_lower_bound() {
    let said = text(&["whatif", LORA, "--scale", "workloads.py=1.25"]);
    assert!(said.contains("The real size may be up to 3,89"), "{said}");
    assert!(!said.contains("No setting can"), "{said}");
    let said = text(&["whatif", LORA, "--scale", "workloads.py=1.25", "--limit", "3498MiB"]);
    assert!(said.contains("No setting can help"), "{said}");
}

#[test]
fn a_mistake_in_the_settings_of_compact_is_named() {
    let refusal = |conf| vramsim(&["whatif", LORA, "--conf", conf]).stderr;
    assert!(refusal("backend:compact,slak_fraction:0.1").contains("slak_fraction"));
    assert!(refusal("guard_blocks:True").contains("mean backend:compact,guard_blocks:True?"));
    let idle = text(&["whatif", LORA, "--conf", "backend:compact,expandable_segments:True"]);
    assert!(idle.contains("do nothing under backend:compact"), "{idle}");
}

#[test]
fn the_need_at_the_recorded_oom_follows_an_edit() {
    let answer = whatif(&[LORA, "--scale", "workloads.py=1.25"]);
    assert_eq!(answer["cut"]["needed"], answer["peak_requested"]);
}

#[test]
fn a_limit_that_was_set_part_way_is_said_to_hold_from_the_start() {
    let said = text(&["whatif", "traces/samples/late_limit.default.pickle.xz"]);
    assert!(said.contains("The size changed during the recording"), "{said}");
}

#[test]
fn a_history_of_compact_is_read_back_with_all_its_requests() {
    let context = TestContext::new();
    let path = context.path("compact.pickle");
    let (path, sample) = (path.as_str(), "traces/samples/many_pools.default.pickle.xz");
    let written = whatif(&[sample, "--conf", "backend:compact", "-o", path]);
    assert_eq!(whatif(&[path])["peak_requested"], written["peak_requested"]);
}
