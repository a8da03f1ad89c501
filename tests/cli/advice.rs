//! Advice and caveats as data, and their agreement across commands and with the text.

use serde_json::{Value, json};

use crate::support::{MIB, ask, explain, kinds, sample, vramsim};

const LORA: &str = "lora_checkpointed.tight";

#[test]
fn advice_and_caveats_carry_their_numbers_and_their_device() {
    let answer = ask(&["tune", &sample(LORA)]);
    let (advice, caveat) = (&answer["advice"][0], &answer["caveats"][0]);
    assert_eq!(
        json!([advice["kind"], advice["conf"], advice["needs"], advice["recorded_needs"]]),
        json!(["use-settings-to-fit", "expandable_segments:True", 3227 * MIB, 3898 * MIB])
    );
    assert_eq!(
        json!([caveat["kind"], caveat["needed"], caveat["device"]]),
        json!(["ends-in-oom", answer["devices"][0]["cut"]["needed"], 0])
    );
}

#[test]
fn explain_and_tune_give_the_same_advice() {
    for (name, flags, kind) in [
        (LORA, &[][..], "use-settings-to-fit"),
        (LORA, &["--limit=3190MiB"], "install"),
        (LORA, &["--limit=2GiB"], "tensors-do-not-fit"),
        ("gpt2_varlen.truncated", &["--gpu=H100"], "use-settings-to-save"),
        ("graph_streams.reuse", &[], "keep-settings"),
    ] {
        let first =
            |command: &str| ask(&[&[command, &sample(name)], flags].concat())["advice"][0].take();
        let (explained, tuned) = (first("explain"), first("tune"));
        assert_eq!(json!([explained["kind"], tuned["kind"]]), json!([kind, kind]), "{name}");
        assert_eq!(explained["conf"], tuned["conf"], "{name}");
    }
}

#[test]
fn the_text_has_each_sentence_of_the_json() {
    let (lora, truncated) = (sample(LORA), sample("gpt2_varlen.truncated"));
    let batch = format!("--batch=6={}", sample("bert_mlm.cap_gc"));
    for (arguments, caveats) in [
        (&["whatif", &lora, "--scale=workloads.py=1.25"][..], "caveats"),
        (&["tune", &lora], "caveats"),
        (&["explain", &truncated], "caveats"),
        (&["fit", &batch], "caveat_details"),
    ] {
        let (answer, text) = (ask(arguments), vramsim(arguments));
        for items in ["advice", caveats].map(|key| answer[key].as_array().unwrap()) {
            assert!(!items.is_empty(), "{answer}");
            for sentence in items.iter().map(|item| item["text"].as_str().unwrap()) {
                text.assert_says(text.status, sentence);
            }
        }
    }
}

#[test]
fn a_job_that_may_survive_is_said_to_in_the_json_too() {
    for (name, flags, reason) in [
        ("cudnn_benchmark.cap2g", &[][..], "workspace-search"),
        ("pool_options.cap", &["--limit=4MiB"], "survived-failures"),
    ] {
        let [whatif, tune] =
            ["whatif", "tune"].map(|command| ask(&[&[command, &sample(name)], flags].concat()));
        assert_eq!(whatif["devices"][0]["verdict"], "may-survive");
        assert_eq!(tune["devices"][0]["candidates"][0]["verdict"], "may-survive");
        assert_eq!(kinds(&tune["advice"]), ["may-survive", "run-explain"]);
        assert!([whatif, tune].iter().all(|answer| kinds(&answer["caveats"]).contains(&reason)));
    }
}

#[test]
fn no_setting_is_ruled_out_after_one_that_helps() {
    let message =
        "CUDA out of memory. Tried to allocate 90.00 GiB (GPU 0; 23.64 GiB total capacity";
    assert_eq!(explain(&[message])["advice"][0]["is_only_way"], true);
    let answer = explain(&[&sample("gpt2_varlen.truncated"), message, "--gpu=H200"]);
    assert_eq!(kinds(&answer["advice"]), ["use-settings-to-save", "check-shapes"]);
    assert!(!answer["next"].to_string().contains("No setting"), "{}", answer["next"]);
}

/// Checks what must hold between the advice and the remedies of any explanation.
#[track_caller]
pub fn assert_consistent(answer: &Value) {
    let has = |kind| kinds(&answer["advice"]).contains(&kind);
    let has_better =
        answer["remedies"].as_array().unwrap().iter().any(|it| it["effect"] == "better");
    let changes = has("use-settings-to-fit") || has("use-settings-to-save") || has("try-settings");
    assert!(!(has("keep-settings") && has_better), "{}", answer["remedies"]);
    assert_eq!(answer["trial"]["command"].is_string(), changes, "{}", answer["next"]);
}
