//! Comparing recordings by call site.

use vramsim::diff::{DeviceReport, Report};
use vramsim_core::{Action, Stream};
use vramsim_traces::{Frame, Snapshot, TraceEvent};

use crate::support::{read_sample as sample, vramsim};

const MIB: i64 = 1 << 20;

/// Each block's function, line and MiB. Those of `step` are freed at the end.
fn recording(file: &str, blocks: &[(&str, u64, u64)]) -> Snapshot {
    let (mut snapshot, mut events, mut frees) = (Snapshot::default(), Vec::new(), Vec::new());
    for (index, &(function, line, mib)) in (1..).zip(blocks) {
        let mut event = TraceEvent::new(Action::Alloc, index << 32, mib << 20, Stream::DEFAULT);
        event.stack = snapshot.stacks.intern([Frame::new(file, line, function)]);
        events.push(event);
        event.action = Action::FreeRequested;
        frees.extend((function == "step").then_some(event));
    }
    snapshot.histories.push([events, frees].concat());
    snapshot
}

fn compare(before: Snapshot, after: Snapshot) -> DeviceReport {
    Report::new(&before.into(), &after.into(), None).unwrap().devices.remove(0)
}

fn changes(report: &DeviceReport) -> Vec<(String, i64, i64)> {
    let sites = report.sites.iter();
    sites.map(|it| (it.site.to_string(), it.peak_change / MIB, it.end_change / MIB)).collect()
}

#[test]
fn a_site_is_followed_to_another_machine_and_other_lines() {
    let before = recording("/a/train.py", &[("load", 3, 50), ("step", 10, 8), ("step", 11, 9)]);
    let moved = [("load", 5, 50), ("step", 11, 8), ("step", 12, 109), ("log", 20, 4)];
    let report = compare(before, recording("/b/train.py", &moved));
    let wanted = [("train.py:12 step".to_owned(), 100, 0), ("train.py:20 log".to_owned(), 4, 4)];
    assert_eq!(changes(&report), wanted);
    let text = report.to_string();
    assert!(text.starts_with("The second recording holds 104.00 MiB more at its peak"), "{text}");
}

#[test]
fn a_site_that_is_gone_is_not_taken_for_its_neighbour() {
    let before = recording("train.py", &[("step", 10, 8), ("step", 11, 9)]);
    let report = compare(before, recording("train.py", &[("step", 11, 9)]));
    assert_eq!(changes(&report), [("train.py:10 step".to_owned(), -8, 0)]);
}

#[test]
fn dumps_with_no_history_are_compared_by_what_they_hold() {
    let dump = |name| {
        let mut snapshot = sample(name);
        snapshot.histories.clear();
        snapshot
    };
    let report = compare(dump("gpt2_varlen.default"), dump("lora_checkpointed.tight"));
    let [before, after] = [report.before, report.after].map(|it| it.usage.at_end as i64);
    assert!(report.ranked_by_end && before < after);
    assert_eq!(report.sites.iter().map(|site| site.end_change).sum::<i64>(), after - before);
}

#[test]
fn the_totals_are_the_statistics_that_pytorch_reported() {
    let report = compare(sample("bert_mlm.t4_batch2"), sample("bert_mlm.t4_batch4"));
    let peaks = [report.before, report.after].map(|it| (it.usage.at_peak, it.peak_reserved));
    assert_eq!(peaks, [(3_076_463_296, 3_204_448_256), (4_770_585_280, 4_896_849_920)]);
}

#[test]
fn no_site_is_blamed_when_one_recording_has_no_stacks() {
    let report = compare(sample("bert_mlm.t4_batch2"), sample("gpt2_varlen.default"));
    assert!(report.sites.is_empty());
    assert!(report.to_string().contains("first recording has no stacks"));
}

#[test]
fn a_recording_does_not_differ_from_itself() {
    let file = "traces/samples/gpt2_varlen.truncated.pickle.xz";
    let answer = vramsim(&["diff", file, file, "--json"]).json();
    assert_eq!(answer["devices"][0]["sites"], serde_json::json!([]));
}
