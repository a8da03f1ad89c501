//! The cudarc streams that an allocator knows, and keeps alive.
//!
//! The cache hands a stream's freed blocks to the next request with the same handle, and the driver
//! reuses handles. So a stream is let go only when nobody else holds it and its work has finished.

use std::sync::{Arc, Mutex};

use cudarc::driver::sys;
use cudarc::driver::{CudaContext, CudaStream};
use vramsim_core::device::{CaptureId, DeviceError};
use vramsim_core::{DeviceId, DeviceStream, Stream};

use super::{Error, Result};
use crate::CudaDevice;
use crate::call::{call_relaxed, refuse_after_fork};
use crate::handles::lock;
use crate::streams::capture_info;

/// The handle that CUDA calls `CU_STREAM_PER_THREAD`.
const PER_THREAD_HANDLE: usize = 2;

/// A known stream, as cudarc and as the core allocator name it.
#[derive(Debug, PartialEq)]
pub(super) struct KnownStream {
    pub id: DeviceStream,
    pub cuda: Arc<CudaStream>,
}

#[derive(Debug, Default)]
pub(super) struct KnownStreams(Mutex<Vec<Arc<KnownStream>>>);

impl KnownStreams {
    pub fn find(&self, stream: &CudaStream) -> Option<Arc<KnownStream>> {
        lock(&self.0).iter().find(|known| *known.cuda == *stream).cloned()
    }

    pub fn context_of(&self, device: DeviceId) -> Option<Arc<CudaContext>> {
        let streams = lock(&self.0);
        streams
            .iter()
            .find(|known| known.id.device == device)
            .map(|known| known.cuda.context().clone())
    }

    pub fn find_or_add(
        &self,
        driver: &CudaDevice,
        stream: &Arc<CudaStream>,
    ) -> Result<Arc<KnownStream>> {
        if !stream.context().is_primary() {
            return Err(Error::ForeignContext);
        }
        let handle = stream.cu_stream();
        if handle.addr() == PER_THREAD_HANDLE {
            return Err(Error::PerThreadStream);
        }
        refuse_after_fork()?;
        let mut streams = lock(&self.0);
        if let Some(known) = streams.iter().find(|known| known.cuda == *stream) {
            return Ok(Arc::clone(known));
        }
        drop_abandoned(&mut streams, driver);
        let adopted = if handle.is_null() {
            Stream::DEFAULT
        } else {
            // SAFETY: the context is primary, and the list keeps the stream until it is forgotten
            // or the driver is dropped.
            unsafe { driver.adopt_stream(handle) }
        };
        let id = DeviceId(stream.context().ordinal() as u32).stream(adopted);
        let known = Arc::new(KnownStream { id, cuda: Arc::clone(stream) });
        streams.push(Arc::clone(&known));
        Ok(known)
    }

    pub fn drop_abandoned(&self, driver: &CudaDevice) {
        drop_abandoned(&mut lock(&self.0), driver);
    }
}

fn drop_abandoned(streams: &mut Vec<Arc<KnownStream>>, driver: &CudaDevice) {
    streams.retain(|known| {
        let is_abandoned = known.id.stream != Stream::DEFAULT
            && Arc::strong_count(known) == 1
            && Arc::strong_count(&known.cuda) == 1;
        !(is_abandoned && is_idle(&known.cuda) && driver.forget_stream(known.id.stream).is_ok())
    });
}

fn is_idle(stream: &CudaStream) -> bool {
    // SAFETY: the stream is alive.
    let query = || unsafe { sys::cuStreamQuery(stream.cu_stream()) };
    // A query would invalidate the stream's capture.
    capture_of(stream) == Ok(None) && call_relaxed(query).is_ok()
}

/// The capture that the stream is part of. Like cudarc's calls, it makes the context current.
pub(super) fn capture_of(stream: &CudaStream) -> Result<Option<CaptureId>> {
    refuse_after_fork()?;
    stream.context().bind_to_thread()?;
    if stream.cu_stream().is_null() {
        return Ok(None);
    }
    // SAFETY: the stream is alive.
    match unsafe { capture_info(stream.cu_stream(), None) }? {
        Some(CaptureId::SPOILED) => Err(DeviceError::CaptureInvalidated.into()),
        capture => Ok(capture),
    }
}

pub(super) fn refuse_capture(stream: &CudaStream) -> Result<()> {
    capture_of(stream)?.map_or(Ok(()), |_| Err(Error::Capturing))
}

/// Makes `waiter` follow all that `other` has queued, and leaves the waiter's context current.
pub(super) fn wait_for(waiter: &CudaStream, other: &KnownStream) -> Result<()> {
    waiter.join(&other.cuda)?;
    Ok(waiter.context().bind_to_thread()?)
}
