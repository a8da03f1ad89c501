//! The calls that every allocator needs.

use std::collections::BTreeSet;
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUevent_flags, CUgraphNode, CUresult, CUstreamCaptureStatus};
use vramsim_core::Stream;
use vramsim_core::device::{
    CaptureId, CaptureNode, CurrentDevice, DeviceApi, DeviceError, DeviceResult, EventHandle,
    MemoryInfo, StreamOrderedPools, ThreadId, VirtualMemory,
};

use crate::call::{call, fetch, refuse_managed, relaxed, size};
use crate::handles::{Object, lock};
use crate::{CudaDevice, cuda_12, process};

const NOT_READY: DeviceError = DeviceError::Other { code: CUresult::CUDA_ERROR_NOT_READY as i32 };

/// Turns a query's "not ready" from an error into an answer.
fn is_finished(query: impl FnOnce() -> CUresult) -> DeviceResult<bool> {
    match relaxed(|| call(query)) {
        Err(NOT_READY) => Ok(false),
        other => other.map(|()| true),
    }
}

impl DeviceApi for CudaDevice {
    fn device_count(&self) -> DeviceResult<u32> {
        Ok(self.gpus.len() as u32)
    }

    fn current_device(&self) -> DeviceResult<CurrentDevice> {
        self.current()
    }

    fn set_current_device(&self, device: CurrentDevice) -> DeviceResult<()> {
        self.make_current(device)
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
        self.holds.while_waiting(|| relaxed(|| call(|| unsafe { sys::cuMemFree_v2(address) })))
    }

    fn create_event(&self) -> DeviceResult<EventHandle> {
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the call writes a new event, which the object then owns.
        let event = unsafe {
            Object::new(
                fetch(|event| sys::cuEventCreate(event, flags))?,
                Some(sys::cuEventDestroy_v2),
            )
        };
        Ok(EventHandle(self.events.insert(event)))
    }

    fn record_event(&self, event: EventHandle, stream: Stream) -> DeviceResult<()> {
        let (event, stream) = (self.events.get(event.0)?, self.stream(stream)?);
        // SAFETY: both objects are alive.
        call(|| unsafe { sys::cuEventRecord(event.raw(), stream.raw()) })
    }

    fn record_after_users(&self, event: EventHandle, stream: Stream) -> DeviceResult<()> {
        if !self.has_undeclared_uses {
            return self.record_event(event, stream);
        }
        let object = self.events.get(event.0)?;
        // SAFETY: the first call writes one handle, and the context and the event are alive.
        let recorded = relaxed(|| unsafe {
            let context = fetch(|context| sys::cuCtxGetCurrent(context))?;
            call(|| cuda_12::cuCtxRecordEvent(context, object.raw()))
        });
        match recorded {
            // Drivers before CUDA 12.5 can cover a context only by waiting for it.
            Err(DeviceError::Unsupported) => {
                self.synchronize_device().and_then(|()| self.record_event(event, stream))
            }
            recorded => recorded,
        }
    }

    fn query_event(&self, event: EventHandle) -> DeviceResult<bool> {
        let event = self.events.get(event.0)?;
        // SAFETY: the event is alive.
        is_finished(|| unsafe { sys::cuEventQuery(event.raw()) })
    }

    fn synchronize_event(&self, event: EventHandle) -> DeviceResult<()> {
        let event = self.events.get(event.0)?;
        // SAFETY: the event is alive.
        self.holds
            .while_waiting(|| relaxed(|| call(|| unsafe { sys::cuEventSynchronize(event.raw()) })))
    }

    fn destroy_event(&self, event: EventHandle) -> DeviceResult<()> {
        self.events.remove(event.0)
    }

    fn stream_wait_event(&self, stream: Stream, event: EventHandle) -> DeviceResult<()> {
        let (stream, event) = (self.stream(stream)?, self.events.get(event.0)?);
        // SAFETY: both objects are alive.
        call(|| unsafe { sys::cuStreamWaitEvent(stream.raw(), event.raw(), 0) })
    }

    fn synchronize_stream(&self, stream: Stream) -> DeviceResult<()> {
        let (key, stream) = (self.hold_key(stream)?, self.stream(stream)?);
        self.holds.release(key);
        self.holds.while_waiting(|| {
            // SAFETY: the stream is alive.
            relaxed(|| call(|| unsafe { sys::cuStreamSynchronize(stream.raw()) }))
        })
    }

    fn synchronize_device(&self) -> DeviceResult<()> {
        // SAFETY: the call takes no argument.
        self.holds.while_waiting(|| relaxed(|| call(|| unsafe { sys::cuCtxSynchronize() })))
    }

    fn capture_status(&self, stream: Stream) -> DeviceResult<Option<CaptureId>> {
        Ok(self.capture_of(stream)?.map(|(id, _)| id))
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

    fn may_have_vanished(&self, stream: Stream) -> bool {
        lock(&self.borrowed_streams).contains(&stream)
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
    fn frontier_of(&self, stream: Stream) -> DeviceResult<Vec<CUgraphNode>> {
        match self.capture_of(stream)?.ok_or(DeviceError::InvalidValue)? {
            (CaptureId::SPOILED, _) => Err(DeviceError::CaptureInvalidated),
            (_, frontier) => Ok(frontier),
        }
    }

    /// The stream's capture, and the nodes that its next operation would follow.
    fn capture_of(&self, stream: Stream) -> DeviceResult<Option<(CaptureId, Vec<CUgraphNode>)>> {
        let stream = self.stream(stream)?;
        let (mut id, mut nodes, mut count) = (0, std::ptr::null(), 0);
        // SAFETY: the stream is alive, and the call writes the status and the three locals.
        let status = unsafe {
            fetch(|status| {
                cuda_12::cuStreamGetCaptureInfo_v2(
                    stream.raw(),
                    status,
                    &raw mut id,
                    null_mut(),
                    &raw mut nodes,
                    &raw mut count,
                )
            })
        }?;
        let frontier = match status {
            CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE => return Ok(None),
            CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_INVALIDATED => {
                return Ok(Some((CaptureId::SPOILED, Vec::new())));
            }
            _ if count == 0 => Vec::new(),
            // SAFETY: the driver keeps this array until the next call on the stream.
            _ => unsafe { std::slice::from_raw_parts(nodes, count) }.to_vec(),
        };
        Ok(Some((CaptureId(id), frontier)))
    }
}

/// # Safety
///
/// `node` must be alive.
unsafe fn dependencies_of(node: CUgraphNode) -> DeviceResult<Vec<CUgraphNode>> {
    // SAFETY: with no array, the call writes only the count.
    let mut count =
        unsafe { fetch(|count| cuda_12::cuGraphNodeGetDependencies(node, null_mut(), count)) }?;
    let mut nodes = vec![null_mut(); count];
    if count > 0 {
        // SAFETY: the array has room for `count` nodes.
        call(|| unsafe {
            cuda_12::cuGraphNodeGetDependencies(node, nodes.as_mut_ptr(), &raw mut count)
        })?;
    }
    Ok(nodes)
}
