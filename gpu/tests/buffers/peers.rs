//! Copies between GPUs. Where there is only one, a second context on it stands for the other.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream};
use vramsim_gpu::{Buffer, Result};

use crate::rig::{LEN, Rig, assert_all, full_of, kernels, stall};

on_each_back_end!(
    a_write_waits_for_a_copy_to_another_gpu,
    memory_is_not_reused_under_a_copy_to_another_gpu,
    a_copy_from_another_gpu_is_ordered_on_both,
    a_context_that_could_vanish_is_refused,
);

fn peer_stream(rig: &Rig) -> Result<Arc<CudaStream>> {
    if CudaContext::device_count()? > 1 {
        return Ok(CudaContext::new(1)?.new_stream()?);
    }
    let context = CudaContext::new_non_primary(0, 0)?;
    rig.allocator.add_context(&context)?;
    Ok(context.new_stream()?)
}

/// Gives the source to `overwrite` while a copy of it waits on a stalled stream.
fn under_a_copy(
    rig: &Rig,
    overwrite: impl FnOnce(Buffer<u32>) -> Result<Buffer<u32>>,
) -> Result<()> {
    let (peer, source) = (peer_stream(rig)?, full_of(&rig.main, 7)?);
    let mut copy = peer.alloc_zeros::<u32>(LEN)?;
    let kernel = kernels(peer.context())?.load_function("stall")?;
    stall(&peer, &kernel)?;
    peer.memcpy_dtod(&source, &mut copy)?;
    assert_all(&overwrite(source)?, 0)?;
    let copied = peer.clone_dtoh(&copy)?;
    peer.synchronize()?;
    assert!(copied == [7; LEN], "the source was overwritten under the copy");
    Ok(())
}

fn a_write_waits_for_a_copy_to_another_gpu(rig: Rig) -> Result<()> {
    under_a_copy(&rig, |mut source| {
        Ok(rig.main.cuda().memset_zeros(&mut source).map(|()| source)?)
    })
}

fn memory_is_not_reused_under_a_copy_to_another_gpu(rig: Rig) -> Result<()> {
    under_a_copy(&rig, |source| {
        drop(source);
        assert_eq!(rig.allocated_blocks()?, 0);
        rig.main.alloc_zeros(LEN)
    })
}

fn a_copy_from_another_gpu_is_ordered_on_both(rig: Rig) -> Result<()> {
    let peer = peer_stream(&rig)?;
    let mut source = peer.clone_htod(&vec![7u32; LEN])?;
    rig.context.bind_to_thread()?;
    rig.stall(rig.main.cuda())?;
    let copy = rig.main.clone_dtod(&source)?;
    peer.memset_zeros(&mut source)?;
    assert_all(&copy, 7)
}

fn a_context_that_could_vanish_is_refused(rig: Rig) -> Result<()> {
    let source = full_of(&rig.main, 7)?;
    let peer = CudaContext::new_non_primary(0, 0)?.new_stream()?;
    let mut copy = peer.alloc_zeros::<u32>(LEN)?;
    assert!(peer.memcpy_dtod(&source, &mut copy).is_err());
    assert_all(&source, 7)
}
