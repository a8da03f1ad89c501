//! The calls that every allocator needs.

use std::collections::BTreeSet;
use std::ptr::null_mut;

use vramsim_core::device::{
    CaptureId, CaptureNode, CurrentDevice, DeviceApi, DeviceError, DeviceResult, EventHandle,
    MemoryInfo, StreamOrderedPools, ThreadId, VirtualMemory,
};
use vramsim_core::{DeviceId, Stream};

use crate::call::{call, call_relaxed, fetch, refuse_after_fork, refuse_managed, relaxed, size};
use crate::handles::{lock, new_event};
use crate::streams::capture_info;
use crate::sys::{self, CUgraphNode, CUresult};
use crate::{CudaDevice, process};

const NOT_READY: DeviceError = DeviceError::Other { code: CUresult::CUDA_ERROR_NOT_READY as i32 };

/// CUDA's other name for the default stream.
const LEGACY: Stream = Stream(1);

fn is_ready(query: impl FnOnce() -> CUresult) -> DeviceResult<bool> {
    match call_relaxed(query) {
        Err(NOT_READY) => Ok(false),
        other => other.map(|()| true),
    }
}

impl DeviceApi for CudaDevice {
    fn device_count(&self) -> DeviceResult<u32> {
        Ok(self.gpus.len() as u32)
    }

    fn current_device(&self) -> DeviceResult<CurrentDevice> {
        // SAFETY: the call writes one handle.
        let context =
            unsafe { fetch(|context| sys::cuCtxGetCurrent(context)) }?.expose_provenance();
        let ours = self.gpus.iter().position(|gpu| *lock(&gpu.context) == Some(context));
        Ok(match ours {
            Some(index) => CurrentDevice::Device(DeviceId(index as u32)),
            None if context == 0 => CurrentDevice::None,
            None => {
                lock(&self.foreign_contexts).insert(context);
                CurrentDevice::Foreign(context as u64)
            }
        })
    }

    fn set_current_device(&self, device: CurrentDevice) -> DeviceResult<()> {
        refuse_after_fork()?;
        let context = match device {
            CurrentDevice::None => 0,
            CurrentDevice::Device(id) => self.gpu(id)?.context()?,
            CurrentDevice::Foreign(context) => {
                let seen = lock(&self.foreign_contexts).get(&(context as usize)).copied();
                seen.ok_or(DeviceError::InvalidHandle)?
            }
        };
        let context = std::ptr::with_exposed_provenance_mut(context);
        // SAFETY: the context is null, one that we hold, or one that the driver called current.
        call(|| unsafe { sys::cuCtxSetCurrent(context) })
    }

    fn memory_info(&self) -> DeviceResult<MemoryInfo> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the call writes the two integers.
        call(|| unsafe { sys::cuMemGetInfo_v2(&raw mut free, &raw mut total) })?;
        Ok(MemoryInfo { free_bytes: free as u64, total_bytes: total as u64 })
    }

    fn allocate(&self, size_bytes: u64) -> DeviceResult<u64> {
        let size_bytes = size(size_bytes)?;
        // SAFETY: the call writes one address.
        relaxed(|| unsafe { fetch(|address| sys::cuMemAlloc_v2(address, size_bytes)) })
    }

    fn free(&self, address: u64) -> DeviceResult<()> {
        refuse_managed(address)?;
        // SAFETY: the driver checks the address, and the host has no reference to the memory.
        self.blocking(|| unsafe { sys::cuMemFree_v2(address) })
    }

    fn create_event(&self) -> DeviceResult<EventHandle> {
        Ok(EventHandle(self.events.insert(new_event()?)))
    }

    fn record_event(&self, event: EventHandle, stream: Stream) -> DeviceResult<()> {
        let (event, stream) = (self.events.get(event.0)?, self.stream(stream)?);
        // SAFETY: both objects are alive.
        call(|| unsafe { sys::cuEventRecord(event.raw(), stream.raw()) })
    }

    fn record_device_event(&self, event: EventHandle) -> DeviceResult<()> {
        let event = self.events.get(event.0)?;
        // SAFETY: the first call writes one handle, and the context and the event are alive.
        let record = || unsafe {
            let context = fetch(|context| sys::cuCtxGetCurrent(context))?;
            call(|| sys::cuCtxRecordEvent(context, event.raw()))
        };
        self.holds.while_waiting(|| relaxed(record))
    }

    fn query_event(&self, event: EventHandle) -> DeviceResult<bool> {
        let event = self.events.get(event.0)?;
        // SAFETY: the event is alive.
        is_ready(|| unsafe { sys::cuEventQuery(event.raw()) })
    }

    fn synchronize_event(&self, event: EventHandle) -> DeviceResult<()> {
        let event = self.events.get(event.0)?;
        // SAFETY: the event is alive.
        self.blocking(|| unsafe { sys::cuEventSynchronize(event.raw()) })
    }

    fn destroy_event(&self, event: EventHandle) -> DeviceResult<()> {
        self.events.remove(event.0)
    }

    fn stream_wait_event(&self, stream: Stream, event: EventHandle) -> DeviceResult<()> {
        let (stream, event) = (self.stream(stream)?, self.events.get(event.0)?);
        // SAFETY: both objects are alive.
        call(|| unsafe { sys::cuStreamWaitEvent(stream.raw(), event.raw(), 0) })
    }

    fn query_stream(&self, stream: Stream) -> DeviceResult<bool> {
        let stream = self.stream(stream)?;
        // SAFETY: the stream is alive.
        is_ready(|| unsafe { sys::cuStreamQuery(stream.raw()) })
    }

    fn synchronize_stream(&self, stream: Stream) -> DeviceResult<()> {
        let (key, stream) = (self.hold_key(stream)?, self.stream(stream)?);
        self.holds.release(key);
        // SAFETY: the stream is alive.
        self.blocking(|| unsafe { sys::cuStreamSynchronize(stream.raw()) })
    }

    fn synchronize_device(&self) -> DeviceResult<()> {
        // SAFETY: the call takes no argument.
        self.blocking(|| unsafe { sys::cuCtxSynchronize() })
    }

    fn capture_status(&self, stream: Stream) -> DeviceResult<Option<CaptureId>> {
        let stream = self.stream(stream)?;
        // SAFETY: the stream is alive.
        unsafe { capture_info(stream.raw(), Some(&mut Vec::new())) }
    }

    fn capture_frontier(&self, stream: Stream) -> DeviceResult<Vec<CaptureNode>> {
        let frontier = self.frontier_of(stream)?;
        Ok(frontier.into_iter().map(|node| CaptureNode(node.addr() as u64)).collect())
    }

    fn capture_follows(&self, stream: Stream, nodes: &[CaptureNode]) -> DeviceResult<bool> {
        let mut unvisited = self.frontier_of(stream)?;
        let mut missing: BTreeSet<_> = nodes.iter().map(|node| node.0).collect();
        let mut visited = BTreeSet::new();
        while let Some(node) = unvisited.pop().filter(|_| !missing.is_empty()) {
            missing.remove(&(node.addr() as u64));
            if visited.insert(node) {
                // SAFETY: the node belongs to the graph that the stream is still capturing.
                unvisited.extend(unsafe { dependencies_of(node) }?);
            }
        }
        Ok(missing.is_empty())
    }

    #[inline]
    fn resolve_stream(&self, stream: Stream) -> Stream {
        match stream {
            LEGACY => Stream::DEFAULT,
            Stream::PER_THREAD => Stream::of_thread(process::thread_id().0),
            _ => stream,
        }
    }

    fn may_have_vanished(&self, stream: Stream) -> bool {
        lock(&self.borrowed_streams).contains(&stream)
            || (stream.is_of_a_thread() && stream != self.resolve_stream(Stream::PER_THREAD))
    }

    fn has_undeclared_uses(&self) -> bool {
        self.has_undeclared_uses
    }

    fn thread_id(&self) -> ThreadId {
        process::thread_id()
    }

    #[inline]
    fn process_id(&self) -> u64 {
        process::forks()
    }

    fn virtual_memory(&self) -> Option<&dyn VirtualMemory> {
        self.has_virtual_memory.then_some(self)
    }

    fn stream_ordered_pools(&self) -> Option<&dyn StreamOrderedPools> {
        self.has_pools.then_some(self)
    }
}

impl CudaDevice {
    /// Makes a call that may wait for the GPU.
    fn blocking(&self, function: impl FnOnce() -> CUresult) -> DeviceResult<()> {
        self.holds.while_waiting(|| call_relaxed(function))
    }

    /// The nodes that the next operation on a captured stream would follow.
    fn frontier_of(&self, stream: Stream) -> DeviceResult<Vec<CUgraphNode>> {
        let (stream, mut frontier) = (self.stream(stream)?, Vec::new());
        // SAFETY: the stream is alive.
        match unsafe { capture_info(stream.raw(), Some(&mut frontier)) }? {
            None => Err(DeviceError::InvalidValue),
            Some(CaptureId::SPOILED) => Err(DeviceError::CaptureInvalidated),
            Some(_) => Ok(frontier),
        }
    }
}

/// # Safety
///
/// `node` must be alive.
unsafe fn dependencies_of(node: CUgraphNode) -> DeviceResult<Vec<CUgraphNode>> {
    // SAFETY: with no array, the call writes only the count.
    let mut count =
        unsafe { fetch(|count| sys::cuGraphNodeGetDependencies(node, null_mut(), count)) }?;
    let mut nodes = vec![null_mut(); count];
    if count > 0 {
        // SAFETY: the array has room for `count` nodes.
        call(|| unsafe {
            sys::cuGraphNodeGetDependencies(node, nodes.as_mut_ptr(), &raw mut count)
        })?;
    }
    Ok(nodes)
}
