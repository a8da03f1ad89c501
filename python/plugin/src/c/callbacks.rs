//! The shim's functions, with what they close over.

use std::ffi::c_void;

use vramsim_core::device::{DeviceError, DeviceResult};
use vramsim_core::{DeviceId, SegmentSource, Stream};

/// Takes each item of a list, which lasts only for the call.
#[repr(C)]
#[derive(Debug)]
pub(super) struct Visitor<T> {
    state: *mut c_void,
    visit: extern "C" fn(*mut c_void, &T),
}

// SAFETY: the one that outlives its call holds a tracker, which PyTorch calls on any thread.
unsafe impl<T> Send for Visitor<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Visitor<T> {}

impl<T> Visitor<T> {
    pub fn visit(&self, item: &T) {
        (self.visit)(self.state, item);
    }
}

/// A C++ object that is now ours to destroy.
#[repr(C)]
#[derive(Debug)]
struct Owned {
    state: *mut c_void,
    destroy: extern "C" fn(*mut c_void),
}

// SAFETY: PyTorch calls and destroys its filters and allocators on any thread.
unsafe impl Send for Owned {}
// SAFETY: as above.
unsafe impl Sync for Owned {}

impl Drop for Owned {
    fn drop(&mut self) {
        (self.destroy)(self.state);
    }
}

#[repr(C)]
pub(super) struct Filter {
    object: Owned,
    accepts: extern "C" fn(*mut c_void, u64) -> bool,
}

impl Filter {
    pub fn accepts(&self, stream: Stream) -> bool {
        (self.accepts)(self.object.state, stream.0)
    }
}

/// The allocator that a `MemPool` was given.
#[repr(C)]
#[derive(Debug)]
pub(super) struct Source {
    object: Owned,
    /// Returns 0 if it cannot.
    allocate: extern "C" fn(*mut c_void, u64) -> u64,
    free: extern "C" fn(*mut c_void, u64) -> bool,
}

impl Source {
    pub fn is_given(&self) -> bool {
        !self.object.state.is_null()
    }
}

impl SegmentSource for Source {
    fn allocate(&self, _: DeviceId, size_bytes: u64) -> DeviceResult<u64> {
        let address = (self.allocate)(self.object.state, size_bytes);
        if address == 0 { Err(DeviceError::OutOfMemory) } else { Ok(address) }
    }

    fn free(&self, _: DeviceId, address: u64, _: u64) -> DeviceResult<()> {
        if (self.free)(self.object.state, address) {
            Ok(())
        } else {
            Err(DeviceError::InvalidValue)
        }
    }
}
