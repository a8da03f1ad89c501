//! An allocator, two streams and two kernels.

use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::{
    CudaContext, CudaFunction, CudaModule, CudaStream, LaunchConfig, PushKernelArg,
};
use cudarc::nvrtc::Ptx;
use vramsim_gpu::{Buffer, CachedStream, CudaAllocator, Result};

pub const LEN: usize = 1 << 16;
/// Far longer than the host needs to queue the work that must wait.
const STALL_NS: u64 = 60_000_000;

pub struct Rig {
    pub allocator: CudaAllocator,
    pub context: Arc<CudaContext>,
    pub main: CachedStream,
    pub side: CachedStream,
    pub accumulate: CudaFunction,
    stall: CudaFunction,
}

pub fn with_gpu(conf: &str, test: impl FnOnce(Rig) -> Result<()>) -> Result<()> {
    /// Keeps the context between tests. They take turns, as one's wait would spoil another's capture.
    static TURN: Mutex<Option<Arc<CudaContext>>> = Mutex::new(None);
    let mut turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    // This comes first because it gives an error where there is no driver, and cudarc panics.
    let allocator = CudaAllocator::with_settings(conf)?;
    // A new handle, so that an error that one test left unreported does not fail the next.
    let context = turn.insert(CudaContext::new(0)?).clone();
    let module = kernels(&context)?;
    test(Rig {
        main: allocator.stream(&context.new_stream()?)?,
        side: allocator.new_stream(0)?,
        accumulate: module.load_function("accumulate")?,
        stall: module.load_function("stall")?,
        allocator,
        context: context.clone(),
    })?;
    Ok(context.synchronize()?)
}

pub fn kernels(context: &Arc<CudaContext>) -> Result<Arc<CudaModule>> {
    Ok(context.load_module(Ptx::from_src(include_str!("../../examples/kernels.ptx")))?)
}

/// Holds the stream's later work back, so that whatever fails to wait for it overtakes it.
pub fn stall(stream: &CudaStream, kernel: &CudaFunction) -> Result<()> {
    let one_thread = LaunchConfig { block_dim: (1, 1, 1), ..LaunchConfig::for_num_elems(1) };
    // SAFETY: the kernel takes one 64-bit integer.
    unsafe { stream.launch_builder(kernel).arg(&STALL_NS).launch(one_thread) }?;
    Ok(())
}

impl Rig {
    pub fn stall(&self, stream: &CudaStream) -> Result<()> {
        stall(stream, &self.stall)
    }

    pub fn add(
        &self,
        on: &CachedStream,
        sums: &mut Buffer<u32>,
        terms: &Buffer<u32>,
    ) -> Result<()> {
        let count = sums.len().min(terms.len()) as u32;
        let mut launch = on.cuda().launch_builder(&self.accumulate);
        launch.arg(sums.on_mut(on)?).arg(terms.on(on)?).arg(&count);
        // SAFETY: the arguments are the kernel's, and both buffers have `count` elements.
        unsafe { launch.launch(LaunchConfig::for_num_elems(count)) }?;
        Ok(())
    }

    pub fn allocated_blocks(&self) -> Result<u64> {
        Ok(self.allocator.stats(0)?.allocation.all.current)
    }
}

/// A buffer whose upload has finished.
pub fn full_of(stream: &CachedStream, value: u32) -> Result<Buffer<u32>> {
    let buffer = stream.clone_htod(&vec![value; LEN])?;
    stream.cuda().synchronize()?;
    Ok(buffer)
}

#[track_caller]
pub fn assert_all(buffer: &Buffer<u32>, expected: u32) -> Result<()> {
    let values = buffer.to_vec()?;
    assert_eq!(values.len(), LEN);
    assert_eq!(values.iter().find(|&&value| value != expected), None, "expected {expected}");
    Ok(())
}
