//! Streams entering and leaving the driver's table.
//!
//! CUDA gives a destroyed stream's handle to a new one while the old one's work still runs. The
//! allocator knows a stream by its handle, and would hand the old one's blocks out under that work.
//! So a stream that inherits a handle is first made to wait for its predecessor.

use std::ptr::null_mut;
use std::sync::Arc;

use vramsim_core::device::{CaptureId, DeviceError, DeviceResult};
use vramsim_core::{DeviceApi, Stream};

use crate::CudaDevice;
use crate::call::{call, call_relaxed, fetch, relaxed};
use crate::handles::{Object, lock, new_event};
use crate::sys::{self, CUgraphNode, CUstream, CUstream_st, CUstreamCaptureStatus};

impl CudaDevice {
    /// Accepts another library's stream until [`Self::forget_stream`].
    ///
    /// # Safety
    ///
    /// `raw` must be a live stream of a primary context, and stay so until it is forgotten and no
    /// call that names it is still running.
    pub unsafe fn adopt_stream(&self, raw: CUstream) -> Stream {
        // SAFETY: the caller keeps the stream alive.
        let stream = self.add_stream(unsafe { Object::borrow(raw) });
        lock(&self.borrowed_streams).remove(&stream);
        stream
    }

    /// Accepts a stream whose owner may destroy it without notice, unless it is accepted already.
    ///
    /// # Safety
    ///
    /// `raw` must be a live stream of a primary context during each call that names it, and when a
    /// block that recorded it is freed. Under `cudaMallocAsync`, it must also be alive when a
    /// block that was allocated on it is freed.
    pub unsafe fn borrow_stream(&self, raw: CUstream) -> Stream {
        let stream = Stream(raw.addr() as u64);
        let mut borrowed = lock(&self.borrowed_streams);
        if self.stream(stream).is_err() {
            borrowed.insert(stream);
            // SAFETY: the allocator asks `may_have_vanished` before any other use of the stream.
            self.add_stream(unsafe { Object::borrow(raw) });
        }
        stream
    }

    /// Stops accepting a stream. A block that it used then waits for the whole device instead.
    /// A stream that is being captured is refused.
    pub fn forget_stream(&self, stream: Stream) -> DeviceResult<()> {
        let object = self.streams.get(stream.0)?;
        if matches!(self.capture_status(stream), Ok(Some(_))) {
            return Err(DeviceError::CaptureForbids);
        }
        let mark_end = |_| {
            let end = new_event()?;
            // SAFETY: the event and the stream are alive.
            call(|| unsafe { sys::cuEventRecord(end.raw(), object.raw()) }).map(|()| end)
        };
        // This fails only on a device that will run no more work.
        if let Ok(end) = in_context_of(&object, mark_end) {
            let mut retired = lock(&self.retired_streams);
            // SAFETY: the event is alive.
            retired
                .retain(|_, it| call_relaxed(|| unsafe { sys::cuEventQuery(it.raw()) }).is_err());
            retired.insert(stream, end);
        }
        self.streams.remove(stream.0)
    }

    pub(crate) fn add_stream(&self, object: Object<CUstream_st>) -> Stream {
        let raw = object.raw();
        let stream = Stream(self.streams.insert(object));
        if let Some(end) = lock(&self.retired_streams).remove(&stream) {
            // SAFETY: the stream and the event are alive. A capture cannot wait for outside work.
            let _ = relaxed(|| unsafe {
                match self.capture_status(stream) {
                    Ok(None) => call(|| sys::cuStreamWaitEvent(raw, end.raw(), 0)),
                    _ => call(|| sys::cuEventSynchronize(end.raw())),
                }
            });
        }
        stream
    }

    pub(crate) fn stream(&self, stream: Stream) -> DeviceResult<Arc<Object<CUstream_st>>> {
        let handle = match self.resolve_stream(stream) {
            Stream::DEFAULT => Stream::DEFAULT,
            own if own == self.resolve_stream(Stream::PER_THREAD) => Stream::PER_THREAD,
            _ => return self.streams.get(stream.0),
        };
        // SAFETY: these two are constants of the driver, and always valid.
        Ok(Arc::new(unsafe { Object::borrow(std::ptr::without_provenance_mut(handle.0 as usize)) }))
    }
}

/// Runs `calls` with the stream's context current, and tells them its address.
pub(crate) fn in_context_of<T>(
    stream: &Object<CUstream_st>,
    calls: impl FnOnce(usize) -> DeviceResult<T>,
) -> DeviceResult<T> {
    // SAFETY: the stream is alive, and the call writes its context.
    let context = unsafe { fetch(|context| sys::cuStreamGetCtx(stream.raw(), context)) }?;
    // SAFETY: a live stream's context is alive.
    call(|| unsafe { sys::cuCtxPushCurrent_v2(context) })?;
    let result = calls(context.addr());
    // SAFETY: the call writes the context that was pushed above.
    unsafe { fetch(|context| sys::cuCtxPopCurrent_v2(context)) }?;
    result
}

/// The capture that a stream is part of. If `frontier` is given, it gets the nodes that the stream's
/// next operation would follow.
///
/// # Safety
///
/// `stream` must be alive.
pub(crate) unsafe fn capture_info(
    stream: CUstream,
    frontier: Option<&mut Vec<CUgraphNode>>,
) -> DeviceResult<Option<CaptureId>> {
    let (mut id, mut nodes, mut count) = (0, std::ptr::null(), 0);
    let wanted = frontier.is_some().then_some((&raw mut nodes, &raw mut count));
    // SAFETY: the stream is alive, and the call writes the status and those locals that it is given.
    let status = unsafe {
        let (id, (nodes, count)) = (&raw mut id, wanted.unwrap_or((null_mut(), null_mut())));
        fetch(|it| sys::cuStreamGetCaptureInfo_v2(stream, it, id, null_mut(), nodes, count))
    }?;
    match (status, frontier) {
        (CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE, _) => return Ok(None),
        (CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_INVALIDATED, _) => {
            return Ok(Some(CaptureId::SPOILED));
        }
        (_, Some(frontier)) if count > 0 => {
            // SAFETY: the driver keeps this array until the next call on the stream.
            frontier.extend(unsafe { std::slice::from_raw_parts(nodes, count) });
        }
        _ => {}
    }
    Ok(Some(CaptureId(id)))
}
