//! The `compact` back end over long runs.

use std::sync::{Arc, Mutex};

use oorandom::Rand32;
use vramsim_core::device::{CurrentDevice, DeviceApi, Workbench};
use vramsim_core::{
    Action, Error, Event, Observer, PoolOptions, Request, Settings, Stream, Warning,
};
use vramsim_sim::Call;
use vramsim_sim::SimDevice;

use crate::rig::{GPU, MAIN, MIB, Rig};

fn on_a_large_device(conf: &str) -> Rig {
    on(SimDevice::builder().build(), conf)
}

/// A large device whose program may use a block on a stream that it does not declare.
fn under_pytorch() -> Rig {
    on(SimDevice::builder().undeclared_uses(true).build(), "")
}

/// The waits of the host, and those of a stream.
fn waits(rig: &Rig) -> [u64; 2] {
    let host = [Call::SynchronizeDevice, Call::SynchronizeStream, Call::SynchronizeEvent];
    let count = |call| rig.sim.call_count_of(call);
    [host.map(count).iter().sum(), count(Call::StreamWaitEvent)]
}

fn on(sim: SimDevice, conf: &str) -> Rig {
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
        let held = rig.sim.resources();
        assert!(held.mappings <= 6 * held.handles + 4096, "{held:?}");
    });
    assert_eq!((waits(&rig), rig.sim.call_count_of(Call::Unmap)), ([0, 0], 0));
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
fn private_pools_and_a_switched_default_pool_get_plain_segments() {
    let rig = on_a_large_device("");
    let is_plain = |address| rig.allocator.raw().backing(GPU, address).unwrap().pages.is_empty();
    let pool = rig.pool(PoolOptions::default());
    assert!(!is_plain(rig.mib(64).address()));
    assert!(is_plain(rig.mib_in(&pool, 8).address()));
    rig.allocator.merge_settings("expandable_segments:False").unwrap();
    let plain = rig.mib(64);
    assert!(is_plain(plain.address()));
    rig.allocator.merge_settings("expandable_segments:True").unwrap();
    assert!(!is_plain(rig.mib(64).address()));
}

#[test]
fn a_block_can_be_taken_at_a_free_address_of_its_own_pool_and_stream() {
    let rig = on_a_large_device("");
    let (raw, request) = (rig.allocator.raw(), Request::new(4 * MIB, MAIN));
    let start = rig.mib(64).address();
    let middle = start + 8 * MIB + 512;
    assert_eq!(raw.allocate_at(request, middle).unwrap().address, middle);
    for address in [middle, middle - MIB, start + 1, start + 62 * MIB, 0, u64::MAX] {
        let refused = Error::AddressNotFree { address, size_bytes: 4 * MIB };
        assert_eq!(raw.allocate_at(request, address), Err(refused));
    }
    assert_eq!(rig.mib(8).address(), start);
}

#[test]
fn an_observer_hears_of_a_release_before_the_driver_does() {
    #[derive(Debug)]
    struct Tracker(SimDevice, Mutex<Vec<u64>>);
    impl Observer for Tracker {
        fn observe(&self, event: &Event) {
            if event.action == Action::SegmentFree {
                self.1.lock().unwrap().push(self.0.call_count_of(Call::Free));
            }
        }
    }
    let rig = on_a_large_device("expandable_segments:False");
    let tracker = Arc::new(Tracker(rig.sim.clone(), Mutex::default()));
    rig.allocator.raw().observe(GPU, tracker.clone()).unwrap();
    drop(rig.mib(64));
    rig.allocator.empty_cache().unwrap();
    assert_eq!(*tracker.1.lock().unwrap(), [0]);
    assert_eq!(rig.sim.call_count_of(Call::Free), 1);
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
fn another_streams_pages_are_taken_once_a_poll_finds_it_idle() {
    let rig = on_a_large_device("");
    drop(rig.mib_on(rig.stream(), 40));
    let _taken = rig.mib(40);
    assert_eq!((rig.reserved_mib(), waits(&rig)), (40, [0, 0]));
}

#[test]
fn under_pytorch_they_are_taken_only_by_a_refused_request_and_behind_one_wait() {
    let rig = under_pytorch().limited(120);
    drop(rig.mib_on(rig.stream(), 80));
    let _grown = rig.mib(40);
    assert_eq!((rig.reserved_mib(), waits(&rig)), (120, [0, 0]));
    assert_eq!(rig.sim.call_count_of(Call::RecordDeviceEvent), 0);
    let _taken = [rig.mib(40), rig.mib(40)];
    assert_eq!((rig.reserved_mib(), waits(&rig)), (120, [0, 1]));
}

#[test]
fn an_earlier_refusal_allows_no_later_wait() {
    let rig = under_pytorch().limited(200);
    rig.oom(300);
    let before = waits(&rig);
    drop(rig.mib_on(rig.stream(), 80));
    let _grown = rig.mib(80);
    assert_eq!((rig.reserved_mib(), waits(&rig)), (160, before));
}

#[test]
fn near_the_bound_blocks_use_the_free_ends_of_pages() {
    // Each hole is less than a page, and lies in one that has a live block.
    let fill = |rig: &Rig| {
        let pairs = [(); 40].map(|()| (rig.bytes(5 * MIB / 2), rig.bytes(3 * MIB / 2)));
        let _kept = pairs.map(|(kept, _)| kept);
        let _more = [(); 9].map(|()| rig.bytes(7 * MIB / 2));
        rig.reserved_mib()
    };
    let roomy_mib = fill(&Rig::new("backend:compact"));
    assert!(roomy_mib > 180, "{roomy_mib}");
    let cramped = Rig::new("backend:compact").limited(180);
    assert!(fill(&cramped) <= 180);
    assert_eq!(waits(&cramped), [0, 0]);

    // Another process's memory is as much a bound as a limit is.
    let crowded = Rig::new("backend:compact");
    crowded.sim.allocate(820 * MIB).unwrap();
    assert!(fill(&crowded) <= 180);
}

/// Trains 32 experts whose shares of the rows never repeat. Returns whether all requests were served.
fn train_experts(rig: &Rig, seed: u64, steps: u32) -> bool {
    let mut random = Rand32::new(seed);
    let take = |size_bytes| rig.allocator.allocate(size_bytes, MAIN).ok();
    let _state = take(1728 * MIB);
    let mut step = || {
        let mut saved = Vec::new();
        for _layer in 0..4 {
            let mut cuts = [0; 9].map(|_| u64::from(random.rand_range(1..16384)));
            (cuts[0], cuts[1]) = (0, 16384);
            cuts.sort_unstable();
            let mut outputs = Vec::new();
            for rows in cuts.windows(2).map(|pair| pair[1] - pair[0]) {
                for size_bytes in [9 * MIB / 2, rows * 1536, rows * 6144, rows * 6144, 9 * MIB / 2]
                {
                    saved.push(take(size_bytes)?);
                }
                outputs.push(take(rows * 1536)?);
            }
            saved.push(take(48 * MIB)?);
        }
        drop([take(48 * MIB)?, take(48 * MIB)?, take(48 * MIB)?]);
        let mut gradients = Vec::new();
        while !saved.is_empty() {
            let _brief = take(9 * MIB / 2)?;
            gradients.push(take(9 * MIB)?);
            saved.truncate(saved.len().saturating_sub(3));
        }
        Some(())
    };
    (0..steps).all(|_| step().is_some())
}

#[test]
fn at_the_bound_on_old_mappings_a_job_near_its_limit_still_uses_the_ends_of_pages() {
    for seed in 0..2 {
        let roomy = under_pytorch();
        assert!(train_experts(&roomy, seed, 1));
        let limit_mib = roomy.stats().requested_bytes.all.peak / MIB * 1015 / 1000;
        assert!(train_experts(&under_pytorch().limited(limit_mib), seed, 40), "seed {seed}");
    }
}

#[test]
fn a_job_that_flushes_in_every_step_gets_larger_pages() {
    let rig = under_pytorch();
    let pages_of_step = |_| {
        let before = rig.sim.call_count_of(Call::CreatePhysical);
        drop([(); 200].map(|()| rig.mib(50)));
        rig.allocator.empty_cache().unwrap();
        rig.sim.call_count_of(Call::CreatePhysical) - before
    };
    let [first, second, .., last] = std::array::from_fn::<_, 5, _>(pages_of_step);
    assert!(second >= first / 2 && last < first / 16, "{first} {second} {last}");
    assert!(rig.stats().reserved_bytes.all.peak <= 10_200 * MIB);
}

/// Takes 200 blocks of 64 MiB, with or without a free between them, and counts the pages.
fn pages_to_grow(rig: &Rig, frees: bool) -> u64 {
    let _kept = [(); 200].map(|()| {
        drop(frees.then(|| rig.bytes(512)));
        rig.mib(64)
    });
    rig.sim.call_count_of(Call::CreatePhysical)
}

#[test]
fn a_job_that_grows_between_frees_gets_larger_pages_where_there_is_room() {
    // 96 blocks make the first 6 GiB, and then the small block's page stays where it is.
    assert_eq!(pages_to_grow(&under_pytorch(), true), 1 + 96 * 16 + 104 * 4);
    assert_eq!(pages_to_grow(&under_pytorch(), false), 200 * 16);
    assert_eq!(pages_to_grow(&under_pytorch().limited(24 << 10), true), 200 * 16);
    assert_eq!(pages_to_grow(&on_a_large_device("page_size_mb:4"), true), 200 * 16);
}

/// Twelve steps of 160 layers, whose optimizer makes many blocks of about a large page.
fn train_with_adam(rig: &Rig) -> Option<()> {
    let take = |size_kib: u64| rig.allocator.allocate(size_kib << 10, MAIN).ok();
    let per_weight = || [4608, 13824, 18432, 18432].into_iter().cycle().take(640);
    let mut state: Vec<_> = per_weight().map(take).collect::<Option<_>>()?;
    for step in 0..12 {
        let mut saved = Vec::new();
        for _layer in 0..160 {
            let brief = take(49152)?;
            for size_kib in [4608, 12288, 49152, 32, 49152] {
                saved.push(take(size_kib)?);
            }
            drop(brief);
            saved.push(take(24576)?);
        }
        drop([take(800_000)?, take(1_600_000)?, take(1_600_000)?]);
        let mut gradients = Vec::new();
        for size_kib in per_weight() {
            let _brief = take(49152)?;
            gradients.push(take(size_kib)?);
            saved.pop();
        }
        saved.clear();
        for size_kib in per_weight().chain(per_weight()).filter(|_| step == 0) {
            state.push(take(size_kib)?);
        }
        per_weight().map(take).collect::<Option<Vec<_>>>()?;
    }
    Some(())
}

#[test]
fn a_job_in_large_pages_runs_close_to_its_limit() {
    let roomy = under_pytorch();
    train_with_adam(&roomy).unwrap();
    let limit_mib = roomy.stats().requested_bytes.all.peak / MIB * 1015 / 1000;
    assert!(limit_mib > 32 << 10 && train_with_adam(&under_pytorch().limited(limit_mib)).is_some());
}

#[test]
fn idle_pages_of_either_size_serve_before_new_ones() {
    let rig = on_a_large_device("slack_fraction:0");
    let mut blocks = Vec::from([(); 192].map(|()| (rig.bytes(512), Some(rig.mib(64))).1));
    let reserved_mib = rig.reserved_mib();
    blocks.iter_mut().step_by(2).for_each(|block| *block = None);
    let _joined = [(); 6].map(|()| rig.mib(1024));
    assert!(rig.reserved_mib() <= reserved_mib + 16);
}

#[test]
fn thousands_of_streams_do_not_use_up_the_addresses() {
    let rig = under_pytorch();
    let blocks: Vec<_> = (0..3000).map(|_| rig.allocator.allocate(4096, rig.stream())).collect();
    assert!(blocks.iter().all(Result::is_ok));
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

#[test]
fn blocks_that_outlive_a_flush_keep_little_of_its_large_pages() {
    let rig = under_pytorch();
    let step = |kept_mib| {
        let pairs = [(); 100].map(|()| ([(); 2].map(|()| rig.mib(100)), rig.mib(kept_mib)));
        let _kept = pairs.map(|(_, kept)| kept);
        rig.allocator.empty_cache().unwrap();
        rig.reserved_mib()
    };
    assert_eq!([0; 4].map(step), [0; 4]);
    assert!(step(2) <= 204);
    let [first, second] = [8; 2].map(step);
    assert!(second < first / 4, "{first} {second}");
}

#[test]
fn a_long_job_whose_sizes_never_repeat_stays_near_what_it_holds_with_no_wait() {
    let [compact, expandable] = ["backend:compact", "expandable_segments:True"].map(|conf| {
        let sim = SimDevice::builder().undeclared_uses(true).build();
        let (rig, mut random) = (Rig::on(sim, Settings::parse(conf).unwrap()), Rand32::new(1));
        let _weights = [(); 32].map(|()| rig.mib(64));
        for _ in 0..3000 {
            let length = u64::from(random.rand_range(64..2049));
            let saved = [(); 12].map(|()| {
                let sizes = [length << 14, 32 * length * length, length << 16];
                let [input, _, output] = sizes.map(|it| rig.bytes(it));
                [input, output]
            });
            drop([(); 2].map(|()| rig.bytes(500_000 * length)));
            saved.into_iter().flatten().rev().for_each(|it| drop(rig.bytes(it.size_bytes())));
        }
        assert_eq!(waits(&rig), [0, 0]);
        rig.stats().reserved_bytes.all.peak
    });
    assert!(compact <= expandable, "{compact} {expandable}");
}
