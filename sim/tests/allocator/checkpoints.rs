//! Restoring a pool, and rebuilding segments from a description.

use vramsim_core::{Action, BlockInfo, BlockState, Error, PoolOptions, SegmentInfo, SizeClass};
use vramsim_sim::Resources;

use crate::rig::{GPU, MIB, Rig};

fn described(address_mib: u64, blocks_mib: &[(u64, BlockState)]) -> SegmentInfo {
    let mut segment = SegmentInfo::new(GPU, address_mib * MIB, 0, SizeClass::Large);
    for &(size_mib, state) in blocks_mib {
        segment.blocks.push(BlockInfo::new(
            segment.address + segment.size_bytes,
            size_mib * MIB,
            state,
        ));
        segment.size_bytes += size_mib * MIB;
    }
    segment
}

#[test]
fn a_restore_brings_back_the_saved_blocks_and_makes_newer_handles_stale() {
    for conf in ["", "expandable_segments:True"] {
        let rig = Rig::new(conf);
        let (raw, pool, _outside) =
            (rig.allocator.raw(), rig.pool(PoolOptions::default()), rig.mib(2));
        let [first, second] = [4, 6].map(|size| rig.mib_in(&pool, size));
        drop(first);
        let (saved, address) = (raw.checkpoint_pool(GPU, pool.id()).unwrap(), second.address());
        drop(second);
        let newer = rig.mib_in(&pool, 8);
        rig.events();

        raw.restore_pool(GPU, pool.id(), &saved).unwrap();

        assert_eq!(raw.checkpoint_pool(GPU, pool.id()).unwrap(), saved);
        let events = rig.events().into_iter().filter(|event| event.action != Action::FreeCompleted);
        let signed = |event: vramsim_core::Event| {
            (event.size_bytes / MIB) as i64 * if event.action == Action::Alloc { 1 } else { -1 }
        };
        assert_eq!(events.map(signed).collect::<Vec<_>>(), [-8, 4, 6, 10, -4, -10]);
        assert_eq!(newer.is_stale(), Ok(true));
        assert_eq!(raw.free(GPU, address), Ok(()));
    }
}

#[test]
fn a_restore_that_cannot_work_changes_nothing() {
    let rig = Rig::new("");
    let (raw, pool) = (rig.allocator.raw(), rig.pool(PoolOptions::default()));
    let block = rig.mib_in(&pool, 20);
    let (saved, start_mib) = (raw.checkpoint_pool(GPU, pool.id()).unwrap(), block.address() / MIB);
    let free = |address_mib, size_mib| described(address_mib, &[(size_mib, BlockState::Free)]);
    let mut misaligned = free(start_mib, 4);
    (misaligned.address, misaligned.blocks[0].address) = (block.address() + 1, block.address() + 1);
    let changed = |change: fn(&mut SegmentInfo)| {
        let mut segment = saved[0].clone();
        change(&mut segment);
        vec![segment]
    };
    for (checkpoint, expected) in [
        (vec![free(start_mib, 22)], "no longer part"),
        (vec![free(start_mib - 2, 4)], "no longer part"),
        (vec![free(start_mib + 8, 4), free(start_mib, 10)], "overlaps"),
        (vec![misaligned], "no longer part"),
        (changed(|segment| segment.blocks.clear()), "not tiled"),
        (changed(|segment| segment.blocks[0].address += 512), "not tiled"),
        (changed(|segment| segment.blocks[0].requested_bytes += 1), "not tiled"),
        (changed(|segment| segment.size_bytes -= 512), "not tiled"),
        (
            changed(|segment| {
                (
                    segment.size_bytes,
                    segment.blocks[0].size_bytes,
                    segment.blocks[0].requested_bytes,
                ) = (100, 100, 1)
            }),
            "not tiled",
        ),
    ] {
        let error = raw.restore_pool(GPU, pool.id(), &checkpoint).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
    block.record_stream(rig.stream()).unwrap();
    assert_eq!(
        raw.restore_pool(GPU, pool.id(), &saved),
        Err(Error::BlockInUse { address: block.address() })
    );
    assert_eq!(block.is_stale(), Ok(false));
}

#[test]
fn a_rebuilt_segment_behaves_as_if_it_had_grown_that_way() {
    let rig = Rig::new("");
    let layout = [
        (4, BlockState::Free),
        (6, BlockState::Allocated),
        (8, BlockState::Free),
        (2, BlockState::PendingFree),
    ];
    let base =
        rig.allocator.raw().rebuild_segment(GPU, 64 * MIB, &[described(64, &layout)]).unwrap();
    let stats = rig.stats();
    assert_eq!(
        (stats.allocated_bytes.all.current, stats.inactive_split_bytes.all.current),
        (8 * MIB, 12 * MIB)
    );
    assert_eq!([3, 5].map(|size| (rig.mib(size).address() - base) / MIB), [0, 10]);
}

#[test]
fn a_rebuilt_expandable_segment_keeps_its_gaps() {
    let rig = Rig::new("expandable_segments:True");
    let run = |address_mib, size_mib| {
        let mut run = described(address_mib, &[(size_mib, BlockState::Allocated)]);
        run.is_expandable = true;
        run
    };
    let rebuild = |runs: &[SegmentInfo]| rig.allocator.raw().rebuild_segment(GPU, 64 * MIB, runs);
    for bad in [
        &[run(74, 20)][..],
        &[run(64, 30)],
        &[run(44, 20)],
        &[run(1184, 40)],
        &[],
        &[described(84, &[(20, BlockState::Free)])],
    ] {
        assert!(matches!(rebuild(bad), Err(Error::BadLayout { .. })), "{bad:?}");
    }
    rig.allocator.empty_cache().unwrap();
    assert_eq!(rig.sim.resources(), Resources::default());

    let base = rebuild(&[run(84, 20), run(144, 40)]).unwrap();
    let runs = rig.allocator.segments(GPU).unwrap();
    assert_eq!(runs.iter().map(|run| (run.address - base) / MIB).collect::<Vec<_>>(), [20, 80]);
    assert_eq!(
        [40, 20].map(|size| rig.mib(size)).map(|block| (block.address() - base) / MIB),
        [40, 0]
    );
}

#[test]
fn a_duplicate_goes_its_own_way() {
    let rig = Rig::new("");
    let held = rig.mib(4);
    let copy = rig.allocator.raw().duplicate_onto(rig.sim.duplicate()).unwrap();
    copy.raw().free(GPU, held.address()).unwrap();
    copy.empty_cache().unwrap();
    assert_eq!(
        (copy.driver().used_bytes(GPU), rig.sim.used_bytes(GPU), held.is_stale()),
        (0, 20 * MIB, Ok(false))
    );
}
