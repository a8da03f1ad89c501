//! Logs and pasted messages. The causes in `oom-messages.jsonl` are model-labelled, and null where
//! the numbers allow several readings.

use serde_json::{Value, json};

use crate::support::*;

fn labelled() -> Vec<(String, Value)> {
    let case = |line| {
        let mut case: Value = serde_json::from_str(line).unwrap();
        (case["text"].as_str().unwrap().to_owned(), case["cause"].take())
    };
    include_str!("oom-messages.jsonl").lines().map(case).collect()
}

fn ooms(log: impl AsRef<[u8]>) -> Vec<Value> {
    let mut answer = piped(&["explain", "--json", "-"], log.as_ref()).json();
    serde_json::from_value(answer["ooms"].take()).unwrap()
}

/// What was read, without where it stood.
fn readings(log: impl AsRef<[u8]>) -> Vec<Value> {
    let mut ooms = ooms(log);
    for oom in &mut ooms {
        (oom["line"], oom["rank"]) = (Value::Null, Value::Null);
    }
    ooms
}

fn wrapped(text: &str, width: usize, prefix: &str) -> String {
    let lines = text.lines().flat_map(|line| line.as_bytes().chunks(width));
    lines.map(|line| format!("{prefix}{}\n", str::from_utf8(line).unwrap())).collect()
}

fn interleaved(first: &str, second: &str) -> String {
    let mut second = second.lines();
    first.lines().map(|line| format!("{line}\n{}\n", second.next().unwrap_or(""))).collect()
}

#[test]
fn every_labelled_message_gets_its_cause() {
    for (text, cause) in labelled() {
        let [oom] = &ooms(&text)[..] else { unreachable!("not one failure in {text}") };
        assert!(cause.is_null() || oom["cause"] == cause, "{text}: {oom}");
    }
}

#[test]
fn a_log_reads_the_same_however_it_was_saved() {
    let texts: Vec<_> = labelled().into_iter().map(|(text, _)| text).collect();
    let each = |change: &dyn Fn(&str) -> String| -> String {
        texts.iter().map(|text| format!("step 1, loss 0.5\n{}\n", change(text))).collect()
    };
    let plain = each(&str::to_owned);
    let utf16 = |unit: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{plain}").encode_utf16().flat_map(unit).collect()
    };
    let coloured =
        |text: &str| format!("\x1b[31m{}\x1b[0m", text.replace(" GiB", "\x1b[1;36m GiB\x1b[0m"));
    let prefixed = |width, prefix| each(&|text| wrapped(text, width, prefix));
    let forms = [
        ("wrapped", prefixed(80, "")),
        ("wrapped after the prefix", each(&|text| wrapped(&format!("[rank1]: {text}"), 64, ""))),
        ("narrow", prefixed(57, "")),
        ("torchrun", prefixed(72, "[rank6]: ")),
        ("ray", prefixed(90, "(Worker pid=71) ERROR 04-01 23:46:56 [a.py:1] ")),
        ("dated", prefixed(100, "2026-01-02T03:04:05.678Z ")),
        ("journal", prefixed(80, "Jan  2 03:04:05 gpu1 python[123]: ")),
        ("syslog", prefixed(80, "2026-01-02T03:04:05+0000 gpu1 trainer: ")),
        ("pdsh", prefixed(80, "10.0.0.2: ")),
        ("kubernetes", prefixed(80, "2026-01-02T03:04:05.678Z stderr F ")),
        ("any logger", prefixed(80, "03:04:05 <job 7> train.loop - WARN - ")),
        ("levelled", prefixed(80, "2026-01-02 03:04:05 ERROR ")),
        ("after NULs", "\0".repeat(5000) + &plain),
        ("around NULs", format!("start\n{}{plain}", "\0".repeat(500))),
        ("quoted", prefixed(76, "> ")),
        ("boxed", each(&|text| wrapped(text, 76, "│ ").replace('\n', " │\n"))),
        ("coloured", each(&coloured)),
        ("json", each(&|text| json!({"level": "error", "msg": coloured(text)}).to_string())),
        ("json twice", each(&|text| json!([json!(wrapped(text, 80, "")).to_string()]).to_string())),
        ("windows", plain.replace('\n', "\r\n")),
    ];
    let wide = [("utf-16le", utf16(u16::to_le_bytes)), ("utf-16be", utf16(u16::to_be_bytes))];
    let expected = readings(&plain);
    assert_eq!(expected.len(), texts.len());
    for (name, log) in forms.map(|(name, log)| (name, log.into_bytes())).into_iter().chain(wide) {
        assert_eq!(readings(log), expected, "{name}");
    }
}

#[test]
fn ranks_that_print_at_once_are_kept_apart() {
    let texts = labelled();
    let [first, second] =
        [(4, "[rank0]: "), (5, "[rank1]: ")].map(|(at, rank)| wrapped(&texts[at].0, 60, rank));
    let log = interleaved(&first, &second);
    let read: Vec<_> = ooms(log).iter().map(|oom| json!([oom["rank"], oom["cause"]])).collect();
    assert_eq!(read, [json!([0, "other-process"]), json!([1, "fragmentation"])]);
}

#[test]
fn hosts_and_processes_that_print_at_once_are_kept_apart() {
    let texts = labelled();
    for prefixes in
        [["node-1: ", "node-2: "], ["Jan 02 03:04:05 a py[1]: ", "Jan 02 03:04:05 a py[2]: "]]
    {
        let [first, second] = [0, 1].map(|at| wrapped(&texts[4 + at].0, 60, prefixes[at]));
        let causes: Vec<_> =
            ooms(interleaved(&first, &second)).iter().map(|it| it["cause"].clone()).collect();
        assert_eq!(causes, ["other-process", "fragmentation"], "{prefixes:?}");
    }
}

#[test]
fn reading_stops_at_ten_thousand_messages_and_the_answer_says_so() {
    let context = TestContext::new();
    let lines = "RuntimeError: CUDA error: out of memory\n".repeat(60_000);
    let answer = explain(&[&context.write("many.log", lines + &labelled()[18].0)]);
    assert_eq!(list(&answer["ooms"]).len(), 10_000);
    assert_has!(answer["caveats"][0], {"kind": "too-many-messages", "line": 10_000});
}

#[test]
fn a_long_log_loses_no_message() {
    let noise =
        "step 1: an allocation of 1.5 GiB, which is nothing at all to worry about\n".repeat(40);
    let log = format!("{noise}{}\n", labelled()[18].0).repeat(500);
    let read = ooms(log);
    assert_eq!((read.len(), &read[499]["line"]), (500, &json!(500 * 41)));
    assert!(read.iter().all(|oom| oom["cause"] == "full"));
}

#[test]
fn other_wordings_are_read() {
    let old = |rest| {
        format!("CUDA out of memory. Tried to allocate {rest} reserved in total by PyTorch)")
    };
    for (text, cause, requested) in [
        (old("2.00 GiB (GPU 1; 44.00 GiB total capacity; 20.00 GiB already allocated; 1.00 GiB free; 20.10 GiB"), "other-process", json!(2048 * MIB)),
        (old("20,00 MiB (GPU 0; 8,00 GiB total capacity; 3,98 GiB already allocated; 3,00 GiB free; 4,00 GiB allowed; 4,00 GiB"), "limit", json!(20 * MIB)),
        ("Tried to allocate 9.00 GiB (GPU 0; 8.00 GiB total capacity".into(), "too-large", json!(9216 * MIB)),
        ("XPU out of memory. Tried to allocate 20.00 GiB. GPU 0 has a total capacity of 15.11 GiB.".into(), "too-large", json!(20480 * MIB)),
        ("Allocation on device 0 would exceed allowed memory.\nCurrently allocated : 0 bytes\nRequested : 4.00 GiB\nDevice limit : 32.00 GiB\nFree (according to CUDA): 30.00 GiB\nPyTorch limit (set by user-supplied memory fraction)\n : 320.00 MiB".into(), "limit", json!(4096 * MIB)),
        ("MPS backend out of memory (MPS allocated: 8.00 GB, other allocations: 1.00 GB, max allowed: 9.07 GB). Tried to allocate 256.00 MB on private pool.".into(), "limit", json!(256 * MIB)),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 1048576 bytes.".into(), "unexplained", json!(MIB)),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`".into(), "incomplete", Value::Null),
        ("cuDNN error: CUDNN_STATUS_ALLOC_FAILED".into(), "incomplete", Value::Null),
        ("torch.AcceleratorError: CUDA error: out of memory\nSearch for `cudaErrorMemoryAllocation' in".into(), "incomplete", Value::Null),
        ("!!! Exception during processing !!! Allocation on device".into(), "incomplete", Value::Null),
    ] {
        let read: Vec<_> = ooms(&text).iter().map(|oom| json!([oom["cause"], oom["requested"]])).collect();
        assert_eq!(read, [json!([cause, requested])], "{text}");
    }
}

#[test]
fn a_holder_is_blamed_only_if_it_is_large_and_would_have_made_room() {
    // In GiB, on a GPU of 24 with 0.5 free.
    for (requested, tensors, unused, others, expected) in [
        (2.0, 21.5, 1.5, 0.0, json!(["fragmentation", []])),
        (2.5, 21.0, 1.5, 0.5, json!(["full", []])),
        (1.0, 21.5, 0.0, 1.5, json!(["full", ["other-process"]])),
        (1.0, 10.0, 1.0, 12.0, json!(["other-process", ["fragmentation"]])),
        (20.0, 10.0, 1.0, 12.0, json!(["full", ["other-process"]])),
    ] {
        let text = format!(
            "CUDA out of memory. Tried to allocate {requested:.2} GiB. GPU 0 has a total capacity \
             of 24.00 GiB of which 512.00 MiB is free. Including non-PyTorch memory, this process \
             has {:.2} GiB memory in use. Of the allocated memory {tensors:.2} GiB is allocated by \
             PyTorch, and {unused:.2} GiB is reserved by PyTorch but unallocated.",
            23.5 - others
        );
        let oom = &ooms(&text)[0];
        assert_eq!(json!([oom["cause"], oom["also"]]), expected, "{text}");
    }
}

#[test]
fn the_size_that_means_unknown_is_not_taken_for_a_size() {
    let oom = &ooms(&labelled()[9].0)[0];
    assert_has!(oom, {"outside_pytorch": null, "other_processes": null});
    assert_says(&oom["notes"][0], "unknown");
    assert_eq!(ooms(&labelled()[13].0)[0]["limit"], Value::Null);
}

#[test]
fn a_failure_leads_the_answer_and_not_the_warning_before_it() {
    let texts = labelled();
    let log = format!("{}\n{}\n", texts[16].0, texts[5].0);
    insta::assert_snapshot!(piped(&["explain", "-"], log.as_bytes()).stdout);
}

#[test]
fn the_message_can_be_the_argument() {
    let answer = explain(&[&error_of(LORA)]);
    assert_has!(answer["ooms"][0], {"cause": "fragmentation", "also": ["limit"]});
}

#[test]
fn input_with_no_message_is_refused() {
    let source = b"try:\n  step()\nexcept torch.OutOfMemoryError:\n  print('less memory')\n";
    piped(&["explain", "-"], source).assert_refused("no out-of-memory message");
    piped(&["explain", "-"], b"").assert_refused("empty");
    vramsim(&["explain", "KeyError: 'x'"]).assert_refused("no out-of-memory message");
    vramsim(&["explain", "RuntimeError: Unrecognized CachingAllocator option: foo"])
        .assert_refused("`vramsim config`");
    piped(&["explain", "-"], b"\x80\x04}(").assert_refused("cut off");
}
