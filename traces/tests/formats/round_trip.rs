//! The writer, and the reader on altered files.

use proptest::collection::{btree_map, vec};
use proptest::option;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use vramsim_core::{
    Action, BlockInfo, BlockState, DeviceId, PoolId, SegmentInfo, SizeClass, Stream, Tag,
};
use vramsim_traces::{
    Annotation, EventDetails, Frame, Note, RecordedSettings, Snapshot, Stage, TraceEvent,
};

use crate::support::*;

const STATES: &[BlockState] = &[BlockState::Allocated, BlockState::PendingFree, BlockState::Free];

/// Numbers of every width up to `bits`.
fn number(bits: u32) -> impl Strategy<Value = u64> {
    (any::<u64>(), 64 - bits..=64).prop_map(|(all, shift)| all.checked_shr(shift).unwrap_or(0))
}

fn text() -> impl Strategy<Value = String> {
    prop_oneof!["\\PC{1,12}", Just("action".to_owned()), Just("x".repeat(300))]
}

fn pool() -> impl Strategy<Value = PoolId> {
    (number(64), number(64)).prop_map(|(graph, user)| PoolId(graph, user))
}

prop_compose! {
    fn block()(
        address in number(63), size in number(48), requested in number(48),
        state in select(STATES), tag in 0..6u32,
    ) -> BlockInfo {
        let mut block = BlockInfo::new(address, size, state);
        (block.requested_bytes, block.tag) = (requested, Tag(tag));
        block
    }
}

prop_compose! {
    fn segment()(
        device in 0..3u32, address in number(63), size in number(48), stream in number(64),
        pool in pool(), expandable: bool, tag in 0..6u32, blocks in vec(block(), 0..4),
        class in select(&[SizeClass::Small, SizeClass::Large][..]),
    ) -> SegmentInfo {
        let mut segment = SegmentInfo::new(DeviceId(device), address, size, class);
        (segment.stream, segment.pool, segment.tag) = (Stream(stream), pool, Tag(tag));
        (segment.is_expandable, segment.blocks) = (expandable, blocks);
        segment
    }
}

prop_compose! {
    fn event()(
        action in select(&Action::ALL[..]), address in number(63), size in number(48),
        stream in number(64), time_us in number(64), tag in 0..6u32,
    ) -> TraceEvent {
        let mut event = TraceEvent::new(action, address, size, Stream(stream));
        (event.time_us, event.stack) = (time_us, Tag(tag));
        event
    }
}

prop_compose! {
    fn settings()(
        conf in text(), split: Option<u64>, threshold in option::of(0.0..1.0),
        divisions: Option<[u64; 16]>, flags: [Option<bool>; 4], threads: Option<u64>,
    ) -> RecordedSettings {
        let mut settings = RecordedSettings::default();
        (settings.raw_conf, settings.max_split_size_bytes) = (conf, split);
        settings.garbage_collection_threshold = threshold;
        settings.roundup_power2_divisions = divisions;
        settings.pinned_num_register_threads = threads;
        [settings.expandable_segments, settings.graph_capture_record_stream_reuse,
         settings.release_lock_on_cudamalloc, settings.pinned_use_cuda_host_register] = flags;
        settings
    }
}

fn note() -> impl Strategy<Value = Note> {
    prop_oneof![
        any::<bool>().prop_map(Note::Flag),
        number(64).prop_map(Note::Integer),
        (-1e9..1e9).prop_map(Note::Number),
        text().prop_map(|text| Note::Text(text.into())),
    ]
}

prop_compose! {
    fn snapshot()(
        stacks in vec(vec((text(), number(63), text()), 0..5), 0..6),
        segments in option::of(vec(segment(), 0..5)),
        histories in vec(vec((event(), option::of(pool()), vec(option::of(text()), 3)), 0..20), 0..4),
        settings in option::of(settings()),
        marks in vec((0..3u32, number(64), text(), select(&[Stage::Start, Stage::End][..])), 0..4),
        notes in btree_map("[a-z_]{0,5}", note(), 0..3),
    ) -> Snapshot {
        let mut snapshot = Snapshot::default();
        for stack in &stacks {
            snapshot.stacks.intern(stack.iter().map(|(file, line, name)| Frame::new(file, *line, name)));
        }
        snapshot.segments_missing = segments.is_none();
        snapshot.segments = segments.unwrap_or_default();
        snapshot.segments.sort_by_key(|segment| (segment.device, segment.address));
        for history in histories {
            let history = history.into_iter().map(|(mut event, pool, labels)| {
                let mut details = EventDetails::default();
                (details.pool, details.compile_context) = (pool, labels[0].as_deref());
                details.user_metadata = labels[1].as_deref();
                details.internal_metadata = labels[2].as_deref();
                details.unknown_action = labels[2].as_deref().filter(|_| event.action == Action::Snapshot);
                event.details = snapshot.details.intern(details);
                event
            });
            snapshot.histories.push(history.collect());
        }
        let mark = |(device, time, name, stage)| Annotation::new(DeviceId(device), time, name, stage);
        snapshot.annotations = marks.into_iter().map(mark).collect();
        (snapshot.settings, snapshot.notes) = (settings, notes);
        snapshot
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn what_is_written_is_read_back(snapshot in snapshot()) {
        assert_same(&read(pickled(&snapshot)), &snapshot, "round trip");
    }

    #[test]
    fn an_altered_file_is_refused_or_read_as_something_writable(
        changes in vec((any::<Index>(), select(&b"(}]01aeus.hjq\x94\x85\x86tld2NK\x8a\0\xff"[..])), 1..4),
    ) {
        let mut file = sample_pickle("cudnn_benchmark.default");
        for (index, byte) in changes {
            *index.get_mut(&mut file) = byte;
        }
        match vramsim_traces::read(file.as_slice(), |_| {}) {
            Ok(snapshot) => assert_same(&read(pickled(&snapshot)), &snapshot, "altered"),
            Err(error) => assert_says(&error.to_string(), "snapshot"),
        }
    }
}

#[test]
fn a_snapshot_that_cannot_be_written_is_refused() {
    let mut snapshot = read(SMALL_JSON);
    assert!(vramsim_traces::write(&snapshot, &mut [0; 20][..]).is_err(), "the disk is full");
    snapshot.notes.insert("action".into(), Note::Flag(true));
    let error = vramsim_traces::write(&snapshot, Vec::new()).unwrap_err();
    assert_says(&error.to_string(), "a note cannot be named `action`");
}
