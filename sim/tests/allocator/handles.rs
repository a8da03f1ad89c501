//! Handles, drop order, forks and the thread's current device.

use vramsim_core::device::{CurrentDevice, DeviceApi};
use vramsim_core::{DeviceId, Error, PoolOptions, Settings};
use vramsim_sim::Resources;
use vramsim_sim::SimDevice;

use crate::rig::{GPU, MAIN, MIB, OTHER_GPU, Rig};

#[test]
fn a_stale_handle_never_frees_the_block_that_took_its_address() {
    let rig = Rig::new("");
    let stale = rig.mib(4);
    let address = stale.address();
    rig.allocator.raw().free(GPU, address).unwrap();
    assert_eq!(
        rig.allocator.raw().free(GPU, address),
        Err(Error::UnknownAddress { device: GPU, address })
    );
    let newer = rig.mib(4);
    assert_eq!((newer.address(), stale.is_stale()), (address, Ok(true)));
    assert_eq!(stale.record_stream(rig.stream()), Err(Error::StaleBlock { address }));
    assert_eq!(stale.free(), Err(Error::StaleBlock { address }));
    assert_eq!(newer.free(), Ok(()));
}

#[test]
fn the_last_handle_gives_everything_back() {
    for conf in ["", "expandable_segments:True"] {
        let rig = Rig::new(conf);
        let block = rig.mib_in(&rig.pool(PoolOptions::default()), 30);
        rig.mib(1).into_raw();
        rig.free_while_used(rig.mib(50), OTHER_GPU.default_stream());
        let Rig { sim, allocator } = rig;
        drop(allocator);
        assert!(sim.used_bytes(GPU) >= 80 * MIB);
        drop(block);
        assert_eq!(sim.resources(), Resources::default(), "{conf}");
    }
}

#[test]
fn after_the_driver_shuts_down_teardown_stops_at_its_first_refusal() {
    let rig = Rig::new("");
    let blocks = [30; 10].map(|size| rig.mib(size));
    let (sim, calls) = (rig.sim.clone(), rig.sim.call_count());
    sim.shut_down();
    drop((rig, blocks));
    assert!(sim.call_count() - calls < 5);
}

#[test]
fn the_child_of_a_fork_gets_a_clear_error_and_makes_no_driver_call() {
    let rig = Rig::new("");
    let (block, pool) = (rig.mib(4), rig.pool(PoolOptions::default()));
    let sim = rig.sim.clone();
    sim.fork();
    assert_eq!(rig.allocator.allocate(4 * MIB, MAIN).unwrap_err(), Error::Forked);
    assert_eq!(rig.allocator.settings(), Err(Error::Forked));
    drop((block, pool, rig));
    assert_eq!(sim.calls_after_fork(), 0);
}

#[test]
fn only_the_device_that_was_asked_about_is_touched() {
    let sim = SimDevice::builder().devices([100 * MIB; 3]).build();
    let rig = Rig::on(sim.clone(), Settings::parse("per_process_memory_fraction:0.5").unwrap());
    drop(rig.mib_on(OTHER_GPU.default_stream(), 30));
    rig.allocator.empty_cache().unwrap();
    drop(rig);
    assert_eq!(
        (sim.touched_devices(), sim.current_device()),
        (vec![OTHER_GPU], Ok(CurrentDevice::None))
    );
}

#[test]
fn a_device_that_does_not_exist_is_named() {
    let rig = Rig::new("");
    let (device, missing) = (DeviceId(2), Error::NoSuchDevice { device: DeviceId(2), count: 2 });
    assert_eq!(rig.allocator.stats(device), Err(missing.clone()));
    assert_eq!(rig.allocator.allocate(0, device.default_stream()).unwrap_err(), missing);
    assert_eq!(rig.mib(1).record_stream(device.default_stream()), Err(missing));
}

#[test]
fn a_detached_block_stays_until_it_is_freed_by_address() {
    let rig = Rig::new("");
    let allocation = rig.mib(4).into_raw();
    assert_eq!((allocation.size_bytes, rig.stats().allocation.all.current), (4 * MIB, 1));
    rig.allocator.raw().free(GPU, allocation.address).unwrap();
    assert_eq!(rig.stats().allocation.all.current, 0);
}
