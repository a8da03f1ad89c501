//! Allocating buffers for one stream.

use std::borrow::Borrow;
use std::panic::Location;
use std::sync::Arc;

use cudarc::driver::result::memcpy_peer_async;
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, DriverError, HostSlice, ValidAsZeroBits,
};
use vramsim_core::{Request, Tag};
use vramsim_traces::Frame;

use super::known_streams::{capture_of, refuse_capture};
use super::memory::{HomeStream, Memory};
use super::{Buffer, Error, Result};
use crate::call::refuse_after_fork;
use crate::handles::lock;

/// One of cudarc's streams, with an allocator's cache in place of the driver's allocation.
///
/// It is cheap to clone. Memory that a buffer gives back serves the next requests of its stream.
#[derive(Clone, Debug)]
pub struct CachedStream {
    pub(super) home: Arc<HomeStream>,
}

impl CachedStream {
    /// The stream itself, for copies, launches and libraries.
    pub fn cuda(&self) -> &Arc<CudaStream> {
        &self.home.stream.cuda
    }

    /// Allocates `len` uninitialised elements. A warm `native` cache makes no driver call for it.
    ///
    /// # Safety
    ///
    /// The memory holds whatever was last in it, so each element must be written before it is read.
    #[inline]
    #[track_caller]
    pub unsafe fn alloc<T: DeviceRepr>(&self, len: usize) -> Result<Buffer<T>> {
        // A size that overflows is then refused as larger than any device.
        let size_bytes = (len as u64).saturating_mul(size_of::<T>() as u64);
        let shared = &self.home.shared;
        let memory = if shared.is_recording() || shared.captures.is_any_open() {
            self.allocate_watched(size_bytes, Location::caller())?
        } else {
            self.allocate(size_bytes, Tag::NONE)?
        };
        Ok(Buffer::new(memory, len))
    }

    /// Allocates `len` elements, and queues the work that sets them to zero.
    #[track_caller]
    pub fn alloc_zeros<T: DeviceRepr + ValidAsZeroBits>(&self, len: usize) -> Result<Buffer<T>> {
        // SAFETY: all of it is set to zero.
        unsafe { self.filled(len, |buffer| Ok(self.cuda().memset_zeros(buffer)?)) }
    }

    /// Allocates a copy of host memory. It is refused in a capture, which would outlive the borrow.
    #[track_caller]
    pub fn clone_htod<T: DeviceRepr>(
        &self,
        source: &(impl HostSlice<T> + ?Sized),
    ) -> Result<Buffer<T>> {
        refuse_capture(self.cuda())?;
        // SAFETY: all of it is copied to.
        unsafe { self.filled(source.len(), |buffer| Ok(self.cuda().memcpy_htod(source, buffer)?)) }
    }

    /// Allocates a copy of a buffer, a view, or one of cudarc's slices.
    #[track_caller]
    pub fn clone_dtod<T: DeviceRepr>(&self, source: &impl DevicePtr<T>) -> Result<Buffer<T>> {
        let (stream, owner) = (self.cuda(), source.stream());
        let copy = |buffer: &mut Buffer<T>| {
            let copied = if owner.context() == stream.context() {
                stream.memcpy_dtod(source, buffer)
            } else {
                copy_from_peer(stream, source, buffer)
            };
            stream.context().check_err().and(owner.context().check_err()).and(copied)?;
            Ok(())
        };
        // SAFETY: all of it is copied to.
        unsafe { self.filled(source.len(), copy) }
    }

    /// # Safety
    ///
    /// If `fill` succeeds it must have queued a write of every element.
    #[track_caller]
    unsafe fn filled<T: DeviceRepr>(
        &self,
        len: usize,
        fill: impl FnOnce(&mut Buffer<T>) -> Result<()>,
    ) -> Result<Buffer<T>> {
        if capture_of(self.cuda())?.is_some_and(|id| !self.home.shared.captures.is_open(id)) {
            return Err(Error::ForeignCapture);
        }
        // SAFETY: the buffer is returned only once it is filled.
        let mut buffer = unsafe { self.alloc(len) }?;
        if buffer.num_bytes() > 0 {
            fill(&mut buffer)?;
        }
        Ok(buffer)
    }

    #[inline]
    fn allocate(&self, size_bytes: u64, tag: Tag) -> Result<Memory> {
        let request = Request::new(size_bytes, self.home.stream.id).tagged(tag);
        let address = self.home.shared.core.raw().allocate(request)?.address;
        Ok(Memory::new(address, Arc::clone(&self.home)))
    }

    /// Allocates while history is recorded, or some stream is being captured.
    #[cold]
    fn allocate_watched(&self, size_bytes: u64, caller: &Location<'_>) -> Result<Memory> {
        refuse_after_fork()?;
        let shared = &self.home.shared;
        let frame = Frame::new(caller.file(), caller.line().into(), "alloc");
        let tag =
            if shared.is_recording() { lock(&shared.recorder).tag([frame]) } else { Tag::NONE };
        // Asked first: a capture that is open by now is sure to take the block from its pool.
        let capture = if shared.captures.is_any_open() { capture_of(self.cuda())? } else { None };
        let capture = capture.filter(|&id| size_bytes > 0 && shared.captures.is_open(id));
        let memory = self.allocate(size_bytes, tag)?;
        if let Some(id) = capture {
            shared.captures.add_own(id, memory.tracker())?;
        }
        Ok(memory)
    }
}

/// Unlike cudarc's copy, this makes the source's stream follow it, so the host need never wait.
fn copy_from_peer<T>(
    stream: &CudaStream,
    source: &impl DevicePtr<T>,
    buffer: &mut Buffer<T>,
) -> Result<(), DriverError> {
    let (owner, size_bytes) = (source.stream(), buffer.num_bytes());
    owner.context().bind_to_thread()?;
    let (from, _read) = source.device_ptr(owner);
    let (to, _written) = buffer.device_ptr_mut(stream);
    stream.join(owner)?;
    let [from_context, to_context] = [owner.context(), stream.context()].map(|it| it.cu_ctx());
    // SAFETY: the buffer is as long as the source, and both are ordered with the copy.
    unsafe {
        memcpy_peer_async(to_context, to, from_context, from, size_bytes, stream.cu_stream())
    }?;
    owner.join(stream)
}

impl Borrow<Arc<CudaStream>> for CachedStream {
    fn borrow(&self) -> &Arc<CudaStream> {
        self.cuda()
    }
}
