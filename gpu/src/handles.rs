//! The driver objects that are known to be alive.
//!
//! The traits name streams, events, pools and graphs by plain numbers, and the driver crashes on a
//! wrong one. So a number reaches it only through a table, which also keeps the object alive for
//! the length of the call.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use vramsim_core::device::{DeviceError, DeviceResult};

use crate::call::{call, fetch, refuse_after_fork};
use crate::sys::{self, CUevent_flags, CUevent_st, CUresult};

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A driver object, destroyed when the last user lets go.
#[derive(Debug)]
pub(crate) struct Object<T> {
    raw: *mut T,
    destroy: Option<unsafe fn(*mut T) -> CUresult>,
}

// SAFETY: the driver's objects belong to no thread, and its calls are thread-safe.
unsafe impl<T> Send for Object<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Object<T> {}

impl<T> Object<T> {
    /// # Safety
    ///
    /// If `create` succeeds it must have written a new object, which `destroy` destroys.
    pub unsafe fn create(
        create: impl FnOnce(*mut *mut T) -> CUresult,
        destroy: unsafe fn(*mut T) -> CUresult,
    ) -> DeviceResult<Self> {
        // SAFETY: the caller promises that the call writes the object.
        Ok(Self { raw: unsafe { fetch(create) }?, destroy: Some(destroy) })
    }

    /// # Safety
    ///
    /// `raw` must stay valid until this is dropped.
    pub unsafe fn borrow(raw: *mut T) -> Self {
        Self { raw, destroy: None }
    }

    pub fn raw(&self) -> *mut T {
        self.raw
    }
}

pub(crate) fn new_event() -> DeviceResult<Object<CUevent_st>> {
    let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
    // SAFETY: the call writes a new event.
    unsafe { Object::create(|event| sys::cuEventCreate(event, flags), sys::cuEventDestroy_v2) }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        if let Some(destroy) = self.destroy {
            // SAFETY: the object is valid, and nothing can use it after this.
            let _ = call(|| unsafe { destroy(self.raw) });
        }
    }
}

#[derive(Debug)]
pub(crate) struct Table<T> {
    objects: Mutex<BTreeMap<u64, Arc<Object<T>>>>,
    /// What a number that is not in the table fails with.
    missing: DeviceError,
}

impl<T> Table<T> {
    pub fn new(missing: DeviceError) -> Self {
        Self { objects: Mutex::default(), missing }
    }

    /// Returns the object's number, which is its raw handle.
    pub fn insert(&self, object: Object<T>) -> u64 {
        let number = object.raw.addr() as u64;
        lock(&self.objects).entry(number).or_insert_with(|| Arc::new(object));
        number
    }

    pub fn get(&self, number: u64) -> DeviceResult<Arc<Object<T>>> {
        // A lock may have been held at the fork, so that is checked first.
        refuse_after_fork()?;
        lock(&self.objects).get(&number).cloned().ok_or(self.missing)
    }

    pub fn remove(&self, number: u64) -> DeviceResult<()> {
        // Held so that the object is destroyed after the lock is released.
        let _object = self.get(number)?;
        lock(&self.objects).remove(&number);
        Ok(())
    }
}
