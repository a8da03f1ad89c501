//! `vramsim fit`, on real recordings and on programs whose true answer can be run.

use std::fmt::Write;

use serde_json::Value;

use crate::support::*;

const BERT_2: &str = "--batch=2=@bert_mlm.t4_batch2";
const BERT_4: &str = "--batch=4=@bert_mlm.t4_batch4";
const WEIGHT_BYTES: u64 = 24 * MIB;
const T4: &str = "--limit=15109MiB";

fn row(answer: &Value, batch: u64) -> &Value {
    list(&answer["batches"]).iter().find(|row| row["batch"] == batch).unwrap()
}

/// The size of a layer's block, from the batch and a number that differs for each layer and step.
type Shape = fn(u64, u64) -> u64;

/// Three training steps of eight layers, as an RMM log. Some batches have temporaries of their own.
fn program(name: &str, batch: u64, shape: Shape) -> String {
    let (mut log, mut next) = ("Thread,Time,Action,Pointer,Size,Stream\n".to_owned(), 0);
    let mut call = |block: Option<u64>, size_bytes: u64| {
        next += 1;
        let action = if block.is_some() { "free" } else { "allocate" };
        writeln!(log, "1,10:00:00.0,{action},{:#x},{size_bytes},0", block.unwrap_or(next)).unwrap();
        next
    };
    for layer in 0..8 {
        call(None, WEIGHT_BYTES + 512 * layer);
    }
    for step in 0..3 {
        let mut kept = Vec::new();
        for layer in 0..8 {
            let scratch = call(None, batch * 300_000);
            kept.push(call(None, shape(batch, 8 * step + layer)));
            call(Some(scratch), 1);
            // A batch of 1 is contiguous as it is.
            if name == "copying" && batch > 1 && layer == 0 {
                kept.push(call(None, batch * 9_000_000));
            }
            if (batch + layer).is_multiple_of(7) {
                let temporary = call(None, 1908);
                call(Some(temporary), 1);
            }
        }
        for block in kept.into_iter().rev() {
            let gradient = call(None, WEIGHT_BYTES);
            call(Some(block), 1);
            call(Some(gradient), 1);
        }
    }
    let path = format!("{}/fit-{name}-{batch}.csv", env!("CARGO_TARGET_TMPDIR"));
    std::fs::write(&path, log).unwrap();
    path
}

/// The largest batch in 4 GiB, and the share by which its predicted need misses the true one.
fn predict(name: &str, batches: &[u64], shape: Shape) -> (Value, f64) {
    let flag = |&batch: &u64| format!("--batch={batch}={}", program(name, batch, shape));
    let flags: Vec<_> = batches.iter().map(flag).collect();
    let flags: Vec<_> = flags.iter().map(String::as_str).collect();
    let answer = ask(&[&["fit", "--capacity=4G"], &flags[..]].concat());
    let largest = answer["max_batch"].as_u64().ok_or(&answer).unwrap();
    let real = ask(&["whatif", &program(name, largest, shape)]);
    let [predicted, real] = [row(&answer, largest), &real["devices"][0]]
        .map(|it| it["peak_requested"].as_f64().unwrap());
    (answer, (predicted / real - 1.0).abs())
}

#[test]
fn bert_gets_the_batch_and_the_peak_that_an_h100_showed() {
    let answer = ask(&["fit", BERT_2, BERT_4, T4, "--at=13"]);
    assert_has!(answer, {"max_batch": 16, "estimate": false});
    assert_eq!(row(&answer, 13)["peak_reserved"], 12_574 * MIB);
    assert_eq!(row(&answer, 17)["fits"], false);
}

#[test]
fn one_recording_gives_an_answer_that_is_labelled_as_an_estimate() {
    let cut_short = "--batch=6=@bert_mlm.cap_gc";
    for recording in [BERT_2, cut_short] {
        let outcome = vramsim(&["fit", recording, T4]);
        outcome
            .assert_says(0, "An estimate: the largest batch that fits in 15,109 MiB is about 16");
        assert_eq!(outcome.stdout.contains("ends in an OOM"), recording == cut_short);
    }
}

#[test]
fn affine_and_quadratic_programs_fit_at_the_answer_and_fail_just_above() {
    let cases: [(&str, &[u64], Shape); 4] = [
        ("affine", &[3, 5], |batch, n| (batch + 9) * (MIB + 4096 * n)),
        ("square", &[4, 6], |batch, n| batch * batch * (65_536 + 512 * n)),
        ("quadratic", &[2, 3, 8], |batch, n| 30 * MIB + batch * (MIB + batch * (9000 + n))),
        ("mostly-fixed", &[2, 4], |batch, n| if n % 4 == 0 { batch * 5 * MIB } else { 90 * MIB }),
    ];
    for (name, batches, shape) in cases {
        let (answer, error) = predict(name, batches, shape);
        assert!(error < 1e-5 && answer["estimate"] == false, "{name}: {error} {answer}");
        let largest = answer["max_batch"].as_u64().unwrap();
        let status =
            |batch| vramsim(&["whatif", &program(name, batch, shape), "--capacity=4G"]).status;
        assert_eq!([status(largest), status(largest + 1)], [0, 1], "{name}");
    }
}

#[test]
fn a_tensor_that_only_the_larger_batch_makes_is_scaled() {
    let (answer, error) = predict("copying", &[1, 4], |batch, _| batch * 4 * MIB);
    assert!(error < 1e-5, "{error} {answer}");
}

#[test]
fn sizes_that_follow_the_data_are_scaled_together_and_labelled() {
    // Each pair of layers splits the batch's tokens at random.
    let routed: Shape = |batch, n| {
        let share = 1 + (batch * 7919 + n / 2 * 104_729).pow(2) % 97;
        batch * 40_000 * if n % 2 == 0 { share } else { 99 - share }
    };
    let (answer, error) = predict("routed", &[2, 5], routed);
    assert!(error < 0.02 && answer["estimate"] == true, "{error} {answer}");
}

#[test]
fn recordings_that_cannot_be_of_one_program_are_refused() {
    let shape: Shape = |batch, _| batch * MIB;
    let narrow = format!("--batch=2={}", program("narrow", 2, shape));
    let gpt2 = "--batch=4=@gpt2_varlen.default";
    for (first, second, reason) in [
        (BERT_2, gpt2, "not of one program"),
        (&narrow, BERT_4, "not of one program"),
        (BERT_2, &BERT_4.replace("=4=", "=1="), "wrong way round"),
        (BERT_2, &BERT_2.replace("=2=", "=3="), "nothing follows the batch"),
        (BERT_2, BERT_2, "give one of each"),
    ] {
        vramsim(&["fit", first, second, T4]).assert_refused(reason);
    }
}

#[test]
fn the_answer_is_no_when_the_weights_alone_are_too_large() {
    vramsim(&["fit", BERT_2, BERT_4, "--capacity=1G"]).assert_says(1, "No batch fits in 1,024 MiB");
}
