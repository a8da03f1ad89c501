//! Allocate + free from a warm cache, through the public interface with statistics on.
//!
//! A warm cache makes no driver call, so the simulated device costs nothing here. Only `compact`
//! still maps a page now and then.

#[path = "support/workload.rs"]
mod workload;

use vramsim_core::{Allocator, DeviceId, DeviceStream, Request, Result, Settings};
use vramsim_sim::SimDevice;
use workload::{by_dropping, nanoseconds_per_pair};

const ROUNDS_AND_STEPS: (usize, usize) = (15, 200_000);
const STREAM: DeviceStream = DeviceId(0).default_stream();

fn main() -> Result<()> {
    let allocator = |conf| Allocator::new(SimDevice::builder().build(), Settings::parse(conf)?);
    for (conf, name) in [
        ("", ""),
        ("expandable_segments:True", ", expandable segments"),
        ("backend:compact", ", compact"),
    ] {
        let allocator = allocator(conf)?;
        let allocate = |bytes| Ok(allocator.raw().allocate(Request::new(bytes, STREAM))?.address);
        let free = |address| allocator.raw().free(STREAM.device, address);
        let time_ns = nanoseconds_per_pair(ROUNDS_AND_STEPS, allocate, free)?;
        println!("{time_ns:6.0} ns  vramsim, by address{name}");
    }
    let allocator = allocator("")?;
    let allocate = |bytes| allocator.allocate(bytes, STREAM);
    let time_ns = nanoseconds_per_pair(ROUNDS_AND_STEPS, allocate, by_dropping)?;
    println!("{time_ns:6.0} ns  vramsim, owned handles");
    Ok(())
}
