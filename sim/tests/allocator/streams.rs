//! Frees that wait for other streams, outside and inside captures.

use vramsim_core::device::{Access, AccessKind, CurrentDevice, DeviceApi, Workbench};
use vramsim_core::{BlockState, DeviceStream, PoolOptions};
use vramsim_sim::{Call, Resources};

use crate::rig::{Block, GPU, MAIN, MIB, OTHER_GPU, Rig};

fn write(rig: &Rig, stream: DeviceStream, block: &Block) {
    let access = Access { address: block.address(), size_bytes: 512, kind: AccessKind::Write };
    rig.sim.launch(stream.stream, &[access]).unwrap();
}

fn join(rig: &Rig, waiter: DeviceStream, other: DeviceStream) {
    let event = rig.sim.create_event().unwrap();
    rig.sim.record_event(event, other.stream).unwrap();
    rig.sim.stream_wait_event(waiter.stream, event).unwrap();
}

#[test]
fn a_block_is_reused_only_once_every_recorded_stream_has_finished() {
    let rig = Rig::new("");
    let ([first, second], block) = ([rig.stream(), rig.stream()], rig.mib(30));
    let address = block.address();
    rig.sim.hold_stream(first.stream).unwrap();
    block.record_stream(first).unwrap();
    rig.free_while_used(block, second);
    assert_eq!(rig.allocator.segments(GPU).unwrap()[0].blocks[0].state, BlockState::PendingFree);

    rig.sim.finish_stream(second).unwrap();
    let meanwhile = rig.mib(30);
    assert_ne!(meanwhile.address(), address);
    rig.sim.finish_stream(first).unwrap();
    assert_eq!(rig.pending(), 1, "nothing polls in the background");
    assert_eq!(rig.mib(30).address(), address);
}

#[test]
fn a_blocks_own_stream_is_ignored() {
    let rig = Rig::new("");
    rig.free_while_used(rig.mib(30), MAIN);
    assert_eq!((rig.pending(), rig.sim.call_count_of(Call::CreateEvent)), (0, 0));
}

#[test]
fn an_address_inside_a_block_records_the_block() {
    let rig = Rig::new("");
    let (raw, side) = (rig.allocator.raw(), rig.stream());
    let [low, high] = [rig.mib(4), rig.mib(4)];
    assert!(raw.record_stream(GPU, high.address() + 4 * MIB, side).is_err());
    raw.record_stream(GPU, high.address() + 4 * MIB - 1, side).unwrap();
    drop(low);
    assert_eq!(rig.pending(), 0);
    drop(high);
    assert_eq!(rig.pending(), 1);
}

#[test]
fn a_flush_waits_for_pending_frees_but_does_not_search_again() {
    let rig = Rig::new("").limited(20);
    let _pin = rig.mib(2);
    rig.free_while_used(rig.mib(18), rig.stream());
    rig.oom(18);
    assert_eq!(rig.mib(18).size_bytes(), 18 * MIB);
}

#[test]
fn events_are_reused_on_their_own_device_and_go_back_with_the_cache() {
    let rig = Rig::new("");
    for user in [rig.stream(), OTHER_GPU.default_stream(), rig.stream(), OTHER_GPU.default_stream()]
    {
        let block = rig.mib(2);
        block.record_stream(user).unwrap();
        drop(block);
        rig.allocator.poll_frees(GPU).unwrap();
    }
    assert_eq!((rig.pending(), rig.sim.call_count_of(Call::CreateEvent)), (0, 2));
    assert_eq!(rig.sim.current_device(), Ok(CurrentDevice::Device(GPU)));
    rig.allocator.empty_cache().unwrap();
    assert_eq!(rig.sim.resources(), Resources::default());
}

#[test]
fn work_on_a_destroyed_stream_is_waited_for_only_in_a_flush() {
    let rig = Rig::new("");
    let (side, block) = (rig.stream(), rig.mib(2));
    block.record_stream(side).unwrap();
    rig.sim.destroy_stream(side.stream).unwrap();
    drop(block);
    drop(rig.mib(2));
    assert_eq!((rig.pending(), rig.sim.call_count_of(Call::SynchronizeDevice)), (1, 0));
    rig.allocator.empty_cache().unwrap();
    assert_eq!((rig.pending(), rig.reserved_mib()), (0, 0));
}

#[test]
fn a_free_inside_a_scope_still_waits_for_real_work_afterwards() {
    let rig = Rig::new("");
    let (side, pool) = (rig.stream(), rig.pool(PoolOptions::default()));
    let scope = pool.enter(GPU).unwrap();
    rig.free_while_used(rig.mib(2), side);
    assert_eq!(rig.sim.call_count_of(Call::RecordEvent), 0);
    drop(scope);
    rig.allocator.poll_frees(GPU).unwrap();
    assert_eq!(rig.pending(), 1);
    rig.sim.finish_stream(side).unwrap();
    rig.allocator.poll_frees(GPU).unwrap();
    assert_eq!(rig.pending(), 0);
}

/// In one capture, frees a block that a forked stream used, and says whether a request gets it
/// back before and after that stream is joined.
fn reused_in_capture(conf: &str, was_used_before: bool) -> [bool; 2] {
    let rig = Rig::new(conf);
    let ([origin, side], pool) = ([rig.stream(), rig.stream()], rig.pool(PoolOptions::default()));
    let scope = pool.enter(GPU).unwrap();
    let block = rig.mib_on(origin, 30);
    drop(scope);
    if was_used_before {
        rig.sim.hold_stream(side.stream).unwrap();
        block.record_stream(side).unwrap();
    }
    rig.sim.begin_capture(origin.stream).unwrap();
    let scope = pool.enter_capture(origin).unwrap();
    write(&rig, origin, &block);
    join(&rig, side, origin);
    write(&rig, side, &block);
    block.record_stream(side).unwrap();
    let address = block.address();
    drop(block);

    let before = rig.mib_on(origin, 30);
    join(&rig, origin, side);
    let after = rig.mib_on(origin, 30);
    rig.sim.end_capture(origin.stream).unwrap();
    drop(scope);
    rig.allocator.poll_frees(GPU).unwrap();
    assert_eq!(
        rig.pending(),
        u64::from(was_used_before),
        "only work outside the capture needs an event"
    );
    [before, after].map(|block| block.address() == address)
}

#[test]
fn a_capture_reuses_a_shared_block_only_when_asked_to_and_after_the_join() {
    let reuse = "graph_capture_record_stream_reuse:True";
    assert_eq!(reused_in_capture("", false), [false, false]);
    assert_eq!(reused_in_capture(reuse, false), [false, true]);
    assert_eq!(reused_in_capture(reuse, true), [false, false]);
}
