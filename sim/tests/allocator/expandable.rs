//! Segments that grow and shrink a page at a time.

use vramsim_core::{PoolOptions, Refusal, Settings, Warning};
use vramsim_sim::SimDevice;
use vramsim_sim::{Call, Resources};

use crate::rig::{GPU, MIB, Rig};

const ON: &str = "expandable_segments:True";

#[test]
fn blocks_follow_each_other_across_pages() {
    let rig = Rig::new(ON);
    let blocks = [rig.mib(15), rig.mib(30), rig.mib(16), rig.bytes(1)];
    assert_eq!(rig.traffic(), "+20 +40 +20 +2");
    assert_eq!([1, 2].map(|index| (blocks[index].address() - blocks[0].address()) / MIB), [15, 45]);
    let stats = rig.stats();
    assert_eq!(
        (stats.segment.all.peak, stats.inactive_split.all.peak, stats.num_device_alloc),
        (0, 0, 4)
    );
}

#[test]
fn a_hole_is_preferred_to_a_tail_that_could_grow() {
    let rig = Rig::new(ON);
    let [hole, _pin] = [rig.mib(10), rig.mib(6)];
    let address = hole.address();
    drop(hole);
    assert_eq!(rig.mib(3).address(), address);
}

#[test]
fn only_the_whole_pages_inside_a_free_block_are_unmapped_and_mapped_again() {
    let rig = Rig::new(ON);
    let [low, middle, _high] = [15, 50, 35].map(|size| rig.mib(size));
    drop(middle);
    rig.events();
    rig.allocator.empty_cache().unwrap();
    assert_eq!(rig.traffic(), "-40");
    let runs = rig.allocator.segments(GPU).unwrap();
    let runs: Vec<_> = runs
        .iter()
        .map(|run| ((run.address - low.address()) / MIB, run.size_bytes / MIB))
        .collect();
    assert_eq!(runs, [(0, 20), (60, 40)]);

    assert_eq!(rig.mib(50).address(), low.address() + 15 * MIB);
    assert_eq!(rig.traffic(), "+40");
}

#[test]
fn a_gap_that_is_too_short_is_passed_over() {
    let rig = Rig::new(ON);
    let [gap, pin] = [40, 20].map(|size| rig.mib(size));
    drop(gap);
    rig.allocator.empty_cache().unwrap();
    assert_eq!(rig.bytes(40 * MIB + 1).address(), pin.address() + 20 * MIB);
}

#[test]
fn an_emptied_range_goes_back_to_the_driver() {
    let rig = Rig::new(ON);
    let [low, middle, high] = [20, 20, 20].map(|size| rig.mib(size));
    for block in [low, high, middle] {
        drop(block);
        rig.allocator.empty_cache().unwrap();
    }
    assert_eq!(rig.sim.resources(), Resources::default());
}

#[test]
fn a_full_range_is_followed_by_another() {
    let rig = Rig::new(ON);
    let [gap, _pin] = [500, 20].map(|size| rig.mib(size));
    drop(gap);
    rig.allocator.empty_cache().unwrap();
    drop(rig.mib(620));
    assert_eq!(
        rig.sim.call_count_of(Call::ReserveAddresses),
        1,
        "a range is an eighth larger than the device"
    );
    rig.allocator.empty_cache().unwrap();
    let _block = rig.mib(700);
    assert_eq!(rig.sim.call_count_of(Call::ReserveAddresses), 2);
}

#[test]
fn the_limit_is_tested_with_a_plain_segments_size() {
    let rig = Rig::new(ON).limited(12);
    let _block = rig.mib(12);
    assert_eq!(rig.reserved_mib(), 20);

    let rig = Rig::new(ON).limited(40);
    let _block = rig.mib(2);
    assert_eq!(rig.oom(30).refusal, Refusal::Limit);
}

#[test]
fn a_failed_mapping_leaves_nothing_behind() {
    let rig = Rig::new(ON);
    assert_eq!(rig.oom(1010).refusal, Refusal::Driver);
    let pages_tried = rig.sim.call_count_of(Call::CreatePhysical);
    assert_eq!(rig.oom(2000).refusal, Refusal::Driver);
    assert_eq!((rig.traffic().as_str(), rig.sim.resources()), ("oom oom", Resources::default()));
    assert_eq!(rig.sim.call_count_of(Call::CreatePhysical), pages_tried);
}

#[test]
fn with_the_setting_off_again_expandable_blocks_are_skipped() {
    let rig = Rig::new("");
    let plain = rig.mib(60).address();
    let held = rig.mib(60);
    rig.allocator.merge_settings(ON).unwrap();
    rig.cache([40]);
    drop(held);
    rig.allocator.merge_settings("expandable_segments:False").unwrap();
    assert_eq!(rig.mib(30).address(), plain);
}

#[test]
fn a_device_without_virtual_memory_gets_plain_segments_and_a_warning() {
    let rig =
        Rig::on(SimDevice::builder().virtual_memory(false).build(), Settings::parse(ON).unwrap());
    let _block = rig.mib(30);
    assert_eq!(rig.traffic(), "+30");
    assert_eq!(rig.allocator.warnings(GPU), Ok(vec![Warning::NoVirtualMemory]));
    assert_eq!(Rig::new(ON).allocator.warnings(GPU), Ok(vec![]));
}

#[test]
fn a_hole_that_reaches_no_less_far_is_not_preferred() {
    let rig = Rig::new(ON);
    let [_low, growable, _middle, hole, _high] = [16, 24, 20, 24, 16].map(|size| rig.mib(size));
    let address = growable.address();
    drop(growable);
    rig.allocator.empty_cache().unwrap();
    drop(hole);
    assert_eq!(rig.mib(3).address(), address);
}

#[test]
fn expandable_memory_is_never_borrowed() {
    let rig = Rig::new(ON).limited(60);
    let lender = rig.pool(PoolOptions::default().use_on_oom(true));
    drop(rig.mib_in(&lender, 60));
    assert_eq!(rig.oom(20).breakdown.other_pools_bytes, 60 * MIB);
}
