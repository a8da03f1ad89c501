//! One stream.

use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use vramsim_gpu::{CudaAllocator, CudaDevice, Error, Result};

use crate::rig::{LEN, Rig, assert_all, full_of, with_gpu};

on_each_back_end!(
    reused_memory_is_zeroed,
    copies_work_with_cudarcs_slices,
    views_reach_only_their_range,
    empty_buffers_take_no_memory,
    oom_is_a_value,
    the_default_stream_works,
    a_buffer_outlives_its_allocator_and_thread,
);

fn reused_memory_is_zeroed(rig: Rig) -> Result<()> {
    drop(full_of(&rig.main, 7)?);
    assert_all(&rig.main.alloc_zeros(LEN)?, 0)?;
    assert_eq!(rig.allocated_blocks()?, 0);
    rig.allocator.empty_cache()?;
    assert_eq!(rig.allocator.stats(0)?.reserved_bytes.all.current, 0);
    Ok(())
}

fn copies_work_with_cudarcs_slices(rig: Rig) -> Result<()> {
    let theirs = rig.main.cuda().clone_htod(&[1.5f32, 2.5])?;
    let ours = rig.main.clone_dtod(&theirs)?;
    let theirs_again = rig.main.cuda().clone_dtod(&ours)?;
    assert_eq!(rig.main.cuda().clone_dtoh(&theirs_again)?, [1.5, 2.5]);
    assert_eq!((ours.len(), ours.num_bytes()), (2, 8));
    Ok(())
}

fn views_reach_only_their_range(rig: Rig) -> Result<()> {
    let terms = rig.main.clone_htod(&[1u32, 2, 3, 4])?;
    let mut sums = rig.main.alloc_zeros::<u32>(6)?;
    let (mut middle, last_two) = (sums.slice_mut(1..5)?, terms.slice(1..)?.slice(1..)?);
    rig.main.cuda().memcpy_htod(&[9], &mut middle.slice_mut(3..)?)?;
    let mut launch = rig.main.cuda().launch_builder(&rig.accumulate);
    launch.arg(middle.on_mut(&rig.main)?).arg(last_two.on(rig.main.cuda())?).arg(&2u32);
    // SAFETY: the arguments are the kernel's, and both views have two elements.
    unsafe { launch.launch(LaunchConfig::for_num_elems(2)) }?;
    assert_eq!(sums.to_vec()?, [0, 3, 4, 0, 9, 0]);
    assert_eq!(sums.slice(2..7).err(), Some(Error::OutOfRange { start: 2, end: 7, len: 6 }));
    Ok(())
}

fn empty_buffers_take_no_memory(rig: Rig) -> Result<()> {
    let empty = rig.main.alloc_zeros::<u32>(0)?;
    let copy = rig.side.clone_dtod(&empty)?;
    let _ = copy.on(&rig.main)?;
    assert!(copy.to_vec()?.is_empty());
    assert_eq!((empty.address(), rig.allocated_blocks()?), (0, 0));
    Ok(())
}

fn oom_is_a_value(rig: Rig) -> Result<()> {
    // The last one's size in bytes wraps around to 8.
    for len in [1 << 37, usize::MAX, (1 << 61) + 1] {
        rig.allocator.set_limit(0, Some(256 << 20))?;
        assert!(matches!(rig.main.alloc_zeros::<u64>(len), Err(Error::OutOfMemory(_))), "{len}");
    }
    assert_all(&full_of(&rig.main, 3)?, 3)
}

fn the_default_stream_works(rig: Rig) -> Result<()> {
    let default = rig.allocator.stream(&rig.context.default_stream())?;
    let (mut sums, terms) = (full_of(&default, 1)?, full_of(&rig.side, 2)?);
    rig.stall(default.cuda())?;
    rig.add(&default, &mut sums, &terms)?;
    assert_all(&rig.side.clone_dtod(&sums)?, 3)
}

fn a_buffer_outlives_its_allocator_and_thread(rig: Rig) -> Result<()> {
    let buffer = full_of(&rig.main, 5)?;
    drop(rig);
    std::thread::spawn(move || assert_all(&buffer, 5)).join().unwrap()
}

#[test]
#[ignore = "needs a GPU"]
fn what_cannot_be_ordered_is_refused() -> Result<()> {
    with_gpu("", |rig| {
        let refusal = |stream| rig.allocator.stream(&stream).err();
        assert_eq!(refusal(rig.context.per_thread_stream()), Some(Error::PerThreadStream));
        let other = CudaContext::new_non_primary(0, 0)?;
        assert_eq!(refusal(other.default_stream()), Some(Error::ForeignContext));
        let missing = rig.allocator.new_stream(99).unwrap_err().to_string();
        assert!(missing.starts_with("there is no device 99"), "{missing}");
        Ok(())
    })
}

#[test]
fn starting_fails_as_the_driver_does_and_never_panics() {
    assert_eq!(CudaAllocator::new().err(), CudaDevice::new().err().map(Error::Start));
}

#[test]
fn bad_settings_are_named_with_or_without_a_gpu() {
    let message = CudaAllocator::with_settings("expandable:True").unwrap_err().to_string();
    assert!(message.contains("expandable"), "{message}");
}
