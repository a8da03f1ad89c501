//! The Rust half of the stand-in CUDA runtime: it answers `cpp/runtime.cpp` from a device.

use std::cell::{Cell, RefCell};
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow};
use vramsim_core::device::{
    CaptureId, CaptureNode, CurrentDevice, DeviceError, DeviceResult, EventHandle, PhysicalHandle,
    VirtualMemory,
};
use vramsim_core::{DeviceApi, DeviceId, Route, Stream};
use vramsim_sim::SimDevice;

/// Another name for the current device's default stream, which PyTorch does not know for it.
pub const DEFAULT_STREAM_ALIAS: u64 = 0x10;

/// A stream that always seems to be in a capture that has no work yet.
pub const CAPTURED_STREAM: Stream = Stream(0x20);

/// What PyTorch runs on.
pub struct Machine {
    pub api: Arc<dyn DeviceApi>,
    /// Each device's size, which CUDA tells without creating a context.
    pub total_bytes: Vec<u64>,
    /// Knows the edges of the graphs that are being captured.
    pub graphs: Option<SimDevice>,
}

static MACHINE: OnceLock<Machine> = OnceLock::new();

thread_local! {
    /// While set, no stream seems to be in a capture.
    pub static HIDES_CAPTURES: Cell<bool> = const { Cell::new(false) };
    /// While set, a capture seems to be over once it is spoiled.
    pub static HIDES_SPOILED_CAPTURES: Cell<bool> = const { Cell::new(false) };
    /// While set, every stream that is in no capture seems to be as [`CAPTURED_STREAM`] is.
    pub static FEIGNS_CAPTURES: Cell<bool> = const { Cell::new(false) };
    static FRONTIER: RefCell<Vec<u64>> = RefCell::default();
    static PARENTS: RefCell<Vec<u64>> = RefCell::default();
}

/// Returns the address of the function that the C++ half is to call.
pub fn install(machine: Machine) -> Result<u64> {
    MACHINE.set(machine).map_err(|_| anyhow!("PyTorch is loaded already"))?;
    Ok(host as *const () as u64)
}

/// The two words by which `Query::ScopeAccepts` knows a route.
pub fn route_words(route: Route) -> [u64; 2] {
    match route {
        Route::Thread(thread) => [0, thread.0],
        Route::Capture(capture) => [1, capture.0],
        _ => unreachable!("scopes are for a thread or a capture"),
    }
}

/// The same list as in `cpp/host.h`.
#[repr(u32)]
#[expect(dead_code, reason = "only C++ makes them")]
enum Query {
    DeviceCount,
    TotalBytes,
    GetDevice,
    SetDevice,
    MemoryInfo,
    Allocate,
    Free,
    CreateEvent,
    RecordEvent,
    PollEvent,
    SynchronizeEvent,
    DestroyEvent,
    SynchronizeStream,
    SynchronizeDevice,
    CaptureStatus,
    CaptureFrontier,
    NodeParents,
    ReserveAddresses,
    ReleaseAddresses,
    CreatePhysical,
    ReleasePhysical,
    Map,
    GrantAccess,
    Unmap,
    ScopeAccepts,
}

#[repr(C)]
struct Answer {
    error: i32,
    words: [u64; 2],
}

extern "C" fn host(query: Query, arguments: &[u64; 3]) -> Answer {
    let machine = MACHINE.get().ok_or(DeviceError::ShutDown);
    match machine.and_then(|machine| machine.answer(query, *arguments)) {
        Ok(words) => Answer { error: 0, words },
        Err(error) => Answer { error: cuda_code(error), words: [0; 2] },
    }
}

fn cuda_code(error: DeviceError) -> i32 {
    match error {
        DeviceError::InvalidValue => 1,
        DeviceError::OutOfMemory => 2,
        DeviceError::Forked => 3,
        DeviceError::ShutDown => 4,
        DeviceError::InvalidDevice => 101,
        DeviceError::NoCurrentDevice => 201,
        DeviceError::InvalidHandle => 400,
        DeviceError::Unsupported => 801,
        DeviceError::CaptureForbids => 900,
        DeviceError::CaptureInvalidated => 901,
        DeviceError::Sticky { code } | DeviceError::Other { code } => code,
        _ => 999,
    }
}

fn list(kept: &mut Vec<u64>, nodes: &[CaptureNode]) -> [u64; 2] {
    *kept = nodes.iter().map(|node| node.0).collect();
    [kept.as_ptr() as u64, kept.len() as u64]
}

impl Machine {
    fn answer(&self, query: Query, [a, b, c]: [u64; 3]) -> DeviceResult<[u64; 2]> {
        let (api, none, one) = (&*self.api, |()| [0, 0], |word: u64| [word, 0]);
        let stream = |handle| Stream(if handle == DEFAULT_STREAM_ALIAS { 0 } else { handle });
        match query {
            Query::DeviceCount => Ok(one(self.total_bytes.len() as u64)),
            Query::TotalBytes => {
                self.total_bytes.get(a as usize).copied().map(one).ok_or(DeviceError::InvalidDevice)
            }
            Query::GetDevice => self.current().map(|device| one(device.0.into())),
            Query::SetDevice => api.set_current_device(device_at(a)).map(none),
            Query::MemoryInfo => {
                self.active()?.memory_info().map(|m| [m.free_bytes, m.total_bytes])
            }
            Query::Allocate => self.active()?.allocate(a).map(one),
            Query::Free => api.free(a).map(none),
            Query::CreateEvent => self.active()?.create_event().map(|event| one(event.0)),
            Query::RecordEvent => self.active()?.record_event(EventHandle(a), stream(b)).map(none),
            Query::PollEvent => api.query_event(EventHandle(a)).map(|done| one(done.into())),
            Query::SynchronizeEvent => api.synchronize_event(EventHandle(a)).map(none),
            Query::DestroyEvent => api.destroy_event(EventHandle(a)).map(none),
            Query::SynchronizeStream => self.active()?.synchronize_stream(stream(a)).map(none),
            Query::SynchronizeDevice => self.active()?.synchronize_device().map(none),
            Query::CaptureStatus if self.is_feigned(stream(a))? => Ok([1, CaptureId::SPOILED.0]),
            Query::CaptureFrontier if self.is_feigned(stream(a))? => Ok([0, 0]),
            Query::CaptureStatus => self.capture_status(stream(a)),
            Query::CaptureFrontier => {
                let nodes = api.capture_frontier(stream(a))?;
                Ok(FRONTIER.with_borrow_mut(|kept| list(kept, &nodes)))
            }
            Query::NodeParents => {
                let graphs = self.graphs.as_ref().ok_or(DeviceError::Unsupported)?;
                let nodes = graphs.capture_parents(CaptureNode(a));
                Ok(PARENTS.with_borrow_mut(|kept| list(kept, &nodes)))
            }
            Query::ReserveAddresses => self.pages()?.reserve_addresses(a).map(one),
            Query::ReleaseAddresses => self.pages()?.release_addresses(a, b).map(none),
            Query::CreatePhysical => self.on(b, |pages| pages.create_physical(a)).map(|h| one(h.0)),
            Query::ReleasePhysical => self.pages()?.release_physical(PhysicalHandle(a)).map(none),
            Query::Map => self.pages()?.map(a, b, PhysicalHandle(c)).map(none),
            Query::GrantAccess => self.on(c, |pages| pages.grant_access(a, b)).map(none),
            Query::Unmap => self.pages()?.unmap(a, b).map(none),
            Query::ScopeAccepts if a == 0 => Ok(one((api.thread_id().0 == b).into())),
            Query::ScopeAccepts => {
                let capture = self.active()?.capture_status(stream(c))?;
                Ok(one(capture.is_some_and(|capture| capture.0 == b).into()))
            }
        }
    }

    /// A thread of the CUDA runtime starts on device 0.
    fn current(&self) -> DeviceResult<DeviceId> {
        Ok(match self.api.current_device()? {
            CurrentDevice::Device(device) => device,
            _ => DeviceId(0),
        })
    }

    /// The driver, once the thread has a device.
    fn active(&self) -> DeviceResult<&dyn DeviceApi> {
        if self.api.current_device()? == CurrentDevice::None {
            self.api.set_current_device(device_at(0))?;
        }
        Ok(&*self.api)
    }

    fn pages(&self) -> DeviceResult<&dyn VirtualMemory> {
        self.api.virtual_memory().ok_or(DeviceError::Unsupported)
    }

    /// For the calls that name their device in CUDA, and use the current one in our traits.
    fn on<T>(
        &self,
        device: u64,
        call: impl FnOnce(&dyn VirtualMemory) -> DeviceResult<T>,
    ) -> DeviceResult<T> {
        let own = self.api.current_device()?;
        if own == device_at(device) {
            return call(self.pages()?);
        }
        self.api.set_current_device(device_at(device))?;
        let result = call(self.pages()?);
        self.api.set_current_device(own).and(result)
    }

    fn is_feigned(&self, stream: Stream) -> DeviceResult<bool> {
        Ok(stream == CAPTURED_STREAM
            || (FEIGNS_CAPTURES.get() && self.capture_status(stream)?[0] == 0))
    }

    /// `cudaStreamCaptureStatus`, and the capture's id.
    fn capture_status(&self, stream: Stream) -> DeviceResult<[u64; 2]> {
        let capture = self.active()?.capture_status(stream)?.filter(|_| !HIDES_CAPTURES.get());
        let Some(capture) = capture else { return Ok([0, 0]) };
        Ok(match capture {
            CaptureId::SPOILED if HIDES_SPOILED_CAPTURES.get() => [0, 0],
            CaptureId::SPOILED => [2, 0],
            CaptureId(id) => [1, id],
        })
    }
}

fn device_at(index: u64) -> CurrentDevice {
    CurrentDevice::Device(DeviceId(index as u32))
}
