//! A device whose every call takes constant time, for both sides of the benchmark.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use vramsim_core::device::{
    CaptureId, CaptureNode, CurrentDevice, DeviceError, DeviceResult, EventHandle, MemoryInfo,
    StreamOrderedPools, ThreadId, VirtualMemory,
};
use vramsim_core::{DeviceApi, DeviceId, Stream};

pub const TOTAL_BYTES: u64 = 1 << 46;

/// One device that is always current. Like a real driver's, its addresses go down.
#[derive(Default)]
pub struct Stub {
    used_bytes: AtomicU64,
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
        fn create_event() -> DeviceResult<EventHandle> = Err(DeviceError::Unsupported);
        fn record_event(EventHandle, Stream) -> DeviceResult<()> = Err(DeviceError::Unsupported);
        fn query_event(EventHandle) -> DeviceResult<bool> = Err(DeviceError::Unsupported);
        fn synchronize_event(EventHandle) -> DeviceResult<()> = Err(DeviceError::Unsupported);
        fn destroy_event(EventHandle) -> DeviceResult<()> = Err(DeviceError::Unsupported);
        fn stream_wait_event(Stream, EventHandle) -> DeviceResult<()> = Err(DeviceError::Unsupported);
        fn synchronize_stream(Stream) -> DeviceResult<()> = Ok(());
        fn synchronize_device() -> DeviceResult<()> = Ok(());
        fn capture_status(Stream) -> DeviceResult<Option<CaptureId>> = Ok(None);
        fn record_device_event(EventHandle) -> DeviceResult<()> = Err(DeviceError::Unsupported);
        fn query_stream(Stream) -> DeviceResult<bool> = Ok(true);
        fn capture_frontier(Stream) -> DeviceResult<Vec<CaptureNode>> = Err(DeviceError::Unsupported);
        fn capture_follows(Stream, &[CaptureNode]) -> DeviceResult<bool> = Err(DeviceError::Unsupported);
        fn may_have_vanished(Stream) -> bool = false;
        fn has_undeclared_uses() -> bool = true;
        fn virtual_memory() -> Option<&dyn VirtualMemory> = None;
        fn stream_ordered_pools() -> Option<&dyn StreamOrderedPools> = None;
        fn thread_id() -> ThreadId = ThreadId(0);
        fn process_id() -> u64 = 0;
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
