//! The tables of known messages and tracebacks.

use std::collections::BTreeSet;

use serde_json::Value;
use vramsim::Question;
use vramsim::explain::{Explanation, Log};
use vramsim::job::Job;

use crate::support::*;

const HEADER: &str = "Traceback (most recent call last):";
const TORCH_LOAD: &str = "  File \"torch/serialization.py\", line 7, in default_restore_location";

/// PyTorch's error on a GPU of 24 GiB, with the sizes in GiB.
fn pytorch(requested: f64, tensors: f64, unused: f64) -> String {
    format!(
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {requested:.2} GiB. GPU 0 has \
         a total capacity of 24.00 GiB of which 512.00 MiB is free. Including non-PyTorch memory, \
         this process has {:.2} GiB memory in use. Of the allocated memory {tensors:.2} GiB is \
         allocated by PyTorch, and {unused:.2} GiB is reserved by PyTorch but unallocated.",
        tensors + unused + 0.5
    )
}

fn full() -> String {
    pytorch(2.0, 23.0, 0.0)
}

fn answer(log: &str) -> Value {
    let log = Log::read("log", log.as_bytes()).unwrap();
    let answer = Explanation::new(&Job::default(), &[log], &Question::default()).unwrap();
    serde_json::to_value(answer).unwrap()
}

fn table(text: &str, name: &str) -> Vec<Value> {
    list(&toml::from_str::<Value>(text).unwrap()[name]).to_vec()
}

fn messages() -> Vec<Value> {
    table(include_str!("../../src/oom/known/messages.toml"), "message")
}

fn contexts(name: &str) -> Vec<Value> {
    table(include_str!("../../src/oom/known/contexts.toml"), name)
}

fn first_sample(rows: &[Value], id: &Value) -> Option<String> {
    let row = rows.iter().find(|row| row["id"] == *id)?;
    Some(row["signs"][0]["sample"].as_str().unwrap().to_owned())
}

/// Checks that a log is one failure of this row's kind, and gets this row's answer.
fn assert_is_of(row: &Value, sign: &Value, log: &str) {
    let answer = answer(log);
    let [oom] = list(&answer["ooms"]) else { panic!("not one failure in {log}: {answer:#}") };
    assert_eq!(list(&oom["kinds"]).last(), Some(&row["id"]), "{log}");
    assert_eq!(answer["advice"][0]["about"], row["id"], "{log}");
    let text = format!("{} {}", answer["verdict"], answer["next"]);
    // The last words of a verdict are missing if it lacked a number.
    let ending = row["verdict"].as_str().and_then(|it| it.rsplit([']', '}']).next());
    for part in [ending, sign["says"].as_str()].into_iter().flatten() {
        assert!(text.contains(part) && text.len() > 80, "{part}\nis not in {text}");
    }
}

#[test]
fn each_message_of_the_table_gets_its_answer_however_it_is_wrapped() {
    for row in messages() {
        for sign in list(&row["signs"]) {
            let sample = sign["sample"].as_str().unwrap();
            assert_is_of(&row, sign, sample);
            let pieces = sample.lines().flat_map(|line| line.as_bytes().chunks(61));
            let wrapped = pieces.map(|it| format!("10.0.0.2: {}\n", str::from_utf8(it).unwrap()));
            assert_is_of(&row, sign, &wrapped.collect::<String>());
        }
    }
}

#[test]
fn each_context_of_the_table_gets_its_answer() {
    let (messages, outer) = (messages(), contexts("context"));
    for (name, usual) in [("context", full()), ("fragmentation", pytorch(2.0, 15.0, 8.0))] {
        for row in contexts(name) {
            let message = match first_sample(&messages, &row["of"][0]) {
                None if row["only_if"] == "too-large" => pytorch(900.0, 1.0, 0.0),
                other => other.unwrap_or(usual.clone()),
            };
            let frames = first_sample(&outer, &row["within"]).unwrap_or_default();
            for sign in list(&row["signs"]) {
                let end = match sign["sample"].as_str().unwrap() {
                    sample if sample.contains('…') => sample.replace('…', &message),
                    sample if sample.contains(" out of memory. ") => sample.to_owned(),
                    sample => format!("{sample}\n{message}"),
                };
                assert_is_of(&row, sign, &format!("{HEADER}\n{frames}\n{end}\n"));
            }
        }
    }
}

#[test]
fn each_named_remedy_exists_and_is_used() {
    let rows = [messages(), contexts("context"), contexts("fragmentation")].concat();
    let advice = rows.iter().flat_map(|row| list(&row["advice"])).filter_map(Value::as_str);
    let used: BTreeSet<_> = advice.filter(|text| !text.contains(' ')).collect();
    let named: Value = toml::from_str(include_str!("../../src/oom/known/remedies.toml")).unwrap();
    assert_eq!(used, named["remedy"].as_object().unwrap().keys().map(String::as_str).collect());
}

#[test]
fn a_word_that_is_a_message_only_on_a_line_of_its_own_is_none_in_a_sentence() {
    let log = "Killed 3 idle workers\ntry: load()\nexcept MemoryError:\n    pass\n";
    assert!(Log::read("log", log.as_bytes()).unwrap().is_empty());
}

#[test]
fn only_a_failures_own_traceback_counts() {
    let message = full();
    let kinds_of = |log: String| answer(&log)["ooms"][0]["kinds"].to_string();
    assert_eq!(kinds_of(format!("{TORCH_LOAD}\n{message}")), "[\"torch-load\"]");
    for log in [
        format!("{HEADER}\n{TORCH_LOAD}\nKeyError: 1\n{message}"),
        format!(
            "{HEADER}\n{TORCH_LOAD}\nKeyError: 1\n{HEADER}\n  File \"a.py\", line 1\n{message}"
        ),
        format!("{message}\n{HEADER}\n{TORCH_LOAD}\nKeyError: 1"),
        format!("[rank0]: {HEADER}\n[rank0]: {TORCH_LOAD}\n[rank1]: {message}"),
        format!(
            "  File \"/envs/vllm/lib/python3.12/site-packages/a.py\", line 1, in step\n{message}"
        ),
    ] {
        assert_eq!(kinds_of(log.clone()), "[]", "{log}");
    }
}

#[test]
fn an_error_that_is_logged_before_its_traceback_gets_that_traceback() {
    let answer = answer(&format!("failed: {0}\n{HEADER}\n{TORCH_LOAD}\n{0}", full()));
    assert_has!(answer, {"lead": 0, "advice/0/about": "torch-load"});
}

#[test]
fn an_engine_is_advised_in_its_own_flags_with_the_numbers() {
    let frame = "  File \"/env/vllm/v1/worker/gpu_worker.py\", line 7, in execute_model";
    let outcome = piped(&["explain", "-"], format!("{frame}\n{}", full()).as_bytes());
    outcome.assert_says(
        0,
        "each 0.01 leaves 245.76 MiB more free, and this request was 1.50 GiB short",
    );
    outcome.assert_omits("checkpointing");
    outcome.assert_omits("vramsim.record");
    // Lowering its share would not get back what another process holds.
    let shared = answer(&format!("{frame}\n{}", pytorch(2.0, 9.0, 0.0)));
    assert_eq!(kinds(&shared["advice"])[..2], ["stop-other-processes", "known-remedy"]);
    assert!(!shared["verdict"].as_str().unwrap().contains("KV cache"), "{shared}");
}

#[test]
fn a_specific_message_leads_a_vague_one() {
    let steps = "step 1 of the job, with a loss of 0.5\n".repeat(40);
    let log = format!("CUDA error: out of memory\n{steps}Failed to CUDA calloc 2097152 bytes");
    assert_has!(answer(&log), {"lead": 1, "ooms/1/library": "NCCL", "ooms/1/requested": 2 * MIB});
}

#[test]
fn a_traceback_in_the_log_explains_the_recorded_failure_too() {
    let log = format!("{TORCH_LOAD}\n{}", error_of(LORA));
    let answer = piped(&["explain", "--json", &sample(LORA), "-"], log.as_bytes()).json();
    assert_has!(answer["ooms"][0], {"form": "snapshot", "kinds": ["torch-load"]});
    assert_eq!(kinds(&answer["advice"])[0], "use-settings-to-fit");
}
