//! Advice and caveats as data, and their agreement across commands and with the text.

use serde_json::Value;

use crate::generated::{AS_IT_IS, GeneratedJob};
use crate::support::*;

#[test]
fn advice_and_caveats_carry_their_numbers_and_their_device() {
    let answer = ask(&["tune", &sample(LORA)]);
    assert_has!(answer["advice"][0], {
        "kind": "use-settings-to-fit", "conf": "expandable_segments:True",
        "needs": 3227 * MIB, "recorded_needs": 3896 * MIB,
    });
    assert_says(&answer["advice"][0]["text"], "with 271 MiB to spare");
    let needed = &answer["devices"][0]["cut"]["needed"];
    assert_has!(answer["caveats"][0], {"kind": "ends-in-oom", "needed": needed, "device": 0});
}

#[test]
fn explain_and_tune_give_the_same_advice() {
    for (line, kind) in [
        ("@lora_checkpointed.tight", "use-settings-to-fit"),
        ("@lora_checkpointed.tight --limit=3190MiB", "install"),
        ("@lora_checkpointed.tight --limit=2GiB", "tensors-do-not-fit"),
        ("@gpt2_varlen.truncated --gpu=H100", "use-settings-to-save"),
        ("@graph_streams.reuse", "keep-settings"),
        ("@cudnn_benchmark.cap2g", "ignore-benchmark-spike"),
        ("@cudnn_benchmark.default --gpu=T4", "ignore-benchmark-spike"),
        ("@cudnn_benchmark.default --limit=270MiB", "use-settings-to-fit"),
    ] {
        let first = |command| ask(&words(&format!("{command} {line}")))["advice"][0].take();
        let (explained, tuned) = (first("explain"), first("tune"));
        assert_eq!([&explained["kind"], &tuned["kind"]], [kind, kind], "{line}");
        assert_eq!(explained["conf"], tuned["conf"], "{line}");
    }
}

#[test]
fn the_text_has_each_sentence_of_the_json() {
    for (line, caveats) in [
        ("whatif @lora_checkpointed.tight --scale=workloads.py=1.25", "caveats"),
        ("tune @lora_checkpointed.tight", "caveats"),
        ("explain @gpt2_varlen.truncated", "caveats"),
        ("fit --batch=6=@bert_mlm.cap_gc", "caveat_details"),
    ] {
        let (answer, text) = (ask(&words(line)), vramsim(&words(line)));
        for items in ["advice", caveats].map(|key| list(&answer[key])) {
            assert!(!items.is_empty(), "{answer}");
            for sentence in items.iter().map(|item| item["text"].as_str().unwrap()) {
                text.assert_says(text.status, sentence);
            }
        }
    }
}

#[test]
fn a_job_that_may_survive_is_said_to_in_the_json_too() {
    let [whatif, tune, explain] =
        ["whatif", "tune", "explain"].map(|it| ask(&[it, "@pool_options.cap", "--limit=1164MiB"]));
    assert!(kinds(&explain["advice"]).contains(&"may-survive"), "{}", explain["next"]);
    assert_eq!(whatif["devices"][0]["verdict"], "may-survive");
    assert_eq!(tune["devices"][0]["recorded"]["verdict"], "may-survive");
    assert_eq!(kinds(&tune["advice"]), ["may-survive", "run-explain"]);
    assert!([whatif, tune].iter().all(|it| kinds(&it["caveats"]).contains(&"survived-failures")));
}

#[test]
fn one_caught_failure_does_not_make_other_failures_survivable() {
    for command in ["whatif", "tune", "explain"] {
        let answer = ask(&[command, "@pool_options.cap", "--limit=600MiB"]);
        assert!(kinds(&answer["advice"]).contains(&"tensors-do-not-fit"), "{}", answer["advice"]);
        assert!(!answer.to_string().contains("may-survive"), "{command}");
    }
    // Here the tensors fit, and requests fail that did not in the recording.
    let answer = device(&["whatif", "@pool_options.cap", "--limit=1162MiB"]);
    assert_eq!(answer["verdict"], "probably-fails");
}

#[test]
fn no_setting_is_ruled_out_after_one_that_helps() {
    let message =
        "CUDA out of memory. Tried to allocate 90.00 GiB (GPU 0; 23.64 GiB total capacity";
    assert_eq!(explain(&[message])["advice"][0]["is_only_way"], true);
    let answer = explain(&[&sample("gpt2_varlen.default"), message, "--limit=6600MiB"]);
    assert_eq!(kinds(&answer["advice"]), ["check-shapes", "use-settings-to-fit"]);
    assert!(!answer["next"].to_string().contains("No setting"), "{}", answer["next"]);
}

#[test]
fn a_failure_that_the_history_lacks_gets_its_own_advice_and_no_yes() {
    let (context, job) = (TestContext::new(), GeneratedJob::new(1).run(AS_IT_IS));
    let path = context.write_snapshot(&job.snapshot);
    for message in [
        "CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 23.64 GiB total capacity; 22.00 GiB \
         already allocated; 1.00 GiB free; 22.10 GiB reserved in total by PyTorch)",
        "RuntimeError: [enforce fail at alloc_cpu.cpp:117] err == 0. DefaultCPUAllocator: can't \
         allocate memory: you tried to allocate 68719476736 bytes. Error code 12",
    ] {
        let answer = explain(&[&path, message]);
        assert_eq!(answer["next"], explain(&[message])["next"]);
        assert_has!(answer, {"borderline": true, "remedies/0/verdict": "may-fit", "trial/command": null});
    }
}

#[test]
fn a_size_that_there_is_nothing_to_try_in_is_said_not_to_be_tried() {
    let message = error_of(LORA);
    assert_eq!(kinds(&explain(&[&message, "--gpu=H200"])["caveats"]), ["size-not-tried"]);
    assert!(kinds(&explain(&[&message])["caveats"]).is_empty());
}

/// Checks what must hold between the advice and the remedies of any explanation.
#[track_caller]
pub fn assert_consistent(answer: &Value) {
    let has = |kind| kinds(&answer["advice"]).contains(&kind);
    let has_better = list(&answer["remedies"]).iter().any(|it| it["effect"] == "better");
    let changes = has("use-settings-to-fit") || has("use-settings-to-save") || has("try-settings");
    assert!(!(has("keep-settings") && has_better), "{}", answer["remedies"]);
    let is_advised = has("use-settings-to-fit") || has("use-settings-to-save");
    assert!(!is_advised || answer["remedies"][0]["effect"] == "better", "{}", answer["remedies"]);
    let rules_out = format!("{}{}", answer["next"], answer["ooms"]).contains("setting can help");
    assert!(!(rules_out && (changes || has("install"))), "{}", answer["next"]);
    assert_eq!(answer["trial"]["command"].is_string(), changes, "{}", answer["next"]);
}
