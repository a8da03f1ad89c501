//! An example of [`DeviceApi`]: one device whose memory is the host's.
//!
//! Its only work is [`HostDevice::write`] and [`HostDevice::read`], which finish before they
//! return. So every stream is always idle, and every event has always finished.

mod memory;

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use memory::Memory;
use vramsim_core::device::{
    CaptureId, CaptureNode, CurrentDevice, DeviceError, DeviceResult, EventHandle, MemoryInfo,
    StreamOrderedPools, ThreadId, VirtualMemory,
};
use vramsim_core::{DeviceApi, DeviceId, Stream};

thread_local! {
    // It has no destructor, so it can still be read while a thread or the process exits.
    static CURRENT: Cell<CurrentDevice> = const { Cell::new(CurrentDevice::None) };
}

/// A driver with one device. Clones share it.
#[derive(Clone, Debug)]
pub struct HostDevice(Arc<Driver>);

#[derive(Debug)]
struct Driver {
    process: u32,
    calls: AtomicU64,
    events: AtomicU64,
    /// `None` once the driver has shut down.
    memory: Mutex<Option<Memory>>,
}

impl HostDevice {
    /// The only device.
    pub const ID: DeviceId = DeviceId(0);

    /// A device that hands out at most `capacity_bytes`.
    pub fn new(capacity_bytes: u64) -> Self {
        let memory = Mutex::new(Some(Memory::new(capacity_bytes)));
        let (calls, events) = (AtomicU64::new(0), AtomicU64::new(1));
        Self(Arc::new(Driver { process: std::process::id(), calls, events, memory }))
    }

    /// Copies bytes to the device. They must lie within one of the driver's allocations.
    pub fn write(&self, address: u64, bytes: &[u8]) -> DeviceResult<()> {
        self.call(|memory| memory.span(address, bytes.len()).map(|to| to.copy_from_slice(bytes)))
    }

    /// Copies bytes from the device. They must lie within one of the driver's allocations.
    pub fn read(&self, address: u64, size_bytes: usize) -> DeviceResult<Vec<u8>> {
        self.call(|memory| memory.span(address, size_bytes).map(|from| from.to_vec()))
    }

    /// The memory that has been allocated and not freed.
    pub fn used_bytes(&self) -> DeviceResult<u64> {
        self.call(|memory| Ok(memory.used_bytes()))
    }

    /// How many calls have reached the driver, refused ones included.
    pub fn call_count(&self) -> u64 {
        self.0.calls.load(Ordering::Relaxed)
    }

    /// Frees all memory and refuses every later call, as a GPU driver does at exit.
    pub fn shut_down(&self) -> DeviceResult<()> {
        self.lock().map(|mut memory| *memory = None)
    }

    /// The fork check comes first: a child may inherit the lock from a thread that it lacks.
    fn lock(&self) -> DeviceResult<MutexGuard<'_, Option<Memory>>> {
        self.0.calls.fetch_add(1, Ordering::Relaxed);
        if std::process::id() != self.0.process {
            return Err(DeviceError::Forked);
        }
        Ok(self.0.memory.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn call<T>(&self, body: impl FnOnce(&mut Memory) -> DeviceResult<T>) -> DeviceResult<T> {
        body(self.lock()?.as_mut().ok_or(DeviceError::ShutDown)?)
    }

    fn call_on_current<T>(
        &self,
        body: impl FnOnce(&mut Memory) -> DeviceResult<T>,
    ) -> DeviceResult<T> {
        self.call(|memory| match CURRENT.get() {
            CurrentDevice::Device(_) => body(memory),
            _ => Err(DeviceError::NoCurrentDevice),
        })
    }

    /// A call with nothing to do still fails after a fork or a shutdown.
    fn answer<T>(&self, value: T) -> DeviceResult<T> {
        self.call(|_| Ok(value))
    }
}

impl DeviceApi for HostDevice {
    fn device_count(&self) -> DeviceResult<u32> {
        self.answer(1)
    }

    fn current_device(&self) -> DeviceResult<CurrentDevice> {
        self.answer(CURRENT.get())
    }

    fn set_current_device(&self, device: CurrentDevice) -> DeviceResult<()> {
        self.call(|_| match device {
            CurrentDevice::Device(id) if id != Self::ID => Err(DeviceError::InvalidDevice),
            _ => {
                CURRENT.set(device);
                Ok(())
            }
        })
    }

    fn memory_info(&self) -> DeviceResult<MemoryInfo> {
        self.call_on_current(|memory| Ok(memory.info()))
    }

    fn allocate(&self, size_bytes: u64) -> DeviceResult<u64> {
        self.call_on_current(|memory| memory.allocate(size_bytes))
    }

    fn free(&self, address: u64) -> DeviceResult<()> {
        self.call(|memory| memory.free(address))
    }

    fn create_event(&self) -> DeviceResult<EventHandle> {
        // Events hold no state, so the handle is only a serial number.
        self.call_on_current(|_| Ok(EventHandle(self.0.events.fetch_add(1, Ordering::Relaxed))))
    }

    fn record_event(&self, _: EventHandle, _: Stream) -> DeviceResult<()> {
        self.answer(())
    }

    fn record_device_event(&self, _: EventHandle) -> DeviceResult<()> {
        self.call_on_current(|_| Ok(()))
    }

    fn query_event(&self, _: EventHandle) -> DeviceResult<bool> {
        self.answer(true)
    }

    fn synchronize_event(&self, _: EventHandle) -> DeviceResult<()> {
        self.answer(())
    }

    fn destroy_event(&self, _: EventHandle) -> DeviceResult<()> {
        self.answer(())
    }

    fn stream_wait_event(&self, _: Stream, _: EventHandle) -> DeviceResult<()> {
        self.answer(())
    }

    fn query_stream(&self, _: Stream) -> DeviceResult<bool> {
        self.answer(true)
    }

    fn synchronize_stream(&self, _: Stream) -> DeviceResult<()> {
        self.answer(())
    }

    fn synchronize_device(&self) -> DeviceResult<()> {
        self.call_on_current(|_| Ok(()))
    }

    fn capture_status(&self, _: Stream) -> DeviceResult<Option<CaptureId>> {
        self.answer(None)
    }

    fn capture_frontier(&self, _: Stream) -> DeviceResult<Vec<CaptureNode>> {
        Err(DeviceError::Unsupported)
    }

    fn capture_follows(&self, _: Stream, _: &[CaptureNode]) -> DeviceResult<bool> {
        Err(DeviceError::Unsupported)
    }

    fn resolve_stream(&self, stream: Stream) -> Stream {
        stream
    }

    fn may_have_vanished(&self, _: Stream) -> bool {
        false
    }

    fn has_undeclared_uses(&self) -> bool {
        false
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        None
    }

    fn stream_ordered_pools(&self) -> Option<&dyn StreamOrderedPools> {
        None
    }

    fn thread_id(&self) -> ThreadId {
        // No two live threads keep a thread-local at one address.
        ThreadId(CURRENT.with(|current| current.as_ptr().addr() as u64))
    }

    fn process_id(&self) -> u64 {
        // A system call. A driver that must be fast counts forks with `pthread_atfork` instead.
        std::process::id().into()
    }
}
