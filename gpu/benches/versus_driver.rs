//! Allocate (uninitialised) + free from a warm cache on a GPU, beside the driver's pool and cudarc.
//!
//! Every contender runs the same steps on one stream, and the driver's pool has no release
//! threshold. `--json` prints the result as JSON.
#![allow(unsafe_code, reason = "it calls the driver, and leaves memory uninitialised")]

#[path = "../../benches/support/workload.rs"]
mod workload;

use std::process::ExitCode;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream, result, sys};
use serde_json::json;
use vramsim_core::{Allocator, DeviceId, Request, Settings};
use vramsim_gpu::{CudaAllocator, CudaDevice};
use workload::{by_dropping, nanoseconds_per_pair};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const ROUNDS_AND_STEPS: (usize, usize) = (7, 40_000);
const TARGET_RATIO: f64 = 10.0;

fn typed(stream: &Arc<CudaStream>) -> Result<f64> {
    let stream = CudaAllocator::new()?.stream(stream)?;
    // SAFETY: the memory is never read.
    let allocate = |len| Ok(unsafe { stream.alloc::<u8>(len as usize) }?);
    nanoseconds_per_pair(ROUNDS_AND_STEPS, allocate, by_dropping)
}

fn by_address(stream: &CudaStream) -> Result<f64> {
    let allocator = Allocator::new(CudaDevice::new()?, Settings::default())?;
    // SAFETY: the stream is of the primary context, and outlives the allocator.
    let stream = DeviceId(0).stream(unsafe { allocator.driver().adopt_stream(stream.cu_stream()) });
    let allocate = |bytes| Ok(allocator.raw().allocate(Request::new(bytes, stream))?.address);
    let free = |address| Ok(allocator.raw().free(stream.device, address)?);
    nanoseconds_per_pair(ROUNDS_AND_STEPS, allocate, free)
}

fn driver_pool(stream: &CudaStream) -> Result<f64> {
    stream.context().bind_to_thread()?;
    // SAFETY: the stream is alive, and the memory is never read.
    let allocate = |bytes| Ok(unsafe { result::malloc_async(stream.cu_stream(), bytes as usize) }?);
    // SAFETY: each address is freed once, on the stream that allocated it.
    let free = |address| Ok(unsafe { result::free_async(address, stream.cu_stream()) }?);
    nanoseconds_per_pair(ROUNDS_AND_STEPS, allocate, free)
}

fn cudarc_slices(stream: &Arc<CudaStream>) -> Result<f64> {
    // SAFETY: the memory is never read.
    let allocate = |len| Ok(unsafe { stream.alloc::<u8>(len as usize) }?);
    nanoseconds_per_pair(ROUNDS_AND_STEPS, allocate, by_dropping)
}

/// Keeps the pool that `cuMemAllocAsync` and cudarc both use from giving memory back.
fn remove_release_threshold(context: &CudaContext) -> Result<()> {
    let (mut pool, mut threshold_bytes) = (std::ptr::null_mut(), u64::MAX);
    let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    // SAFETY: the first call writes one handle, and the second reads one 64-bit integer.
    unsafe {
        sys::cuDeviceGetMemPool(&raw mut pool, context.cu_device()).result()?;
        sys::cuMemPoolSetAttribute(pool, attribute, (&raw mut threshold_bytes).cast()).result()?;
    }
    Ok(())
}

fn run() -> Result<()> {
    let mut is_json = false;
    for argument in std::env::args_os().skip(1) {
        is_json |= argument == "--json";
        if argument != "--json" && argument != "--bench" {
            return Err(format!("unknown argument {argument:?}; the only option is --json").into());
        }
    }
    let device = CudaDevice::new()?.describe()?;
    let stream = CudaContext::new(0)?.new_stream()?;
    remove_release_threshold(stream.context())?;
    let (typed_ns, address_ns) = (typed(&stream)?, by_address(&stream)?);
    let (pool_ns, cudarc_ns) = (driver_pool(&stream)?, cudarc_slices(&stream)?);
    stream.synchronize()?;

    let is_met = pool_ns.min(cudarc_ns) >= TARGET_RATIO * typed_ns;
    let rows = [
        ("vramsim, typed buffers", typed_ns),
        ("vramsim, by address", address_ns),
        ("cuMemAllocAsync", pool_ns),
        ("cudarc's CudaStream::alloc", cudarc_ns),
    ];
    if is_json {
        let rows =
            rows.map(|(name, ns)| json!({"name": name, "ns": ns, "over_typed": ns / typed_ns}));
        let result =
            json!({"device": device, "pairs": rows, "target": TARGET_RATIO, "met": is_met});
        println!("{result:#}");
    } else {
        println!("One allocate + free on {device}, and its time over that of typed buffers:");
        rows.iter().for_each(|(name, ns)| println!("{ns:7.0} ns {:6.1}  {name}", ns / typed_ns));
        let verdict = if is_met { "met" } else { "missed" };
        println!("The target, {TARGET_RATIO} times as fast as both peers, is {verdict}.");
    }
    Ok(())
}

fn main() -> ExitCode {
    run().inspect_err(|error| eprintln!("error: {error}")).map_or(2, |()| 0).into()
}
