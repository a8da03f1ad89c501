//! A device whose every call takes constant time, for every side of the benchmark.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use vramsim_core::device::{
    CaptureId, CaptureNode, CurrentDevice, DeviceError, DeviceResult, EventHandle, MemoryInfo,
    PhysicalHandle, StreamOrderedPools, ThreadId, VirtualMemory,
};
use vramsim_core::{DeviceApi, DeviceId, Stream};

pub const TOTAL_BYTES: u64 = 1 << 46;

/// One device that is always current and idle. Like a real driver's, its addresses go down.
#[derive(Default)]
pub struct Stub {
    used_bytes: AtomicU64,
    range_bytes: AtomicU64,
    handles: AtomicU64,
}

/// Declares methods that always give one answer.
macro_rules! constant {
    ($(fn $name:ident($($type:ty),*) -> $result:ty = $answer:expr;)*) => {
        $(fn $name(&self, $(_: $type),*) -> $result { $answer })*
    };
}

impl DeviceApi for Stub {
    constant! {
        fn device_count() -> DeviceResult<u32> = Ok(1);
        fn current_device() -> DeviceResult<CurrentDevice> = Ok(CurrentDevice::Device(DeviceId(0)));
        fn set_current_device(CurrentDevice) -> DeviceResult<()> = Ok(());
        fn free(u64) -> DeviceResult<()> = Ok(());
        fn record_event(EventHandle, Stream) -> DeviceResult<()> = Ok(());
        fn query_event(EventHandle) -> DeviceResult<bool> = Ok(true);
        fn synchronize_event(EventHandle) -> DeviceResult<()> = Ok(());
        fn destroy_event(EventHandle) -> DeviceResult<()> = Ok(());
        fn stream_wait_event(Stream, EventHandle) -> DeviceResult<()> = Ok(());
        fn synchronize_stream(Stream) -> DeviceResult<()> = Ok(());
        fn synchronize_device() -> DeviceResult<()> = Ok(());
        fn capture_status(Stream) -> DeviceResult<Option<CaptureId>> = Ok(None);
        fn record_device_event(EventHandle) -> DeviceResult<()> = Ok(());
        fn query_stream(Stream) -> DeviceResult<bool> = Ok(true);
        fn capture_frontier(Stream) -> DeviceResult<Vec<CaptureNode>> = Err(DeviceError::Unsupported);
        fn capture_follows(Stream, &[CaptureNode]) -> DeviceResult<bool> = Err(DeviceError::Unsupported);
        fn may_have_vanished(Stream) -> bool = false;
        fn has_undeclared_uses() -> bool = true;
        fn stream_ordered_pools() -> Option<&dyn StreamOrderedPools> = None;
        fn thread_id() -> ThreadId = ThreadId(0);
        fn process_id() -> u64 = 0;
    }

    fn create_event(&self) -> DeviceResult<EventHandle> {
        Ok(EventHandle(self.handles.fetch_add(1, Relaxed) + 1))
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        Some(self)
    }

    fn resolve_stream(&self, stream: Stream) -> Stream {
        stream
    }

    fn memory_info(&self) -> DeviceResult<MemoryInfo> {
        Ok(MemoryInfo {
            free_bytes: TOTAL_BYTES - self.used_bytes.load(Relaxed),
            total_bytes: TOTAL_BYTES,
        })
    }

    fn allocate(&self, size_bytes: u64) -> DeviceResult<u64> {
        Ok(2 * TOTAL_BYTES - self.used_bytes.fetch_add(size_bytes, Relaxed) - size_bytes)
    }
}

impl VirtualMemory for Stub {
    constant! {
        fn granularity_bytes() -> DeviceResult<u64> = Ok(2 << 20);
        fn release_addresses(u64, u64) -> DeviceResult<()> = Ok(());
        fn release_physical(PhysicalHandle) -> DeviceResult<()> = Ok(());
        fn map(u64, u64, PhysicalHandle) -> DeviceResult<()> = Ok(());
        fn grant_access(u64, u64) -> DeviceResult<()> = Ok(());
        fn unmap(u64, u64) -> DeviceResult<()> = Ok(());
    }

    fn reserve_addresses(&self, size_bytes: u64) -> DeviceResult<u64> {
        Ok((1 << 62) - self.range_bytes.fetch_add(size_bytes, Relaxed) - size_bytes)
    }

    fn create_physical(&self, size_bytes: u64) -> DeviceResult<PhysicalHandle> {
        self.allocate(size_bytes).map(PhysicalHandle)
    }
}
