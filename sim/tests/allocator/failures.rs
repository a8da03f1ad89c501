//! What the allocator does when the driver fails.

use vramsim_core::Error;
use vramsim_core::device::{CurrentDevice, DeviceApi, DeviceError};
use vramsim_sim::{Call, Fault, Resources};

use crate::rig::{GPU, MAIN, MIB, OTHER_GPU, Rig};

const BROKEN: DeviceError = DeviceError::Other { code: 999 };

#[test]
fn a_sticky_error_is_reported_as_itself() {
    let rig = Rig::new("");
    rig.sim.raise_sticky_error(GPU, 700);
    let error = rig.allocator.allocate(2000 * MIB, MAIN).unwrap_err();
    assert_eq!(
        (error, rig.stats().num_ooms),
        (Error::Device(DeviceError::Sticky { code: 700 }), 0)
    );
}

#[test]
fn memory_that_the_driver_did_not_take_back_is_counted_and_offered_again() {
    for (conf, call) in [
        ("", Call::Free),
        ("expandable_segments:True", Call::Unmap),
        ("expandable_segments:True", Call::ReleasePhysical),
    ] {
        let rig = Rig::new(conf).limited(100);
        rig.cache([60]);
        rig.sim.inject(Fault::every(call, BROKEN));
        assert_eq!(rig.allocator.empty_cache(), Err(Error::Device(BROKEN)));
        assert_eq!((rig.reserved_mib(), rig.stats().unreturned_bytes), (0, 60 * MIB));
        assert_eq!(rig.allocator.allocate(60 * MIB, MAIN).unwrap_err(), Error::Device(BROKEN));
        rig.sim.stop_faults();
        let _block = rig.mib(80);
        assert_eq!((rig.sim.used_bytes(GPU), rig.stats().unreturned_bytes), (80 * MIB, 0));
    }
}

#[test]
fn nothing_is_mapped_while_an_old_mapping_is_stuck() {
    let rig = Rig::new("expandable_segments:True");
    let _pin = rig.mib(20);
    rig.cache([20]);
    rig.sim.inject(Fault::every(Call::Unmap, BROKEN));
    assert!(rig.allocator.empty_cache().is_err());
    assert_eq!(rig.allocator.allocate(20 * MIB, MAIN).unwrap_err(), Error::Device(BROKEN));
    assert_eq!(rig.sim.call_count_of(Call::ReleasePhysical), 0);
}

#[test]
fn a_mapping_that_fails_part_way_is_undone() {
    for call in [Call::Map, Call::GrantAccess] {
        let rig = Rig::new("expandable_segments:True");
        rig.sim.inject(Fault::every(call, BROKEN));
        assert_eq!(rig.allocator.allocate(60 * MIB, MAIN).unwrap_err(), Error::Device(BROKEN));
        assert_eq!(rig.sim.resources(), Resources::default());
    }
}

#[test]
fn a_block_whose_event_fails_is_not_reused_early() {
    for call in [Call::CreateEvent, Call::RecordEvent, Call::QueryEvent] {
        let rig = Rig::new("");
        let side = rig.stream();
        rig.sim.inject(Fault::every(call, BROKEN));
        rig.free_while_used(rig.mib(30), side);
        assert_eq!(rig.allocator.poll_frees(GPU), Err(Error::Device(BROKEN)));
        rig.sim.stop_faults();
        rig.allocator.poll_frees(GPU).unwrap();
        assert_eq!(rig.pending(), 1);
        rig.allocator.empty_cache().unwrap();
        assert_eq!(rig.reserved_mib(), 0);
    }
}

#[test]
fn events_that_cannot_be_waited_for_are_still_destroyed_at_the_end() {
    let rig = Rig::new("");
    rig.free_while_used(rig.mib(30), OTHER_GPU.default_stream());
    let sim = rig.sim.clone();
    sim.inject(Fault::every(Call::SynchronizeEvent, BROKEN));
    drop(rig);
    assert_eq!(sim.resources().events, 0);
}

#[test]
fn switching_back_is_tried_twice_and_a_failure_keeps_no_block() {
    let on_other = OTHER_GPU.default_stream();
    let calls = {
        let rig = Rig::new("");
        let _block = rig.mib_on(on_other, 30);
        rig.sim.call_count()
    };
    let rig = Rig::new("");
    rig.sim.inject(Fault::once(calls - 1, BROKEN));
    let _block = rig.mib_on(on_other, 30);
    assert_eq!(
        (rig.sim.fault_count(), rig.sim.current_device()),
        (1, Ok(CurrentDevice::Device(GPU)))
    );

    let rig = Rig::new("");
    rig.sim.inject(Fault::from_call(calls - 1, BROKEN));
    assert_eq!(rig.allocator.allocate(30 * MIB, on_other).unwrap_err(), Error::Device(BROKEN));
    assert_eq!(rig.allocator.stats(OTHER_GPU).unwrap().allocation.all.current, 0);
}

#[test]
fn memory_that_is_stuck_with_the_driver_does_not_stop_growth() {
    for (conf, call) in [("", Call::Free), ("expandable_segments:True", Call::ReleasePhysical)] {
        let rig = Rig::new(conf);
        rig.cache([60]);
        rig.sim.inject(Fault::every(call, BROKEN));
        assert!(rig.allocator.empty_cache().is_err());
        assert_eq!(rig.mib(80).size_bytes(), 80 * MIB);
    }
}

#[test]
fn pages_are_not_unmapped_at_the_end_under_work_that_cannot_be_waited_for() {
    let rig = Rig::new("expandable_segments:True");
    rig.cache([20]);
    let sim = rig.sim.clone();
    sim.inject(Fault::every(Call::SynchronizeDevice, BROKEN));
    drop(rig);
    assert_eq!(sim.resources().mappings, 1);
}

#[test]
fn an_oom_is_still_one_when_the_driver_cannot_count_its_free_memory() {
    for conf in ["", "backend:compact"] {
        let rig = Rig::new(conf).limited(100);
        let _held = rig.mib(60);
        rig.sim.inject(Fault::every(Call::MemoryInfo, BROKEN));
        let oom = rig.oom(60);
        assert_eq!((oom.memory, oom.lacks_context), (None, false));
    }
}
