//! Recordings with the metadata that `vramsim.record` adds.

use vramsim_traces::{Note, Snapshot};

use crate::support::*;

const TOTAL: u64 = 81_079 * MIB;
const CAPACITY: u64 = 77_000 * MIB;
const LIMIT: u64 = 3_584 * MIB;

pub fn text(value: &str) -> Note {
    Note::Text(value.into())
}

/// Notes an H100 under PyTorch 2.11, and then `more`.
pub fn add_notes(snapshot: &mut Snapshot, more: &[(&str, Note)]) {
    let usual = [
        ("format", Note::Integer(1)),
        ("torch_version", text("2.11.0+cu130")),
        ("device.0.name", text("NVIDIA H100")),
        ("device.0.total", Note::Integer(TOTAL)),
        ("device.0.capacity", Note::Integer(CAPACITY)),
    ];
    let notes = usual.iter().chain(more).map(|(key, note)| ((*key).to_owned(), note.clone()));
    snapshot.notes.extend(notes);
}

fn noted(context: &TestContext, name: &str, more: &[(&str, Note)]) -> String {
    context.changed(name, |snapshot| add_notes(snapshot, more))
}

#[test]
fn the_noted_limit_is_exact_and_the_default_of_every_answer() {
    let context = TestContext::new();
    let file = noted(&context, LORA, &[("device.0.limit", Note::Integer(LIMIT))]);
    let (message, file) = (error_of(LORA), file.as_str());
    // Neither a message's rounded figure nor the size to try remedies under replaces it.
    for answer in [explain(&[file, &message]), explain(&[file, "--limit", "3700MiB"])] {
        let oom = &answer["ooms"][0];
        assert_has!(oom, {"limit": LIMIT, "total": TOTAL, "limit_range": null});
        assert_eq!(oom["cause"], "fragmentation");
    }
    let said = vramsim(&["explain", file]);
    said.assert_says(0, "a limit of 3,584 MiB (noted in the recording)");
    said.assert_says(0, "NVIDIA H100 of 81,079 MiB, PyTorch 2.11.0+cu130");

    let whatif = device(&["whatif", file]);
    assert_has!(whatif, {"fits": false, "size/source": "noted", "size/limit": LIMIT});
    assert_eq!(device(&["whatif", file, "--limit", "5GiB"])["fits"], true);
    assert_has!(device(&["replay", file]), {"exact": true, "noted/limit": LIMIT});
    assert_has!(device(&["replay", file, "--limit", "5GiB"]), {"exact": false, "noted/doubts": []});
}

#[test]
fn our_allocator_is_advised_where_only_it_gets_the_job_through() {
    let next = |limit| explain(&[&sample(LORA), "--limit", limit])["next"].take();
    assert_says(&next("3190MiB")[0], "call vramsim.install()");
    assert!(!next("3100MiB").to_string().contains("install()"));
}

#[test]
fn fit_needs_no_size_and_whatif_still_leads_with_the_peak() {
    let context = TestContext::new();
    let file =
        noted(&context, "bert_mlm.t4_batch2", &[("device.0.limit", Note::Integer(15_109 * MIB))]);
    assert_eq!(ask(&["fit", &format!("--batch=2={file}")])["max_batch"], 16);
    let said = vramsim(&["whatif", &file]);
    assert!(said.stdout.starts_with("It would reserve"), "{said:?}");
    said.assert_says(0, "It fits in 15,109 MiB");
}

#[test]
fn the_noted_version_selects_the_rules_unless_a_flag_does() {
    let (context, name) = (TestContext::new(), "cudnn_benchmark.cap2g");
    let tries_new_key = |file: &str, flags: &[&str]| {
        device(&[&["tune", file], flags].concat()).to_string().contains("large_segment_size_mb")
    };
    let file = noted(&context, name, &[]);
    assert!(tries_new_key(&file, &[]) && !tries_new_key(&file, &["--torch", "2.8"]));
    let file = noted(&context, name, &[("torch_version", text("2.8.0"))]);
    assert_eq!(device(&["replay", &file])["inferred"]["torch_version"], "2.8");
    let whatif = ["whatif", &file, "--conf", "large_segment_size_mb:12"];
    vramsim(&whatif).assert_refused("large_segment_size_mb");
    assert!(vramsim(&[&whatif[..], &["--torch", "2.11"]].concat()).status < 2);
}

#[test]
fn notes_that_are_senseless_or_contradicted_are_named_and_left_out() {
    let context = TestContext::new();
    for (key, note, caveat) in [
        ("device.0.limit", Note::Integer(9_000 * MIB), "limit, 9,000 MiB, cannot have held"),
        ("device.0.limit", Note::Integer(0), "limit, 0 MiB, cannot have held"),
        ("device.0.capacity", Note::Integer(100 * MIB), "capacity, 100 MiB, cannot have held"),
        ("device.0.limit", Note::Integer(u64::MAX), "ignored: device.0.limit"),
        ("device.0.limit", Note::Number(f64::NAN), "ignored: device.0.limit"),
        ("device.0.total", Note::Number(-1.0), "ignored: device.0.total"),
        ("torch_version", text("\u{1b}[2J"), "ignored: torch_version"),
        ("vramsim_conf", text("yes"), "ignored: vramsim_conf"),
        ("format", Note::Integer(2), "format that this vramsim does not know"),
    ] {
        let file = noted(&context, LORA, &[(key, note)]);
        let replay = device(&["replay", &file]);
        assert_says(&replay["noted"]["doubts"][0], caveat);
        assert_has!(replay, {"exact": true, "noted/limit": null});
    }
    let file = noted(&context, LORA, &[("device.0.limit", Note::Integer(9_000 * MIB))]);
    let whatif = device(&["whatif", &file]);
    assert_has!(whatif, {"fits": false, "size/source": "recording"});
    assert_says(&whatif["caveats"][0], "cannot have held");
}

#[test]
fn a_full_card_is_explained_by_its_noted_capacity() {
    let (context, name) = (TestContext::new(), "experts.small_card_expandable");
    let oom = explain(&[&sample(name)])["ooms"][0].take();
    let capacity: u64 =
        ["allocated", "unused", "free"].map(|key| oom[key].as_u64().unwrap()).iter().sum();
    let file = noted(&context, name, &[("device.0.capacity", Note::Integer(capacity))]);
    let answer = explain(&[&file]);
    assert_has!(answer, {"trial/size/source": "noted", "devices/0/noted/doubts": []});
    // Only the noted total shows that most of the card was someone else's.
    assert_eq!(answer["ooms"][0]["cause"], "other-process");
}
