//! The `compact` back end over long runs.

use oorandom::Rand32;
use vramsim_core::device::{CurrentDevice, DeviceApi, Workbench};
use vramsim_core::{PoolOptions, Settings, Stream, Warning};
use vramsim_sim::Call;
use vramsim_sim::SimDevice;

use crate::rig::{GPU, MIB, Rig};

fn on_a_large_device(conf: &str) -> Rig {
    let sim = SimDevice::builder().build();
    sim.set_current_device(CurrentDevice::Device(GPU)).unwrap();
    let rig = Rig::on(sim, Settings::parse(&format!("backend:compact,{conf}")).unwrap());
    rig.allocator.record_history(GPU, 0).unwrap();
    rig
}

/// Replaces random blocks of wildly different sizes, and calls `watch` after each.
fn churn(rig: &Rig, steps: u32, mut watch: impl FnMut()) {
    let (mut random, mut live) = (Rand32::new(1), [const { None }; 24]);
    for _ in 0..steps {
        let size_bytes = u64::from(random.rand_range(512..1024)) << random.rand_range(8..19);
        live[random.rand_range(0..24) as usize] = Some(rig.bytes(size_bytes));
        watch();
    }
}

#[test]
fn mappings_and_addresses_stay_bounded() {
    let rig = on_a_large_device("");
    churn(&rig, 20_000, || {
        let held = rig.sim.resources();
        assert!(held.mappings <= 4 * held.handles + 64 && held.ranges <= 2, "{held:?}");
    });
    assert!(rig.sim.call_count_of(Call::Unmap) > 0, "the run never met the bound");
    assert_eq!(rig.sim.call_count_of(Call::SynchronizeDevice), 0);
}

#[test]
fn old_mappings_outlive_a_stream_that_is_behind_and_still_stay_bounded() {
    let rig = on_a_large_device("");
    rig.sim.hold_stream(Stream::DEFAULT).unwrap();
    churn(&rig, 20_000, || {
        let [unmaps, waits] =
            [Call::Unmap, Call::SynchronizeDevice].map(|call| rig.sim.call_count_of(call));
        assert!(unmaps == 0 || waits > 0);
        let held = rig.sim.resources();
        assert!(held.mappings <= 5 * held.handles + 64, "{held:?}");
    });
    assert_eq!(rig.stats().num_sync_all_streams, 1);
}

#[test]
fn a_pool_that_never_splits_hands_out_no_more_than_one_earlier_request() {
    let rig = on_a_large_device("");
    let pool = rig.pool(PoolOptions::default().no_split(true));
    drop([(); 10].map(|()| rig.mib_in(&pool, 40)));
    assert_eq!(rig.mib_in(&pool, 12).size_bytes(), 40 * MIB);
}

#[test]
fn slack_trades_memory_for_mappings() {
    let [(tight_bytes, tight_maps), (loose_bytes, loose_maps)] = ["0", "0.5"].map(|slack| {
        let rig = on_a_large_device(&format!("slack_fraction:{slack}"));
        churn(&rig, 3000, || {});
        (rig.stats().reserved_bytes.all.peak, rig.sim.call_count_of(Call::Map))
    });
    assert!(tight_bytes < loose_bytes && loose_maps < tight_maps / 2, "{loose_maps} {tight_maps}");
}

#[test]
fn slack_gives_way_when_the_device_has_no_room() {
    let rig = on_a_large_device("slack_fraction:1");
    let (hole, _fence) = (rig.mib(400), rig.mib(4));
    drop(hole);
    rig.sim.set_outside_bytes(GPU, (80 << 30) - 500 * MIB);
    let _large = rig.mib(480);
    assert_eq!((rig.reserved_mib(), rig.stats().num_alloc_retries), (484, 0));
}

#[test]
fn pages_get_smaller_under_pressure() {
    let rig = on_a_large_device("");
    let _first = rig.mib(6);
    assert_eq!(rig.reserved_mib(), 8);
    rig.sim.set_outside_bytes(GPU, (80 << 30) - 14 * MIB);
    let _second = rig.bytes(512);
    let _third = rig.mib_on(rig.stream(), 2);
    assert_eq!(rig.reserved_mib(), 14);
}

#[test]
fn its_settings_warn_under_another_back_end_and_guard_mode_cannot_change() {
    let warnings = Rig::new("guard_blocks:True").allocator.warnings(GPU);
    assert_eq!(warnings, Ok(vec![Warning::NeedsCompact { key: "guard_blocks" }]));
    assert!(on_a_large_device("").allocator.merge_settings("guard_blocks:True").is_err());
}

#[test]
fn a_page_enters_a_private_pool_only_once_its_last_work_has_finished() {
    let rig = on_a_large_device("");
    let (block, event) = (rig.mib(64), rig.sim.create_event().unwrap());
    rig.sim.hold_stream(Stream::DEFAULT).unwrap();
    rig.sim.record_event(event, Stream::DEFAULT).unwrap();
    drop(block);
    let _pooled = rig.mib_in(&rig.pool(PoolOptions::default()), 64);
    assert_eq!((rig.reserved_mib(), rig.sim.query_event(event)), (64, Ok(true)));
}

#[test]
fn larger_pages_trade_memory_for_mappings() {
    let [(small_bytes, small_maps), (large_bytes, large_maps)] = [2, 32].map(|size_mib| {
        let rig = on_a_large_device(&format!("page_size_mb:{size_mib}"));
        churn(&rig, 1000, || {});
        (rig.stats().reserved_bytes.all.peak, rig.sim.call_count_of(Call::Map))
    });
    assert!(small_bytes < large_bytes && large_maps < small_maps / 8, "{large_maps} {small_maps}");
}

#[test]
fn one_wait_brings_back_all_the_pages_that_a_stream_lost() {
    let rig = on_a_large_device("");
    let side = rig.stream();
    let upload = || drop([(); 3].map(|()| rig.mib_on(side, 40)));
    upload();
    let _small = rig.mib(4);
    drop(rig.mib(116));
    let counts = || [Call::StreamWaitEvent, Call::Map].map(|call| rig.sim.call_count_of(call));
    let [waits, maps] = counts();
    drop([(); 2].map(|()| rig.mib_on(side, 40)));
    assert_eq!(counts(), [waits + 1, maps]);
    assert_eq!(rig.reserved_mib(), 120);
}

#[test]
fn near_the_bound_a_block_uses_up_a_sliver() {
    // Takes 816 MiB, and leaves a hole of 6 MiB with no sliver and a sliver of 1 MiB at the top.
    let address_of_next = |rig: &Rig| {
        let [_low, hole, top] = [400, 6, 401].map(|size_mib| rig.mib(size_mib));
        drop(rig.mib(8));
        let starts = (hole.address(), top.address() + top.size_bytes());
        drop(hole);
        (rig.mib(5).address(), starts)
    };
    let (roomy, (hole, _)) = address_of_next(&Rig::new("backend:compact"));
    assert_eq!(roomy, hole);
    let (cramped, (_, top)) = address_of_next(&Rig::new("backend:compact").limited(816));
    assert_eq!(cramped, top);

    // Another process's memory is as much a bound as a limit is.
    let rig = Rig::new("backend:compact");
    rig.sim.allocate(184 * MIB).unwrap();
    let (crowded, (_, top)) = address_of_next(&rig);
    assert_eq!(crowded, top);
}

#[test]
fn a_stream_that_may_have_vanished_is_not_named() {
    let rig = on_a_large_device("");
    let borrowed = rig.stream();
    rig.sim.mark_as_borrowed(borrowed.stream);
    drop(rig.mib_on(borrowed, 40));
    let _fresh = rig.mib(40);
    let counts =
        [Call::RecordEvent, Call::SynchronizeDevice].map(|call| rig.sim.call_count_of(call));
    assert_eq!((counts, rig.reserved_mib()), ([0, 0], 80));
}

#[test]
fn a_guarded_blocks_padding_is_part_of_an_ooms_breakdown() {
    let rig = Rig::new("backend:compact,guard_blocks:True").limited(10);
    let _blocks = [rig.bytes(1), rig.mib(3)];
    assert_eq!(rig.oom(6).breakdown.reserved_bytes(), 6 * MIB);
}
