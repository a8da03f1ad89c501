//! The shapes that snapshots have had, across PyTorch's versions.

use vramsim_core::{Action, BlockState, DeviceId, PoolId, SizeClass, Stream, Tag};
use vramsim_traces::{Frame, Note, Stage};

use crate::support::*;

#[test]
fn a_real_recording_has_its_events_failures_and_marks() {
    let snapshot = read(sample_pickle("cudnn_benchmark.cap2g"));
    let history = snapshot.history(DeviceId(0));
    let failures: Vec<_> = history.iter().filter(|event| event.action == Action::Oom).collect();
    assert_eq!((history.len(), failures.len(), snapshot.segments.len()), (115, 10, 7));
    assert_eq!(failures[9].address, 84_154_712_064);
    assert_eq!(history[114].time_us, 1_798_171_635_077_530);

    let snapshot = read(sample_pickle("compiled_graphs.default"));
    let last = &snapshot.annotations[47];
    assert_eq!((&*last.name, last.stage), ("Optimizer.zero_grad#AdamW.zero_grad", Stage::End));
}

#[test]
fn no_segments_key_differs_from_no_segments() {
    assert!(read(r#"{"device_traces": [[]]}"#).segments_missing);
    assert!(!read(r#"{"segments": [], "device_traces": [[]]}"#).segments_missing);
    assert!(!read("[]").segments_missing);
}

#[test]
fn a_bare_list_of_segments_is_sorted_by_device_and_address() {
    let snapshot = read(
        r#"[{"device": 2, "address": 10, "total_size": 1, "blocks": [], "stream": 5},
            {"device": 1, "address": 30, "total_size": 1, "blocks": [], "segment_type": "large"},
            {"device": 1, "address": 20, "total_size": 1, "blocks": [], "segment_pool_id": [0, 3]}]"#,
    );
    let [first, second, third] = &snapshot.segments[..] else { panic!("three segments") };
    assert_eq!((first.address, first.pool, first.size_class), (20, PoolId(0, 3), SizeClass::Small));
    assert_eq!((second.address, second.size_class), (30, SizeClass::Large));
    assert_eq!((third.address, third.stream), (10, Stream(5)));
    assert_eq!(snapshot.devices(), [DeviceId(1), DeviceId(2)]);
    assert_eq!(snapshot.segments_of(DeviceId(1)).count(), 2);
    assert!(snapshot.histories.is_empty() && !snapshot.has_legacy_blocks);
}

#[test]
fn legacy_blocks_get_addresses_requests_and_stacks() {
    let history = r#"[{"addr": 0, "real_size": 100,
        "frames": [{"filename": "a.py", "line": 9, "name": "f"}]}]"#;
    let snapshot = read(format!(
        r#"{{"segments": [{{"address": 4096, "total_size": 2048, "blocks": [
            {{"size": 1024, "state": "inactive", "history": {history}}},
            {{"size": 512, "state": "active_allocated", "history": {history}}},
            {{"size": 512, "state": "active_awaiting_free"}}]}}]}}"#
    ));
    let [free, held, pending] = snapshot.segments[0].blocks[..] else { panic!("three blocks") };
    assert!(snapshot.has_legacy_blocks);
    assert_eq!((free.address, free.tag), (4096, Tag::NONE));
    assert_eq!((held.address, held.requested_bytes), (5120, 100));
    assert_eq!(snapshot.stacks.frames(held.tag).next(), Some(Frame::new("a.py", 9, "f")));
    assert_eq!((pending.address, pending.state), (5632, BlockState::PendingFree));
}

#[test]
fn later_releases_actions_and_fields_keep_their_place() {
    let snapshot = read(
        r#"{"host_segments": [{"a": [[1]]}], "device_traces": [[], [
            {"action": "annotate", "addr": 512, "user_metadata": "weights", "new": {"b": null}},
            {"action": "alloc", "addr": 512, "size": 8.0, "pool_id": [2, 0], "user_metadata": "",
             "compile_context": "0/1", "internal_metadata": "mallocWithAddress", "frames": null},
            {"action": "snapshot", "compile_context": "N/A"}]]}"#,
    );
    let [unknown, alloc, marker] = &snapshot.histories[1][..] else { panic!("three events") };
    assert_eq!((unknown.action, unknown.address), (Action::Snapshot, 512));
    assert_eq!(snapshot.details_of(unknown).unknown_action, Some("annotate"));
    assert_eq!(snapshot.details_of(unknown).user_metadata, Some("weights"));
    let details = snapshot.details_of(alloc);
    assert_eq!((alloc.size_bytes, alloc.time_us, details.user_metadata), (8, 0, None));
    assert_eq!((details.pool, details.compile_context), (Some(PoolId(2, 0)), Some("0/1")));
    assert_eq!(details.internal_metadata, Some("mallocWithAddress"));
    assert_eq!(snapshot.details.pool(alloc.details), details.pool);
    assert_eq!(snapshot.details_of(marker), Default::default());
    assert_eq!(snapshot.devices(), [DeviceId(1)]);
}

#[test]
fn equal_stacks_share_a_tag_however_they_are_spelled() {
    let mut snapshot = read(
        r#"{"device_traces": [[
            {"action": "snapshot", "frames": [{"filename": "a", "line": -1, "name": "f"}]},
            {"frames": [{"name": "f", "fx_node_op": "x", "filename": "a"}], "action": "snapshot"},
            {"action": "snapshot", "frames": [{"filename": "a", "line": 1, "name": "f"}]},
            {"action": "snapshot", "frames": []}]]}"#,
    );
    let tags: Vec<_> = snapshot.histories[0].iter().map(|event| event.stack).collect();
    assert_eq!(tags, [Tag(1), Tag(1), Tag(2), Tag::NONE]);
    assert_eq!(snapshot.stacks.intern([Frame::new("a", 1, "f")]), Tag(2));
    assert_eq!(snapshot.stacks.intern([Frame::new("b", 1, "f")]), Tag(3));
    assert_eq!(snapshot.stacks.frames(Tag(4)).len(), 0);
}

#[test]
fn a_users_extra_keys_do_not_hide_the_snapshot() {
    for keys in [r#""action": "train""#, r#""filename": "run.pickle", "name": "run""#] {
        assert_eq!(read(format!(r#"{{{keys}, "device_traces": [[], []]}}"#)).histories.len(), 2);
    }
}

#[test]
fn our_own_key_keeps_plain_values_and_skips_others() {
    let notes = read(r#"{"segments": [], "vramsim": {"limit": 5, "later": [1]}}"#).notes;
    assert_eq!(Vec::from_iter(notes), [("limit".to_owned(), Note::Integer(5))]);
    assert!(read(r#"{"segments": [], "vramsim": "1.0"}"#).notes.is_empty());
}
