//! The device under test as an allocator's driver, in any mode, or with a fault planted in it.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use vramsim_core::Stream;
use vramsim_core::device::{
    Access, CaptureId, CaptureNode, CurrentDevice, DeviceApi, DeviceError, DeviceResult,
    EventHandle, GraphHandle, MemoryInfo, StreamOrderedPools, ThreadId, VirtualMemory, Workbench,
};

/// A driver under test. Cases that switch devices need it to have two.
pub type Device = Arc<dyn Workbench>;

/// A way in which a driver could be wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flaw {
    /// Every event reports that it has finished.
    EarlyEvents,
    /// Every stream reports that it is idle.
    EarlyStreams,
    /// An event for the whole device waits for nothing.
    EmptyDeviceEvents,
    /// Each allocation starts a page into the one before it.
    OverlappingAllocations,
}

/// What a driver tells the allocator of itself and of the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    /// Whatever the driver says. For a Rust program, that is that every use is declared.
    Own,
    /// Uses may be undeclared, as under PyTorch.
    Undeclared,
    /// The same on a driver from before CUDA 12.5.
    UndeclaredWithoutDeviceEvents,
    /// Any stream but the default one may be destroyed without notice.
    Borrowed,
}

/// The overlapping allocations all lie within one real one of this size.
const ARENA_BYTES: u64 = 2 << 30;
const OVERLAP_STEP_BYTES: u64 = 2 << 20;

pub(crate) struct TestDevice {
    /// Whether each query first waits, so that its answer cannot depend on the device's pace.
    pub waits_before_queries: bool,
    pub mode: Mode,
    device: Device,
    flaw: Option<Flaw>,
    arena: AtomicU64,
    allocations: AtomicU64,
}

impl TestDevice {
    pub fn new(device: Device, flaw: Option<Flaw>) -> Self {
        let (arena, allocations) = Default::default();
        Self { waits_before_queries: false, mode: Mode::Own, device, flaw, arena, allocations }
    }
}

impl Drop for TestDevice {
    fn drop(&mut self) {
        if let arena @ 1.. = *self.arena.get_mut() {
            let _ = self.device.free(arena);
        }
    }
}

impl fmt::Debug for TestDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TestDevice").field("flaw", &self.flaw).finish_non_exhaustive()
    }
}

macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        $(fn $name(&self, $($argument: $type),*) -> $result {
            self.device.$name($($argument),*)
        })*
    };
}

impl DeviceApi for TestDevice {
    fn allocate(&self, size_bytes: u64) -> DeviceResult<u64> {
        if self.flaw != Some(Flaw::OverlappingAllocations) {
            return self.device.allocate(size_bytes);
        }
        if self.arena.load(Relaxed) == 0 {
            self.arena.store(self.device.allocate(ARENA_BYTES)?, Relaxed);
        }
        Ok(self.arena.load(Relaxed) + self.allocations.fetch_add(1, Relaxed) * OVERLAP_STEP_BYTES)
    }

    fn free(&self, address: u64) -> DeviceResult<()> {
        match self.flaw {
            Some(Flaw::OverlappingAllocations) => self.device.synchronize_device(),
            _ => self.device.free(address),
        }
    }

    fn query_event(&self, event: EventHandle) -> DeviceResult<bool> {
        if self.waits_before_queries {
            self.device.synchronize_event(event)?;
        }
        Ok(self.device.query_event(event)? || self.flaw == Some(Flaw::EarlyEvents))
    }

    fn query_stream(&self, stream: Stream) -> DeviceResult<bool> {
        if self.waits_before_queries {
            self.device.synchronize_stream(stream)?;
        }
        Ok(self.device.query_stream(stream)? || self.flaw == Some(Flaw::EarlyStreams))
    }

    fn record_device_event(&self, event: EventHandle) -> DeviceResult<()> {
        match (self.mode, self.flaw) {
            (Mode::UndeclaredWithoutDeviceEvents, _) => Err(DeviceError::Unsupported),
            (_, Some(Flaw::EmptyDeviceEvents)) => Ok(()),
            _ => self.device.record_device_event(event),
        }
    }

    fn may_have_vanished(&self, stream: Stream) -> bool {
        (self.mode == Mode::Borrowed && stream != Stream::DEFAULT)
            || self.device.may_have_vanished(stream)
    }

    fn has_undeclared_uses(&self) -> bool {
        matches!(self.mode, Mode::Undeclared | Mode::UndeclaredWithoutDeviceEvents)
            || self.device.has_undeclared_uses()
    }

    forward! {
        device_count() -> DeviceResult<u32>;
        current_device() -> DeviceResult<CurrentDevice>;
        set_current_device(device: CurrentDevice) -> DeviceResult<()>;
        memory_info() -> DeviceResult<MemoryInfo>;
        create_event() -> DeviceResult<EventHandle>;
        record_event(event: EventHandle, stream: Stream) -> DeviceResult<()>;
        synchronize_event(event: EventHandle) -> DeviceResult<()>;
        destroy_event(event: EventHandle) -> DeviceResult<()>;
        stream_wait_event(stream: Stream, event: EventHandle) -> DeviceResult<()>;
        synchronize_stream(stream: Stream) -> DeviceResult<()>;
        synchronize_device() -> DeviceResult<()>;
        capture_status(stream: Stream) -> DeviceResult<Option<CaptureId>>;
        capture_frontier(stream: Stream) -> DeviceResult<Vec<CaptureNode>>;
        capture_follows(stream: Stream, nodes: &[CaptureNode]) -> DeviceResult<bool>;
        resolve_stream(stream: Stream) -> Stream;
        thread_id() -> ThreadId;
        process_id() -> u64;
        virtual_memory() -> Option<&dyn VirtualMemory>;
        stream_ordered_pools() -> Option<&dyn StreamOrderedPools>;
    }
}

impl Workbench for TestDevice {
    forward! {
        create_stream() -> DeviceResult<Stream>;
        destroy_stream(stream: Stream) -> DeviceResult<()>;
        launch(stream: Stream, accesses: &[Access]) -> DeviceResult<()>;
        take_mismatch() -> DeviceResult<bool>;
        hold_stream(stream: Stream) -> DeviceResult<()>;
        release_stream(stream: Stream) -> DeviceResult<()>;
        begin_capture(stream: Stream) -> DeviceResult<CaptureId>;
        end_capture(stream: Stream) -> DeviceResult<GraphHandle>;
        launch_graph(graph: GraphHandle, stream: Stream) -> DeviceResult<()>;
        destroy_graph(graph: GraphHandle) -> DeviceResult<()>;
        note_fork() -> ();
    }
}
